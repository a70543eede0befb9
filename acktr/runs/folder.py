"""The run folder: its lock, settings, checkpoints and summary."""

import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import itertools
import json
import math
import re
import shutil
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from acktr.config.files import FORMAT_KEY, FORMAT_VERSION, read_config
from acktr.config.settings import ADJUSTABLE
from acktr.errors import InputError, RunWarning
from acktr.runs import archive
from acktr.runs.snapshot import Snapshot
from acktr.runtime.files import abandoned, replacing

CONFIG, BEST = "config.toml", "best.zip"
_LOGS = ("progress.csv", "monitor.csv")
_RUN_FILES = (CONFIG, BEST, *_LOGS, "summary.json")
_CHECKPOINTS = f"step-{'[0-9]' * 12}.zip"
_PACKAGES = ("acktr", "tensorflow", "numpy", "gymnasium", "envpool", "mujoco", "ale-py")


def fresh_path(env: str) -> Path:
    stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', env)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for suffix in itertools.chain([""], map("-{}".format, itertools.count(2))):
        path = Path("runs", stem + suffix)
        # Making it settles a race between runs that start together.
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.path / "checkpoints").glob(_CHECKPOINTS))

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step-{steps:012d}.zip"

    def require_unused(self) -> None:
        self.require_idle()
        if self.checkpoints() or any((self.path / name).exists() for name in _RUN_FILES):
            remedy = "Continue it with --resume, or choose" if self.checkpoints() else "Choose"
            raise InputError(f"{self.path} already holds a run. {remedy} another folder.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")
        if (lock := self.path / ".lock").is_file() and lock.stat().st_size:  # locking would empty it
            raise InputError(f"{lock} belongs to another program. Choose another folder.")

    def require_idle(self) -> None:
        if self.checkpoints():
            with self.locked():
                pass

    @contextlib.contextmanager
    def claimed(self, home: "Home | None") -> Iterator[None]:
        """Holds the folder for a new run, or for the one that an agent last saw here."""
        with self.locked():
            damaged = self.damaged_since(home)
            if home and (reached := self._steps_reached()) > home.steps:
                for name in _LOGS:  # they are about to be cut back
                    if (self.path / name).exists():
                        shutil.copy(self.path / name, self.spare_path(f"{name}.until-{reached}"))
            for path in damaged:
                path.replace(path.with_suffix(".damaged"))
            for partial, name in (abandoned(self.path) | abandoned(self.path / "checkpoints")).items():
                if name in _RUN_FILES or fnmatch.fnmatch(name, _CHECKPOINTS):
                    partial.unlink()
            yield

    def damaged_since(self, home: "Home | None") -> list[Path]:
        """The checkpoints after the one that an agent last saw. A whole one is another's, and is refused."""
        later = list(
            itertools.takewhile(lambda p: not (home and home.is_at(p)), reversed(self.checkpoints()))
        )
        for path in later:
            with contextlib.suppress(archive.DamagedFile):
                Snapshot.read(path)
                raise InputError(
                    f"{self.path} has been trained further meanwhile, or holds another run now. "
                    "Load it again, or choose another folder."
                )
        return later

    def newest(self) -> Snapshot:
        """The latest checkpoint that is whole."""
        problems: list[str] = []
        for path in reversed(self.checkpoints()):
            try:
                snapshot = Snapshot.read(path)
            except archive.DamagedFile as failure:
                problems.append(str(failure))
                continue
            if not problems and (reached := self._steps_reached()) > snapshot.progress.steps:
                problems.append(f"The run's last checkpoint, {self.checkpoint_path(reached)}, is missing.")
            for problem in problems:
                warnings.warn(f"{problem} Falling back to {path.name}.", RunWarning, stacklevel=2)
            return snapshot
        if problems:
            raise archive.DamagedFile(problems[0])
        raise InputError(f"{self.path} holds no checkpoint. Give a run folder or a saved agent.")

    def edits(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """The values of config.toml that differ from these."""
        found = read_config(self.path / CONFIG) if (self.path / CONFIG).exists() else {}
        return {name: value for name, value in found.items() if _text(value) != _text(written.get(name))}

    def spare_path(self, name: str) -> Path:
        """Of that name, or with a number if it is taken."""
        names = itertools.chain(
            [name], (f"{Path(name).stem}-{n}{Path(name).suffix}" for n in itertools.count(2))
        )
        return next(self.path / name for name in names if not (self.path / name).exists())

    def _steps_reached(self) -> int:
        """By the last checkpoint that was written. The summary is written after each."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return int(json.loads((self.path / "summary.json").read_bytes())["steps"])
        return 0

    def resumes(self) -> list[int]:
        """The steps at which the run was opened again and went on."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return [*map(int, json.loads((self.path / "summary.json").read_bytes())["resumed_at"])]
        return []

    def write_checkpoint(self, snapshot: Snapshot) -> None:
        snapshot.write(self.checkpoint_path(snapshot.progress.steps))
        self.drop_old_checkpoints(snapshot.settings.keep_checkpoints)

    def drop_old_checkpoints(self, keep: int) -> None:
        for old in self.checkpoints()[:-keep]:
            old.unlink()

    def write_config(self, snapshot: Snapshot) -> None:
        self._write(CONFIG, tomli_w.dumps({FORMAT_KEY: FORMAT_VERSION} | snapshot.as_config()))

    def write_summary(self, figures: Mapping[str, Any]) -> None:
        known = {key: None if isinstance(v, float) and math.isnan(v) else v for key, v in figures.items()}
        self._write("summary.json", json.dumps({**known, "versions": versions()}, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as file:
            file.write(text.encode())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system lets go of it when its process ends, however that comes."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()


@dataclasses.dataclass
class Home:
    """The run folder that an agent was loaded from or has written to, as the agent last saw it."""

    folder: RunFolder
    steps: int = 0
    written: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # as in its config.toml
    is_reopened: bool = False  # it was loaded from there, and has not trained since
    _fingerprint: tuple[int, ...] = ()

    def note(self, snapshot: Snapshot) -> None:
        """That this is the folder's newest checkpoint."""
        self.steps, self.written = snapshot.progress.steps, snapshot.as_config()
        self._fingerprint = archive.fingerprint(self.folder.checkpoint_path(self.steps))

    def is_at(self, checkpoint: Path) -> bool:
        with contextlib.suppress(InputError):
            return archive.fingerprint(checkpoint) == self._fingerprint
        return False

    def follow_edits(self, further: Collection[str]) -> dict[str, Any]:
        """Those edits of config.toml that a resumed run may follow. Training refuses any other."""
        with contextlib.suppress(InputError):  # a broken file must not keep the agent from acting
            edits = self.folder.edits(self.written)
            followed = {name: edits[name] for name in edits if name in ADJUSTABLE or name in further}
            self.written = {**self.written, **followed}
            return followed
        return {}

    def require_unchanged(self, now: Snapshot) -> None:
        """Another's checkpoint would be overwritten, and so would an edit that the agent does not follow."""
        self.folder.damaged_since(self)
        wanted, path = now.as_config(), self.folder.path
        for name, value in self.folder.edits(self.written).items():
            if value != wanted.get(name):
                remedy = "Load the run again." if name in ADJUSTABLE else remedy_for(name)
                raise InputError(
                    f"The run in {path} has {name} {wanted.get(name)}, not {value} as in its {CONFIG}. "
                    + remedy
                )


def _text(value: Any) -> str:
    """For comparing: NaN equals itself here."""
    return json.dumps(value, sort_keys=True)


def remedy_for(setting: str) -> str:
    """How to change a setting that a resumed run keeps."""
    return {
        "env": "To go on with another environment, use --env.",
        "network": "To replace a network function, use --network.",
    }.get(setting, "To change that, start a new run with: acktr train ENV --init-from RUN")


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
