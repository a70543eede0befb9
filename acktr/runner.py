"""Collects rollouts, and turns their rewards into advantages and returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from acktr.common.episodes import Episode, EpisodeTracker
from acktr.common.normalizers import RewardScaler, RunningMoments
from acktr.common.returns import generalized_advantages
from acktr.common.vector import Environments
from acktr.config import Settings
from acktr.errors import TrainingError

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

__all__: list[str] = []


class Rollout(NamedTuple):
    """Arrays have one row per step of an environment, in the order [T, environments] flattened."""

    observations: np.ndarray  # raw
    inputs: np.ndarray  # as the networks saw them
    actions: np.ndarray  # as sampled, before any clipping
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    valid: np.ndarray  # false where a step only reset its environment
    episodes: list[Episode]


class Runner:
    def __init__(
        self,
        environments: Environments,
        policy: ActorCritic,
        return_moments: RunningMoments,
        settings: Settings,
        rng: np.random.Generator,
    ) -> None:
        self.environments, self._policy, self._settings, self._rng = environments, policy, settings, rng
        self._scale_rewards = RewardScaler(return_moments, settings.gamma, environments.count)
        self._tracker = EpisodeTracker(environments.count)
        self._observations = environments.reset()

    def collect(self) -> Rollout:
        """Steps every environment `rollout_steps` times, with the weights and the normaliser frozen."""
        policy, settings, behaviour = self._policy, self._settings, self._policy.behaviour()
        shape = (settings.rollout_steps, self.environments.count)
        observations = np.empty(shape + self._observations.shape[1:], self._observations.dtype)
        rewards = np.empty(shape)
        terminal, ended, idle = (np.empty(shape, bool) for _ in range(3))
        actions, values, cut_short, episodes = [], [], [], []

        for t in range(settings.rollout_steps):
            observations[t] = self._observations
            action, value = behaviour.act(policy.prepare(self._observations), self._rng)
            step = self.environments.step(policy.actions.decode(action))
            actions.append(action)
            values.append(value)
            rewards[t], idle[t] = step.rewards, step.idle
            terminal[t] = step.terminated | (step.life_lost & settings.episodic_life)
            ended[t] = terminal[t] | step.truncated
            if step.truncated.any():
                cut_short.append(step.final_observations[step.truncated & ~terminal[t]])
            episodes += self._tracker.record(step)
            self._observations = step.observations

        _require_finite("observation", observations)
        _require_finite("reward", rewards)
        raw, valid = observations.reshape(-1, *observations.shape[2:]), ~idle.ravel()
        if policy.moments and not policy.moments.count:
            # The first rollout has no normaliser yet. A new policy ignores its inputs, so it may get one now.
            policy.adapt(raw)
        inputs = policy.prepare(raw)
        now = (behaviour.values(inputs) if values[0] is None else np.array(values)).reshape(shape)
        beyond = behaviour.values(policy.prepare(np.concatenate([self._observations, *cut_short])))
        after = np.concatenate([now[1:], beyond[None, : shape[1]]])
        after[ended & ~terminal] = beyond[
            shape[1] :
        ]  # a time limit bootstraps from the true last observation
        after[terminal] = 0

        if settings.clip_rewards:
            rewards = np.sign(rewards)
        if settings.normalize_rewards:
            rewards = self._scale_rewards(rewards, ended)
        advantages = generalized_advantages(rewards, now, after, ended, settings.gamma, settings.gae_lambda)
        flat, value = advantages.astype(np.float32).ravel(), now.ravel()
        return Rollout(raw, inputs, np.concatenate(actions), value, flat, flat + value, valid, episodes)


def _require_finite(name: str, values: np.ndarray) -> None:
    """Stops before a NaN reaches the normalisers, which would never recover."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        environment = np.argwhere(~np.isfinite(values))[0, 1]
        raise TrainingError(f"Environment {environment} returned a non-finite {name}.")
