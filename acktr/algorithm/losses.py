"""What the actor and the critic learn from, and what they minimise."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from acktr.config.settings import Settings
from acktr.distributions import Distribution, Gaussian
from acktr.nets.layers import Activations
from acktr.nets.trunks import History
from acktr.policies import ActorCritic
from acktr.runner import Rollout


class Transitions(NamedTuple):
    """Each tensor has a row per transition, or for a recurrent policy per environment: [B, T, ...]."""

    inputs: Sequence[tf.Tensor]
    history: History | None
    actions: tf.Tensor
    masks: tf.Tensor | None
    advantages: tf.Tensor
    returns: tf.Tensor
    weights: tf.Tensor | None
    outputs: tf.Tensor  # the policy's before the update
    activations: Activations | None = None

    @classmethod
    def of(cls, rollout: Rollout, settings: Settings, weighted: bool) -> Self:
        weights = rollout.valid.astype(np.float32) if weighted else None
        rows = cls(
            rollout.inputs,
            None,
            rollout.actions,
            rollout.masks,
            rollout.advantages,
            rollout.returns,
            weights,
            rollout.outputs,
        )
        if settings.recurrent == "none":
            return rows.map(tf.constant)
        arrange = functools.partial(_by_environment, count=len(rollout.state))
        return rows.map(arrange)._replace(
            history=History(tf.constant(rollout.state), arrange(rollout.starts))
        )

    def with_advantages(self, rows: np.ndarray) -> Self:
        advantages = _by_environment(rows, self.returns.shape[0]) if self.history else tf.constant(rows)
        return self._replace(advantages=advantages)

    def map(self, function: Callable[[Any], Any]) -> Self:
        return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), self)

    @property
    def transitions(self) -> int:
        return self.returns.shape.num_elements()


def _by_environment(rows: Any, count: int) -> tf.Tensor:
    steps = tf.reshape(rows, [-1, count, *rows.shape[1:]])
    return tf.transpose(steps, [1, 0, *range(2, steps.shape.rank)])


class Objective(NamedTuple):
    loss: tf.Tensor
    predictions: list[Distribution]
    logged: list[tf.Tensor]


@dataclass(frozen=True)
class Losses:
    policy: ActorCritic
    settings: Settings

    def actor(self, batch: Transitions, outputs: tf.Tensor | None = None) -> Objective:
        """−mean(A · log π) − c · entropy + c′ · mean(‖the excess of μ over its bounds‖²)."""
        policy = self.distribution(batch, outputs)
        entropy = policy.average(policy.entropy())
        surrogate = policy.average(batch.advantages * policy.log_prob(batch.actions))
        loss = -surrogate - self.settings.entropy_coef * entropy
        if self.settings.overshoot_coef and self.policy.log_std is not None:
            # Far beyond a bound all samples are clipped alike, and no advantage could bring the mean back.
            mean, (lowest, highest) = policy.parameters[0], self.policy.actions.reach
            units = 1 if self.policy.units is None else self.policy.units
            excess = tf.nn.relu(mean - highest / units) + tf.nn.relu(lowest / units - mean)
            loss += self.settings.overshoot_coef * policy.average(tf.reduce_sum(tf.square(excess), -1))
        return Objective(loss, [policy], [loss, entropy])

    def critic(self, batch: Transitions) -> Objective:
        """½ mean((V − return)²) + ½c‖W‖². Under a unit Gaussian, its Fisher is the Gauss-Newton matrix."""
        value = Gaussian(self.policy.heads(batch.inputs, batch.history)[1], weights=batch.weights)
        loss = 0.5 * value.average(tf.square(value.parameters[0][..., 0] - batch.returns))
        if decay := self.settings.critic_weight_decay:
            loss += decay * sum(map(tf.nn.l2_loss, self.decayed))
        return Objective(loss, [value], [])

    def joint(self, batch: Transitions) -> Objective:
        """The actor's loss + c · mean((V − return)²), in one trust region."""
        outputs, values = self.policy.heads(batch.inputs, batch.history, batch.activations)
        actor, value = (
            self.actor(batch, outputs),
            Gaussian(values, self.settings.value_std, weights=batch.weights),
        )
        error = value.average(tf.square(values[..., 0] - batch.returns))
        return Objective(
            actor.loss + self.settings.value_coef * error, [*actor.predictions, value], actor.logged
        )

    def distribution(self, batch: Transitions, outputs: tf.Tensor | None = None) -> Any:
        if outputs is None:
            outputs = self.policy.heads(batch.inputs, batch.history, batch.activations, critic=False)[0]
        return self.policy.distribution(outputs, batch.masks, weights=batch.weights)

    @property
    def decayed(self) -> list[Any]:
        """The critic's kernels."""
        return [v for v in self.policy.trainable("critic", "value") if len(v.shape) > 1]
