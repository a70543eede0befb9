"""A batch, an objective on it, and the K-FAC optimizer that descends that objective."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.curvature.tracing import GraphFunction
from acktr.distributions import Distribution
from acktr.kfac import KfacOptimizer, StepInfo
from acktr.policies import History

__all__: list[str] = []

_CHUNK = 160  # transitions per backward pass of a large network, which bounds the activations' memory
SKIP_CAUSES = (
    None,
    "no step along the natural gradient kept the KL within its bound",
    "the gradient was not finite",
    "the curvature statistics were not finite",
)


class Batch(NamedTuple):
    """Each tensor has a row per transition, or for a recurrent policy per environment: [B, T, ...]."""

    inputs: Sequence[tf.Tensor]
    history: History | None
    actions: tf.Tensor
    masks: tf.Tensor | None
    advantages: tf.Tensor
    returns: tf.Tensor
    weights: tf.Tensor | None

    def rows(self, which: slice) -> "Batch":
        return tf.nest.map_structure(lambda tensor: None if tensor is None else tensor[which], self)

    @property
    def transitions(self) -> int:
        return self.returns.shape.num_elements()


class Objective(NamedTuple):
    loss: tf.Tensor
    predictions: list[Distribution]
    logged: list[tf.Tensor]


class Trainable:
    """An objective, the variables that it trains, and their optimizer."""

    def __init__(
        self,
        objective: Callable[[Batch], Objective],
        variables: Sequence[Any],
        series: bool,
        in_chunks: bool,
        jit_compile: bool,
        **options: Any,
    ) -> None:
        self._objective, self._variables = objective, list(variables)
        cells = [(v, "series_long") for v in variables if series and v.name.endswith("_state/kernel:0")]
        self.optimizer = KfacOptimizer(
            lambda batch: objective(batch)[:2], variables, blocks=cells, jit_compile=jit_compile, **options
        )
        self.gradients = GraphFunction(self._evaluate_in_chunks if in_chunks else self._evaluate, jit_compile)

    def descend(
        self, batch: Batch, gradients: Sequence[tf.Tensor], slowed: tf.Variable | None = None, rate: float = 1
    ) -> StepInfo:
        pairs = [(rate * g if v is slowed else g, v) for g, v in zip(gradients, self._variables, strict=True)]
        return self.optimizer.apply_gradients(pairs, (batch,))

    def skip_cause(self, info: StepInfo) -> tf.Tensor:
        """An index into `SKIP_CAUSES`."""
        cause = tf.where(
            self.optimizer.statistics_finite, tf.where(tf.math.is_finite(info.vFv), 1.0, 2.0), 3.0
        )
        return tf.where(info.skipped, cause, 0.0)

    def state(self, path: str) -> dict[str, tf.Variable]:
        """The optimizer's variables, by their names in a checkpoint."""
        return dict(_variables(self.optimizer, path, set()))

    def _evaluate(self, batch: Batch) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            objective = self._objective(batch)
        gradients = tape.gradient(objective.loss, self._variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients], objective.logged

    def _evaluate_in_chunks(self, batch: Batch) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        size, total = batch.returns.shape[0], None
        weights = tf.ones(size) if batch.weights is None else batch.weights
        length = max(1, _CHUNK * size // batch.transitions)
        for chunk in (slice(start, start + length) for start in range(0, size, length)):
            with tf.control_dependencies(tf.nest.flatten(total) if total else []):  # one chunk at a time
                part = self._evaluate(batch.rows(chunk))
            share = tf.math.divide_no_nan(tf.reduce_sum(weights[chunk]), tf.reduce_sum(weights))
            part = tf.nest.map_structure(functools.partial(tf.multiply, share), part)
            total = tf.nest.map_structure(tf.add, total, part) if total else part
        assert total is not None
        return total


def _variables(node: Any, path: str, seen: set[int]) -> Iterator[tuple[str, tf.Variable]]:
    """What `tf.train.Checkpoint` would store, each variable under the first path that leads to it."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, tf.Variable):
        yield path, node
    for name, child in tf.train.TrackableView.children(node).items():
        yield from _variables(child, f"{path}/{name.lstrip('_')}", seen)
