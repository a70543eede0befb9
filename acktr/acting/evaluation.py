"""Scores a policy on fresh episodes."""

import contextlib
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from acktr.common.episodes import EpisodeTracker
from acktr.common.observations import Observations
from acktr.common.randomness import GlobalRandomness
from acktr.common.vector import Environments, checked_step, require_in_space
from acktr.errors import RunWarning

DEFAULT_MAX_STEPS = 30_000  # where the environment states no time limit; a whole Atari game fits
# (observations, masks, the rows whose episodes have just begun, or None for all) → actions
Act = Callable[[np.ndarray, np.ndarray | None, np.ndarray | None], np.ndarray]


def play_episodes(
    start: Callable[[], Environments], act: Act, count: int, max_steps: int, space: Observations | None = None
) -> list[float]:
    """Raw returns. Each environment's share is fixed beforehand, so that short episodes are not favoured."""
    returns: list[float] = []
    capped = 0
    while len(returns) < count:  # an environment whose episode is cut off leaves its share to new ones
        with GlobalRandomness().in_force(), contextlib.closing(start()) as environments:
            owed = np.bincount(
                np.arange(count - len(returns)) % environments.count, minlength=environments.count
            )
            tracker, observations, starts = EpisodeTracker(environments.count), environments.reset(), None
            while owed.any():
                step = checked_step(environments.step(act(observations, environments.masks, starts)))
                if space:
                    require_in_space(space, observations, step.idle)
                observations, starts = step.observations, step.starts
                for episode in tracker.record(step, max_steps):
                    index = episode.environment
                    if owed[index]:
                        returns.append(episode.score)
                        cut_off = not (step.terminated[index] or step.truncated[index])
                        owed[index], capped = 0 if cut_off else owed[index] - 1, capped + cut_off
    if capped:
        warnings.warn(
            f"{capped} of {count} episodes were cut off at {max_steps:,} steps.", RunWarning, stacklevel=3
        )
    return returns


def confidence_interval(returns: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. One episode has none."""
    from scipy.special import stdtrit

    if len(returns) < 2:
        return None
    half = stdtrit(len(returns) - 1, 0.975) * np.std(returns, ddof=1) / np.sqrt(len(returns))
    return float(np.mean(returns) - half), float(np.mean(returns) + half)
