"""A run's logs: progress.csv, monitor.csv and TensorBoard's events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TextIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from acktr.common.episodes import Episode
from acktr.runs.metrics import Metrics, Progress


class Logs:
    """Continues from `progress`. Anything logged after it is of updates that were lost, and is dropped."""

    def __init__(self, folder: Path, env: str | None, progress: Progress, interval: int) -> None:
        self._interval = interval
        self._unwritten: Metrics | None = None
        about = json.dumps({"t_start": time.time(), "env_id": env})
        with contextlib.ExitStack() as stack:
            steps = Metrics._fields.index("total_timesteps")
            self._progress = stack.enter_context(
                _continued(folder / "progress.csv", [",".join(Metrics._fields)], steps, progress.steps)
            )
            self._monitor = stack.enter_context(
                _continued(folder / "monitor.csv", [f"#{about}", "r,l,t"], 2, round(progress.seconds, 6))
            )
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
        self._monitor.writelines(f"{e.score!r},{e.length},{metrics.time:.6f}\n" for e in episodes)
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
        self._progress.write(",".join(cells) + "\n")
        self._progress.flush()
        step = named.pop("total_timesteps")
        values = [
            {"tag": name, "simple_value": value} for name, value in named.items() if not math.isnan(value)
        ]
        self._event(step=step, summary={"value": values})

    def _event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def _continued(path: Path, header: Sequence[str], column: int, last: float) -> TextIO:
    """The file, open after its last whole row whose `column` is at most `last`."""
    kept = 0
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                break
            with contextlib.suppress(ValueError, IndexError):  # a line that the user added stays
                if number > len(header) and float(line.split(b",")[column]) > last:
                    break
            kept = kept + len(line) if number != len(header) - 1 or file.peek(1) else 0
        file.truncate(kept)
        if not kept:
            file.write("".join(f"{line}\n" for line in header).encode())
    return path.open("a", newline="")
