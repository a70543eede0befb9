"""Shares the time out among the phases of training."""

import time
from collections.abc import Mapping

PHASES = {
    "start-up": "starting the environments, tracing, and the first update",
    "environments": "stepping them",
    "acting": "choosing actions",
    "statistics": "the curvature factors",
    "decomposition": "their eigenbases, where those are not computed in the background",
    "gradient": "the forward and backward pass",
    "step": "whitening, the trust region and the measured KL",
    "waiting": "for a separate critic's fit, a background decomposition, or the other workers",
    "other": "advantages, logs, checkpoints, evaluations and callbacks",
}


class Stopwatch:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.restart()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def warmed_up(self) -> None:
        """The first call moves all the time so far to the start-up."""
        if not self.seconds["start-up"]:
            self.seconds = dict.fromkeys(PHASES, 0.0) | {"start-up": sum(self.seconds.values())}

    def set_aside(self, phase: str, seconds: float) -> None:
        """That much of the lap under way goes to `phase` instead."""
        self.seconds[phase] += seconds
        self._last += seconds

    def lap(self, phase: str, parts: Mapping[str, float] | None = None) -> None:
        """The time since the last lap goes to `phase`, but for the `parts` that were timed within it."""
        before, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - before
        for part, seconds in parts.items() if parts else ():
            self.seconds[part] += seconds
            self.seconds[phase] -= seconds
