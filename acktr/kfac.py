"""The K-FAC optimizer: natural-gradient steps, with momentum, inside a KL trust region.

    Δ = F⁻¹ ∇                       F is the damped, block-diagonal Fisher matrix
    vFv = lr² ⟨∇, Δ⟩                twice the KL that the step lr·Δ is predicted to cause
    scale = min(1, √(2δ / vFv))     δ is `max_kl`
    m ← μ m + (1 − μ) scale Δ
    θ ← θ − lr m
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.curvature import replicas, trust_region
from acktr.curvature.blocks import BlockOptions
from acktr.curvature.estimator import MODES
from acktr.curvature.fisher import Fisher, Statistics
from acktr.curvature.hyperparameters import Hyperparameter, Schedule
from acktr.curvature.observer import Batch, Observation, Observer
from acktr.curvature.recipe import BlockChoice, Recipe
from acktr.curvature.tracing import GraphFunction, LossFunction
from acktr.curvature.variables import PerVariable, Variables
from acktr.errors import require_range
from acktr.kfac_utils import Vector, inner, scaled

__all__ = ["KfacOptimizer", "Proposal", "StepInfo"]

Vectors = list[Vector | None]  # one per variable
_as_written = tf.autograph.experimental.do_not_convert  # spares a caller's AutoGraph from rewriting all this


class StepInfo(NamedTuple):
    """What a step did, as scalar tensors."""

    loss: tf.Tensor | None  # before the step; None unless it comes from `step`
    vFv: tf.Tensor  # before the clip
    kl: tf.Tensor  # measured with `measure_kl`, else predicted: scale² · vFv / 2
    scale: tf.Tensor  # what the trust region multiplied the step by
    skipped: tf.Tensor  # the weights did not move, because something was not finite


class Proposal(NamedTuple):
    """A step that has not been taken yet."""

    velocities: Vectors  # the new m, for each variable; the step is −learning_rate · m
    learning_rate: tf.Tensor
    vFv: tf.Tensor
    scale: tf.Tensor


class KfacOptimizer(tf.Module):
    """K-FAC for any TensorFlow or Keras model, with no registration of layers.

    Args:
        loss_fn: maps a batch to `(loss, [distributions])`. The loss is a mean over the examples.
        variables: the variables to train.
        learning_rate, max_kl, damping: each a number, a variable, or a function of the step count.
            `max_kl` bounds the KL itself; None turns the trust region off.
        factored_damping: add the damping to each factor, not to their product.
        momentum: μ.
        estimation_mode: `gradients`, `empirical`, `curvature_prop` or `exact`.
        measure_kl: measure the real KL after each step, and rescale the step to hold the bound.
        stats_decay: the share of the averaged factors that each update keeps.
        weight_decay: the c of a penalty ½c‖W‖² in the loss, for all variables or for each. Adds to the damping.
        balance_damping: split factored damping by the factors' traces. False fixes π at 1.
        join_biases: treat a bias as a row of its kernel.
        blocks: the block for some variables, as pairs or a mapping by name.
        default_blocks: the block for a kind of layer.
        max_factor_size: a larger factor keeps only its diagonal.
        subsample: take statistics from this many random examples, and from at most 100 times as many rows.
        decompose_every, decomposition_lag: updates between eigendecompositions, and until one is installed.
            A lag of 0 is synchronous. By default both suit each factor's size.
        cold_steps: start with this many steps of momentum SGD, at `cold_learning_rate` if that is given,
            on gradients clipped to `cold_max_norm`.
        jit_compile: compile with XLA. It speeds up small dense networks, and slows CPU convolutions.
        seed: for the sampled estimation modes and the subsample.
    """

    def __init__(
        self,
        loss_fn: LossFunction,
        variables: Iterable[Any],
        learning_rate: Schedule = 0.25,
        max_kl: Schedule | None = 1e-3,
        damping: Schedule = 1e-2,
        factored_damping: bool = True,
        momentum: float = 0.9,
        estimation_mode: str = "gradients",
        measure_kl: bool = False,
        *,
        stats_decay: float = 0.95,
        weight_decay: float | PerVariable[float] = 0.0,
        balance_damping: bool = True,
        join_biases: bool = True,
        blocks: PerVariable[BlockChoice] = (),
        default_blocks: Mapping[str, BlockChoice] | None = None,
        max_factor_size: int = 4096,
        subsample: int | None = None,
        decompose_every: int | None = None,
        decomposition_lag: int | None = None,
        cold_steps: int = 0,
        cold_learning_rate: float | None = None,
        cold_max_norm: float = 0.5,
        jit_compile: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if estimation_mode not in MODES:
            raise ValueError(f"Unknown estimation_mode {estimation_mode!r}. Choose from: {', '.join(MODES)}.")
        if measure_kl and max_kl is None:
            raise ValueError("measure_kl needs a max_kl to hold.")
        require_range("momentum", momentum, 0, below=1)
        require_range("subsample", subsample, 1)
        require_range("cold_steps", cold_steps, 0)
        require_range("cold_learning_rate", cold_learning_rate, 0)
        require_range("cold_max_norm", cold_max_norm, above=0)
        self._variables = Variables(variables)
        self._momentum, self._measure_kl = momentum, measure_kl
        self._cold = _ColdStart(cold_steps, cold_learning_rate, cold_max_norm)
        dtype = self._variables.dtype

        # The names of attributes that hold variables are the keys of users' checkpoints.
        with tf.init_scope():
            self.iterations = tf.Variable(0, dtype=tf.int64, trainable=False)
            self.skipped_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._statistics_finite = tf.Variable(False, trainable=False)
            self._learning_rate = Hyperparameter("learning_rate", learning_rate, self.iterations, dtype)
            self._damping = Hyperparameter("damping", damping, self.iterations, dtype)
            self._max_kl = Hyperparameter("max_kl", math.inf if max_kl is None else max_kl, self.iterations, dtype)
            moving = self._variables.values if momentum else []
            self._velocities = [tf.Variable(tf.zeros(v.shape, dtype), trainable=False) for v in moving]

        if isinstance(weight_decay, int | float):
            weight_decay = [(variable, weight_decay) for variable in self._variables.values]
        max_rows = subsample and 100 * subsample
        self._recipe = Recipe(
            self._variables,
            BlockOptions(self._damping, dtype, factored_damping, balance_damping, max_factor_size, max_rows),
            stats_decay,
            self._variables.by_position(blocks),
            default_blocks or {},
            self._variables.by_position(weight_decay),
            join_biases,
            decompose_every,
            decomposition_lag,
        )
        self._observer = Observer(loss_fn, self._recipe, estimation_mode, subsample, seed)
        self._calls = _Calls()

        # XLA cannot call out to the queue, so only the graphs on either side of it are compiled.
        self._observe = GraphFunction(lambda batch: self._observer.observe(self._fisher, batch), jit_compile)
        self._gather = GraphFunction(lambda batch: self._observer.statistics(self._fisher, batch), jit_compile)
        self._average = GraphFunction(self._average_in, jit_compile)
        self._refresh = GraphFunction(lambda: self._fisher.refresh())
        self._multiply = GraphFunction(lambda vectors, power: self._fisher.multiply(vectors, power), jit_compile)
        self._descend = GraphFunction(lambda g, batch: self._apply(self._propose(g), batch), jit_compile)
        self._apply_proposal = GraphFunction(self._apply, jit_compile)
        self._step = GraphFunction(lambda batch: self._learn(self._observe(batch), batch))

    learning_rate = property(lambda self: self._learning_rate(), lambda self, new: self._learning_rate.assign(new))
    damping = property(lambda self: self._damping(), lambda self, new: self._damping.assign(new))
    max_kl = property(lambda self: self._max_kl(), lambda self, new: self._max_kl.assign(new))

    @_as_written
    def step(self, *batch: Any) -> StepInfo:
        """Updates the statistics from `loss_fn(*batch)`, then takes one step on its gradient."""
        self.build(*batch)
        with self._decomposition_errors():
            if replicas.in_replica():
                return replicas.once(self._learn, self._observe(batch), batch if self._measure_kl else ())
            return self._step(batch)

    @_as_written
    def build(self, *batch: Any) -> None:
        """Finds the layers and creates the state. The first call with a batch does this unasked."""
        if self._calls.checked:
            return
        survey = self._observer.survey(batch)
        if tf.executing_eagerly():
            self._observer.check(batch)

        def create(*_: Any) -> None:
            self._calls.checked = tf.executing_eagerly()
            if not hasattr(self, "_fisher"):
                with tf.init_scope():
                    self._fisher = Fisher(self._recipe, *survey)

        replicas.once(create)
        if not self._calls.checked:  # there are no values to check until the caller's graph runs
            tf.cond(self._fisher.updates == 0, lambda: self._observer.check(batch), lambda: None)

    def describe(self) -> str:
        """A table of each variable's block, factor sizes and memory."""
        if not hasattr(self, "_fisher"):
            return "No batch has been seen yet, so the layers are unknown. Call build or step first."
        return self._fisher.describe()

    @_as_written
    def update_statistics(self, *batch: Any) -> None:
        """Averages one batch's curvature into the factors."""
        self._calls.last_batch = batch if self._measure_kl else ()
        self.apply_statistics(self.compute_statistics(*batch))

    @_as_written
    def compute_statistics(self, *batch: Any) -> Statistics:
        """Nested sums and counts. Those of several batches add, with `tf.nest.map_structure(tf.add, …)`."""
        self.build(*batch)
        return self._gather(batch)

    @_as_written
    def apply_statistics(self, statistics: Statistics) -> None:
        """Averages statistics in. Non-finite ones are dropped, and steps skipped until finite ones come."""
        self._require_built()
        replicas.once(lambda total, _: self._average(total), statistics)

    @_as_written
    def multiply(self, vectors: Sequence[Any], power: float = -1) -> Vectors:
        """The damped curvature to any power, times one vector per variable. There is no clip."""
        if len(vectors) != len(self._variables):
            raise ValueError(f"Expected {len(self._variables)} vectors, one per variable; got {len(vectors)}.")
        ordered = self._variables.arrange(zip(vectors, self._variables.values, strict=True))
        self._prepare()
        return self._variables.select(self._multiply(ordered, float(power)), self._variables.values)

    @_as_written
    def getKfacPrecondUpdates(self, gradlist: Sequence[Any], varlist: Sequence[Any]) -> Vectors:
        """scale · Δ for these gradients: whitened and clipped, not multiplied by the learning rate."""
        if len(gradlist) != len(varlist):
            raise ValueError(f"Got {len(gradlist)} gradients for {len(varlist)} variables.")
        gradients = self._variables.arrange(zip(gradlist, varlist, strict=True))
        self._prepare()
        return self._variables.select(self._whiten_and_clip(gradients)[0], varlist)

    @_as_written
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], batch: Batch | None = None) -> StepInfo:
        """Takes one step. The KL is measured on `batch`, by default that of the last `update_statistics`."""

        def descend(gradients: Vectors, batch: Batch) -> StepInfo:
            self._prepare(require_statistics=False)
            return self._descend(gradients, batch)

        gradients = self._variables.arrange(grads_and_vars)
        if replicas.in_replica():
            gradients = _scale_all(gradients, 1 / tf.distribute.get_strategy().num_replicas_in_sync)
        return replicas.once(descend, gradients, self._kl_batch(batch))

    @_as_written
    def propose_step(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Proposal:
        """The step that `apply_gradients` would try. Neither the weights nor the momentum change."""
        self._prepare()
        return self._propose(self._variables.arrange(grads_and_vars))

    @_as_written
    def apply_step(self, proposal: Proposal, batch: Batch | None = None) -> StepInfo:
        """Takes a proposed step. `batch` is as for `apply_gradients`."""
        return self._apply_proposal(proposal, self._kl_batch(batch))

    def _learn(self, observed: Observation, batch: Batch) -> StepInfo:
        mean = tf.math.reciprocal_no_nan(observed.examples)
        self._average(observed.statistics)
        self._refresh()
        return self._descend(_scale_all(observed.gradients, mean), batch)._replace(loss=observed.loss * mean)

    def _average_in(self, statistics: Statistics) -> None:
        self._statistics_finite.assign(self._fisher.update(statistics))

    def _whiten_and_clip(self, gradients: Vectors) -> tuple[Vectors, tf.Tensor, tf.Tensor]:
        """scale · Δ, vFv and scale."""
        directions = self._multiply(gradients, -1.0)
        products = [inner(g, d) for g, d in zip(gradients, directions, strict=True) if g is not None]
        vFv = self._learning_rate() ** 2 * sum(products)
        scale = trust_region.clip_scale(vFv, self._max_kl())
        return _scale_all(directions, scale), vFv, scale

    def _propose(self, gradients: Vectors) -> Proposal:
        def natural() -> Proposal:
            updates, vFv, scale = self._whiten_and_clip(gradients)
            # The cold start's velocity is in other units, so it is dropped at the changeover.
            kept = tf.where(self.iterations == self._cold.steps, tf.zeros_like(vFv), self._momentum)
            velocities = self._with_momentum(_scale_all(updates, 1 - self._momentum), kept)
            return Proposal(velocities, self._learning_rate(), vFv, scale)

        def cold() -> Proposal:
            clipped, norm = tf.clip_by_global_norm(gradients, self._cold.max_norm)
            rate = self._learning_rate() if self._cold.rate is None else tf.cast(self._cold.rate, norm.dtype)
            # 0 · norm passes a non-finite gradient on to the guard.
            return Proposal(self._with_momentum(clipped, self._momentum), rate, 0 * norm, tf.ones_like(norm))

        if not self._cold.steps:
            return natural()
        gradients = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
        return tf.cond(self.iterations < self._cold.steps, cold, natural)

    def _with_momentum(self, updates: Vectors, kept: tf.Tensor | float) -> Vectors:
        if not self._momentum:
            return updates
        pairs = zip(self._velocities, updates, strict=True)
        return [None if update is None else kept * m + tf.convert_to_tensor(update) for m, update in pairs]

    def _apply(self, proposal: Proposal, batch: Batch) -> StepInfo:
        zero, one = tf.zeros_like(proposal.vFv), tf.ones_like(proposal.vFv)
        steps = _scale_all(proposal.velocities, -proposal.learning_rate)

        def attempt() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            """The multiple of the step that was taken, its KL, and whether one was."""
            if not self._measure_kl:
                self._variables.mover(steps)(one)
                return one, proposal.scale**2 * proposal.vFv / 2, tf.constant(True)
            measure, move = self._observer.kl_from_now(batch), self._variables.mover(steps)

            def kl_at(multiple: tf.Tensor) -> tf.Tensor:
                move(multiple)
                return measure()

            # A clipped step may grow, but never past what the learning rate asks for.
            multiple, kl, held = trust_region.search(kl_at, self._max_kl(), longest=1 / proposal.scale)
            tf.cond(held, lambda: None, lambda: move(zero))
            return multiple, kl, held

        def keep_momentum() -> None:
            for m, velocity in zip(self._velocities, proposal.velocities, strict=False):
                if velocity is not None:
                    m.assign(multiple * velocity)

        finite = tf.math.is_finite(proposal.vFv) & self._statistics_finite
        multiple, kl, taken = tf.cond(finite, attempt, lambda: (zero, zero, tf.constant(False)))
        tf.cond(taken, keep_momentum, lambda: None)
        self.iterations.assign_add(tf.cast(taken, tf.int64))
        self.skipped_steps.assign_add(tf.cast(~taken, tf.int64))
        kl, scale = tf.where(taken, kl, zero), tf.where(taken, proposal.scale * multiple, zero)
        return StepInfo(None, proposal.vFv, kl, scale, ~taken)

    def _kl_batch(self, batch: Batch | None) -> Batch:
        if not self._measure_kl:
            return ()
        if batch is None and self._calls.last_batch is None:
            raise RuntimeError("measure_kl needs a batch: call update_statistics first, or pass batch=.")
        return self._calls.last_batch if batch is None else batch

    def _require_built(self) -> None:
        if not hasattr(self, "_fisher"):
            raise RuntimeError(_NO_STATISTICS)

    def _prepare(self, require_statistics: bool = True) -> None:
        """Brings the decompositions up to date, waiting for the first."""
        self._require_built()
        if replicas.in_replica():
            raise RuntimeError("The curvature is shared by all replicas: call this outside strategy.run.")
        if require_statistics and not tf.executing_eagerly():
            tf.debugging.Assert(self._fisher.updates > 0, [_NO_STATISTICS])
        elif require_statistics and self._fisher.updates == 0:
            raise RuntimeError(_NO_STATISTICS)
        with self._decomposition_errors():
            self._refresh()

    @contextlib.contextmanager
    def _decomposition_errors(self) -> Iterator[None]:
        """Raises a worker's own exception in place of TensorFlow's report of it."""
        try:
            yield
        except tf.errors.OpError:
            if failure := self._fisher.take_failure():
                raise failure from None
            raise


_NO_STATISTICS = "There are no curvature statistics yet. Call update_statistics(*batch) or step(*batch) first."


class _ColdStart(NamedTuple):
    steps: int
    rate: float | None
    max_norm: float


class _Calls:
    """What the optimizer remembers of earlier calls, out of a checkpoint's sight."""

    checked = False
    last_batch: Any = None


def _scale_all(vectors: Sequence[Vector | None], factor: tf.Tensor | float) -> Vectors:
    return [None if vector is None else scaled(vector, factor) for vector in vectors]
