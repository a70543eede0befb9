"""Whether a cluster's nodes need the user's own modules and files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acktr import config
from acktr.common import imports
from acktr.common.task import Task


def needs_project(task: Task, settings: config.Settings) -> bool:
    paths = (settings.network, *(imports.parse_call(wrapper)[0] for wrapper in settings.wrappers))
    modules = {path.partition(":")[0] for path in paths if ":" in path} - {"acktr.wrappers"}
    return (
        not task.is_installed
        or settings.network == config.UNNAMED_NETWORK
        or not all(map(imports.is_installed_module, modules))
        or _names_a_file(settings.env_kwargs, task.origin.folder)
    )


def _names_a_file(arguments: Mapping[str, Any], folder: str | None) -> bool:
    paths = (Path(folder or "", value) for value in arguments.values() if isinstance(value, str) and value)
    return any(map(os.path.exists, paths))  # `Path.exists` raises for a long text
