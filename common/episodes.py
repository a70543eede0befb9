"""Raw scores of whole episodes."""

from typing import NamedTuple

import numpy as np

from acktr.common.vector import Step


class Episode(NamedTuple):
    score: float
    length: int
    environment: int


class EpisodeTracker:
    def __init__(self, count: int) -> None:
        self._scores, self._lengths = np.zeros(count), np.zeros(count, int)
        self._monitored = False

    def record(self, step: Step, max_steps: int | None = None) -> list[Episode]:
        """Adds a step. Returns the episodes that it ended, or took to `max_steps`. A lost life ends none."""
        self._monitored |= bool(step.reported)
        if self._monitored:  # it sits inside the wrappers that scale rewards and split games
            return [Episode(score, length, index) for index, (score, length) in (step.reported or {}).items()]
        self._scores += step.rewards
        self._lengths += np.logical_not(step.idle)
        over = step.terminated | step.truncated
        [ended] = (over if max_steps is None else over | (self._lengths >= max_steps)).nonzero()
        if not ended.size:
            return []
        episodes = [Episode(float(self._scores[i]), int(self._lengths[i]), int(i)) for i in ended]
        self.forget(ended)
        return episodes

    def forget(self, which: np.ndarray) -> None:
        """Drops the episodes in progress there."""
        self._scores[which] = self._lengths[which] = 0


def ages_after(before: np.ndarray, ended: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The length of each episode after each step, [T, environments], from those `before` the first."""
    steps = before + np.cumsum(valid, axis=0)
    at_last_end = np.maximum.accumulate(np.where(ended, steps, 0), axis=0)
    steps[1:] -= at_last_end[:-1]
    return steps
