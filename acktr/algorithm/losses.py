"""What the actor and the critic minimise."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.algorithm.transitions import Transitions
from acktr.config.settings import Settings
from acktr.distributions import Distribution, Gaussian
from acktr.policies import ActorCritic


class Objective(NamedTuple):
    loss: tf.Tensor
    predictions: list[Distribution]  # whose Fisher is the curvature, and whose KL is bounded
    logged: dict[str, tf.Tensor]


def policy_loss(policy: ActorCritic, settings: Settings, batch: Transitions) -> Objective:
    outputs = policy.networks.outputs(batch.inputs, batch.history, batch.activations)
    return surrogate_loss(policy, settings, batch, outputs)


def surrogate_loss(
    policy: ActorCritic, settings: Settings, batch: Transitions, outputs: tf.Tensor
) -> Objective:
    """−mean(A · log π) − c · entropy + a penalty on policies that no advantage could bring back."""
    pi = policy.distribution(outputs, batch.masks, batch.weights)
    entropy = pi.average(pi.entropy())
    loss = -pi.average(batch.advantages * pi.log_prob(batch.actions)) - settings.entropy_coef * entropy
    if batch.barrier is not None and policy.log_std is None:
        # Unlike that of the entropy, the gradient of KL(uniform ‖ π) does not vanish as an action dies out.
        uniform = policy.distribution(tf.zeros_like(outputs), batch.masks)
        loss += pi.average(batch.barrier * uniform.kl(pi))
    if settings.overshoot_coef and policy.log_std is not None:
        # Far beyond a bound all samples are clipped alike, and no advantage could bring the mean back.
        mean, (lowest, highest) = pi.parameters[0], policy.actions.reach
        units = 1 if policy.units is None else policy.units
        excess = tf.nn.relu(mean - highest / units) + tf.nn.relu(lowest / units - mean)
        loss += settings.overshoot_coef * pi.average(tf.reduce_sum(tf.square(excess), -1))
    return Objective(loss, [pi], {"loss": loss, "entropy": entropy})


def value_loss(policy: ActorCritic, decay: float, kernels: Sequence[Any], batch: Transitions) -> Objective:
    """½ mean((V − R)²) + ½ decay ‖W‖². Under a unit Gaussian, its Fisher is the Gauss-Newton matrix."""
    value = Gaussian(policy.networks.values(batch.inputs, batch.history), weights=batch.weights)
    loss = 0.5 * value.average(tf.square(value.parameters[0][..., 0] - batch.returns))
    if decay:
        loss += decay * sum(map(tf.nn.l2_loss, kernels))
    return Objective(loss, [value], {})


def joint_loss(policy: ActorCritic, settings: Settings, batch: Transitions) -> Objective:
    """The policy's loss + c · mean((V − R)²), in one trust region."""
    outputs, values = policy.networks.outputs_and_values(batch.inputs, batch.history, batch.activations)
    actor = surrogate_loss(policy, settings, batch, outputs)
    value = Gaussian(values, settings.value_std, weights=batch.weights)
    error = value.average(tf.square(values[..., 0] - batch.returns))
    return Objective(actor.loss + settings.value_coef * error, [*actor.predictions, value], actor.logged)
