"""The run folder: settings, logs, checkpoints and the summary."""

import contextlib
import csv
import dataclasses
import importlib.metadata
import itertools
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import tomli_w

from acktr.common.episodes import Episode
from acktr.config import Settings
from acktr.errors import InputError
from acktr.runs.metrics import Metrics

_RUN_FILES = ("config.toml", "progress.csv", "monitor.csv", "summary.json", "checkpoints")
_PACKAGES = ("acktr", "tensorflow", "numpy", "gymnasium", "envpool", "mujoco", "ale-py")


def require_unused(path: Path) -> None:
    if any((path / name).exists() for name in _RUN_FILES):
        raise InputError(f"{path} already holds a run. Choose another folder.")
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, not a folder.")


def fresh_path(env_id: str) -> Path:
    stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', env_id)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for suffix in itertools.chain([""], map("-{}".format, itertools.count(2))):
        path = Path("runs", stem + suffix)
        with contextlib.suppress(
            FileExistsError
        ):  # making it settles a race between runs that start together
            path.mkdir(parents=True)
            break
    return path


def find_agent(path: Path) -> Path:
    """The file itself, or a run folder's newest checkpoint."""
    if not path.is_dir():
        return path
    checkpoints = sorted((path / "checkpoints").glob("step-*.zip"))
    if not checkpoints:
        raise InputError(f"{path} holds no checkpoint. Give a run folder or a saved agent.")
    return checkpoints[-1]


class RunFolder:
    """Claims a folder for one run. Logging may be opened on it several times, and continues."""

    def __init__(self, path: Path, env_id: str | None) -> None:
        require_unused(path)
        self.path, self._env_id = path, env_id
        try:
            path.mkdir(parents=True, exist_ok=True)
            with (path / "progress.csv").open("x", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(Metrics._fields)
        except OSError as error:
            raise InputError(f"Cannot start a run in {path}: {error.strerror}.") from None
        header = json.dumps({"t_start": time.time(), "env_id": env_id})
        (path / "monitor.csv").write_text(f"#{header}\nr,l,t\n")

    def write_config(self, settings: Settings) -> None:
        named = {"env": self._env_id} if self._env_id else {}
        (self.path / "config.toml").write_text(tomli_w.dumps(named | dataclasses.asdict(settings)), "utf-8")

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step-{steps:012d}.zip"

    def write_summary(self, figures: Mapping[str, Any]) -> None:
        known = {key: None if isinstance(v, float) and math.isnan(v) else v for key, v in figures.items()}
        (self.path / "summary.json").write_text(
            json.dumps({**known, "versions": _versions()}, indent=2) + "\n"
        )

    @contextlib.contextmanager
    def logs(self) -> Iterator["_Logs"]:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        with (
            (self.path / "progress.csv").open("a", newline="") as progress,
            (self.path / "monitor.csv").open("a", newline="") as monitor,
            contextlib.closing(EventFileWriter(str(self.path), flush_secs=10)) as events,
        ):
            yield _Logs(progress, monitor, events)


class _Logs:
    def __init__(self, progress: TextIO, monitor: TextIO, events: Any) -> None:
        self._progress, self._monitor, self._events = progress, monitor, events

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._progress.write(",".join(str(v) if isinstance(v, int) else f"{v:.7g}" for v in metrics) + "\n")
        self._monitor.writelines(f"{e.score:.6f},{e.length},{metrics.time:.6f}\n" for e in episodes)
        self._progress.flush()
        self._monitor.flush()
        event = Event(wall_time=time.time(), step=metrics.total_timesteps)
        for name, value in metrics._asdict().items():
            if name != "total_timesteps" and not math.isnan(value):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.add_event(event)


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
