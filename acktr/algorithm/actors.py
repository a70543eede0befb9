"""The actor: the policy's loss, and the step that it takes on it."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from acktr.algorithm import paper_block
from acktr.algorithm.gradients import Gradient
from acktr.algorithm.interface import ActorReport, Skip
from acktr.algorithm.losses import joint_loss, policy_loss
from acktr.algorithm.minimizers import make_minimizer
from acktr.algorithm.setup import Setup
from acktr.algorithm.transitions import Transitions
from acktr.common.normalizers import Moments
from acktr.common.widening import too_narrow
from acktr.config.settings import LOG_STD_LIMITS
from acktr.config.step_settings import StepSettings
from acktr.curvature.teamwork import team_mean
from acktr.nets.layers import Activations
from acktr.nets.weights import Owner, Role
from acktr.runner import Rollout

_KL_STRIDE = 21  # a large network's KL is measured for the logs on every so many transitions


class PolicyGradientActor:
    """In a joint update, its loss and its variables include the critic's."""

    def __init__(self, setup: Setup) -> None:
        policy, settings = setup.policy, setup.settings
        self._policy, self._settings, self._team = policy, settings, setup.team
        self._stopwatch = setup.stopwatch
        owners = (Owner.ACTOR, Owner.CRITIC) if settings.is_joint else (Owner.ACTOR,)
        weights = policy.weights.trainable(*owners)

        # Exploration would collapse if the log-std took its whole natural gradient. In a CNN, the noise of
        # the large dense layer fills the trust region, and would starve the small layers.
        rates = {
            Role.LOG_STD: settings.log_std_rate,
            Role.HEAD: settings.head_rate,
            Role.CONVOLUTION: settings.conv_rate,
        }
        self._rates = [rates.get(weight.role, 1) for weight in weights]

        blocks = []
        if policy.log_std is not None and not settings.log_std_curvature:
            blocks.append((policy.log_std, paper_block.block_for(policy.log_std, setup.team.share)))
        step = StepSettings.of_actor(settings, policy.widest_layer)
        loss = functools.partial(joint_loss if settings.is_joint else policy_loss, policy, settings)
        self.minimizer = make_minimizer(setup, loss, weights, step, blocks)
        self._knows_kl = self.minimizer.has_curvature and step.measure_kl and not settings.is_joint

        self._statistics = setup.graph(self.minimizer.update_statistics)
        self._gradient = setup.graph(self.minimizer.gradient, jit_compile=setup.uses_xla)
        self._descend = setup.graph(self._step)

    def build(self, batch: Transitions) -> None:
        self.minimizer.build(batch)

    def state(self) -> dict[str, tf.Variable]:
        return self.minimizer.state()

    def update_statistics(self, batch: Transitions) -> None:
        if self.minimizer.has_curvature:
            self._stopwatch.lap("other")
            self._statistics(batch)
            self._stopwatch.lap("statistics")

    def gradient(self, batch: Transitions, activations: list[Activations]) -> Gradient:
        """Uses up the `activations` that acting has kept: they are large, and hold only for these weights."""
        self._stopwatch.lap("other")
        gradient = self._gradient(batch, activations)
        activations.clear()
        self._stopwatch.lap("gradient")
        return gradient

    def descend(
        self, batch: Transitions, gradient: Gradient, max_kl: float, learning_rate: float
    ) -> ActorReport:
        # Figures go in and out packed, since each tensor that crosses to or from a graph costs time.
        before = self.minimizer.queue_seconds()
        packed = self._descend(batch, gradient, tf.constant([max_kl, learning_rate], tf.float32))
        after = self.minimizer.queue_seconds()
        self._stopwatch.lap("step", {phase: after[phase] - before[phase] for phase in after})
        loss, entropy, kl, vFv, scale, skip = packed.numpy().tolist()
        return ActorReport(loss, entropy, kl, vFv, scale, Skip(int(skip)))

    def raise_noise(self, std: float) -> None:
        """To at least this standard deviation, if the actions are continuous."""
        if std and (log_std := self._policy.log_std) is not None:
            log_std.assign(tf.maximum(log_std, math.log(std)))

    def widen_unbounded_actions(self, rollout: Rollout, advantages: np.ndarray) -> None:
        """At steps of a fraction of its noise, an action without a bound would take for ever to get far."""
        if self._policy.units is None:
            return
        means, advantages = rollout.outputs[rollout.valid], advantages[rollout.valid]
        noise = (rollout.actions[rollout.valid] - means) / rollout.std
        centred = advantages - Moments.of(advantages, self._team).mean
        if (narrow := too_narrow(means, noise, centred, self._team) & ~self._policy.actions.bounded).any():
            self._policy.widen(narrow)

    def _step(self, batch: Transitions, gradient: Gradient, schedule: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._rates, team_mean(self._team, gradient.by_variable), strict=True)
        weighted = [tensor if rate == 1 else rate * tensor for rate, tensor in pairs]
        measure_kl = None if self._knows_kl else self._kl_from_now(batch)
        step = self.minimizer.descend(batch, weighted, *tf.unstack(schedule))
        self._keep_noise_in_range()
        kl = measure_kl() if measure_kl else step.kl
        loss, entropy = gradient.logged["loss"], gradient.logged["entropy"]
        return tf.stack([loss, entropy, kl, step.vFv, step.scale, tf.cast(step.skip, tf.float32)])

    def _keep_noise_in_range(self) -> None:
        """The floor is a share of an action's range, so an action without a range has no floor."""
        log_std, (lowest, highest) = self._policy.log_std, LOG_STD_LIMITS
        if log_std is not None:
            floor = min(self._settings.min_log_std, self._settings.initial_log_std)
            floors = np.where(self._policy.actions.bounded, floor, lowest).astype(np.float32)
            log_std.assign(tf.clip_by_value(log_std, floors, highest))

    def _kl_from_now(self, batch: Transitions) -> Callable[[], tf.Tensor]:
        """A function that measures the KL from the present policy to a later one, its noise included."""
        policy = self._policy
        if not policy.is_mlp:
            batch = batch.map(lambda rows: tf.gather(rows, np.arange(0, rows.shape[0], _KL_STRIDE)))
        before = policy.distribution(batch.outputs, batch.masks, batch.weights)

        def measure() -> tf.Tensor:
            outputs = policy.networks.outputs(batch.inputs, batch.history)
            return before.average(before.kl(policy.distribution(outputs, batch.masks, batch.weights)))

        return measure
