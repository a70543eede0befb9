"""From the environments' rewards to those that are learned from."""

import numpy as np

from acktr.algorithm.setup import Setup
from acktr.common.rewards import RewardNormalizer
from acktr.config.settings import Settings
from acktr.runner import Rollout


def shaped_rewards(settings: Settings, rewards: np.ndarray) -> np.ndarray:
    return settings.reward_scale * (np.sign(rewards) if settings.clip_rewards else rewards)


class RewardScaler:
    """Applies `clip_rewards`, `reward_scale` and `normalize_rewards`, in that order."""

    def __init__(self, setup: Setup) -> None:
        self._settings, self._team, self._units = setup.settings, setup.team, setup.policy.reward_units
        self._normalize = RewardNormalizer(self._units)

    def __call__(self, rollout: Rollout, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """The rewards in the critic's units, and before that, without any offset that means nothing."""
        settings = self._settings
        rewards = shaped_rewards(settings, rollout.rewards)
        if not settings.normalize_rewards:
            return rewards, rewards
        self._normalize.forget(rollout.starts[: rollout.environments])  # these may have been restarted since
        terminal, ended, valid = map(rollout.by_step, (rollout.terminal, rollout.ended, rollout.valid))
        normalized = self._normalize(rollout.by_step(rewards), terminal, ended, valid, gamma, self._team)
        return normalized.ravel(), self._units.earned(rewards)
