"""Runs the loss on a batch and reads off its gradients and curvature statistics."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.capture import replicas
from acktr.curvature.capture.discovery import Discovery, discover
from acktr.curvature.capture.estimator import backpropagate, check_layers, exact_products, plan_passes
from acktr.curvature.capture.logits import check_logit_values
from acktr.curvature.capture.loss_state import LossState, Writes
from acktr.curvature.capture.tracing import LossFunction, Trace, Tracer
from acktr.curvature.capture.variables import Variables
from acktr.curvature.choice import BlockChooser
from acktr.curvature.fisher import Fisher, Statistics
from acktr.curvature.teamwork import team_mean
from acktr.errors import InputError
from acktr.kfac_utils import Vectors, dims, scaled
from acktr.runtime.graphs import GraphFunction
from acktr.runtime.team import Team

Arguments = Sequence[Any]  # of the loss function: one batch
_NOISY_PREDICTIONS = (
    "measure_kl needs the same predictions each time that the loss runs on a batch. "
    "Turn off dropout and other noise, draw it with Keras layers, or turn off measure_kl."
)


class Observation(NamedTuple):
    """Sums over a batch, which add across replicas."""

    loss: tf.Tensor
    gradients: Vectors
    examples: tf.Tensor
    statistics: Statistics


class Survey(NamedTuple):
    found: Discovery
    unmodelled: list[int]  # variables with a gradient by a way that the Fisher does not cover


class Observer:
    """`survey` and `check` run on their own. The other methods build ops in the current function's graph.

    None of them leaves a trace in the variables that the loss writes.
    """

    def __init__(
        self,
        loss_fn: LossFunction,
        variables: Variables,
        chooser: BlockChooser,
        team: Team,
        *,
        mode: str,
        subsample: int | None,
        seed: int,
        measures_kl: bool,
        checks: bool,
    ) -> None:
        self._trace, self.state = Tracer(loss_fn), LossState()
        self._variables, self._chooser, self._team = variables, chooser, team
        self._mode, self._subsample, self._measures_kl = mode, subsample, measures_kl
        self._stream = int(np.random.default_rng(seed).integers(2**30))
        self._survey: Survey | None = None
        self._checks, self._check = checks, GraphFunction(self._trace_check)

    def survey(self, batch: Arguments) -> Survey:
        """Traces the loss, without running it, to find its layers."""
        try:
            self._check.trace(batch)
        except InputError:
            raise
        except Exception:  # `if`, `for` and `len` on a tensor each raise an error of their own
            self._survey_with_autograph(batch)
        assert self._survey is not None
        return self._survey

    def check(self, batch: Arguments) -> tf.Tensor | bool:
        """Raises unless, on this batch, the layers reproduce the gradient and the KL can be measured.

        Returns whether that settles it. A batch that is not finite proves nothing.
        """
        try:
            return self._check(batch) if self._checks else True
        except tf.errors.InvalidArgumentError as error:
            if "assertion failed: [" not in error.message:
                raise
            raise InputError(error.message.split("assertion failed: [")[1].split("]\n")[0]) from None

    def statistics(
        self, fisher: Fisher, batch: Arguments, whole: Trace | None = None
    ) -> tuple[Statistics, Any]:
        """Also returns the loss function's `aux`. `whole` is the whole batch's trace, if there is one."""
        seed = self._stateless_seed(fisher.updates)
        with self.state.preserved():
            trace = whole if whole and not self._subsample else self._trace(self._sample(batch, seed))
            found = discover(trace.outputs, self._variables, self._chooser, trace.tags)
            if list(found.layers) != (layers := [block.layer for block in fisher.blocks]):
                changed = ", ".join(sorted({layer.name for layer in set(found.layers) ^ set(layers)}))
                raise InputError(f"The loss uses {changed} differently than on its first call.")
            passes = plan_passes(trace.predictions, self._mode, seed)
            return fisher.statistics(backpropagate(passes, found.layers, self._variables.dtype)), trace.aux

    def observe(self, fisher: Fisher, batch: Arguments) -> tuple[Observation, Writes, Any]:
        """Also returns `aux` and what the loss would have written, which spoils the loss unless finite."""
        with self.state.preserved() as before:
            trace, dtype = self._trace(batch), self._variables.dtype
            writes = Writes(before, self.state.read())
            gradients = tf.gradients(trace.loss, self._variables.values)
        statistics, _ = self.statistics(fisher, batch, trace)
        examples = tf.cast(trace.predictions[0].count(), dtype)
        loss = tf.where(writes.spoil(), tf.constant(np.nan, dtype), tf.cast(trace.loss, dtype))
        sums = [None if gradient is None else scaled(gradient, examples, dtype) for gradient in gradients]
        return Observation(loss * examples, sums, examples, statistics), writes, trace.aux

    def exact_products(self, batch: Arguments, directions: Sequence[Vectors]) -> list[list[tf.Tensor]]:
        """⟨u, F v⟩ among the directions, with this batch's exact Fisher matrix."""
        products = exact_products(self._predict(batch).predictions, self._variables.values, directions)
        return [[tf.cast(product, self._variables.dtype) for product in row] for row in products]

    def loss(self, batch: Arguments) -> tf.Tensor:
        return tf.cast(self._predict(batch).loss, self._variables.dtype)

    def kl_from_now(self, batch: Arguments) -> Callable[[], tf.Tensor]:
        """A function that measures the mean KL from the present predictions to those when it is called."""
        before = self._predict(batch)
        return lambda: team_mean(self._team, [self._kl(before, self._predict(batch))])[0]

    def _predict(self, batch: Arguments) -> Trace:
        with self.state.preserved():
            return self._trace(batch)

    def _kl(self, before: Trace, after: Trace) -> tf.Tensor:
        pairs, dtype = zip(before.predictions, after.predictions, strict=True), self._variables.dtype
        return sum(tf.cast(old.coefficient * old.average(old.kl(new)), dtype) for old, new in pairs)

    def _survey_with_autograph(self, batch: Arguments) -> None:
        """AutoGraph hides nested functions' layers, so it stays on only if it helps."""
        was_on, self._trace.autograph = self._trace.autograph, True
        try:
            self._check.trace(batch)
        except BaseException:
            self._trace.autograph = was_on
            raise

    def _trace_check(self, batch: Arguments) -> tf.Tensor | bool:
        seed = self._stateless_seed(0)
        batch = self._sample(batch, seed)
        with self.state.preserved():
            trace = self._trace(batch)
            self._survey = survey = self._survey_of(trace)
            if not self._checks:
                return True
            check_logit_values(trace.predictions)
            passes = plan_passes(trace.predictions, "curvature_prop", seed)  # one pass reaches every head
            variables = self._variables
            conclusive = check_layers(passes, survey.found.layers, variables.values, variables.dtype)
        if self._measures_kl:
            noise = self._kl(trace, self._predict(batch))
            tf.debugging.Assert((noise < 1e-6) | ~tf.math.is_finite(noise), [_NOISY_PREDICTIONS])
        return conclusive

    def _survey_of(self, trace: Trace) -> Survey:
        found = discover(trace.outputs, self._variables, self._chooser, trace.tags)
        constants = [tensor for prediction in trace.predictions for tensor in prediction.constants]
        unpredicted = self._feeding([trace.loss], found.unreached)
        taken_as_fixed = self._feeding(constants, range(len(self._variables)))
        return Survey(found, sorted(unpredicted | taken_as_fixed))

    def _feeding(self, tensors: Sequence[tf.Tensor], candidates: Sequence[int]) -> set[int]:
        """Those of the candidate variables that get a gradient from the tensors."""
        if not (tensors and candidates):
            return set()
        gradients = tf.gradients(list(tensors), [self._variables.values[index] for index in candidates])
        return {index for index, gradient in zip(candidates, gradients, strict=True) if gradient is not None}

    def _stateless_seed(self, update: tf.Variable | int) -> tf.Tensor:
        """Distributions add their own number to the second entry."""
        return tf.stack([tf.cast(update, tf.int32), self._stream + replicas.replica_id() * 256])

    def _sample(self, batch: Arguments, seed: tf.Tensor) -> Arguments:
        """A random `subsample` of the examples, which lie along the first axis of every tensor."""
        tensors = [item for item in tf.nest.flatten(batch) if tf.is_tensor(item) and item.shape.rank]
        if not self._subsample or not tensors:
            return batch
        if len({tensor.shape[0] for tensor in tensors} - {None}) > 1:
            shapes = ", ".join(str(tensor.shape) for tensor in tensors)
            raise InputError(
                f"subsample needs one example per row of every argument; the shapes are {shapes}."
            )
        order = tf.argsort(tf.random.stateless_uniform([dims(tensors[0])[0]], seed - [0, 1]))
        chosen = order[: self._subsample]
        return tf.nest.map_structure(
            lambda item: tf.gather(item, chosen) if tf.is_tensor(item) and item.shape.rank else item, batch
        )


class LastBatch:
    """Each replica's latest batch, for as long as it can be used: in the graph in which it was given."""

    def __init__(self) -> None:
        self._given: dict[int, tuple[Arguments, tf.Graph | None]] = {}

    def remember(self, batch: Arguments) -> None:
        self._given[replicas.replica_id()] = batch, _graphs()[0]

    def recall(self) -> Arguments:
        batch, graph = self._given.get(replicas.replica_id(), (None, None))
        if batch is None or graph not in _graphs():
            raise RuntimeError(
                "With measure_kl, quadratic_model or adapt_damping, a step needs a batch: pass batch=, "
                "or call update_statistics in the same function."
            )
        return batch


def _graphs() -> list[tf.Graph | None]:
    """The graph being built and those around it, or None alone in eager code."""
    graphs = [None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()]
    while outer := getattr(graphs[-1], "outer_graph", None):
        graphs.append(outer)
    return graphs
