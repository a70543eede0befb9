"""A loss's gradient on a batch: all at once, or in chunks where the activations would not fit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.algorithm.losses import Objective
from acktr.algorithm.transitions import Transitions
from acktr.nets.layers import Activations

_CHUNK = 160  # transitions in each backward pass

Batch = Any  # nested tensors; `Transitions`, if the gradient is taken in chunks
Loss = Callable[[Batch], Objective]


class Gradient(NamedTuple):
    by_variable: list[tf.Tensor]
    logged: dict[str, tf.Tensor]  # the objective's


def whole_gradient(loss: Loss, variables: Sequence[Any], batch: Batch) -> Gradient:
    with tf.GradientTape() as tape:
        objective = loss(batch)
    gradients = tape.gradient(objective.loss, variables, unconnected_gradients="zero")
    return Gradient([tf.convert_to_tensor(gradient) for gradient in gradients], objective.logged)


def chunked_gradient(
    loss: Loss, variables: Sequence[Any], batch: Transitions, by_step: Sequence[Activations]
) -> Gradient:
    """The chunks' mean, each weighted by its transitions. Any activations `by_step` spare a forward pass."""
    rows, total = batch.returns.shape[0], None
    weights = tf.ones(rows) if batch.weights is None else batch.weights
    length = max(1, _CHUNK * rows // batch.size)  # a recurrent policy's row is a whole sequence
    for start in range(0, rows, length):
        chunk = slice(start, min(start + length, rows))
        with tf.control_dependencies(tf.nest.flatten(total) if total else []):  # one chunk at a time
            part = whole_gradient(loss, variables, _rows_of(batch, by_step, chunk))
        share = tf.math.divide_no_nan(tf.reduce_sum(weights[chunk]), tf.reduce_sum(weights))
        part = tf.nest.map_structure(functools.partial(tf.multiply, share), part)
        total = tf.nest.map_structure(tf.add, total, part) if total else part
    assert total is not None
    return total


def _rows_of(batch: Transitions, by_step: Sequence[Activations], rows: slice) -> Transitions:
    """The batch's rows are those of the steps, in order. A chunk may begin or end within a step."""
    chunk = batch.map(lambda tensor: tensor[rows])
    if not by_step:
        return chunk
    count = batch.size // len(by_step)
    first, last = rows.start // count, (rows.stop - 1) // count

    def join(*steps: tf.Tensor) -> tf.Tensor:
        starts = range(first * count, rows.stop, count)
        parts = [x[max(rows.start - at, 0) : rows.stop - at] for at, x in zip(starts, steps, strict=True)]
        return tf.concat(parts, 0)

    return chunk._replace(activations=tf.nest.map_structure(join, *by_step[first : last + 1]))
