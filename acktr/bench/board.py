"""A suite's progress: a bar on a terminal, and plain lines anywhere else."""

import datetime
import threading
import time
from collections.abc import Sequence
from typing import Self

from acktr.bench.plan import Run
from acktr.runs.display import progress_bar
from acktr.runtime.output import say

_SECONDS_BETWEEN_LINES = 30


class Board:
    """Any thread may report to it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._left = {run.name: run.steps for run in runs}
        self._count, self._total = len(runs), sum(self._left.values())
        self._started: set[str] = set()
        self._trained, self._lock, self._bar = 0, threading.Lock(), progress_bar()
        self._task = self._bar.add_task("starting", total=self._total)
        self._opened = self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, run: Run, steps: int) -> None:
        """A run's first report is of the steps that it is resumed from."""
        with self._lock:
            left = max(run.steps - steps, 0)
            self._trained += self._left[run.name] - left if run.name in self._started else 0
            self._left[run.name] = left
            self._started.add(run.name)
            self._show()

    def finish(self, run: Run, failure: str | None) -> None:
        with self._lock:
            unreported = self._left.pop(run.name)
            self._trained += 0 if failure else unreported
            say(f"Failed: {run.name}. {failure}" if failure else f"Done: {run.name}")
            self._show()

    def _show(self) -> None:
        now, left = time.monotonic(), sum(self._left.values())
        seconds = round(left * (now - self._opened) / self._trained) if self._trained else None
        line = (
            f"{self._count - len(self._left)} of {self._count} runs  "
            f"{1 - left / self._total:.0%} of the steps  "
            f"left {'-' if seconds is None else datetime.timedelta(seconds=seconds)}"
        )
        self._bar.update(self._task, completed=self._total - left, description=line)
        if self._bar.disable and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(line)
