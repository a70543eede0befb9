"""The run folder: its lock, settings, checkpoints and summary."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import math
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from acktr.errors import InputError, RunWarning
from acktr.files import replacing
from acktr.runs import archive
from acktr.runs.snapshot import Snapshot

CONFIG, BEST = "config.toml", "best.zip"
_RUN_FILES = (CONFIG, BEST, "progress.csv", "monitor.csv", "summary.json")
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
        return sorted((self.path / "checkpoints").glob(f"step-{'[0-9]' * 12}.zip"))

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step-{steps:012d}.zip"

    def require_unused(self) -> None:
        self.require_idle()
        if self.checkpoints() or any((self.path / name).exists() for name in _RUN_FILES):
            remedy = "Continue it with --resume, or choose" if self.checkpoints() else "Choose"
            raise InputError(f"{self.path} already holds a run. {remedy} another folder.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")

    def require_idle(self) -> None:
        if self.checkpoints():
            with self.locked():
                pass

    @contextlib.contextmanager
    def claimed(self, steps: int | None) -> Iterator[None]:
        """Holds the folder for a new run, or with `steps` for the run that has got that far."""
        with self.locked():
            later = [
                path for path in self.checkpoints() if steps is None or path > self.checkpoint_path(steps)
            ]
            for path in later:
                with contextlib.suppress(archive.DamagedFile):
                    Snapshot.read(path)
                    raise InputError(f"{self.path} has been trained further meanwhile. Load it again.")
            for path in later:
                path.replace(path.with_suffix(".damaged"))
            for partial in (*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")):
                partial.unlink()
            yield

    def newest(self) -> Snapshot:
        """The latest checkpoint that is whole."""
        failures: list[InputError] = []
        for path in reversed(self.checkpoints()):
            try:
                snapshot = Snapshot.read(path)
            except archive.DamagedFile as failure:
                failures.append(failure)
                continue
            for problem in failures:
                warnings.warn(f"{problem} Falling back to {path.name}.", RunWarning, stacklevel=2)
            return snapshot
        raise (
            failures[0]
            if failures
            else InputError(f"{self.path} holds no checkpoint. Give a run folder or a saved agent.")
        )

    def write_checkpoint(self, snapshot: Snapshot) -> None:
        snapshot.write(self.checkpoint_path(snapshot.progress.steps))
        self.drop_old_checkpoints(snapshot.settings.keep_checkpoints)

    def drop_old_checkpoints(self, keep: int) -> None:
        for old in self.checkpoints()[:-keep]:
            old.unlink()

    def write_config(self, snapshot: Snapshot) -> None:
        named = {"env": snapshot.env} if snapshot.env else {}
        self._write(CONFIG, tomli_w.dumps(named | dataclasses.asdict(snapshot.settings)))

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


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
