"""Scores a policy on fresh episodes."""

from collections.abc import Callable

import numpy as np

from acktr.common.episodes import EpisodeTracker
from acktr.common.vector import Environments
from acktr.errors import TrainingError

__all__: list[str] = []

MAX_EPISODE_STEPS = 200_000


def play_episodes(
    environments: Environments, act: Callable[[np.ndarray], np.ndarray], count: int
) -> list[float]:
    """Raw returns. Each environment's share is fixed beforehand, so that short episodes are not favoured."""
    owed = np.bincount(np.arange(count) % environments.count, minlength=environments.count)
    tracker, returns, observations = EpisodeTracker(environments.count), [], environments.reset()
    waited = 0
    while owed.any():
        step, waited = environments.step(act(observations)), waited + 1
        observations = step.observations
        for episode in tracker.record(step):
            if owed[episode.environment]:
                owed[episode.environment] -= 1
                returns.append(episode.score)
                waited = 0
        if waited > MAX_EPISODE_STEPS:
            raise TrainingError(
                f"No episode ended in {MAX_EPISODE_STEPS:,} steps. Give the environment a time limit."
            )
    return returns
