"""The user's own modules and files that a cluster's nodes need. Nothing else leaves this machine."""

import glob
import os
import shutil
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from acktr.cluster import mentions
from acktr.cluster.search import Search
from acktr.common import imports
from acktr.common.task import Task
from acktr.config.settings import UNNAMED_NETWORK, Settings
from acktr.config.values import arguments_in
from acktr.errors import InputError

EXTRA_LIST = ".acktr-upload"
_MOST_NAMES_PER_FOLDER = 20
_OUTSIDE = "each node needs its own, as the path is absolute or leaves the working directory"


class Work(NamedTuple):
    """What a node will make."""

    task: Task
    settings: Settings
    network: Any = None  # a function, which may have no import path


@dataclass(frozen=True)
class Project:
    folder: Path
    files: Sequence[Path]  # these paths are within the folder
    module_folders: Sequence[Path]
    left_out: Mapping[Path, str]  # those that the run names all the same, with the reason

    @classmethod
    def of(cls, works: Sequence[Work]) -> Self | None:
        """From the working directory. None if the nodes' installed packages are enough."""
        works = [work for work in works if needs_project(work.task, work.settings)]
        if not works:
            return None
        folder = Path.cwd()
        module_folders = _module_folders(folder)
        search, mentioned = Search(folder, module_folders), _mentions_of(works)
        _add_listed_files(folder, search)
        search.follow(mentioned)
        outside = {Path(text): _OUTSIDE for text in mentioned.paths if _is_outside(text)}
        return cls(
            folder,
            sorted(file.relative_to(folder) for file in search.files),
            [path.relative_to(folder) for path in module_folders],
            {file.relative_to(folder): reason for file, reason in search.withheld.items()} | outside,
        )

    def covers(self, other: Self) -> bool:
        return self.folder == other.folder and set(other.files) <= set(self.files)

    def describe(self, address: str) -> str:
        megabytes = sum((self.folder / file).stat().st_size for file in self.files) / 1e6
        lines = [
            f"Sending {len(self.files)} of the files in {self.folder} to {address} ({megabytes:.1f} MB):"
        ]
        counts = Counter(file.parent for file in self.files)
        crowded = {folder: count for folder, count in counts.items() if count > _MOST_NAMES_PER_FOLDER}
        lines += [f"  {file}" for file in self.files if file.parent not in crowded]
        lines += [f"  {count:,} files in {folder}{os.sep}" for folder, count in crowded.items()]
        lines += [f"Not sent: {path} ({reason})." for path, reason in sorted(self.left_out.items())]
        return "\n".join(
            [*lines, f"If the run needs another of that folder's files, list it in {EXTRA_LIST}."]
        )

    def stage(self, empty: Path) -> dict[str, Any]:
        """Copies the files there. Returns Ray's runtime environment, which imports from the same places."""
        for file in self.files:
            (empty / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / file, empty / file)
        search_path = os.pathsep.join([*map(str, self.module_folders), "${PYTHONPATH}"])
        return {"working_dir": str(empty), "env_vars": {"PYTHONPATH": search_path}}


def needs_project(task: Task, settings: Settings) -> bool:
    modules = {path.partition(":")[0] for path in _import_paths(settings)} - {"acktr.wrappers"}
    return (
        not task.is_installed
        or settings.network == UNNAMED_NETWORK
        or not all(map(imports.is_installed_module, modules))
        or any(text and os.path.exists(text) for text in mentions.in_objects(_arguments(settings)).paths)
    )


def _import_paths(settings: Settings) -> list[str]:
    paths = (settings.network, *(imports.parse_call(wrapper)[0] for wrapper in settings.wrappers))
    return [path for path in paths if ":" in path]


def _arguments(settings: Settings) -> list[Any]:
    own = (
        getattr(wrapper, "target", None) or imports.parse_call(wrapper)[1:] for wrapper in settings.wrappers
    )
    return [arguments_in(settings.env_kwargs), *own]


def _mentions_of(works: Sequence[Work]) -> mentions.Mentions:
    parts = [
        (task.name, task.source, network, _import_paths(settings), _arguments(settings))
        for task, settings, network in works
    ]
    return mentions.in_objects(*(item for part in parts for item in part))


def _module_folders(project: Path) -> list[Path]:
    """Not those of a Python that is installed within the project, since the nodes have their own."""
    pythons = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    inner = [python for python in pythons if python.is_relative_to(project)]
    searched = (Path(entry).resolve() for entry in sys.path)
    own = (path for path in searched if project in path.parents and not any(map(path.is_relative_to, inner)))
    return [project, *dict.fromkeys(path for path in own if path.name != "site-packages")]


def _add_listed_files(project: Path, search: Search) -> None:
    """Each line has a file, a folder or a pattern. Only a file's own line overrules privacy."""
    if not (project / EXTRA_LIST).is_file():
        return
    for line in map(str.strip, os.fsdecode((project / EXTRA_LIST).read_bytes()).splitlines()):
        if line and not line.startswith("#"):
            paths = glob.glob(line, root_dir=project, recursive=True)
            if not (found := [file for path in paths for file in search.files_at(project / path)]):
                raise InputError(f"{EXTRA_LIST} lists {line}, which names no file within {project}.")
            for file in found:
                if file == project / line:
                    search.add(file)
                else:
                    search.consider(file)


def _is_outside(text: str) -> bool:
    """Whether a node would look for this file elsewhere than in its copy of the project."""
    return (os.path.isabs(text) or os.path.normpath(text).startswith(os.pardir)) and os.path.isfile(text)
