"""From gradients to a step: the natural gradient, the trust region and momentum.

Δ = F⁻¹ ∇                       F is the damped, block-diagonal Fisher matrix
vFv = lr² ⟨∇, Δ⟩                twice the KL that the step lr·Δ is predicted to cause
scale = min(1, √(2δ / vFv))     δ is `max_kl`
m ← μ m + (1 − μ) scale Δ       μ is `momentum`
θ ← θ − lr m

With `max_change`, each layer's Δ is first shortened until the root mean square of lr·Δ is within that.

∇, Δ, m and θ have one vector for each variable, in its shape. Everything else is a scalar.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from acktr import arrays
from acktr.arrays import Tensor, Variable
from acktr.curvature.fisher import Fisher
from acktr.curvature.hyperparameters import Hyperparameter, Schedule
from acktr.curvature.layers import Layer
from acktr.curvature.parameters import Parameters, StepLine
from acktr.curvature.quadratic import ExactProducts, best_combination
from acktr.curvature.skips import Cause
from acktr.curvature.state import State, by_path
from acktr.errors import InputError, require_range
from acktr.kfac_utils import Vectors, inner, scale_all

_KL_TOLERANCE = 1.1  # a measured KL may be this many times the bound
_MAX_GROWTH, _MAX_SHRINK, _MAX_TRIES = 2.0, 0.1, 12

# Notes the present predictions, and returns a function that measures the KL from them to later ones.
KlFromNow = Callable[[], Callable[[], Tensor]]


class StepInfo(NamedTuple):
    """What a step did, as scalar tensors."""

    loss: Tensor | None  # before the step; None unless it comes from `step`
    vFv: Tensor  # before the clip
    kl: Tensor  # measured with `measure_kl`, else predicted: scale² · vFv / 2
    scale: Tensor  # what the trust region multiplied the step by
    skipped: Tensor  # the weights did not move: something was not finite, or the bound would not hold
    aux: Any = None  # from `step`: the third item that the loss function returned


class Proposal(NamedTuple):
    """A step that has not been taken yet."""

    velocities: Vectors  # the new m, for each variable
    learning_rate: Tensor
    vFv: Tensor
    scale: Tensor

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


class _Move(NamedTuple):
    """How far along a proposed step the variables went."""

    multiple: Tensor
    kl: Tensor
    taken: Tensor  # if not, they are back where they were


class Descent:
    """`propose` a step from the gradients, and then `apply` it."""

    def __init__(
        self,
        parameters: Parameters,
        learning_rate: Schedule,
        max_kl: Schedule,
        damping: Schedule,
        momentum: float,
        cold: ColdStart,
        max_change: Schedule | None = None,
    ) -> None:
        require_range("cold_steps", cold.steps, 0)
        require_range("cold_max_norm", cold.max_norm, above=0)
        self._xp = xp = arrays.of(parameters.dtype)
        self._parameters, self._cold = parameters, cold
        self.iterations = xp.variable(xp.cast(0, xp.int64))
        self.skipped_steps = xp.variable(xp.cast(0, xp.int64))
        self.velocities: list[Variable] = []
        self.set_momentum(momentum)

        def hyperparameter(name: str, given: Schedule) -> Hyperparameter:
            return Hyperparameter(name, given, self.iterations, parameters.dtype)

        self.learning_rate = self.cold_learning_rate = hyperparameter("learning_rate", learning_rate)
        if cold.learning_rate is not None:
            self.cold_learning_rate = hyperparameter("cold_learning_rate", cold.learning_rate)
        self.max_kl = hyperparameter("max_kl", max_kl)
        self.damping = hyperparameter("damping", damping)
        self._max_change = None if max_change is None else hyperparameter("max_change", max_change)

    def set_momentum(self, momentum: float) -> None:
        """A graph that was traced earlier keeps the old one."""
        require_range("momentum", momentum, 0, below=1)
        xp, parameters, self._momentum = self._xp, self._parameters, momentum
        if momentum and not self.velocities:
            self.velocities = [xp.variable(xp.zeros(v.shape, parameters.dtype)) for v in parameters.values]

    def whiten_and_clip(self, fisher: Fisher, gradients: Vectors) -> tuple[Vectors, Tensor, Tensor]:
        """scale · Δ, vFv and scale."""
        directions, curvature = self._directions(fisher, gradients)
        vFv = self.learning_rate() ** 2 * curvature
        scale = self._clip(vFv)
        return scale_all(directions, scale), vFv, scale

    def _directions(self, fisher: Fisher, gradients: Vectors) -> tuple[Vectors, Tensor]:
        """Δ and ⟨Δ, F Δ⟩."""
        xp, max_change, terms = self._xp, self._max_change, []
        if max_change is None:
            directions = fisher.multiply(gradients, power=-1)
            return directions, sum(
                inner(g, d) for g, d in zip(gradients, directions, strict=True) if g is not None
            )

        limit, rate = max_change(), self.learning_rate()

        def shorten(layer: Layer, gradient: Tensor, direction: Tensor) -> Tensor:
            allowed = limit * xp.cast(self._parameters.units.get(layer.pieces[0].variable, 1), limit.dtype)
            change = rate * xp.sqrt(xp.mean(xp.square(direction)))
            share = xp.where(change > allowed, allowed / change, 1)
            terms.append(share**2 * inner(gradient, direction))
            return share * direction

        return fisher.multiply(self._dense(gradients), -1, shorten), sum(terms)

    def _dense(self, vectors: Vectors) -> Vectors:
        return [None if vector is None else self._xp.dense(vector) for vector in vectors]

    def _clip(self, vFv: Tensor) -> Tensor:
        limit = 2 * self.max_kl()
        return self._xp.where(vFv > limit, self._xp.sqrt(limit / vFv), 1)

    def propose(self, fisher: Fisher, gradients: Vectors, exact: ExactProducts | None = None) -> Proposal:
        """The next step. Neither the variables nor the momentum change.

        With `exact`, the quadratic model weighs Δ and m, and the rate is the share of its step to take.
        """
        if all(gradient is None for gradient in gradients):
            raise InputError(
                "No variable has a gradient. Compute the loss from the optimizer's variables, "
                "with ops that have gradients."
            )
        if self._cold.steps or exact:
            gradients = self._dense(gradients)

        def warm_step() -> Proposal:
            return (
                self._modelled_step(fisher, gradients, exact)
                if exact
                else self._natural_step(fisher, gradients)
            )

        if not self._cold.steps:
            return warm_step()
        return self._xp.cond(
            self.iterations < self._cold.steps, lambda: self._cold_step(gradients), warm_step
        )

    def _natural_step(self, fisher: Fisher, gradients: Vectors) -> Proposal:
        xp = self._xp
        updates, vFv, scale = self.whiten_and_clip(fisher, gradients)
        # The cold start's velocity is in other units, so it is dropped at the changeover.
        kept = xp.where(xp.equal(self.iterations, self._cold.steps), xp.zeros_like(vFv), self._momentum)
        velocities = self._add_momentum(kept, scale_all(updates, 1 - self._momentum))
        return Proposal(velocities, self.learning_rate(), vFv, scale)

    def _modelled_step(self, fisher: Fisher, gradients: Vectors, exact: ExactProducts) -> Proposal:
        """m ← scale · (α Δ + μ m)."""
        directions = fisher.multiply(gradients, power=-1)
        last = [
            None if d is None else self._xp.read(m) for d, m in zip(directions, self.velocities, strict=True)
        ]
        alpha, mu, curvature = best_combination(gradients, directions, last, exact, self.damping())
        vFv = self.learning_rate() ** 2 * curvature
        scale = self._clip(vFv)
        velocities = self._add_momentum(scale * mu, scale_all(directions, scale * alpha))
        return Proposal(velocities, self.learning_rate(), vFv, scale)

    def _cold_step(self, gradients: Vectors) -> Proposal:
        """m ← μ m + min(1, max_norm / ‖∇‖) ∇."""
        xp = self._xp
        norm = xp.global_norm([gradient for gradient in gradients if gradient is not None])
        clip = xp.minimum(self._cold.max_norm / norm, 1) if self._cold.max_norm else 1
        velocities = self._add_momentum(self._momentum, scale_all(gradients, clip))
        vFv = xp.where(xp.isfinite(norm), xp.zeros_like(norm), math.nan)  # for `is_sound`
        return Proposal(velocities, self.cold_learning_rate(), vFv, xp.ones_like(norm))

    def _add_momentum(self, kept: Tensor | float, updates: Vectors) -> Vectors:
        if not self.velocities:
            return updates
        pairs = zip(self.velocities, updates, strict=True)
        return [None if update is None else kept * m + self._xp.dense(update) for m, update in pairs]

    def apply(self, fisher: Fisher, proposal: Proposal, kl_from_now: KlFromNow | None) -> StepInfo:
        """Moves the variables. With `kl_from_now`, the step is rescaled to a measured KL of the bound."""
        xp, zero = self._xp, self._xp.zeros_like(proposal.vFv)

        def move() -> _Move:
            return self._move(proposal) if kl_from_now is None else self._move_measured(proposal, kl_from_now)

        def stay() -> _Move:
            return _Move(zero, zero, taken=xp.cast(False, xp.boolean))

        multiple, kl, taken = xp.cond(self.is_sound(fisher, proposal), move, stay)
        self.record(proposal, multiple, taken)
        kl, scale = xp.where(taken, kl, zero), xp.where(taken, proposal.scale * multiple, zero)
        return StepInfo(loss=None, vFv=proposal.vFv, kl=kl, scale=scale, skipped=~taken)

    def _move(self, proposal: Proposal) -> _Move:
        xp, one = self._xp, self._xp.ones_like(proposal.vFv)
        StepLine(self._parameters, proposal.steps).move_to(1)
        return _Move(one, kl=proposal.scale**2 * proposal.vFv / 2, taken=xp.cast(True, xp.boolean))

    def _move_measured(self, proposal: Proposal, kl_from_now: KlFromNow) -> _Move:
        xp, line = self._xp, StepLine(self._parameters, proposal.steps)
        if self._parameters.constraints:
            # Initial weights may break a constraint, and no shorter step shrinks that jump.
            line.move_to(xp.zeros_like(proposal.vFv))
        measure = kl_from_now()

        def kl_at(multiple: Tensor) -> Tensor:
            line.move_to(multiple)
            return measure()

        # A clipped step may grow, but never past what the learning rate asks for.
        last = _search(kl_at, self.max_kl(), longest=1 / proposal.scale)
        xp.when(~last.settled, line.move_back)
        return _Move(last.multiple, last.kl, taken=last.settled)

    def record(self, proposal: Proposal, multiple: Tensor | float, taken: Tensor) -> None:
        """Brings the momentum and the counters in line with the step that was taken, if one was."""
        xp = self._xp

        def keep_momentum() -> None:
            for m, velocity in zip(self.velocities, proposal.velocities, strict=False):
                if velocity is not None:
                    xp.assign(m, multiple * velocity)

        xp.when(taken, keep_momentum)
        xp.assign_add(self.iterations, xp.cast(taken, xp.int64))
        xp.assign_add(self.skipped_steps, xp.cast(~taken, xp.int64))

    def is_sound(self, fisher: Fisher, proposal: Proposal) -> Tensor:
        """Whether the latest statistics and the step are finite. Any non-finite entry spoils vFv."""
        return self._xp.isfinite(proposal.vFv) & fisher.last_update_finite & self._settings_are_valid()

    def explain_skip(self, fisher: Fisher, vFv: Tensor, loss: Tensor | None = None) -> list[Tensor]:
        """The `Cause` of the step that was just skipped, and the counts of steps taken and skipped."""
        xp = self._xp
        passed = {  # each of these can spoil those after it, so the first that failed is the cause
            Cause.STATISTICS: fisher.last_update_finite,
            Cause.LOSS: xp.cast(True, xp.boolean) if loss is None else xp.isfinite(loss),
            Cause.SETTINGS: self._settings_are_valid(),
            Cause.GRADIENT: xp.isfinite(vFv),
        }
        cause = Cause.KL.value
        for earlier, held in reversed(passed.items()):
            cause = xp.where(held, cause, earlier.value)
        return [cause, xp.read(self.iterations), xp.read(self.skipped_steps)]

    def _settings_are_valid(self) -> Tensor:
        """A number is checked when it is given, but a schedule or a variable can come to any value."""
        xp, rate, damping = self._xp, self.learning_rate(), self.damping()
        if self._cold.steps:
            rate = xp.where(self.iterations < self._cold.steps, self.cold_learning_rate(), rate)
        return xp.all(xp.stack([rate, damping, self.max_kl()]) >= 0) & xp.isfinite(rate + damping)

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


class _Trial(NamedTuple):
    """The latest try of the search."""

    number: Tensor | int
    multiple: Tensor  # of the step
    kl: Tensor  # as measured there
    settled: Tensor  # the KL is within the bound, and no longer step is to be tried
    next_multiple: Tensor


def _search(kl_at: Callable[[Tensor], Tensor], max_kl: Tensor, longest: Tensor) -> _Trial:
    """Looks for the multiple of a step, at most `longest`, whose measured KL is the bound δ.

    The KL is nearly quadratic in the multiple, so one correction by √(δ/KL) usually settles it. Only the
    first may lengthen the step.
    """
    xp = arrays.of(max_kl)

    def try_next(last: _Trial) -> _Trial:
        multiple = last.next_multiple
        kl = kl_at(multiple)
        correction = xp.sqrt(max_kl / xp.maximum(kl, 1e-30))
        correction = xp.maximum(xp.minimum(correction, _MAX_GROWTH), _MAX_SHRINK)
        corrected = xp.minimum(multiple * xp.where(xp.isfinite(kl), correction, _MAX_SHRINK), longest)
        too_short = xp.equal(last.number, 0) & (kl * _KL_TOLERANCE < max_kl) & (corrected > multiple)
        settled = (kl <= _KL_TOLERANCE * max_kl) & ~too_short
        return _Trial(last.number + 1, multiple, kl, settled, next_multiple=corrected)

    one = xp.ones_like(max_kl)
    start = _Trial(0, multiple=one, kl=one, settled=xp.cast(False, xp.boolean), next_multiple=one)
    return xp.while_loop(lambda last: ~last.settled & (last.number < _MAX_TRIES), try_next, start)
