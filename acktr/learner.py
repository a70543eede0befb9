"""One ACKTR update: the actor's and the critic's losses, and their K-FAC steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.config import Settings
from acktr.curvature.layers import KINDS
from acktr.curvature.tracing import GraphFunction
from acktr.distributions import Distribution, Gaussian
from acktr.kfac import KfacOptimizer, StepInfo
from acktr.policies import ActorCritic
from acktr.runner import Rollout

__all__: list[str] = []

_CNN_CHUNK = 160  # frames per backward pass, which bounds the memory of the activations
_KL_SAMPLE = 64  # frames on which a CNN's KL is measured for the logs
_SHARED_VALUE_STD = (
    0.5  # weighs the value against the policy in a shared trust region, as in the paper's code
)
_BLOCKS = {
    "kronecker": {},
    "diagonal": dict.fromkeys(("dense", "conv", "bias"), "diagonal"),
    "none": dict.fromkeys(KINDS, "identity"),
}


class Batch(NamedTuple):
    inputs: tf.Tensor
    actions: tf.Tensor
    advantages: tf.Tensor
    returns: tf.Tensor
    weights: tf.Tensor | None


class Objective(NamedTuple):
    loss: tf.Tensor
    predictions: list[Distribution]
    logged: list[tf.Tensor]


class UpdateReport(NamedTuple):
    policy_loss: float  # with the entropy bonus
    policy_entropy: float
    kl: float  # the policy's, measured
    vFv: float
    scale: float
    skipped: float


class Learner:
    def __init__(self, policy: ActorCritic, settings: Settings, weighted: bool, seed: int) -> None:
        self._policy, self._settings, self._weighted = policy, settings, weighted
        common: dict[str, Any] = {
            "damping": settings.damping,
            "factored_damping": settings.factored_damping,
            "stats_decay": settings.stats_decay,
            "subsample": settings.subsample or None,
            "default_blocks": _BLOCKS[settings.curvature],
            "compile": not policy.is_cnn,
            "seed": seed,
        }
        self._actor = _Trainable(
            self._shared_objective if settings.shared_trunk else self._actor_objective,
            policy.variables if settings.shared_trunk else policy.actor_variables(),
            learning_rate=settings.learning_rate,
            momentum=settings.momentum,
            measure_kl=settings.measure_kl,
            **common,
        )
        self._critic = None
        if not settings.shared_trunk:
            self._critic = _Trainable(
                self._critic_objective,
                policy.critic_variables(),
                learning_rate=settings.critic_learning_rate,
                max_kl=settings.critic_max_kl,
                momentum=settings.critic_momentum,
                estimation_mode="exact",  # one output, so the Gauss-Newton matrix takes a single pass
                **common,
            )
        self._update = GraphFunction(self._update_graph)

    def update(self, rollout: Rollout, max_kl: float) -> UpdateReport:
        advantages = rollout.advantages
        if self._settings.normalize_advantages and rollout.valid.sum() > 1:
            known = advantages[rollout.valid]
            advantages = (advantages - known.mean()) / (known.std() + np.float32(1e-8))
        weights = rollout.valid.astype(np.float32) if self._weighted else None
        batch = Batch(rollout.inputs, rollout.actions, advantages, rollout.returns, weights)
        for trainable in filter(None, (self._actor, self._critic)):
            trainable.optimizer.build(batch)  # here, so that its check stays out of the graph
        return UpdateReport(*self._update(batch, np.float32(max_kl)).numpy().tolist())

    def _actor_objective(self, batch: Batch, outputs: tf.Tensor | None = None) -> Objective:
        """−mean(A · log π) − c · entropy."""
        outputs = self._policy.heads(batch.inputs)[0] if outputs is None else outputs
        policy = self._policy.distribution(outputs, weights=batch.weights)
        entropy = policy.average(policy.entropy())
        surrogate = policy.average(batch.advantages * policy.log_prob(batch.actions))
        loss = -surrogate - self._settings.entropy_coef * entropy
        return Objective(loss, [policy], [loss, entropy])

    def _critic_objective(self, batch: Batch) -> Objective:
        """½ mean((V − return)²). Under a unit Gaussian, its Fisher is the Gauss-Newton matrix."""
        value = Gaussian(self._policy.heads(batch.inputs)[1], weights=batch.weights)
        return Objective(-value.average(value.log_prob(batch.returns)), [value], [])

    def _shared_objective(self, batch: Batch) -> Objective:
        outputs, values = self._policy.heads(batch.inputs)
        actor, value = (
            self._actor_objective(batch, outputs),
            Gaussian(values, _SHARED_VALUE_STD, weights=batch.weights),
        )
        loss = actor.loss + self._settings.value_coef * value.average(tf.square(values - batch.returns))
        return Objective(loss, [*actor.predictions, value], actor.logged)

    def _update_graph(self, batch: Batch, max_kl: tf.Tensor) -> tf.Tensor:
        """The whole update, as a single TensorFlow call."""
        policy, settings = self._policy, self._settings
        stride = max(1, batch.inputs.shape[0] // _KL_SAMPLE) if policy.is_cnn else 1
        before = policy.distribution(policy.heads(batch.inputs[::stride])[0])

        self._actor.optimizer.max_kl = max_kl
        self._actor.optimizer.update_statistics(batch)
        # Exploration would collapse if the log-std took its whole natural gradient.
        info, logged = self._actor.descend(batch, slowed=policy.log_std, rate=settings.log_std_rate)
        kl, skipped = info.kl, info.skipped
        if settings.shared_trunk or not settings.measure_kl:  # else the optimizer has measured this very KL
            kl = before.average(before.kl(policy.distribution(policy.heads(batch.inputs[::stride])[0])))

        if self._critic:
            self._critic.optimizer.update_statistics(batch)
            for _ in range(settings.critic_steps):
                skipped |= self._critic.descend(batch)[0].skipped
        return tf.stack([*logged, kl, info.vFv, info.scale, tf.cast(skipped, tf.float32)])


class _Trainable:
    """An objective, the variables that it trains, and their optimizer."""

    def __init__(
        self,
        objective: Callable[[Batch], Objective],
        variables: Sequence[tf.Variable],
        compile: bool,
        **options: Any,
    ) -> None:
        self._objective, self._variables = objective, list(variables)
        self.optimizer = KfacOptimizer(
            lambda batch: objective(batch)[:2], variables, jit_compile=compile, **options
        )
        evaluate = self._evaluate if compile else self._evaluate_in_chunks
        self._gradients = GraphFunction(evaluate, jit_compile=compile)

    def descend(
        self, batch: Batch, slowed: tf.Variable | None = None, rate: float = 1
    ) -> tuple[StepInfo, list[tf.Tensor]]:
        gradients, logged = self._gradients(batch)
        pairs = [(rate * g if v is slowed else g, v) for g, v in zip(gradients, self._variables, strict=True)]
        return self.optimizer.apply_gradients(pairs), logged

    def _evaluate(self, batch: Batch) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        objective = self._objective(batch)
        return tf.gradients(objective.loss, self._variables), objective.logged

    def _evaluate_in_chunks(self, batch: Batch) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        size, total = batch.inputs.shape[0], None
        weights = tf.ones(size) if batch.weights is None else batch.weights
        for start in range(0, size, _CNN_CHUNK):
            with tf.control_dependencies(tf.nest.flatten(total) if total else []):  # one chunk at a time
                chunk = slice(start, start + _CNN_CHUNK)
                part = self._evaluate(Batch(*(None if rows is None else rows[chunk] for rows in batch)))
            share = tf.math.divide_no_nan(tf.reduce_sum(weights[chunk]), tf.reduce_sum(weights))
            part = tf.nest.map_structure(functools.partial(tf.multiply, share), part)
            total = tf.nest.map_structure(tf.add, total, part) if total else part
        assert total is not None
        return total
