"""A run's logs: progress.csv and monitor.csv, and with them TensorBoard's events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from acktr.common.episodes import Episode
from acktr.common.infos import is_number
from acktr.runs import continuation
from acktr.runs.events import EventLog
from acktr.runs.metrics import MONITOR_COLUMNS, Metrics, Progress, column_of
from acktr.runs.tables import spelling


class Logs:
    """Continues from `progress`. Anything logged after it is of updates that were lost, and is dropped."""

    def __init__(self, folder: Path, env: str | None, progress: Progress, interval: int) -> None:
        self._interval = interval
        self._unwritten: Metrics | None = None
        # The space after the # is baselines'. It tells this file from one that counts Atari's frames.
        about = "# " + json.dumps({"t_start": time.time(), "env_id": env})
        rows, episodes = folder / "progress.csv", folder / "monitor.csv"
        further = continuation.prepare(rows, Metrics._fields, "total_timesteps", progress.steps)
        of_episodes = continuation.prepare(episodes, MONITOR_COLUMNS, "t", round(progress.seconds, 6), about)
        with contextlib.ExitStack() as stack:
            self._progress = stack.enter_context(contextlib.closing(_CsvLog(rows, further)))
            self._monitor = stack.enter_context(contextlib.closing(_CsvLog(episodes, of_episodes)))
            self._events = stack.enter_context(contextlib.closing(EventLog(folder)))
            self._events.begin(progress.steps)
            self._files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            self._write_row()

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            figures = {column_of(key): repr(x) for key, x in episode.figures.items() if is_number(x)}
            self._monitor.add([repr(episode.score), str(episode.length), f"{metrics.time:.6f}"], figures)
        self._monitor.file.flush()
        self._unwritten = metrics
        if (
            metrics.nupdates == 1
            or metrics.nupdates % self._interval == 0
            or not math.isnan(metrics.eval_return)
        ):
            self._write_row()

    def sync(self) -> None:
        """Before a checkpoint, so that after a power cut the logs are not behind it."""
        for log in (self._progress, self._monitor):
            os.fsync(log.file.fileno())

    def _write_row(self) -> None:
        metrics, self._unwritten = self._unwritten, None
        if metrics is None:
            return
        named = metrics._asdict()
        cells = {
            k: str(v) if isinstance(v, int) else f"{v:.6f}" if k == "time" else f"{v:.7g}"
            for k, v in named.items()
        }
        self._progress.add([cells.pop(name) for name in Metrics._fields], cells)
        self._progress.file.flush()
        self._events.add(named.pop("total_timesteps"), named)


class _CsvLog:
    """After its fixed columns come further ones: the user's own, and any that a row has brought with it."""

    def __init__(self, path: Path, further: Sequence[str]) -> None:
        self._path, self.file = path, path.open("a", newline="")
        self._further = [spelling(heading) for heading in further]
        self._ours: set[str] = set()  # a row without one of these has nan, and leaves the user's empty

    def add(self, fixed: Sequence[str], named: Mapping[str, str]) -> None:
        if new := [name for name in named if spelling(name) not in self._further]:
            self.file.close()
            try:
                continuation.add_columns(self._path, new)
                self._further += map(spelling, new)
            finally:
                self.file = self._path.open("a", newline="")
        cells = dict.fromkeys(self._ours, "nan") | {spelling(name): cell for name, cell in named.items()}
        self._ours.update(cells)
        self.file.write(",".join([*fixed, *(cells.get(name, "") for name in self._further)]) + "\n")

    def close(self) -> None:
        self.file.close()
