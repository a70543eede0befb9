"""A run's logs: progress.csv, monitor.csv and TensorBoard's events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from acktr.common.episodes import Episode
from acktr.runs import continuation
from acktr.runs.metrics import Metrics, Progress


class Logs:
    """Continues from `progress`. Anything logged after it is of updates that were lost, and is dropped."""

    def __init__(self, folder: Path, env: str | None, progress: Progress, interval: int) -> None:
        self._interval = interval
        self._unwritten: Metrics | None = None
        about = json.dumps({"t_start": time.time(), "env_id": env})
        rows, episodes = folder / "progress.csv", folder / "monitor.csv"
        # The columns that the user has added stay empty in new rows.
        added = continuation.prepare(rows, Metrics._fields, "total_timesteps", progress.steps)
        self._row_end = "," * added + "\n"
        # The space after the # is baselines'. It tells this file from one that counts Atari's frames.
        added = continuation.prepare(episodes, ("r", "l", "t"), "t", round(progress.seconds, 6), f"# {about}")
        self._episode_end = "," * added + "\n"
        with contextlib.ExitStack() as stack:
            self._progress = stack.enter_context(rows.open("a", newline=""))
            self._monitor = stack.enter_context(episodes.open("a", newline=""))
            events = folder / f"events.out.tfevents.{time.time_ns()}.acktr"
            self._events = RecordWriter(stack.enter_context(events.open("wb")))
            self._event(file_version="brain.Event:2")
            # TensorBoard drops the earlier files' events from this step on.
            self._event(step=progress.steps + 1, session_log=SessionLog(status=SessionLog.START))
            self._files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            self._write_row()

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        self._monitor.writelines(
            f"{e.score!r},{e.length},{metrics.time:.6f}{self._episode_end}" for e in episodes
        )
        self._monitor.flush()
        self._unwritten = metrics
        if (
            metrics.nupdates == 1
            or metrics.nupdates % self._interval == 0
            or not math.isnan(metrics.eval_return)
        ):
            self._write_row()

    def sync(self) -> None:
        """Before a checkpoint, so that after a power cut the logs are not behind it."""
        for file in (self._progress, self._monitor):
            os.fsync(file.fileno())

    def _write_row(self) -> None:
        metrics, self._unwritten = self._unwritten, None
        if metrics is None:
            return
        named = metrics._asdict()
        cells = (
            str(v) if isinstance(v, int) else f"{v:.6f}" if k == "time" else f"{v:.7g}"
            for k, v in named.items()
        )
        self._progress.write(",".join(cells) + self._row_end)
        self._progress.flush()
        step = named.pop("total_timesteps")
        values = [
            {"tag": name, "simple_value": value} for name, value in named.items() if not math.isnan(value)
        ]
        self._event(step=step, summary={"value": values})

    def _event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()
