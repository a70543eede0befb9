"""A run's progress: a bar on a terminal or in a notebook, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import html
import math
import sys
import textwrap
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TextIO, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.progress_bar import ProgressBar
from rich.table import Column
from rich.text import Text

from acktr.runs.metrics import EVALUATED, SUCCESS_RATE, Metrics
from acktr.runtime.output import show_number, write

if TYPE_CHECKING:
    from acktr.common.episodes import Episode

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


def _console() -> Console:
    return Console(file=cast(TextIO, _ProgressOutput()))


def progress_bar() -> Progress:
    """A bar with a line of text after it. It is disabled unless the output is a terminal."""
    console = _console()
    return Progress(
        BarColumn(bar_width=None),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        console=console,
        refresh_per_second=2,
        expand=True,
        disable=not console.is_terminal,
    )


class _Lines:
    """For a file or a pipe: a line now and then, and the last."""

    def __init__(self) -> None:
        self._last_time, self._unprinted = -math.inf, ""

    def show(self, share: float, text: str) -> None:
        self._unprinted = text
        if time.monotonic() - self._last_time >= _SECONDS_BETWEEN_LINES:
            self.close()

    def close(self) -> None:
        if self._unprinted:
            _ProgressOutput().write(f"{self._unprinted}\n")
        self._last_time, self._unprinted = time.monotonic(), ""


class _Terminal:
    """The text goes under the bar, where it can take as many lines as it needs."""

    def __init__(self, console: Console) -> None:
        self._live = Live("starting", console=console, refresh_per_second=2)
        self._live.start(refresh=True)

    def show(self, share: float, text: str) -> None:
        figures = (figure.replace(" ", "\N{NO-BREAK SPACE}") for figure in text.split("  "))
        lines = textwrap.fill("  ".join(figures), self._live.console.width, break_on_hyphens=False)
        self._live.update(Group(ProgressBar(total=1, completed=share), Text(), Text(lines)))

    def close(self) -> None:
        self._live.stop()


class _Notebook:
    """One output that is replaced. It needs no widgets, and a saved notebook keeps its last state."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._output, self._last_time = DisplayHandle(), -math.inf
        self._latest: dict[str, str] = {}

    def show(self, share: float, text: str) -> None:
        is_first, bar = not self._latest, f'<progress value="{share:.4f}" style="width: 100%"></progress>'
        words = f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        self._latest = {"text/html": bar + words, "text/plain": text}
        if time.monotonic() - self._last_time >= 0.5:
            self._last_time = time.monotonic()
            (self._output.display if is_first else self._output.update)(self._latest, raw=True)

    def close(self) -> None:
        if self._latest:
            self._output.update(self._latest, raw=True)


class Display:
    def __init__(self, total_steps: int) -> None:
        self._total = total_steps
        self._recent: deque[Metrics] = deque(maxlen=_RATE_WINDOW)
        self._evaluation: Metrics | None = None  # the latest update that had one

    def __enter__(self) -> Self:
        console = _console()
        self._view = (
            _Notebook() if console.is_jupyter else _Terminal(console) if console.is_terminal else _Lines()
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._view.close()

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        self._recent.append(metrics)
        if not math.isnan(metrics.eval_return):
            self._evaluation = metrics
        self._view.show(min(metrics.total_timesteps / self._total, 1), self._line(metrics))

    def _line(self, now: Metrics) -> str:
        first, rate, left = self._recent[0], "-", "-"
        if now.total_timesteps > first.total_timesteps:
            per_second = (now.total_timesteps - first.total_timesteps) / (now.time - first.time)
            seconds = max(self._total - now.total_timesteps, 0) / per_second
            rate, left = f"{per_second:,.0f}", str(datetime.timedelta(seconds=round(seconds)))
        figures = [f"step {now.total_timesteps:,}", f"return {_shown(now.eprewmean)}"]
        for name, value in now.info.items():
            if not name.startswith(EVALUATED):
                figures.append(f"success {value:.0%}" if name == SUCCESS_RATE else f"{name} {_shown(value)}")
        if self._evaluation:
            success = self._evaluation.info.get(EVALUATED + SUCCESS_RATE)
            share = "" if success is None else f" ({success:.0%})"
            figures.append(f"eval {_shown(self._evaluation.eval_return)}{share}")
        figures += [
            f"{rate} steps/s",
            "KL -" if math.isnan(now.kl) else f"KL {now.kl:.2g}",
            f"entropy {now.policy_entropy:.3g}",
            f"left {left}",
        ]
        return "  ".join(figures)


def _shown(value: float) -> str:
    return "-" if math.isnan(value) else show_number(value)
