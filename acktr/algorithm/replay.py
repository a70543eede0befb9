"""ACKTR with replay: Gauss-Newton steps for two Q critics, and natural-gradient steps for the actor.

The optimizers step *fast* copies of the networks, and the policy's own follow those. Its critics trail
behind as the target networks. Its actor keeps up until near the run's end, and then becomes an average.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.algorithm.buffer import Experience, ReplayBuffer, look_ahead
from acktr.algorithm.interface import ActorReport, Skip, UpdatePlan, UpdateReport
from acktr.algorithm.replay_steps import PathwiseActor, Sample, TwinCritics
from acktr.algorithm.rewards import shaped_rewards
from acktr.algorithm.setup import Setup
from acktr.common.value_range import RangeFinder
from acktr.config.schedules import ReplaySchedule, Stream, seeds
from acktr.curvature.state import by_path
from acktr.nets.weights import Weights
from acktr.policies import ReplayNetworks
from acktr.runner import Rollout

_EARLY_UPDATES = 12  # each of these renews the curvature, as it changes fast at first
_WAITING = ActorReport(math.nan, math.nan, math.nan, math.nan, math.nan, Skip.NONE)
_TARGET_NOISE = 0.1  # on the next action, so that no narrow peak of Q is bootstrapped from


class ReplayLearner:
    """A `Learner` that keeps its transitions, and learns from samples of them."""

    def __init__(self, setup: Setup) -> None:
        self._setup, policy, settings = setup, setup.policy, setup.settings
        self.buffer = ReplayBuffer(
            settings.replay_size, math.prod(policy.observations.shape), policy.actions.size
        )
        self._range_finder = RangeFinder(policy.value_range, settings.gamma)
        self._weights = Weights(np.random.default_rng(0), policy.arrays())  # copies, with nothing drawn
        fast = ReplayNetworks(self._weights, policy.observations, policy.actions, settings)
        self.critics = TwinCritics(setup, fast, self._weights)
        self.actor = PathwiseActor(setup, fast, self._weights)
        self._statistics = setup.graph(self._update_statistics)
        self._steps = setup.graph(self._take_steps)

    def update(self, rollout: Rollout, plan: UpdatePlan) -> UpdateReport:
        """Adds the rollout to the buffer. Then the critics take a few steps, and the actor takes one."""
        settings = self._setup.settings
        rewards = shaped_rewards(settings, rollout.rewards)
        returns = self._remember(rollout, rewards)
        if is_waiting := self.buffer.added < settings.replay_start:
            self.actor.set_noise(settings.initial_log_std)  # trained weights come with too little
            actor, critic_skip = _WAITING, Skip.NONE
        else:
            actor, critic_skip = self._learn(plan)
        assert rollout.std is not None
        entropy = float(np.log(rollout.std * math.sqrt(2 * math.pi * math.e)).sum())
        report = UpdateReport.of(rollout, actor._replace(entropy=entropy), critic_skip, 0.0, returns, rewards)
        return report._replace(is_waiting=is_waiting)

    def build(self, rollout: Rollout) -> None:
        """Creates the optimizers' variables without learning, so that a checkpoint can fill them."""
        inputs, actions, zeros = rollout.inputs, rollout.actions, np.zeros_like(rollout.values)
        rows = np.arange(self._setup.settings.replay_batch_size) % len(zeros)
        sample = Sample(inputs, actions, zeros, zeros, inputs, actions).map(lambda x: tf.constant(x[rows]))
        self.critics.build(sample)
        self.actor.build(sample)

    def state(self) -> dict[str, Any]:
        actor, critics = self.actor.minimizer.state(), self.critics.minimizer.state()
        return by_path(fast=self._weights.variables, actor=actor, critic=critics)

    def _learn(self, plan: UpdatePlan) -> tuple[ActorReport, Skip]:
        policy, settings, lap = self._setup.policy, self._setup.settings, self._setup.stopwatch.lap
        schedule = ReplaySchedule.at(settings, plan.steps, plan.budget, policy.value_range.transitions)
        rng = np.random.default_rng(seeds(settings, Stream.REPLAY, plan.updates))
        samples = Sample.stacked([self._draw(rng) for _ in range(settings.critic_steps + 1)])
        lap("other")
        is_early = self.buffer.added < settings.replay_start + _EARLY_UPDATES * settings.batch_size
        if plan.new_statistics or is_early:
            self._statistics(samples)
            lap("statistics")
        figures = self._steps(samples, tf.constant([plan.max_kl, plan.learning_rate, *schedule], tf.float32))
        lap("step")
        loss, kl, vFv, scale, skip, critic_skip = figures.numpy().tolist()
        return ActorReport(loss, math.nan, kl, vFv, scale, Skip(int(skip))), Skip(int(critic_skip))

    def _take_steps(self, samples: Sample, packed: tf.Tensor) -> tf.Tensor:
        """Figures go in and out packed, since each tensor that crosses to or from a graph costs time."""
        max_kl, learning_rate, *scheduled = tf.unstack(packed)
        schedule, count = ReplaySchedule(*scheduled), self._setup.settings.critic_steps

        def critic_step(index: tf.Tensor, skip: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, tf.maximum(skip, self.critics.step(samples.at(index), schedule.critic_rate))

        start = (0, int(Skip.NONE))
        _, critic_skip = tf.while_loop(
            lambda index, _: index < count, critic_step, start, parallel_iterations=1
        )
        loss, step = self.actor.step(samples.at(count), max_kl, learning_rate, schedule)
        figures = (loss, step.kl, step.vFv, step.scale, step.skip, critic_skip)
        return tf.stack([tf.cast(figure, tf.float32) for figure in figures])

    def _update_statistics(self, samples: Sample) -> None:
        self.critics.update_statistics(samples.at(-1))
        self.actor.update_statistics(samples.at(-1))

    def _remember(self, rollout: Rollout, rewards: np.ndarray) -> np.ndarray:
        """Returns what the critics' targets would be now, as places in the range, for the logs."""
        policy, settings = self._setup.policy, self._setup.settings
        by_step = map(rollout.by_step, (rewards, rollout.terminal, rollout.cut, rollout.valid))
        self._range_finder.add(*by_step)

        ahead = look_ahead(rollout, rewards, settings.gamma, settings.return_steps)
        seen = np.concatenate([rollout.observations, rollout.final_observations])
        seen = seen.reshape(len(seen), -1)
        actions = np.clip(rollout.actions, -1, 1)  # as the environments got them
        new = Experience(seen[: len(rewards)], actions, ahead.rewards, ahead.discounts, seen[ahead.rows])
        self.buffer.add(Experience(*(rows[rollout.valid] for rows in new)))

        final_values = policy.behaviour().forward(rollout.final_inputs, rollout.final_states).values
        following = np.concatenate([rollout.values, final_values])[ahead.rows]
        return policy.value_range.placed_rewards(ahead.rewards, ahead.discounts) + ahead.discounts * following

    def _draw(self, rng: np.random.Generator) -> Sample:
        """In the present units of observations and of values."""
        policy = self._setup.policy
        drawn = self.buffer.sample(self._setup.settings.replay_batch_size, rng)
        shape = (-1, *policy.observations.shape)
        return Sample(
            inputs=policy.preprocessor.prepare(drawn.observations.reshape(shape)),
            actions=drawn.actions,
            rewards=policy.value_range.placed_rewards(drawn.rewards, drawn.discounts),
            discounts=drawn.discounts,
            following=policy.preprocessor.prepare(drawn.following.reshape(shape)),
            noise=_TARGET_NOISE * np.clip(rng.standard_normal(drawn.actions.shape, np.float32), -2, 2),
        )
