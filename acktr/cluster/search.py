"""Follows a run's mentions from file to file through the user's project, and so finds what the run needs."""

import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import all_suffixes
from pathlib import Path

from acktr.cluster import mentions
from acktr.cluster.mentions import HOLE, Mentions
from acktr.cluster.privacy import Privacy
from acktr.errors import InputError
from acktr.runs.folder import RunFolder

MAX_UPLOAD_BYTES = 500 * 2**20  # Ray takes 512 MiB, with its packing
_MODEL_SUFFIXES = {
    *(".xml", ".mjcf", ".urdf", ".xacro", ".sdf", ".dae", ".gltf", ".obj", ".mtl"),
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"),
}
_MODEL_BYTES = 2**22  # of each file that is searched for names; the rest of a large one is numbers


class Search:
    """`module_folders` are those of the project that Python imports from."""

    def __init__(self, project: Path, module_folders: Sequence[Path]) -> None:
        self._project, self._module_folders = project, module_folders
        self.files: set[Path] = set()
        self.withheld: dict[Path, str] = {}  # with the reason
        self._privacy, self._bytes = Privacy(project), 0
        self._mentions: list[tuple[Mentions, Sequence[Path]]] = []  # with the folders that paths start from

    def follow(self, mentioned: Mentions) -> None:
        """Until no more is found, as one file may name the folder or the level for another's paths."""
        self._mentions.append((mentioned, [self._project]))
        known = -1
        while known < len(self._mentions):
            known = len(self._mentions)
            for module in {module for found, _ in self._mentions for module in found.modules}:
                for file in self._files_of_module(module):
                    self.consider(file, is_module=True)
            for file in [*self._named_paths(), *self._assets()]:
                self.consider(file)

    def add(self, file: Path) -> None:
        """Whatever it is or holds."""
        if file in self.files:
            return
        self.files.add(file)
        self._bytes += file.stat().st_size
        if self._bytes > MAX_UPLOAD_BYTES:
            largest = max(self.files, key=lambda path: path.stat().st_size).relative_to(self._project)
            raise InputError(
                f"The run names over {MAX_UPLOAD_BYTES // 2**20} MiB of files, such as {largest}, "
                "which is more than Ray can send. List what the nodes do not need in .rayignore."
            )
        if found := self._read(file):
            folders = [folder for folder in file.parents if folder.is_relative_to(self._project)]
            self._mentions.append((found, folders))

    def files_at(self, path: Path) -> Iterator[Path]:
        """That file, or those of that folder. Never the whole project, or anything outside it."""
        path = Path(os.path.normpath(path))
        if self._project not in path.parents:
            return
        if os.path.isfile(path):
            yield path
        if not os.path.isdir(path):
            return
        visited = {self._project.resolve(), *self._project.resolve().parents}  # where links may lead back to
        for top, folders, names in os.walk(path, followlinks=True):
            folder = Path(top)
            if folder.resolve() in visited or _is_generated(folder):
                folders.clear()
                continue
            visited.add(folder.resolve())
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (folder / name for name in names if (folder / name).is_file())

    def consider(self, file: Path, is_module: bool = False) -> None:
        """Adds it, unless it must stay here."""
        if file in self.files or (file in self.withheld and not is_module):
            return
        if reason := self._privacy.reason_to_withhold(file, is_module):
            self.withheld[file] = reason
        else:
            self.withheld.pop(file, None)
            self.add(file)

    def _read(self, file: Path) -> Mentions | None:
        if file.suffix == ".py":
            root = max((f for f in self._module_folders if f in file.parents), key=lambda f: len(f.parts))
            try:
                return mentions.in_source(file.read_bytes(), ".".join(file.parent.relative_to(root).parts))
            except (SyntaxError, ValueError, RecursionError):  # then the run cannot import it either
                return None
        if file.suffix.lower() not in _MODEL_SUFFIXES:
            return None
        found = Mentions()
        with file.open("rb") as content:
            found.add_model(content.read(_MODEL_BYTES).decode(errors="replace"))
        return found

    def _files_of_module(self, module: str) -> Iterator[Path]:
        """With its packages, and the modules of theirs that have been imported, by whatever means."""
        top = module.partition(".")[0]
        if top in ("", "__main__", "acktr") or HOLE in top or top in sys.stdlib_module_names:
            return
        for root in self._module_folders:
            if not any(os.path.exists(root / f"{top}{suffix}") for suffix in ("", *all_suffixes())):
                continue
            for name in {module, *(loaded for loaded in list(sys.modules) if loaded.startswith(f"{top}."))}:
                parts = name.replace(HOLE, "*").split(".")
                for stem in ("/".join(parts[: depth + 1]) for depth in range(len(parts))):
                    for ending in ("/__init__.py", *all_suffixes()):
                        if not stem.endswith("*") or HOLE in name:  # `from package import *` names no more
                            yield from self._matches(root, stem + ending)

    def _named_paths(self) -> Iterator[Path]:
        words = {text for found, _ in self._mentions for text in found.paths if HOLE not in text}
        for found, folders in self._mentions:
            for text in found.paths:
                # What comes first is often a folder that is worked out, as from `__file__`.
                relative = re.sub(f"^({HOLE}+/)+", "", text)
                for folder in folders:
                    for path in self._candidates(folder, relative, words):
                        yield from self.files_at(path)

    def _candidates(self, folder: Path, text: str, words: set[str]) -> Iterator[Path]:
        """A pattern takes what it matches in a folder that it names. Else it might take anything."""
        if os.path.isabs(text) or not text.strip(f"{HOLE}/"):
            return
        text = os.path.normpath(text)
        if HOLE not in text:
            yield folder / text
        first = next((part for part in Path(text).parts if part != ".."), "")
        pattern = re.sub(f"{HOLE}+", "*", text)
        if not re.search(r"[*?]", pattern):
            return
        if not re.search(f"[*?{HOLE}]", first):
            yield from self._matches(folder, pattern)
        elif not re.search(r"[*?]", text):  # the holes must be numbers, or texts that the run has
            form = re.compile("(.*)".join(map(re.escape, re.split(f"{HOLE}+", text))))
            for path in self._matches(folder, pattern):
                filled = form.fullmatch(os.path.relpath(path, folder))
                if filled and all(hole.isdecimal() or hole in words for hole in filled.groups()):
                    yield path

    def _assets(self) -> Iterator[Path]:
        """An included part of a model finds its meshes by the main file's place and `meshdir`."""
        models = [(found, folders[0]) for found, folders in self._mentions if found.assets]
        places = {self._project, *(folder for _, folder in models)}
        places |= {folder / name for found, folder in models for name in found.asset_folders}
        for name in {name for found, _ in models for name in found.assets}:
            scheme, _, path = name.rpartition("://")
            # A URDF file has package://robot/meshes/arm.stl, of which only the end may be ours.
            parts = path.split("/")
            endings = ["/".join(parts[start:]) for start in range(len(parts))] if scheme else [path]
            for place in places:
                for ending in endings:
                    if not os.path.isabs(ending) and os.path.isfile(place / ending):
                        yield from self.files_at(place / ending)

    @staticmethod
    def _matches(folder: Path, pattern: str) -> list[Path]:
        return [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]


def _is_generated(folder: Path) -> bool:
    """Byte code, a virtual environment or a run."""
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return folder.name == "__pycache__" or is_environment or bool(RunFolder(folder).checkpoints())
