"""The critics' step and the actor's, on a sample of B transitions from the replay buffer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from acktr.algorithm.losses import Objective
from acktr.algorithm.minimizers import StepReport, make_minimizer
from acktr.algorithm.setup import Setup
from acktr.config.schedules import ReplaySchedule
from acktr.config.step_settings import StepSettings
from acktr.distributions import Categorical, Gaussian
from acktr.nets.action_values import histogram
from acktr.nets.layers import TENSORFLOW
from acktr.nets.trunks import Inputs
from acktr.nets.weights import Owner, Role, Weight, Weights
from acktr.policies import ActorCritic, ReplayNetworks

_TARGET_RATE = 0.3  # how far the target networks follow at each of the critics' steps
_PESSIMISM = 0.5  # 0 would be the two critics' mean, and 1 their minimum
_SLOPE_EVENING = 0.7  # 0 would keep each state's slope as it is, and 1 would give all the same length
_TRUST_STD = 0.3  # of the Gaussian around the actions whose KL is bounded, whatever the noise is


class Sample(NamedTuple):
    """An `Experience` in the networks' units."""

    inputs: Sequence[Any]  # s
    actions: Any  # a, as [B, actions]
    rewards: Any  # R, as [B]
    discounts: Any  # γᵐ
    following: Sequence[Any]  # s′
    noise: Any  # ε, for the action in s′

    @classmethod
    def stacked(cls, samples: Sequence[Self]) -> Self:
        return tf.nest.map_structure(lambda *parts: tf.constant(np.stack(parts)), *samples)

    def map(self, function: Callable[[Any], Any]) -> Self:
        return tf.nest.map_structure(function, self)

    def at(self, index: Any) -> Self:
        """One of several that are stacked."""
        return self.map(lambda stack: stack[index])


class _CriticBatch(NamedTuple):
    inputs: Inputs
    actions: tf.Tensor
    targets: tf.Tensor  # y, as [B]


class _ActorBatch(NamedTuple):
    inputs: Inputs
    slopes: tf.Tensor  # g, as [B, actions]
    pull: tf.Tensor  # c, as [B, 1]


class TwinCritics:
    """The cross-entropy's Fisher matrix is its Gauss-Newton matrix, so K-FAC takes Gauss-Newton steps."""

    def __init__(self, setup: Setup, fast: ReplayNetworks, weights: Weights) -> None:
        self._policy, self._fast, self._weights = setup.policy, fast, weights
        self._step = StepSettings.of_critic(setup.settings)
        self._rate = self._step.learning_rate
        if self._step.optimizer != "kfac":
            self._rate = setup.settings.first_order_rate
        self.minimizer = make_minimizer(setup, self._loss, weights.trainable(Owner.CRITIC), self._step)

    def step(self, sample: Sample, rate_share: tf.Tensor) -> tf.Tensor:
        """Returns the number of a `Skip`."""
        # y = R + γᵐ Q̄(s′, μ(s′) + ε)
        actions = tf.clip_by_value(self._fast.outputs(sample.following, None) + sample.noise, -1, 1)
        targets = sample.rewards + sample.discounts * _cautious_value(self._policy, sample.following, actions)

        batch = _CriticBatch(sample.inputs, sample.actions, targets)
        gradients = self.minimizer.gradient(batch).by_variable
        step = self.minimizer.descend(batch, gradients, self._step.max_kl, rate_share * self._rate)
        _follow(
            self._policy.weights.trainable(Owner.CRITIC), self._weights.trainable(Owner.CRITIC), _TARGET_RATE
        )
        return step.skip

    def build(self, sample: Sample) -> None:
        self.minimizer.build(_CriticBatch(sample.inputs, sample.actions, sample.rewards))

    def update_statistics(self, sample: Sample) -> None:
        """The Fisher matrix does not depend on the targets, so the rewards may stand in."""
        self.minimizer.update_statistics(_CriticBatch(sample.inputs, sample.actions, sample.rewards))

    def _loss(self, batch: _CriticBatch) -> Objective:
        """Σᵢ mean(cross-entropy from the histogram of y to critic i's bins)."""
        wanted = histogram(batch.targets)
        bins = [Categorical(q.logits(TENSORFLOW)(batch.inputs, batch.actions)) for q in self._fast.critics]
        return Objective(-sum(each.average(each.log_prob(wanted)) for each in bins), [*bins], {})


