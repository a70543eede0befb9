"""What the actor and the critic learn from, and what they minimise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from acktr.common.normalizers import Moments
from acktr.config import Settings
from acktr.distributions import Distribution, Gaussian
from acktr.networks import Activations
from acktr.policies import ActorCritic, History
from acktr.runner import Rollout
from acktr.team import ALONE, Team

__all__: list[str] = []


class Batch(NamedTuple):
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
    def of(cls, rollout: Rollout, settings: Settings, weighted: bool, team: Team = ALONE) -> Self:
        advantages, count = rollout.advantages, len(rollout.state)
        if settings.normalize_advantages and rollout.valid.any():
            rows, mean, variance = Moments.of(advantages[rollout.valid], team, np.float32)
            if rows > 1:
                advantages = (advantages - mean) / (np.sqrt(variance) + np.float32(1e-8))
        weights = rollout.valid.astype(np.float32) if weighted else None
        batch = cls(
            rollout.inputs,
            None,
            rollout.actions,
            rollout.masks,
            advantages,
            rollout.returns,
            weights,
            rollout.outputs,
        ).map(tf.constant)
        if settings.recurrent == "none":
            return batch

        def by_environment(rows: tf.Tensor) -> tf.Tensor:
            steps = tf.reshape(rows, [-1, count, *rows.shape[1:]])
            return tf.transpose(steps, [1, 0, *range(2, steps.shape.rank)])

        history = History(tf.constant(rollout.state), by_environment(tf.constant(rollout.starts)))
        return batch.map(by_environment)._replace(history=history)

    def map(self, function: Callable[[Any], Any]) -> Self:
        return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), self)

    @property
    def transitions(self) -> int:
        return self.returns.shape.num_elements()


class Objective(NamedTuple):
    loss: tf.Tensor
    predictions: list[Distribution]
    logged: list[tf.Tensor]


@dataclass(frozen=True)
class Losses:
    policy: ActorCritic
    settings: Settings

    def actor(self, batch: Batch, outputs: tf.Tensor | None = None) -> Objective:
        """−mean(A · log π) − c · entropy."""
        policy = self.distribution(batch, outputs)
        entropy = policy.average(policy.entropy())
        surrogate = policy.average(batch.advantages * policy.log_prob(batch.actions))
        loss = -surrogate - self.settings.entropy_coef * entropy
        return Objective(loss, [policy], [loss, entropy])

    def critic(self, batch: Batch) -> Objective:
        """½ mean((V − return)²) + ½c‖W‖². Under a unit Gaussian, its Fisher is the Gauss-Newton matrix."""
        value = Gaussian(self.policy.heads(batch.inputs, batch.history)[1], weights=batch.weights)
        loss = 0.5 * value.average(tf.square(value.parameters[0][..., 0] - batch.returns))
        if decay := self.settings.critic_weight_decay:
            loss += decay * sum(map(tf.nn.l2_loss, self.decayed))
        return Objective(loss, [value], [])

    def joint(self, batch: Batch) -> Objective:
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

    def distribution(self, batch: Batch, outputs: tf.Tensor | None = None) -> Any:
        if outputs is None:
            outputs = self.policy.heads(batch.inputs, batch.history, batch.activations, critic=False)[0]
        return self.policy.distribution(outputs, batch.masks, weights=batch.weights)

    @property
    def decayed(self) -> list[Any]:
        """The critic's kernels."""
        return [v for v in self.policy.trainable("critic", "value") if len(v.shape) > 1]
