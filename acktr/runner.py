"""Collects rollouts, and turns their rewards into advantages and returns."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from acktr.behaviour import Pass
from acktr.common.episodes import Episode, EpisodeTracker
from acktr.common.normalizers import RewardScaler
from acktr.common.returns import generalized_advantages
from acktr.common.stopwatch import Stopwatch
from acktr.common.vector import Environments, Step, checked, require_finite
from acktr.config import Settings
from acktr.team import ALONE, Team

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

__all__: list[str] = []

_REUSE_BYTES = 2**26  # of a rollout's observations. Its activations take about four times as much.


class Rollout(NamedTuple):
    """Arrays have one row per step of an environment, in the order [T, environments] flattened."""

    observations: np.ndarray  # raw, packed
    inputs: list[Any]  # as the networks saw them; on a GPU, images are tensors there
    outputs: np.ndarray  # the policy's: logits or means
    actions: np.ndarray  # as sampled, before any clipping
    masks: np.ndarray | None
    starts: np.ndarray  # the memory was cleared before this step
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    valid: np.ndarray  # false where a step only reset its environment
    state: np.ndarray  # [environments, state_size]: the memory before the first step
    episodes: list[Episode]
    activations: list[dict[str, Any]]  # of the actor's convolutions at each step, if they were kept


class _Move(NamedTuple):
    """One step of all environments: what the policy had, what it did, and what came of it."""

    observations: np.ndarray
    state: np.ndarray
    masks: np.ndarray | None
    seen: Pass
    actions: np.ndarray
    step: Step


class Runner:
    def __init__(
        self,
        environments: Environments,
        policy: ActorCritic,
        settings: Settings,
        team: Team = ALONE,
    ) -> None:
        self.environments, self._policy, self._settings, self._team = environments, policy, settings, team
        self._scale_rewards = RewardScaler(policy.return_moments, settings.gamma, environments.count)
        self._tracker = EpisodeTracker(environments.count)
        self._observations: np.ndarray | None = None
        self._state, self._starts = policy.blank_state(environments.count), np.ones(environments.count, bool)
        self.steps_in_rollout = 0

    def collect(self, rng: np.random.Generator, stopwatch: Stopwatch) -> Rollout:
        """Steps every environment `rollout_steps` times, with the weights and the normalisers frozen."""
        policy, settings, moves = self._policy, self._settings, self._play(rng, stopwatch)
        rewards = np.empty((len(moves), self.environments.count))
        terminated, truncated, life_lost, idle = np.empty((4, *rewards.shape), bool)
        for t, step in enumerate(move.step for move in moves):
            rewards[t], terminated[t], truncated[t] = step.rewards, step.terminated, step.truncated
            life_lost[t], idle[t] = step.life_lost, step.idle
        terminal = terminated | (life_lost & settings.episodic_life)
        ended, starts = terminal | truncated, np.vstack([self._starts, terminated | truncated | idle])
        self._starts = starts[-1]

        observations = np.concatenate([move.observations for move in moves])
        if any(not moments.count for moments in policy.moments.values()):
            # The first rollout has no normaliser yet. A new policy ignores its inputs, so it may get one now.
            policy.adapt(observations, self._team)
        inputs = policy.prepare_again(observations, [move.seen.sent for move in moves])
        if moves[0].seen.values is None:  # one pass over all rows is quicker than one for each step
            whole = policy.behaviour().forward(inputs, np.concatenate([move.state for move in moves]))
            inputs, outputs, values = (
                inputs + whole.context,
                whole.outputs,
                whole.values.reshape(rewards.shape),
            )
        else:
            outputs = np.concatenate([move.seen.outputs for move in moves])
            values = np.array([move.seen.values for move in moves])

        rewards = settings.reward_scale * (np.sign(rewards) if settings.clip_rewards else rewards)
        if settings.normalize_rewards:
            rewards = self._scale_rewards(rewards, ended, self._team)
        after = self._next_values(moves, values, terminal, truncated & ~terminal)
        estimate = functools.partial(generalized_advantages, rewards, values, after, ended, settings.gamma)
        advantages = estimate(settings.gae_lambda).astype(np.float32)
        errors = estimate(1).astype(np.float32) if settings.critic_targets == "returns" else advantages
        return Rollout(
            observations=observations,
            inputs=inputs,
            outputs=outputs,
            actions=np.concatenate([move.actions for move in moves]),
            masks=self._masks(moves),
            starts=starts[:-1].ravel(),
            values=values.ravel(),
            advantages=advantages.ravel(),
            returns=(values + errors).ravel(),
            valid=~idle.ravel(),
            state=moves[0].state,
            episodes=[episode for move in moves for episode in self._tracker.record(move.step)],
            activations=[move.seen.activations for move in moves if move.seen.activations],
        )

    def _play(self, rng: np.random.Generator, stopwatch: Stopwatch) -> list[_Move]:
        """Does only what the next step needs: a simulator leaves the caches cold, so calls are dear."""
        policy, settings, environments = self._policy, self._settings, self.environments
        behaviour, self.steps_in_rollout = policy.behaviour(), 0
        if self._observations is None:
            self._observations = environments.reset()
            require_finite("first observation", self._observations)
        longest = settings.rollout_steps * (2 if settings.whole_episodes else 1)
        reuses = not policy.recurrent and longest * self._observations.nbytes <= _REUSE_BYTES
        moves: list[_Move] = []
        for noise in behaviour.noise(rng, longest, settings.num_envs)[:, self._team.own]:
            observations, state, masks = self._observations, self._state, environments.masks
            seen = behaviour.forward(policy.prepare(observations), state, policy.recurrent)
            actions = behaviour.choose(seen.outputs, noise, masks)
            decoded = policy.actions.decode(actions)
            stopwatch.lap("acting")
            step = environments.step(decoded)
            stopwatch.lap("environments")
            self._observations = checked(step).observations
            self.steps_in_rollout += settings.num_envs
            if state.size:
                self._state = np.where(step.starts[:, None], np.float32(0), seen.state)
            if not reuses:
                seen.activations.clear()
            moves.append(_Move(observations, state, masks, seen, actions, step))
            if len(moves) >= settings.rollout_steps and step.starts.all():
                break
        return moves

    def _next_values(
        self, moves: Sequence[_Move], values: np.ndarray, terminal: np.ndarray, cut: np.ndarray
    ) -> np.ndarray:
        """V′: [T, environments]. A time limit bootstraps from the true last observation."""
        last = [(self._observations, self._state)]
        for t in np.flatnonzero(cut.any(axis=1)).tolist():
            last.append((moves[t].step.final_observations[cut[t]], moves[t].seen.state[cut[t]]))
        observations, state = map(np.concatenate, zip(*last, strict=True))
        beyond = self._policy.behaviour().forward(self._policy.prepare(observations), state).values
        after = np.concatenate([values[1:], beyond[None, : self.environments.count]])
        after[cut], after[terminal] = beyond[self.environments.count :], 0
        return after

    def _masks(self, moves: Sequence[_Move]) -> np.ndarray | None:
        if all(move.masks is None for move in moves):
            return None
        self._policy.masked, free = True, np.ones((self.environments.count, self._policy.actions.size), bool)
        return np.concatenate([free if move.masks is None else move.masks for move in moves])
