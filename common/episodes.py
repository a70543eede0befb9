"""Raw scores of whole episodes."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from acktr.common.infos import Figures, is_number, mean_figures
from acktr.common.vector import Step


class Episode(NamedTuple):
    score: float
    length: int
    environment: int
    figures: Mapping[str, float | str] = {}  # the last that its `info` gave


class EpisodeTracker:
    def __init__(self, count: int) -> None:
        self._scores, self._lengths = np.zeros(count), np.zeros(count, int)
        self._figures: dict[int, Figures] = {}
        self._monitored = False

    def record(self, step: Step, max_steps: int | None = None) -> list[Episode]:
        """Adds a step. Returns the episodes that it ended, or took to `max_steps`. A lost life ends none."""
        for index, figures in step.figures.items():
            kept = self._figures.setdefault(index, {})
            kept |= {key: new for key, new in figures.items() if is_number(new) or key not in kept}
        self._monitored |= bool(step.reported)
        if self._monitored:  # it sits inside the wrappers that scale rewards and split games
            return [self._episode(index, *totals) for index, totals in (step.reported or {}).items()]
        self._scores += step.rewards
        self._lengths += np.logical_not(step.idle)
        over = step.terminated | step.truncated
        [ended] = (over if max_steps is None else over | (self._lengths >= max_steps)).nonzero()
        if not ended.size:
            return []
        episodes = [self._episode(i, float(self._scores[i]), int(self._lengths[i])) for i in ended.tolist()]
        self.forget(ended)
        return episodes

    def forget(self, which: np.ndarray) -> None:
        """Drops the episodes in progress there."""
        self._scores[which] = self._lengths[which] = 0
        for index in np.arange(len(self._scores))[which].tolist():
            self._figures.pop(index, None)

    def is_running(self, rows: slice) -> bool:
        return not self._monitored and bool(self._lengths[rows].any())

    def _episode(self, index: int, score: float, length: int) -> Episode:
        return Episode(score, length, index, self._figures.pop(index, {}))


class GameTracker:
    """Where several agents share an environment, their episodes together are one, with their mean score."""

    def __init__(self, count: int, seats: int) -> None:
        self._agents, self._seats = EpisodeTracker(count), seats
        self._finished: dict[int, list[Episode]] = {}  # by game

    def record(self, step: Step, max_steps: int) -> list[Episode]:
        episodes = self._agents.record(step, max_steps)
        if self._seats == 1:
            return episodes
        for episode in episodes:
            self._finished.setdefault(episode.environment // self._seats, []).append(episode)
        over = [game for game in self._finished if not self._agents.is_running(self.rows(game))]
        return [self._together(game, self._finished.pop(game)) for game in over]

    def rows(self, game: int) -> slice:
        return slice(game * self._seats, (game + 1) * self._seats)

    def _together(self, game: int, episodes: list[Episode]) -> Episode:
        score, length = statistics.fmean(e.score for e in episodes), max(e.length for e in episodes)
        return Episode(
            score, length, game, {**episodes[0].figures, **mean_figures([e.figures for e in episodes])}
        )


def ages_after(before: np.ndarray, ended: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The length of each episode after each step, [T, environments], from those `before` the first."""
    steps = before + np.cumsum(valid, axis=0)
    at_last_end = np.maximum.accumulate(np.where(ended, steps, 0), axis=0)
    steps[1:] -= at_last_end[:-1]
    return steps
