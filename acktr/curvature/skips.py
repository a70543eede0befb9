"""Tells the user of steps that were skipped and statistics that were dropped, from eager code or a graph."""

import enum
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from acktr import arrays
from acktr.arrays import Tensor, Variable
from acktr.errors import RunWarning, TrainingError, require_range

DEFAULT_MAX_SKIPS = 10


class Cause(enum.IntEnum):
    """Why a step was skipped."""

    STATISTICS = enum.auto()
    LOSS = enum.auto()
    SETTINGS = enum.auto()
    GRADIENT = enum.auto()
    KL = enum.auto()


_LOOK_AT_INPUTS = "Look for NaN, infinite or huge values in the inputs and the weights"
_LOOK_AT_TARGETS = "Look for NaN or infinite targets, classes outside 0 to k - 1"
_EXPLANATIONS = {
    Cause.STATISTICS: f"the curvature statistics were not finite. {_LOOK_AT_INPUTS}",
    Cause.LOSS: f"the loss or a layer's state was not finite. {_LOOK_AT_TARGETS} and huge inputs",
    Cause.SETTINGS: "learning_rate, max_kl or damping was negative or not finite. Check their schedules",
    Cause.GRADIENT: f"the gradient was not finite. {_LOOK_AT_TARGETS} and a log or root of 0 in the loss",
    Cause.KL: "no length of it kept the measured KL within max_kl. Raise max_kl or damping",
}


class SkipWatch:
    """Warns at the 1st, 2nd, 4th, 8th… time that each thing happens, and raises at `limit` skips in a row.

    With no limit the caller watches for skips, and this adds no op to any graph.
    """

    def __init__(self, limit: int | None) -> None:
        require_range("max_skips", limit, 1)
        self._limit = limit
        self._times: Counter[str] = Counter()
        self._in_a_row, self._last_skip = 0, (0, 0)

    def statistics(self, finite: Variable) -> None:
        def warn() -> None:
            self._warn(f"K-FAC dropped curvature statistics that were not finite. {_LOOK_AT_INPUTS}.")

        if self._limit:
            _call_if(~arrays.of(finite).read(finite), warn, list)

    def step(self, skipped: Tensor, evidence: Callable[[], Sequence[Tensor]]) -> None:
        """`evidence` gives the cause, and the counts of steps taken and skipped."""
        if self._limit:
            _call_if(skipped, self.report, evidence)

    def report(self, cause: int, taken: int, skipped: int) -> None:
        follows_a_skip = self._last_skip == (taken, skipped - 1)
        self._in_a_row = self._in_a_row + 1 if follows_a_skip else 1
        self._last_skip = taken, skipped
        explanation = _EXPLANATIONS[Cause(cause)]
        if self._in_a_row == self._limit:
            self._in_a_row = 0  # for a caller who catches the error and goes on
            raise TrainingError(f"K-FAC skipped {self._limit} steps in a row. At the last, {explanation}.")
        self._warn(f"K-FAC skipped a step, because {explanation}.")

    def _warn(self, message: str) -> None:
        self._times[message] += 1
        if (times := self._times[message]).bit_count() == 1:
            count = f" This has happened {times:,} times." if times > 1 else ""
            warnings.warn(message + count, RunWarning, stacklevel=1)


def _call_if(
    condition: Tensor, function: Callable[..., None], arguments: Callable[[], Sequence[Tensor]]
) -> None:
    """Calls a Python function of integers. A graph calls out only if the condition holds."""
    xp = arrays.of(condition)

    def call(*values: Any) -> None:
        function(*map(int, values))

    def call_on_host() -> None:
        xp.on_host(call, arguments())

    xp.when(condition, call_on_host)
