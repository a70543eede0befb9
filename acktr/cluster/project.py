"""Whether a cluster's nodes need the user's own modules and files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acktr import config
from acktr.common import imports
from acktr.common.task import Task


def needs_project(task: Task, settings: config.Settings) -> bool:
    wrappers = [imports.parse_call(wrapper) for wrapper in settings.wrappers]
    paths = (settings.network, *(path for path, *_ in wrappers))
    arguments = [config.arguments_in(settings.env_kwargs), *(own for _, *own in wrappers)]
    modules = {path.partition(":")[0] for path in paths if ":" in path} - {"acktr.wrappers"}
    return (
        not task.is_installed
        or settings.network == config.UNNAMED_NETWORK
        or not all(map(imports.is_installed_module, modules))
        or _names_a_file(arguments, None)
    )


def _names_a_file(value: Any, folder: str | None) -> bool:
    if isinstance(value, str):
        return bool(value) and os.path.exists(Path(folder or "", value))  # noqa: PTH110 (Path raises for a long text)
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(_names_a_file(part, folder) for part in parts)
