"""The K-FAC optimizer: natural-gradient steps, with momentum, inside a KL trust region.

A step has three stages. `Observer` traces the loss for gradients and curvature statistics, `Fisher` averages
and decomposes those, and `Descent` turns the gradients into a step. `_Graphs` joins them into TensorFlow
graphs, and `KfacOptimizer` is what the user calls.
"""

import contextlib
import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from acktr.curvature.blocks import BlockOptions
from acktr.curvature.capture import replicas
from acktr.curvature.capture.discovery import warn_of_fallbacks
from acktr.curvature.capture.loss_state import Writes
from acktr.curvature.capture.observer import Arguments, LastBatch, Observation, Observer, Survey
from acktr.curvature.capture.tracing import LossFunction
from acktr.curvature.capture.variables import PerVariable, Variables
from acktr.curvature.choice import DEFAULT_MAX_FACTOR_SIZE, BlockChoice, BlockChooser
from acktr.curvature.damping import ADAPTATION_PERIOD, adapted_damping
from acktr.curvature.descent import ColdStart, Descent, Proposal, StepInfo
from acktr.curvature.fisher import NO_STATISTICS, Fisher, Statistics, Upkeep, require_estimation_mode
from acktr.curvature.hyperparameters import Schedule
from acktr.curvature.layers import KINDS
from acktr.curvature.queue import Period
from acktr.curvature.skips import DEFAULT_MAX_SKIPS, SkipWatch
from acktr.curvature.state import as_tree, by_path, without_aliases
from acktr.errors import InputError, require_range
from acktr.kfac_utils import Vectors, scale_all
from acktr.runtime.graphs import GraphFunction
from acktr.runtime.team import ALONE, Team

__all__ = ["KfacOptimizer", "Proposal", "StepInfo"]

_NO_STATISTICS = f"{NO_STATISTICS}, with update_statistics or step."
_as_written = tf.autograph.experimental.do_not_convert  # spares a caller's AutoGraph from rewriting all this


def _graph(method: Callable[..., Any]) -> Any:
    """Runs a method of `_Graphs` as a graph."""
    return functools.cached_property(lambda self: GraphFunction(functools.partial(method, self)))


def _compilable_graph(method: Callable[..., Any]) -> Any:
    """Runs it as a graph that XLA may compile. XLA cannot call out to the queue of decompositions."""
    return functools.cached_property(
        lambda self: GraphFunction(functools.partial(method, self), self.jit_compile)
    )


@dataclass(eq=False)
class _Graphs:
    """A step and its parts, for an optimizer that knows its layers."""

    observer: Observer
    fisher: Fisher
    descent: Descent
    measure_kl: bool
    quadratic_model: bool
    adapt_damping: bool
    jit_compile: bool

    @property
    def needs_batch(self) -> bool:
        """Whether a step runs the loss again, after it has the gradient."""
        return self.measure_kl or self.quadratic_model or self.adapt_damping

    @_graph
    def step(self, batch: Arguments) -> StepInfo:
        return self.step_in_replica(batch)

    def step_in_replica(self, batch: Arguments) -> StepInfo:
        """The whole step. It is no graph of its own, because replicas cannot meet inside one."""
        observed, writes, aux = self.observe(batch)
        info = replicas.once(self.learn, observed, batch if self.needs_batch else ())
        self.observer.state.commit(writes, info.skipped)
        return info._replace(aux=aux)

    def learn(self, observed: Observation, batch: Arguments) -> StepInfo:
        """Updates the curvature and takes a step, from the sums over all replicas."""
        mean = tf.math.reciprocal_no_nan(observed.examples)
        self.average(observed.statistics)
        self.refresh()
        # A loss that is not finite may still have a finite gradient, which is not to be trusted.
        gradients = scale_all(observed.gradients, tf.where(tf.math.is_finite(observed.loss), mean, math.nan))
        return self.descend(gradients, batch)._replace(loss=observed.loss * mean)

    @_compilable_graph
    def observe(self, batch: Arguments) -> tuple[Observation, Writes, Any]:
        return self.observer.observe(self.fisher, batch)

    @_compilable_graph
    def statistics(self, batch: Arguments) -> tuple[Statistics, Any]:
        return self.observer.statistics(self.fisher, batch)

    @_compilable_graph
    def average(self, statistics: Statistics) -> None:
        self.fisher.update(statistics)

    @_graph
    def refresh(self) -> None:
        self.fisher.refresh()

    @_compilable_graph
    def multiply(self, vectors: Vectors, power: float) -> Vectors:
        return self.fisher.multiply(vectors, power)

    @_compilable_graph
    def whiten_and_clip(self, gradients: Vectors) -> Vectors:
        return self.descent.whiten_and_clip(self.fisher, gradients)[0]

    @_compilable_graph
    def propose(self, gradients: Vectors, batch: Arguments) -> Proposal:
        return self._propose(gradients, batch)

    @_compilable_graph
    def apply(self, proposal: Proposal, batch: Arguments) -> StepInfo:
        return self._move(proposal, batch)

    @_compilable_graph
    def descend(self, gradients: Vectors, batch: Arguments) -> StepInfo:
        proposal = self._propose(gradients, batch)
        if not self.adapt_damping:
            return self._move(proposal, batch)
        is_due, damping = tf.equal((self.descent.iterations + 1) % ADAPTATION_PERIOD, 0), self.descent.damping
        before = tf.cond(is_due, lambda: self.observer.loss(batch), damping)
        info = self._move(proposal, batch)

        def adapt() -> None:
            steps = scale_all(proposal.steps, info.scale / proposal.scale)
            change = self.observer.loss(batch) - before
            damping.assign(adapted_damping(damping(), self.fisher, gradients, steps, change))

        tf.cond(is_due & ~info.skipped, adapt, lambda: None)
        return info

    def _propose(self, gradients: Vectors, batch: Arguments) -> Proposal:
        exact = functools.partial(self.observer.exact_products, batch) if self.quadratic_model else None
        return self.descent.propose(self.fisher, gradients, exact)

    def _move(self, proposal: Proposal, batch: Arguments) -> StepInfo:
        kl_from_now = functools.partial(self.observer.kl_from_now, batch) if self.measure_kl else None
        return self.descent.apply(self.fisher, proposal, kl_from_now)


