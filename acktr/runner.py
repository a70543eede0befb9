"""Collects rollouts: the policy acts in its environments, and what happened is written down."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from acktr.common.episodes import Episode, EpisodeTracker, ages_after
from acktr.common.stagger import Stagger
from acktr.common.stopwatch import Stopwatch
from acktr.common.vector import Environments, Step, checked_step, require_finite, require_in_space
from acktr.config.settings import Settings
from acktr.errors import RunWarning
from acktr.nets.behaviour import Pass
from acktr.runtime.team import ALONE, Team

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

_REUSE_BYTES = 2**26  # of a rollout's observations. Its activations take about four times as much.
_AT_BOUND = 0.95  # on the scale from −1 to 1
_IN_STEP = (
    "These environments' episodes stay in step, which slows learning, and they cannot be restarted "
    "one by one. Pass an id or a factory instead, or turn off stagger_episodes."
)


class Rollout(NamedTuple):
    """T steps of E environments. An array has N = T · E rows, and row t · E + e is step t of number e."""

    environments: int  # E

    # What the policy was given.
    observations: np.ndarray  # raw, packed
    inputs: list[Any]  # as the networks saw them; on a GPU, images are tensors there
    context: list[Any]  # any further inputs, which the networks take from the memory
    states: np.ndarray  # the memory before the step
    starts: np.ndarray  # the memory was cleared before the step
    masks: np.ndarray | None  # the legal actions

    # What it made of that.
    outputs: np.ndarray  # logits, or the means of actions
    values: np.ndarray
    actions: np.ndarray  # as sampled, before any clipping
    std: np.ndarray | None  # of continuous actions, which is the same in every row
    activations: list[dict[str, Any]]  # of the actor's convolutions at each of the T steps, if they were kept

    # What came of it.
    rewards: np.ndarray  # raw
    terminal: np.ndarray  # nothing more can be earned after the step
    cut: np.ndarray  # the episode was ended from outside, as by a time limit
    valid: np.ndarray  # false where a step only reset its environment
    episodes: list[Episode]  # those that ended

    # Where steps led that have no next row: the E last steps, and then those that were cut.
    final_observations: np.ndarray
    final_inputs: list[Any]
    final_states: np.ndarray

    saturated: float  # the share of the continuous actions whose mean lies at one of their two bounds
    may_idle: bool  # whether these environments ever take steps that are not valid
    is_normalized: bool  # whether the normalisers have counted these observations already

    @property
    def ended(self) -> np.ndarray:
        return self.terminal | self.cut

    def by_step(self, rows: np.ndarray) -> np.ndarray:
        """[N] → [T, E]."""
        return rows.reshape(-1, self.environments)


class _Move(NamedTuple):
    """One step of all environments: what the policy had, what it did, and what came of it."""

    observations: np.ndarray
    state: np.ndarray
    masks: np.ndarray | None
    seen: Pass
    actions: np.ndarray
    step: Step


class Runner:
    """Episodes, and a recurrent policy's memory, carry on from one rollout to the next."""

    def __init__(
        self,
        environments: Environments,
        policy: ActorCritic,
        settings: Settings,
        stopwatch: Stopwatch,
        time_limit: int | None = None,
        team: Team = ALONE,
    ) -> None:
        self.environments, self._policy, self._settings = environments, policy, settings
        self._stopwatch, self._team = stopwatch, team
        self.steps_in_rollout = 0
        self._tracker = EpisodeTracker(environments.count)
        self._observations: np.ndarray | None = None
        self._state = policy.blank_state(environments.count)
        self._starts = np.ones(environments.count, bool)
        self._ages = np.zeros(environments.count, int)  # of the episodes in progress
        games = settings.num_envs // environments.seats
        shares = np.arange(games, 0, -1).repeat(environments.seats)[team.own] / games
        self._stagger = Stagger(shares, time_limit) if settings.stagger_episodes else None

    def collect(self, rng: np.random.Generator) -> Rollout:
        """Steps every environment `rollout_steps` times, with the weights and the normalisers frozen."""
        policy, count = self._policy, self.environments.count
        moves = self._play(rng)

        rewards = np.empty((len(moves), count))  # these are [T, E]
        terminated, truncated, life_lost, idle = np.empty((4, *rewards.shape), bool)
        for t, step in enumerate(move.step for move in moves):
            rewards[t], terminated[t], truncated[t] = step.rewards, step.terminated, step.truncated
            life_lost[t], idle[t] = step.life_lost, step.idle
        terminal = terminated | (life_lost & self._settings.episodic_life)
        cut = truncated & ~terminal
        starts = np.vstack([self._starts, terminated | truncated | idle])
        self._starts = starts[-1]
        ages = self._count_ages(terminal, truncated, idle)

        observations = np.concatenate([move.observations for move in moves])
        require_in_space(policy.observations, observations, idle)
        if is_first := policy.preprocessor.is_new:
            # The first rollout has no normaliser yet. A new policy ignores its inputs, so it may get one now.
            policy.preprocessor.adapt(observations, count, self._team)
            moves = [self._look_again(move) for move in moves]
        inputs = policy.preprocessor.prepare_again(observations, [move.seen.sent for move in moves])
        states = np.concatenate([move.state for move in moves])
        outputs, values, context = self._networks_view(moves, inputs, states)
        final_observations, final_states = self._final(moves, cut)
        self._learn_ages(inputs, ages.ravel() - 1, ~idle.ravel())

        return Rollout(
            environments=count,
            observations=observations,
            inputs=inputs,
            context=context,
            states=states,
            starts=starts[:-1].ravel(),
            masks=self._masks(moves),
            outputs=outputs,
            values=values,
            actions=np.concatenate([move.actions for move in moves]),
            std=policy.behaviour().std,
            activations=[move.seen.activations for move in moves if move.seen.activations],
            rewards=rewards.ravel(),
            terminal=terminal.ravel(),
            cut=cut.ravel(),
            valid=~idle.ravel(),
            episodes=self._episodes(moves),
            final_observations=final_observations,
            final_inputs=policy.preprocessor.prepare(final_observations),
            final_states=final_states,
            saturated=self._saturation(outputs),
            may_idle=self.environments.idles,
            is_normalized=is_first,
        )

    def _play(self, rng: np.random.Generator) -> list[_Move]:
        """Does only what the next step needs: a simulator leaves the caches cold, so calls are dear."""
        policy, settings, environments = self._policy, self._settings, self.environments
        behaviour, prepare, lap = policy.behaviour(), policy.preprocessor.prepare, self._stopwatch.lap
        self.steps_in_rollout = 0
        if self._observations is None:
            self._observations = environments.reset()
            require_finite("first observation", self._observations)
        if self._stagger and (due := self._stagger.due(self._ages)).any():
            self._observations = self._cut_short(due, self._observations)
        longest = settings.rollout_steps * (2 if settings.whole_episodes else 1)
        keeps_activations = not policy.recurrent and longest * self._observations.nbytes <= _REUSE_BYTES

        moves: list[_Move] = []
        for noise in behaviour.noise(rng, longest, settings.num_envs)[:, self._team.own]:
            observations, state, masks = self._observations, self._state, environments.masks
            seen = behaviour.forward(prepare(observations), state, policy.recurrent)
            actions = behaviour.choose(seen.outputs, noise, masks)
            decoded = behaviour.decode(actions)
            lap("acting")
            step = environments.step(decoded)
            lap("environments")
            self._observations = checked_step(step).observations
            self.steps_in_rollout += settings.num_envs
            if state.size:
                self._state = np.where(step.starts[:, None], np.float32(0), seen.state)
            if not keeps_activations:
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
        seats = self.environments.seats
        observations, which = observations.copy(), which.reshape(-1, seats).any(axis=1).repeat(seats)
        observations[which] = self.environments.restart(which)
        require_finite("first observation", observations)
        self._state = np.where(which[:, None], np.float32(0), self._state)
        self._starts, self._ages[which] = self._starts | which, 0
        self._tracker.forget(which)
        return observations

    def _count_ages(self, terminal: np.ndarray, truncated: np.ndarray, idle: np.ndarray) -> np.ndarray:
        """How long episodes last decides where they are staggered, and what the rewards' offset means."""
        ended, units = terminal | truncated, self._policy.reward_units
        ages = ages_after(self._ages, ended, ~idle)
        self._ages = np.where(ended[-1], 0, ages[-1])
        if self._settings.normalize_rewards or self._stagger:
            units.lifetimes = units.lifetimes.after(ages, terminal, self._team)
        if self._stagger:
            self._stagger.record(ages, ended, at_limit=truncated | (not units.lifetimes.vary))
        return ages

    def _learn_ages(self, inputs: list[Any], ages: np.ndarray, valid: np.ndarray) -> None:
        """Only values under a fixed lifetime need them."""
        model, lifetimes = self._policy.ages, self._policy.reward_units.lifetimes
        if lifetimes.vary:
            model.products = None
        elif self._settings.normalize_rewards and 1 < lifetimes.earliest_termination < np.inf:
            model.update(inputs, ages, valid, self._team)

    def _saturation(self, outputs: np.ndarray) -> float:
        actions = self._policy.actions
        means = np.zeros(0) if actions.classes else outputs[:, actions.bounded]
        return int(np.count_nonzero(np.abs(means) >= _AT_BOUND)) / max(means.size, 1)

    def _look_again(self, move: _Move) -> _Move:
        """What acting has kept of a pass must agree with the normaliser."""
        if move.seen.values is None:
            return move
        inputs = self._policy.preprocessor.prepare_again(move.observations, [move.seen.sent])
        seen = self._policy.behaviour().forward(inputs, move.state)
        return move._replace(seen=seen if move.seen.activations else seen._replace(activations={}))

    def _networks_view(
        self, moves: Sequence[_Move], inputs: list[Any], states: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """The outputs, the values and the context of all rows."""
        if moves[0].seen.values is None:  # one pass over all rows is quicker than one for each step
            seen = self._policy.behaviour().forward(inputs, states)
            return seen.outputs, seen.values, seen.context
        outputs = np.concatenate([move.seen.outputs for move in moves])
        return outputs, np.concatenate([move.seen.values for move in moves]), []

    def _final(self, moves: Sequence[_Move], cut: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A cut episode's true last observation is not the one that its environment goes on with."""
        assert self._observations is not None
        observations, states = [self._observations], [self._state]
        for t in np.flatnonzero(cut.any(axis=1)).tolist():
            observations.append(moves[t].step.final_observations[cut[t]])
            states.append(moves[t].seen.state[cut[t]])
        return np.concatenate(observations), np.concatenate(states)

    def _episodes(self, moves: Sequence[_Move]) -> list[Episode]:
        ended = (episode for move in moves for episode in self._tracker.record(move.step))
        return [episode._replace(environment=episode.environment + self._team.first) for episode in ended]

    def _masks(self, moves: Sequence[_Move]) -> np.ndarray | None:
        if all(move.masks is None for move in moves):
            return None
        self._policy.masked = True
        free = np.ones((self.environments.count, self._policy.actions.size), bool)
        return np.concatenate([free if move.masks is None else move.masks for move in moves])
