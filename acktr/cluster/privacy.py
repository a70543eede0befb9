"""The files that stay on this machine even if the run mentions them."""

import functools
import logging
import os
import re
from pathlib import Path

from ray._private.runtime_env.packaging import get_excludes_from_ignore_files

_SECRET_NAME = re.compile(
    r"secret|credential|passw|api.?key|service.?account|kubeconfig|^id_(rsa|dsa|ecdsa|ed25519)"
    r"|(^|[_.-])(token|key)s?(\.(txt|json|ya?ml|toml))?$|\.(env|pem|p12|pfx|ppk|jks|kdbx|gpg)$",
    re.IGNORECASE,
)
_PRIVATE_KEY, _HEAD_BYTES = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"), 2**16


class Privacy:
    def __init__(self, project: Path) -> None:
        self._project = project
        quiet = logging.Logger("ignore files", logging.ERROR)  # Ray would announce each one
        self._ignore_rules = functools.cache(
            lambda folder: get_excludes_from_ignore_files(folder, include_gitignore=True, logger=quiet)
        )

    def reason_to_withhold(self, file: Path, is_module: bool) -> str | None:
        """A link is also judged by where it leads. A module's name is no reason: its import would fail."""
        target = Path(os.path.relpath(file.resolve(), self._project))
        names = [*file.relative_to(self._project).parts, *target.parts]
        if any(name.startswith(".") and name != ".." for name in names):
            return "hidden"
        if not is_module and any(map(_SECRET_NAME.search, names)):
            return "named like a secret"
        folders = (parent for parent in file.parents if parent.is_relative_to(self._project))
        if any(ignores(file) for folder in folders for ignores in self._ignore_rules(folder)):
            return "in .gitignore or .rayignore"
        if not os.access(file, os.R_OK):
            return "unreadable"
        with file.open("rb") as content:
            return "holds a private key" if _PRIVATE_KEY.search(content.read(_HEAD_BYTES)) else None