class PathwiseActor:
    """Moves the mean action μ(s) up the target critics' slope, within a bound on the KL."""

    def __init__(self, setup: Setup, fast: ReplayNetworks, weights: Weights) -> None:
        self._policy, self._fast, self._settings = setup.policy, fast, setup.settings
        self._own, self._averaged = _layers(weights), _layers(setup.policy.weights)
        step = StepSettings.of_actor(setup.settings, setup.policy.widest_layer)
        self.minimizer = make_minimizer(setup, self._loss, self._own, step)

    def step(
        self, sample: Sample, max_kl: tf.Tensor, rate: tf.Tensor, schedule: ReplaySchedule
    ) -> tuple[tf.Tensor, StepReport]:
        """Returns −mean(Q) before the step too, which is the loss that the logs show."""
        means = self._fast.outputs(sample.inputs, None)
        actions = tf.clip_by_value(means, -1, 1)
        with tf.GradientTape() as tape:
            tape.watch(actions)
            values = _cautious_value(self._policy, sample.inputs, actions)
        slopes = tape.gradient(values, actions)  # ∂Q/∂a, as [B, actions]

        # The few states in which an action matters most would otherwise take the whole trust region.
        slopes = tf.math.divide_no_nan(slopes, _root_mean_square(slopes, axis=1) ** _SLOPE_EVENING)
        slopes = tf.math.divide_no_nan(slopes, _root_mean_square(slopes))
        # Beyond a bound, going further out would change nothing. Coming back is still rewarded.
        slopes = tf.where((tf.abs(means) > 1) & (slopes * means > 0), 0.0, slopes)

        batch = _ActorBatch(sample.inputs, slopes, tf.ones_like(means[:, :1]) * schedule.pull)
        step = self.minimizer.descend(batch, self.minimizer.gradient(batch).by_variable, max_kl, rate)
        _follow(self._averaged, self._own, schedule.averaging_rate)
        self.set_noise(schedule.log_std)
        return -tf.reduce_mean(values), step

    def set_noise(self, log_std: Any) -> None:
        assert self._policy.log_std is not None
        self._policy.log_std.assign(tf.fill([self._policy.actions.size], log_std))

    def build(self, sample: Sample) -> None:
        self.minimizer.build(self._for_curvature(sample))

    def update_statistics(self, sample: Sample) -> None:
        self.minimizer.update_statistics(self._for_curvature(sample))

    def _for_curvature(self, sample: Sample) -> _ActorBatch:
        """The Fisher matrix depends only on the inputs."""
        return _ActorBatch(sample.inputs, sample.noise, sample.discounts[:, None])

    def _loss(self, batch: _ActorBatch) -> Objective:
        """mean(−g · μ + ½ c ‖μ‖² + a penalty on means beyond the bounds)."""
        pi = Gaussian(self._fast.outputs(batch.inputs, None), _TRUST_STD)
        means = pi.parameters[0]
        overshoot = self._settings.overshoot_coef * tf.square(tf.nn.relu(tf.abs(means) - 1))
        costs = -batch.slopes * means + 0.5 * batch.pull * tf.square(means) + overshoot
        return Objective(pi.average(tf.reduce_sum(costs, axis=1)), [pi], {})


def _cautious_value(policy: ActorCritic, inputs: Inputs, actions: tf.Tensor) -> tf.Tensor:
    """Q̄ from the target networks. It leans to the lower one, since the actor seeks out their errors."""
    assert isinstance(policy.networks, ReplayNetworks)
    first, second = (critic.mean(TENSORFLOW)(inputs, actions) for critic in policy.networks.critics)
    return (first + second - _PESSIMISM * tf.abs(first - second)) / 2


def _layers(weights: Weights) -> list[Weight]:
    """The actor's weights but its noise, which follows a schedule."""
    return [weight for weight in weights.trainable(Owner.ACTOR) if weight.role is not Role.LOG_STD]


def _follow(averages: Sequence[Weight], fast: Sequence[Weight], rate: Any) -> None:
    for average, weight in zip(averages, fast, strict=True):
        average.variable.assign_add(rate * (weight.variable - average.variable))


def _root_mean_square(values: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(values), axis, keepdims=True))
