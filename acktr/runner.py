"""Collects rollouts, and turns their rewards into advantages and returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from acktr.common.episodes import Episode, EpisodeTracker
from acktr.common.normalizers import RewardScaler, RunningMoments
from acktr.common.returns import generalized_advantages
from acktr.common.stopwatch import Stopwatch
from acktr.common.vector import Environments, checked, require_finite
from acktr.config import Settings

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

__all__: list[str] = []


class Rollout(NamedTuple):
    """Arrays have one row per step of an environment, in the order [T, environments] flattened."""

    observations: np.ndarray  # raw, packed
    inputs: list[np.ndarray]  # as the networks saw them
    actions: np.ndarray  # as sampled, before any clipping
    masks: np.ndarray | None
    starts: np.ndarray  # the memory was cleared before this step
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    valid: np.ndarray  # false where a step only reset its environment
    state: np.ndarray  # [environments, state_size]: the memory before the first step
    episodes: list[Episode]


class Runner:
    def __init__(
        self,
        environments: Environments,
        policy: ActorCritic,
        return_moments: RunningMoments,
        settings: Settings,
    ) -> None:
        self.environments, self._policy, self._settings = environments, policy, settings
        self._scale_rewards = RewardScaler(return_moments, settings.gamma, environments.count)
        self._tracker = EpisodeTracker(environments.count)
        self._observations: np.ndarray | None = None
        self._state, self._starts = policy.blank_state(environments.count), np.ones(environments.count, bool)
        self.steps_in_rollout = 0

    def collect(self, rng: np.random.Generator, stopwatch: Stopwatch) -> Rollout:
        """Steps every environment `rollout_steps` times, with the weights and the normalisers frozen."""
        policy, settings, environments = self._policy, self._settings, self.environments
        behaviour, first_state, self.steps_in_rollout = policy.behaviour(), self._state, 0
        if self._observations is None:
            self._observations = environments.reset()
            require_finite("first observation", self._observations)
        shape = (settings.rollout_steps, environments.count)
        observations = np.empty(shape + self._observations.shape[1:], self._observations.dtype)
        rewards, masks = np.empty(shape), None
        starts, terminal, ended, idle = np.empty((4, *shape), bool)
        actions, values, cut_short, episodes = [], [], [], []

        for t in range(settings.rollout_steps):
            observations[t], starts[t] = self._observations, self._starts
            if environments.masks is not None:
                masks = np.ones((*shape, policy.actions.size), bool) if masks is None else masks
                masks[t], policy.masked = environments.masks, True
            action, value, state = behaviour.act(
                policy.prepare(observations[t]), self._state, rng, environments.masks
            )
            decoded = policy.actions.decode(action)
            stopwatch.lap("acting")
            step = environments.step(decoded)
            stopwatch.lap("environments")
            checked(step)
            self.steps_in_rollout += environments.count
            actions.append(action)
            values.append(value)
            rewards[t], idle[t] = step.rewards, step.idle
            terminal[t] = step.terminated | (step.life_lost & settings.episodic_life)
            ended[t] = terminal[t] | step.truncated
            if step.truncated.any():
                cut = step.truncated & ~terminal[t]
                cut_short.append((step.final_observations[cut], state[cut]))
            episodes += self._tracker.record(step)
            self._observations, self._starts = step.observations, step.starts
            self._state = np.where(self._starts[:, None], np.float32(0), state) if state.size else state

        raw = _rows(observations)
        if any(not moments.count for moments in policy.moments.values()):
            # The first rollout has no normaliser yet. A new policy ignores its inputs, so it may get one now.
            policy.adapt(raw)
        inputs = policy.prepare(raw)
        now = (
            behaviour.values(inputs, policy.blank_state(len(raw))) if values[0] is None else np.array(values)
        )
        last, last_state = map(
            np.concatenate, zip((self._observations, self._state), *cut_short, strict=True)
        )
        now, beyond = now.reshape(shape), behaviour.values(policy.prepare(last), last_state)
        after = np.concatenate([now[1:], beyond[None, : environments.count]])
        # A time limit bootstraps from the true last observation.
        after[ended & ~terminal], after[terminal] = beyond[environments.count :], 0

        rewards = settings.reward_scale * (np.sign(rewards) if settings.clip_rewards else rewards)
        if settings.normalize_rewards:
            rewards = self._scale_rewards(rewards, ended)
        advantages = generalized_advantages(rewards, now, after, ended, settings.gamma, settings.gae_lambda)
        advantages, now = advantages.astype(np.float32).ravel(), now.ravel()
        return Rollout(
            observations=raw,
            inputs=inputs,
            actions=np.concatenate(actions),
            masks=None if masks is None else _rows(masks),
            starts=starts.ravel(),
            values=now,
            advantages=advantages,
            returns=advantages + now,
            valid=~idle.ravel(),
            state=first_state,
            episodes=episodes,
        )


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])
