"""What a run prints. Its progress is a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from acktr.runtime.output import write

if TYPE_CHECKING:
    from acktr.common.episodes import Episode
    from acktr.runs.metrics import Metrics

_SECONDS_BETWEEN_LINES = 10
_RATE_WINDOW = 200  # updates; a recent rate leaves out the time that the first one takes to compile


class _ProgressOutput:
    """Standard output, whose failures are ignored: no run should stop for the sake of its display."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            write(self._stream, text)

    def flush(self) -> None:
        """`write` has done it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def progress_bar() -> Progress:
    """A bar with a line of text after it. It is disabled unless the output is a terminal."""
    console = Console(file=cast(TextIO, _ProgressOutput()))
    return Progress(
        BarColumn(bar_width=None),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        console=console,
        refresh_per_second=2,
        expand=True,
        disable=not console.is_terminal,
    )


class Display:
    def __init__(self, total_steps: int) -> None:
        self._total = total_steps
        self._recent: deque[Metrics] = deque(maxlen=_RATE_WINDOW)
        self._last_line, self._unprinted = -math.inf, ""
        self._evaluation = math.nan  # the latest
        self._bar = progress_bar()
        self._task = self._bar.add_task("starting", total=total_steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.disable:
            self._print()
        else:
            self._bar.stop()

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        self._recent.append(metrics)
        if not math.isnan(metrics.eval_return):
            self._evaluation = metrics.eval_return
        self._unprinted = self._line(metrics)
        if not self._bar.disable:
            self._bar.update(self._task, completed=metrics.total_timesteps, description=self._unprinted)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._print()

    def _print(self) -> None:
        if self._unprinted:
            _ProgressOutput().write(f"{self._unprinted}\n")
        self._last_line, self._unprinted = time.monotonic(), ""

    def _line(self, now: Metrics) -> str:
        score = "-" if math.isnan(now.eprewmean) else f"{now.eprewmean:,.1f}"
        first, rate, left = self._recent[0], "-", "-"
        if now.total_timesteps > first.total_timesteps:
            per_second = (now.total_timesteps - first.total_timesteps) / (now.time - first.time)
            seconds = max(self._total - now.total_timesteps, 0) / per_second
            rate, left = f"{per_second:,.0f}", str(datetime.timedelta(seconds=round(seconds)))
        if not math.isnan(self._evaluation):
            score += f"  eval {self._evaluation:,.1f}"
        return f"step {now.total_timesteps:,}  return {score}  {rate} steps/s  KL {now.kl:.2g}  left {left}"
