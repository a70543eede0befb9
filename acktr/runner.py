"""Collects rollouts, and turns their rewards into advantages and returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from acktr.common.episodes import Episode, EpisodeTracker, ages_after
from acktr.common.returns import generalized_advantages
from acktr.common.rewards import RewardNormalizer
from acktr.common.stagger import Stagger
from acktr.common.stopwatch import Stopwatch
from acktr.common.vector import Environments, Step, checked_step, require_finite, require_in_space
from acktr.config.schedules import critic_lambda
from acktr.config.settings import Settings
from acktr.errors import RunWarning
from acktr.nets.behaviour import Pass
from acktr.runtime.team import ALONE, Team

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

_REUSE_BYTES = 2**26  # of a rollout's observations. Its activations take about four times as much.
_IN_STEP = (
    "These environments' episodes stay in step, which slows learning, and they cannot be restarted "
    "one by one. Pass an id or a factory instead, or turn off stagger_episodes."
)


class Rollout(NamedTuple):
    """Arrays have one row per step of an environment, in the order [T, environments] flattened."""

    observations: np.ndarray  # raw, packed
    adapted: bool  # whether the normalisers have them already
    inputs: list[Any]  # as the networks saw them; on a GPU, images are tensors there
    outputs: np.ndarray  # the policy's: logits or means
    actions: np.ndarray  # as sampled, before any clipping
    masks: np.ndarray | None
    starts: np.ndarray  # the memory was cleared before this step
    values: np.ndarray
    advantages: np.ndarray
    reassess: Callable[[], np.ndarray]  # the advantages under the critic's latest weights
    returns: np.ndarray
    rewards: np.ndarray  # before any scaling, and without an offset that is no part of the task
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
        time_limit: int | None = None,
        team: Team = ALONE,
    ) -> None:
        self.environments, self._policy, self._settings, self._team = environments, policy, settings, team
        self._normalize_rewards = RewardNormalizer(policy.reward_units, environments.count)
        self._tracker = EpisodeTracker(environments.count)
        self._observations: np.ndarray | None = None
        self._state, self._starts = policy.blank_state(environments.count), np.ones(environments.count, bool)
        self.steps_in_rollout = 0
        self._ages = np.zeros(environments.count, int)  # of the episodes in progress
        shares = np.arange(settings.num_envs, 0, -1)[team.own] / settings.num_envs
        self._stagger = Stagger(shares, time_limit) if settings.stagger_episodes else None

    def collect(self, rng: np.random.Generator, gamma: float, stopwatch: Stopwatch) -> Rollout:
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
        ages, units = ages_after(self._ages, ended, ~idle), policy.reward_units
        self._ages = np.where(ended[-1], 0, ages[-1])
        if settings.normalize_rewards or self._stagger:
            units.lifetimes = units.lifetimes.after(ages, terminal, self._team)
        if self._stagger:
            self._stagger.record(ages, ended, truncated | (not units.lifetimes.vary))

        observations = np.concatenate([move.observations for move in moves])
        require_in_space(policy.observations, observations, idle)
        if adapted := any(not moments.count for moments in policy.moments.values()):
            # The first rollout has no normaliser yet. A new policy ignores its inputs, so it may get one now.
            policy.adapt(observations, self.environments.count, self._team)
            moves = [move if move.seen.values is None else self._look_again(move) for move in moves]
        inputs = policy.prepare_again(observations, [move.seen.sent for move in moves])
        states = np.concatenate([move.state for move in moves])
        if moves[0].seen.values is None:  # one pass over all rows is quicker than one for each step
            outputs, values, _, further, *_ = policy.behaviour().forward(inputs, states)
        else:
            outputs = np.concatenate([move.seen.outputs for move in moves])
            values, further = np.concatenate([move.seen.values for move in moves]), []

        rewards = earned = settings.reward_scale * (np.sign(rewards) if settings.clip_rewards else rewards)
        if settings.normalize_rewards:
            rewards = self._normalize_rewards(earned, terminal, ended, ~idle, gamma, self._team)
            earned = units.earned(earned)
        next_values = self._next_values(moves, terminal, truncated & ~terminal)

        def estimate(values: np.ndarray, gae_lambda: float = settings.gae_lambda) -> np.ndarray:
            now = values.reshape(rewards.shape)
            found = generalized_advantages(rewards, now, next_values(now), ended, gamma, gae_lambda)
            return found.astype(np.float32).ravel()

        def reassess() -> np.ndarray:
            policy.refresh()
            return estimate(policy.behaviour().forward(inputs, states).values)

        advantages, reach = estimate(values), critic_lambda(settings, gamma)
        return Rollout(
            observations=observations,
            adapted=adapted,
            inputs=inputs + further,
            outputs=outputs,
            actions=np.concatenate([move.actions for move in moves]),
            masks=self._masks(moves),
            starts=starts[:-1].ravel(),
            values=values,
            advantages=advantages,
            reassess=reassess,
            returns=values + (advantages if reach == settings.gae_lambda else estimate(values, reach)),
            rewards=earned.ravel(),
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
        if self._stagger and (due := self._stagger.due(self._ages)).any():
            self._observations = self._cut_short(due, self._observations)
        longest = settings.rollout_steps * (2 if settings.whole_episodes else 1)
        reuses = not policy.recurrent and longest * self._observations.nbytes <= _REUSE_BYTES
        moves: list[_Move] = []
        for noise in behaviour.noise(rng, longest, settings.num_envs)[:, self._team.own]:
            observations, state, masks = self._observations, self._state, environments.masks
            seen = behaviour.forward(policy.prepare(observations), state, policy.recurrent)
            actions = behaviour.choose(seen.outputs, noise, masks)
            decoded = behaviour.decode(actions)
            stopwatch.lap("acting")
            step = environments.step(decoded)
            stopwatch.lap("environments")
            self._observations = checked_step(step).observations
            self.steps_in_rollout += settings.num_envs
            if state.size:
                self._state = np.where(step.starts[:, None], np.float32(0), seen.state)
            if not reuses:
                seen.activations.clear()
            moves.append(_Move(observations, state, masks, seen, actions, step))
            if len(moves) >= settings.rollout_steps and step.starts.all():
                break
        return moves

    def _cut_short(self, which: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """The last rollout has bootstrapped from these observations, so to the returns it is a truncation."""
        if not self.environments.can_restart:
            self._stagger = None
            warnings.warn(_IN_STEP, RunWarning, stacklevel=1)
            return observations
        observations, self._ages[which] = observations.copy(), 0
        observations[which] = self.environments.restart(which)
        require_finite("first observation", observations)
        self._state, self._starts = np.where(which[:, None], np.float32(0), self._state), self._starts | which
        self._normalize_rewards.forget(which)
        self._tracker.forget(which)
        return observations

    def _look_again(self, move: _Move) -> _Move:
        """What acting has kept of a pass must agree with the normaliser."""
        inputs = self._policy.prepare_again(move.observations, [move.seen.sent])
        seen = self._policy.behaviour().forward(inputs, move.state)
        return move._replace(seen=seen if move.seen.activations else seen._replace(activations={}))

    def _next_values(
        self, moves: Sequence[_Move], terminal: np.ndarray, cut: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """V → V′, both [T, environments]. A time limit bootstraps from the true last observation."""
        last, count = [(self._observations, self._state)], self.environments.count
        for t in np.flatnonzero(cut.any(axis=1)).tolist():
            last.append((moves[t].step.final_observations[cut[t]], moves[t].seen.state[cut[t]]))
        observations, state = map(np.concatenate, zip(*last, strict=True))
        inputs = self._policy.prepare(observations)

        def shift(values: np.ndarray) -> np.ndarray:
            beyond = self._policy.behaviour().forward(inputs, state).values
            after = np.concatenate([values[1:], beyond[None, :count]])
            after[cut], after[terminal] = beyond[count:], 0
            return after

        return shift

    def _masks(self, moves: Sequence[_Move]) -> np.ndarray | None:
        if all(move.masks is None for move in moves):
            return None
        self._policy.masked, free = True, np.ones((self.environments.count, self._policy.actions.size), bool)
        return np.concatenate([free if move.masks is None else move.masks for move in moves])
