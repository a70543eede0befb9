"""From gradients to a step: the natural gradient, the trust region and momentum.

Δ = F⁻¹ ∇                       F is the damped, block-diagonal Fisher matrix
vFv = lr² ⟨∇, Δ⟩                twice the KL that the step lr·Δ is predicted to cause
scale = min(1, √(2δ / vFv))     δ is `max_kl`
m ← μ m + (1 − μ) scale Δ
θ ← θ − lr m
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from acktr.curvature.capture.variables import Variables
from acktr.curvature.fisher import Fisher
from acktr.curvature.hyperparameters import Hyperparameter, Schedule
from acktr.curvature.skips import Cause
from acktr.curvature.state import State, by_path
from acktr.errors import InputError, require_range
from acktr.kfac_utils import Vectors, inner, scale_all

_KL_TOLERANCE = 1.1  # a measured KL may be this many times the bound
_MAX_GROWTH, _MAX_SHRINK, _MAX_TRIES = 2.0, 0.1, 12


class StepInfo(NamedTuple):
    """What a step did, as scalar tensors."""

    loss: tf.Tensor | None  # before the step; None unless it comes from `step`
    vFv: tf.Tensor  # before the clip
    kl: tf.Tensor  # measured with `measure_kl`, else predicted: scale² · vFv / 2
    scale: tf.Tensor  # what the trust region multiplied the step by
    skipped: tf.Tensor  # the weights did not move: something was not finite, or the bound would not hold


class Proposal(NamedTuple):
    """A step that has not been taken yet."""

    velocities: Vectors  # the new m, for each variable
    learning_rate: tf.Tensor
    vFv: tf.Tensor
    scale: tf.Tensor

    @property
    def steps(self) -> Vectors:
        """What would be added to each variable."""
        return scale_all(self.velocities, -self.learning_rate)


@dataclass(frozen=True)
class ColdStart:
    """Momentum SGD on the clipped gradient, while the first statistics gather."""

    steps: int
    learning_rate: Schedule | None
    max_norm: float | None


class Descent:
    def __init__(
        self,
        variables: Variables,
        learning_rate: Schedule,
        max_kl: Schedule,
        damping: Schedule,
        momentum: float,
        cold: ColdStart,
    ) -> None:
        require_range("momentum", momentum, 0, below=1)
        require_range("cold_steps", cold.steps, 0)
        require_range("cold_max_norm", cold.max_norm, above=0)
        self._variables, self._momentum, self._cold = variables, momentum, cold
        self.iterations = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.skipped_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        timing = self.iterations, variables.dtype
        self.learning_rate = self.cold_learning_rate = Hyperparameter("learning_rate", learning_rate, *timing)
        if cold.learning_rate is not None:
            self.cold_learning_rate = Hyperparameter("cold_learning_rate", cold.learning_rate, *timing)
        self.max_kl = Hyperparameter("max_kl", max_kl, *timing)
        self.damping = Hyperparameter("damping", damping, *timing)
        moving = variables.values if momentum else []
        self.velocities = [tf.Variable(tf.zeros(v.shape, variables.dtype), trainable=False) for v in moving]

    def state(self) -> State:
        return by_path(
            iterations=self.iterations,
            skipped_steps=self.skipped_steps,
            learning_rate=self.learning_rate.state(),
            cold_learning_rate={} if self._cold.learning_rate is None else self.cold_learning_rate.state(),
            max_kl=self.max_kl.state(),
            damping=self.damping.state(),
            velocities=self.velocities,
        )

    def whiten_and_clip(self, fisher: Fisher, gradients: Vectors) -> tuple[Vectors, tf.Tensor, tf.Tensor]:
        """scale · Δ, vFv and scale."""
        directions = fisher.multiply(gradients, power=-1)
        products = [inner(g, d) for g, d in zip(gradients, directions, strict=True) if g is not None]
        vFv, limit = self.learning_rate() ** 2 * sum(products), 2 * self.max_kl()
        scale = tf.where(vFv > limit, tf.sqrt(limit / vFv), 1)
        return scale_all(directions, scale), vFv, scale

    def propose(self, fisher: Fisher, gradients: Vectors) -> Proposal:
        def natural() -> Proposal:
            updates, vFv, scale = self.whiten_and_clip(fisher, gradients)
            # The cold start's velocity is in other units, so it is dropped at the changeover.
            kept = tf.where(tf.equal(self.iterations, self._cold.steps), tf.zeros_like(vFv), self._momentum)
            velocities = self._add_momentum(kept, scale_all(updates, 1 - self._momentum))
            return Proposal(velocities, self.learning_rate(), vFv, scale)

        def cold() -> Proposal:
            norm = tf.linalg.global_norm(gradients)
            clip = tf.minimum(self._cold.max_norm / norm, 1) if self._cold.max_norm else 1
            velocities = self._add_momentum(self._momentum, scale_all(gradients, clip))
            vFv = tf.where(tf.math.is_finite(norm), tf.zeros_like(norm), math.nan)  # for `is_sound`
            return Proposal(velocities, self.cold_learning_rate(), vFv, tf.ones_like(norm))

        if all(gradient is None for gradient in gradients):
            raise InputError(
                "No variable has a gradient. Compute the loss from the optimizer's variables, "
                "with TensorFlow ops that have gradients."
            )
        if not self._cold.steps:
            return natural()
        gradients = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
        return tf.cond(self.iterations < self._cold.steps, cold, natural)

    def apply(
        self, fisher: Fisher, proposal: Proposal, kl_from_now: Callable[[], Callable[[], tf.Tensor]] | None
    ) -> StepInfo:
        """Moves the variables. With `kl_from_now`, the step is rescaled to a measured KL of the bound."""
        zero, one = tf.zeros_like(proposal.vFv), tf.ones_like(proposal.vFv)

        def attempt() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            """The multiple of the step that was taken, its KL, and whether one was."""
            move, undo = self._variables.mover(proposal.steps)
            if kl_from_now is None:
                move(one)
                return one, proposal.scale**2 * proposal.vFv / 2, tf.constant(True)
            if self._variables.constraints:
                move(zero)  # initial weights may break a constraint, and no shorter step shrinks that jump
            measure = kl_from_now()

            def kl_at(multiple: tf.Tensor) -> tf.Tensor:
                move(multiple)
                return measure()

            # A clipped step may grow, but never past what the learning rate asks for.
            multiple, kl, held = _search(kl_at, self.max_kl(), longest=1 / proposal.scale)
            tf.cond(held, lambda: None, undo)
            return multiple, kl, held

        multiple, kl, taken = tf.cond(
            self.is_sound(fisher, proposal), attempt, lambda: (zero, zero, tf.constant(False))
        )
        self.record(proposal, multiple, taken)
        kl, scale = tf.where(taken, kl, zero), tf.where(taken, proposal.scale * multiple, zero)
        return StepInfo(None, proposal.vFv, kl, scale, ~taken)

    def record(self, proposal: Proposal, multiple: tf.Tensor | float, taken: tf.Tensor) -> None:
        """Brings the momentum and the counters in line with the step that was taken, if one was."""

        def keep_momentum() -> None:
            for m, velocity in zip(self.velocities, proposal.velocities, strict=False):
                if velocity is not None:
                    m.assign(multiple * velocity)

        tf.cond(taken, keep_momentum, lambda: None)
        self.iterations.assign_add(tf.cast(taken, tf.int64))
        self.skipped_steps.assign_add(tf.cast(~taken, tf.int64))

    def is_sound(self, fisher: Fisher, proposal: Proposal) -> tf.Tensor:
        """Whether the latest statistics and the step are finite. Any non-finite entry spoils vFv."""
        return tf.math.is_finite(proposal.vFv) & fisher.last_update_finite & self._settings_are_valid()

    def explain_skip(self, fisher: Fisher, vFv: tf.Tensor, loss: tf.Tensor | None = None) -> list[tf.Tensor]:
        """The `Cause` of the step that was just skipped, and the counts of steps taken and skipped."""
        passed = {  # each of these can spoil those after it
            Cause.STATISTICS: fisher.last_update_finite,
            Cause.LOSS: loss is None or tf.math.is_finite(loss),
            Cause.SETTINGS: self._settings_are_valid(),
            Cause.GRADIENT: tf.math.is_finite(vFv),
        }
        cause = tf.constant(Cause.KL.value)
        for earlier, held in reversed(passed.items()):
            cause = tf.where(held, cause, earlier.value)
        return [cause, tf.identity(self.iterations), tf.identity(self.skipped_steps)]

    def _settings_are_valid(self) -> tf.Tensor:
        """A number is checked when it is given, but a schedule or a variable can come to any value."""
        rate, damping = self.learning_rate(), self.damping()
        if self._cold.steps:
            rate = tf.where(self.iterations < self._cold.steps, self.cold_learning_rate(), rate)
        return tf.reduce_all(tf.stack([rate, damping, self.max_kl()]) >= 0) & tf.math.is_finite(
            rate + damping
        )

    def _add_momentum(self, kept: tf.Tensor | float, updates: Vectors) -> Vectors:
        if not self._momentum:
            return updates
        pairs = zip(self.velocities, updates, strict=True)
        return [None if update is None else kept * m + tf.convert_to_tensor(update) for m, update in pairs]


def _search(
    kl_at: Callable[[tf.Tensor], tf.Tensor], max_kl: tf.Tensor, longest: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Finds the multiple of a step, at most `longest`, whose measured KL is the bound.

    The KL is nearly quadratic, so one correction by √(δ/KL) usually settles it. Only the first may lengthen
    the step. Returns the last multiple given to `kl_at`, its KL, and whether that is within the bound.
    """

    def attempt(tries: tf.Tensor, multiple: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        kl = kl_at(multiple)
        correction = tf.clip_by_value(tf.sqrt(max_kl / tf.maximum(kl, 1e-30)), _MAX_SHRINK, _MAX_GROWTH)
        corrected = tf.minimum(multiple * tf.where(tf.math.is_finite(kl), correction, _MAX_SHRINK), longest)
        too_short = (tries == 0) & (kl * _KL_TOLERANCE < max_kl) & (corrected > multiple)
        return tries + 1, corrected, multiple, kl, (kl <= _KL_TOLERANCE * max_kl) & ~too_short

    one = tf.ones_like(max_kl)
    _, _, multiple, kl, settled = tf.while_loop(
        lambda tries, _, __, ___, settled: ~settled & (tries < _MAX_TRIES), attempt, (0, one, one, one, False)
    )
    return multiple, kl, settled
