"""Scores a policy on fresh episodes."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from acktr.common.episodes import Episode, GameTracker
from acktr.common.infos import SUCCESS, mean_figures
from acktr.common.observations import Observations
from acktr.common.randomness import GlobalRandomness
from acktr.common.vector import Environments, checked_step, require_in_space
from acktr.errors import RunWarning

DEFAULT_MAX_STEPS = 30_000  # where the environment states no time limit; a whole Atari game fits
# (observations, masks, the rows whose episodes have just begun, or None for all) → actions
Act = Callable[[np.ndarray, np.ndarray | None, np.ndarray | None], np.ndarray]


class Scores(list[float]):
    """The returns of some episodes. `info` has the means of their `info_keys`, and of `is_success`."""

    def __init__(self, episodes: Sequence[Episode] = ()) -> None:
        super().__init__(episode.score for episode in episodes)
        self.lengths = [episode.length for episode in episodes]
        self.info = mean_figures([episode.figures for episode in episodes])

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self)

    @property
    def success_rate(self) -> float:
        """NaN unless the environment reports `is_success`."""
        return self.info.get(SUCCESS, math.nan)


def play_episodes(
    start: Callable[[], Environments], act: Act, count: int, max_steps: int, space: Observations | None = None
) -> Scores:
    """Raw returns. Each environment's share is fixed beforehand, so that short episodes are not favoured."""
    episodes: list[Episode] = []
    capped = 0
    while len(episodes) < count:  # an environment whose episode is cut off leaves its share to new ones
        with GlobalRandomness().in_force(), contextlib.closing(start()) as environments:
            games = environments.count // environments.seats
            owed = np.bincount(np.arange(count - len(episodes)) % games, minlength=games)
            tracker = GameTracker(environments.count, environments.seats)
            observations, starts = environments.reset(), None
            while owed.any():
                step = checked_step(environments.step(act(observations, environments.masks, starts)))
                if space:
                    require_in_space(space, observations, step.idle)
                observations, starts = step.observations, step.starts
                for episode in tracker.record(step, max_steps):
                    index = episode.environment
                    if owed[index]:
                        episodes.append(episode)
                        cut_off = not starts[tracker.rows(index)].all()
                        owed[index], capped = 0 if cut_off else owed[index] - 1, capped + cut_off
    if capped:
        warnings.warn(
            f"{capped} of {count} episodes were cut off at {max_steps:,} steps.", RunWarning, stacklevel=3
        )
    return Scores(episodes)


def confidence_interval(returns: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. One episode has none."""
    from scipy.special import stdtrit

    if len(returns) < 2:
        return None
    half = stdtrit(len(returns) - 1, 0.975) * np.std(returns, ddof=1) / np.sqrt(len(returns))
    return float(np.mean(returns) - half), float(np.mean(returns) + half)