def _adjustable(name: str) -> property:
    return property(
        lambda self: getattr(self._stepper, name)(),
        lambda self, value: getattr(self._stepper, name).assign(value),
    )


class KfacOptimizer(tf.Module):
    """K-FAC for any TensorFlow or Keras model, with no registration of layers.

    Args:
        loss_fn: maps a batch to `(loss, [distributions])`. The loss is a mean over the examples.
            A third item, of any nested tensors, comes back as `info.aux`.
        variables: the variables to train. Their constraints are applied after each step.
        learning_rate, max_kl, damping: each a number, a variable, or a function of the step count.
            `max_kl` bounds the KL itself; None turns the trust region off.
        factored_damping: add the damping to each factor, not to their product.
        momentum: μ.
        estimation_mode: `gradients`, `empirical`, `curvature_prop` or `exact`.
        measure_kl: measure the real KL after each step, and rescale the step to hold the bound.
        quadratic_model: choose each step's rate and momentum from the batch's exact Fisher matrix.
            `learning_rate` is then the share of that step to take.
        adapt_damping: every fifth step, adapt the damping to how well the loss's change was predicted.
        relative_damping: each block's damping grows by this share of its mean eigenvalue. It may be a
            mapping by the kind of layer.
        max_change: a bound on the root mean square of each layer's step.
        units: the natural size of some variables' entries, where it is not 1. `max_change` is multiplied by
            it, and `damping` divided by its square. A joined bias takes its kernel's.
        stats_decay: the share of the averaged factors that each update keeps.
        weight_decay: the c of a penalty ½c‖W‖² that your loss holds, for all variables or each. It is that
            penalty's curvature, so it adds to the damping. A joined bias takes its kernel's.
        balance_damping: split factored damping by the factors' traces. False fixes π at 1.
        join_biases: treat a bias as a row of its kernel.
        blocks: the block for some variables, as pairs or a mapping by name.
        default_blocks: the block for a kind of layer.
        max_factor_size: a larger factor keeps only its diagonal.
        subsample: take statistics from this many random examples, and from at most 100 times as many rows.
        decompose_every, decomposition_lag: updates between eigendecompositions, and until one is installed.
            A lag of 0 is synchronous. By default both suit each factor's size.
            `decompose_every` may also be a function of that size.
        cold_steps: start with this many steps of momentum SGD, at `cold_learning_rate` if that is given,
            on gradients clipped to `cold_max_norm`.
        jit_compile: compile with XLA. It speeds up small dense networks, and slows CPU convolutions.
        check: on the first batch, verify the layers that were found, and that the KL can be measured.
        seed: for the sampled estimation modes and the subsample.
        max_skips: skipped steps warn, and this many in a row raise `TrainingError`.
            None leaves it to the caller to watch `info.skipped`.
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
        quadratic_model: bool = False,
        adapt_damping: bool = False,
        relative_damping: float | Mapping[str, float] = 0.0,
        max_change: Schedule | None = None,
        units: PerVariable[Any] = (),
        stats_decay: float = 0.95,
        weight_decay: float | PerVariable[float] = 0.0,
        balance_damping: bool = True,
        join_biases: bool = True,
        blocks: PerVariable[BlockChoice] = (),
        default_blocks: Mapping[str, BlockChoice] | None = None,
        max_factor_size: int = DEFAULT_MAX_FACTOR_SIZE,
        subsample: int | None = None,
        decompose_every: Period | None = None,
        decomposition_lag: int | None = None,
        cold_steps: int = 0,
        cold_learning_rate: float | None = None,
        cold_max_norm: float = 0.5,
        jit_compile: bool = False,
        check: bool = True,
        seed: int = 0,
        max_skips: int | None = DEFAULT_MAX_SKIPS,
        _team: Team = ALONE,  # the trainer's workers, who have averaged their gradients already
    ) -> None:
        super().__init__()
        require_estimation_mode(estimation_mode)
        if measure_kl and max_kl is None:
            raise InputError("measure_kl needs a max_kl to hold.")
        if cold_learning_rate is not None and not cold_steps:
            raise InputError("cold_learning_rate does nothing without cold_steps. Give both, or neither.")
        if quadratic_model and not momentum:
            raise InputError(
                "quadratic_model chooses the momentum, so it cannot be turned off with momentum=0."
            )
        if quadratic_model and max_change is not None:
            raise InputError("quadratic_model and max_change both decide a step's length. Give only one.")
        if adapt_damping and not isinstance(damping, numbers.Real):
            raise InputError("adapt_damping needs a number to start from, not a schedule or a variable.")
        require_range("subsample", subsample, 1)
        self._variables = Variables(variables)
        if frozen := self._variables.frozen:
            raise InputError(
                f"{frozen[0]} is not trainable. Leave it out, as does model.trainable_variables."
            )
        self._switches = measure_kl, quadratic_model, adapt_damping, jit_compile
        self._skips = SkipWatch(max_skips)

        cold = ColdStart(cold_steps, cold_learning_rate, cold_max_norm)
        self._variables.units = self._variables.by_position(units)
        with tf.init_scope():
            bound = math.inf if max_kl is None else max_kl
            self._stepper = Descent(
                self._variables, learning_rate, bound, damping, momentum, cold, max_change
            )
            # tf.train.Checkpoint follows attributes, so `_descent` and `_fisher` begin its keys.
            self._descent = as_tree(self._stepper.state())

        if not isinstance(weight_decay, Iterable):
            weight_decay = [(variable, weight_decay) for variable in self._variables.values]
        if not isinstance(relative_damping, Mapping):
            relative_damping = dict.fromkeys(KINDS, relative_damping)
        dtype, max_rows = self._variables.dtype, subsample and 100 * subsample
        self._chooser = BlockChooser(
            BlockOptions(
                self._stepper.damping, dtype, factored_damping, balance_damping, max_factor_size, max_rows
            ),
            by_variable=self._variables.by_position(blocks),
            by_kind=default_blocks or {},
            weight_decay=self._variables.by_position(weight_decay),
            join_biases=join_biases,
            relative_damping=relative_damping,
            units=self._variables.units,
        )
        self._upkeep = Upkeep(stats_decay, decompose_every, decomposition_lag, _team)
        self._observer = Observer(
            loss_fn,
            self._variables,
            self._chooser,
            _team,
            mode=estimation_mode,
            subsample=subsample,
            seed=seed,
            measures_kl=measure_kl,
            checks=check,
        )
        self._graphs: _Graphs | None = None  # until `build`
        self._checked = self._gave_statistics = False
        self._last_batch = LastBatch()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_SETTINGS:
            raise AttributeError(
                f"Assigning {name} would change nothing. Only learning_rate, max_kl and damping can change."
            )
        super().__setattr__(name, value)

    learning_rate, max_kl, damping = (
        _adjustable("learning_rate"),
        _adjustable("max_kl"),
        _adjustable("damping"),
    )

    @property
    def iterations(self) -> tf.Variable:
        """Steps taken: the argument of schedules."""
        return self._stepper.iterations

    @property
    def skipped_steps(self) -> tf.Variable:
        return self._stepper.skipped_steps

    @property
    def statistics_finite(self) -> tf.Variable:
        """Whether the latest statistics were. Steps are skipped while they are not."""
        return self._built.fisher.last_update_finite

    @property
    def seconds_waited(self) -> float:
        """For background decompositions that were late. If it grows, raise `decomposition_lag`."""
        queues = self._graphs.fisher.queues if self._graphs else []
        return sum(queue.decomposer.seconds_waited for queue in queues)

    @property
    def seconds_decomposing(self) -> float:
        """For the decompositions that were not in the background. If it grows, raise `decompose_every`."""
        queues = self._graphs.fisher.queues if self._graphs else []
        return sum(queue.decomposer.seconds_computed for queue in queues)

    @_as_written
    def step(self, *batch: Any) -> StepInfo:
        """Updates the statistics from `loss_fn(*batch)`, then takes one step on its gradient."""
        self.build(*batch)
        with self._decomposition_errors():
            info = self._built.step_in_replica(batch) if replicas.in_replica() else self._built.step(batch)
        return self._watched(info)

    @_as_written
    def build(self, *batch: Any) -> None:
        """Finds the layers and creates the state. The first call with a batch does this unasked."""
        if self._checked:
            return
        survey = self._observer.survey(batch)
        checked = tf.executing_eagerly() and bool(self._observer.check(batch))

        def create(*_: Any) -> None:
            if self._graphs is None:
                self._graphs = self._create_graphs(survey)
            self._checked = checked

        def check() -> None:
            self._observer.check(batch)

        replicas.once(create)
        if not tf.executing_eagerly():  # there are no values to check until the caller's graph runs
            tf.cond(tf.equal(self._built.fisher.updates, 0), check, lambda: None)

    def describe(self) -> str:
        """A table of each variable's block, factor sizes and memory."""
        if self._graphs is None:
            return "No batch has been seen yet, so the layers are unknown. Call build or step first."
        return self._graphs.fisher.describe()

    def state(self) -> dict[str, tf.Variable]:
        """Every variable that the optimizer keeps, by a lasting name. Those of the curvature need `build`."""
        curvature = self._graphs.fisher.state() if self._graphs else {}
        state = without_aliases(by_path(descent=self._stepper.state(), fisher=curvature))
        # Only the keys of tf.train.Checkpoint keep the underscores of private attributes.
        return {re.sub("/_+", "/", path): variable for path, variable in state.items()}

    @_as_written
    def update_statistics(self, *batch: Any) -> Any:
        """Averages one batch's curvature into the factors. Returns the loss function's third item, if any."""
        statistics, aux = self._statistics(batch)
        if self._built.needs_batch:
            self._last_batch.remember(batch)
        self.apply_statistics(statistics)
        return aux

    @_as_written
    def compute_statistics(self, *batch: Any) -> Statistics:
        """Nested sums and counts. Those of several batches add, with `tf.nest.map_structure(tf.add, …)`."""
        return self._statistics(batch)[0]

    @_as_written
    def apply_statistics(self, statistics: Statistics) -> None:
        """Averages statistics in. Non-finite ones are dropped, and steps skipped until finite ones come."""
        graphs = self._built

        def average(total: Statistics, _: Any) -> None:
            graphs.average(total)
            self._skips.statistics(graphs.fisher.last_update_finite)

        self._gave_statistics = True
        replicas.once(average, statistics)

    @_as_written
    def decompose(self) -> None:
        """Starts and installs the decompositions that are due. Whatever needs them does this unasked."""
        self._prepare(require_statistics=False)

    @_as_written
    def multiply(self, vectors: Sequence[Any], power: float = -1) -> Vectors:
        """The damped curvature to any power, times one vector per variable. There is no clip."""
        if len(vectors) != len(self._variables):
            raise InputError(
                f"Expected {len(self._variables)} vectors, one per variable; got {len(vectors)}."
            )
        ordered = self._variables.arrange(zip(vectors, self._variables.values, strict=True))
        self._prepare()
        return self._variables.select(self._built.multiply(ordered, float(power)), self._variables.values)

    @_as_written
    def getKfacPrecondUpdates(self, gradlist: Sequence[Any], varlist: Sequence[Any]) -> Vectors:
        """scale · Δ for these gradients: whitened and clipped, not multiplied by the learning rate."""
        if len(gradlist) != len(varlist):
            raise InputError(f"Got {len(gradlist)} gradients for {len(varlist)} variables.")
        gradients = self._variables.arrange(zip(gradlist, varlist, strict=True))
        self._prepare()
        return self._variables.select(self._built.whiten_and_clip(gradients), varlist)

    @_as_written
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        batch: Arguments | None = None,
        *,
        decompose: bool = True,
    ) -> StepInfo:
        """Takes one step.

        Args:
            batch: what `measure_kl`, `quadratic_model` and `adapt_damping` run the loss on. By default it is
                that of the last `update_statistics`.
            decompose: False leaves it to you to call `decompose` after `update_statistics`.
        """

        def descend(gradients: Vectors, batch: Arguments) -> StepInfo:
            if decompose:
                self._prepare(require_statistics=not self._gave_statistics)  # if all were dropped, skip
            return self._built.descend(gradients, batch)

        gradients = self._variables.arrange(grads_and_vars)
        if replicas.in_replica():
            gradients = scale_all(gradients, 1 / tf.distribute.get_strategy().num_replicas_in_sync)
        info = replicas.once(descend, gradients, self._step_batch(batch))
        self._observer.state.settle(info.skipped)
        return self._watched(info)

    @_as_written
    def propose_step(
        self, grads_and_vars: Iterable[tuple[Any, Any]], batch: Arguments | None = None
    ) -> Proposal:
        """The step that `apply_gradients` would try. Neither the weights nor the momentum change."""
        self._prepare()
        batch = self._step_batch(batch) if self._built.quadratic_model else ()
        return self._built.propose(self._variables.arrange(grads_and_vars), batch)

    @_as_written
    def apply_step(self, proposal: Proposal, batch: Arguments | None = None) -> StepInfo:
        """Takes a proposed step. `batch` is as for `apply_gradients`."""
        if self._built.adapt_damping:
            raise InputError("adapt_damping needs the step's gradients. Use step or apply_gradients.")
        info = self._built.apply(proposal, self._step_batch(batch))
        self._observer.state.settle(info.skipped)
        return self._watched(info)

    def _create_graphs(self, survey: Survey) -> _Graphs:
        warn_of_fallbacks(survey.found, survey.unmodelled, self._variables, self._chooser)
        with tf.init_scope():
            fisher = Fisher(self._variables, survey.found.layers, self._chooser, self._upkeep)
            self._fisher = as_tree(fisher.state())  # a checkpoint that was read earlier fills it now
        return _Graphs(self._observer, fisher, self._stepper, *self._switches)

    def _statistics(self, batch: Arguments) -> tuple[Statistics, Any]:
        self.build(*batch)
        self._observer.state.settle()
        return self._built.statistics(batch)

    @property
    def _built(self) -> _Graphs:
        if self._graphs is None:
            raise RuntimeError(_NO_STATISTICS)
        return self._graphs

    def _watched(self, info: StepInfo) -> StepInfo:
        evidence = functools.partial(self._stepper.explain_skip, self._built.fisher, info.vFv, info.loss)
        replicas.once(lambda *_: self._skips.step(info.skipped, evidence))
        return info

    def _step_batch(self, batch: Arguments | None) -> Arguments:
        if not self._built.needs_batch:
            return ()
        if not isinstance(batch, Sequence | None):
            raise InputError("batch must be a tuple of the loss function's arguments, such as (x,).")
        return self._last_batch.recall() if batch is None else batch

    def _prepare(self, require_statistics: bool = True) -> None:
        """Brings the decompositions up to date, waiting for the first."""
        updates = self._built.fisher.updates
        if replicas.in_replica():
            raise RuntimeError("The curvature is shared by all replicas: call this outside strategy.run.")
        if require_statistics and not tf.executing_eagerly():
            tf.debugging.Assert(updates > 0, [_NO_STATISTICS])
        elif require_statistics and updates == 0:
            raise RuntimeError(_NO_STATISTICS)
        with self._decomposition_errors():
            self._built.refresh()

    @contextlib.contextmanager
    def _decomposition_errors(self) -> Iterator[None]:
        """Raises a decomposition's own exception in place of TensorFlow's report of it."""
        try:
            yield
        except tf.errors.OpError:
            if failure := self._built.fisher.take_failure():
                raise failure from None
            raise


_FIXED_SETTINGS = {*inspect.signature(KfacOptimizer).parameters, "lr"} - {*dir(KfacOptimizer), "_team"}
