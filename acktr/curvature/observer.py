"""Runs the loss on a batch and reads off its gradients and curvature statistics."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature import replicas
from acktr.curvature.discovery import Discovery
from acktr.curvature.estimator import check_layers, plan_passes
from acktr.curvature.fisher import Fisher, Statistics
from acktr.curvature.recipe import Recipe
from acktr.curvature.tracing import GraphFunction, LossFunction, Trace, Tracer
from acktr.kfac_utils import Vector, dims, scaled

Batch = Sequence[Any]


class Observation(NamedTuple):
    """Sums over a batch, which add across replicas."""

    loss: tf.Tensor
    gradients: list[Vector | None]
    examples: tf.Tensor
    statistics: Statistics


class Survey(NamedTuple):
    found: Discovery
    with_gradient: list[int]


class Observer:
    """`survey` and `check` run on their own. The other methods build ops in the current function's graph."""

    def __init__(
        self, loss_fn: LossFunction, recipe: Recipe, mode: str, subsample: int | None, seed: int
    ) -> None:
        self._trace = Tracer(loss_fn)
        self._recipe, self._mode, self._subsample = recipe, mode, subsample
        self._stream = int(np.random.default_rng(seed).integers(2**30))
        self._survey: Survey | None = None
        self._check = GraphFunction(self._trace_check)

    def survey(self, batch: Batch) -> Survey:
        """Traces the loss, without running it, to find its layers."""
        try:
            self._check.trace(batch)
        except Exception:  # `if`, `for` and `len` on a tensor each raise an error of their own
            self._trace.autograph = True
            self._check.trace(batch)
        assert self._survey is not None
        return self._survey

    def check(self, batch: Batch) -> None:
        """Raises unless the layers that were found reproduce the gradient on this batch."""
        try:
            self._check(batch)
        except tf.errors.InvalidArgumentError as error:
            if "assertion failed: [" not in error.message:
                raise
            raise ValueError(error.message.split("assertion failed: [")[1].split("]\n")[0]) from None

    def statistics(self, fisher: Fisher, batch: Batch, whole: Trace | None = None) -> Statistics:
        """`whole` is the trace of the whole batch, if there is one already."""
        seed = self._stateless_seed(fisher.updates)
        trace = whole if whole and not self._subsample else self._trace(self._sample(batch, seed))
        found = self._recipe.discover(trace.outputs, trace.tags)
        return fisher.statistics(plan_passes(trace.predictions, self._mode, seed), found)

    def observe(self, fisher: Fisher, batch: Batch) -> Observation:
        trace, dtype = self._trace(batch), self._recipe.options.dtype
        statistics = self.statistics(fisher, batch, trace)
        examples = tf.cast(trace.predictions[0].count(), dtype)
        gradients = tf.gradients(trace.loss, self._recipe.variables.values)
        sums = [None if gradient is None else scaled(gradient, examples, dtype) for gradient in gradients]
        return Observation(tf.cast(trace.loss, dtype) * examples, sums, examples, statistics)

    def kl_from_now(self, batch: Batch) -> Callable[[], tf.Tensor]:
        """A function that measures the mean KL from the present predictions to those when it is called."""
        before, dtype = self._trace(batch).predictions, self._recipe.options.dtype

        def measure() -> tf.Tensor:
            pairs = zip(before, self._trace(batch).predictions, strict=True)
            return sum(tf.cast(old.coefficient * old.average(old.kl(new)), dtype) for old, new in pairs)

        return measure

    def _trace_check(self, batch: Batch) -> None:
        seed, variables = self._stateless_seed(0), self._recipe.variables
        trace = self._trace(self._sample(batch, seed))
        found = self._recipe.discover(trace.outputs, trace.tags)
        unreached = [variables.values[index] for index in found.unreached]
        gradients = tf.gradients(trace.loss, unreached) if unreached else []
        self._survey = Survey(
            found, [i for i, g in zip(found.unreached, gradients, strict=True) if g is not None]
        )
        passes = plan_passes(
            trace.predictions, "curvature_prop", seed
        )  # a single pass that reaches every head
        check_layers(passes, found.layers, variables.values, variables.dtype)

    def _stateless_seed(self, update: tf.Variable | int) -> tf.Tensor:
        """Distributions add their own number to the second entry."""
        return tf.stack([tf.cast(update, tf.int32), self._stream + replicas.replica_id() * 256])

    def _sample(self, batch: Batch, seed: tf.Tensor) -> Batch:
        """A random `subsample` of the examples, which lie along the first axis of every tensor."""
        tensors = [item for item in tf.nest.flatten(batch) if tf.is_tensor(item) and item.shape.rank]
        if not self._subsample or not tensors:
            return batch
        if len({tensor.shape[0] for tensor in tensors} - {None}) > 1:
            shapes = ", ".join(str(tensor.shape) for tensor in tensors)
            raise ValueError(
                f"subsample needs one example per row of every argument; the shapes are {shapes}."
            )
        order = tf.argsort(tf.random.stateless_uniform([dims(tensors[0])[0]], seed - [0, 1]))
        chosen = order[: self._subsample]
        return tf.nest.map_structure(
            lambda item: tf.gather(item, chosen) if tf.is_tensor(item) and item.shape.rank else item, batch
        )
