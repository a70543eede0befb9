"""Tensor algebra that the curvature blocks share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

__all__ = ["Moment", "MovingAverage", "gmatmul"]

Vector: TypeAlias = tf.Tensor | tf.IndexedSlices
Vectors: TypeAlias = list[Vector | None]  # one per variable

_TF32_DROPPED_BITS = 13  # of a float32's 23
_tf32_possible: ContextVar[bool] = ContextVar("acktr_tf32_possible", default=False)


def dims(tensor: tf.Tensor) -> list[Any]:
    """The tensor's shape: Python integers where it is known while tracing, scalar tensors elsewhere."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


@contextlib.contextmanager
def full_precision(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Within it, `matmul` and `einsum` keep float32's precision on the device of these variables.

    Recent GPUs round a product's operands to TF32's three digits, which swamps a factor's small eigenvalues.
    The switch for that is the whole process's, and the user may turn it at any time, so it is not consulted.
    """
    token = _tf32_possible.set(_may_use_tf32(variables))
    try:
        yield
    finally:
        _tf32_possible.reset(token)


def matmul(left: tf.Tensor, right: tf.Tensor, **options: bool) -> tf.Tensor:
    return _product(functools.partial(tf.matmul, **options), left, right)


def einsum(equation: str, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return _product(functools.partial(tf.einsum, equation), left, right)


def _may_use_tf32(variables: Sequence[tf.Variable]) -> bool:
    if not any("GPU" in variable.device for variable in variables):
        return False
    gpus = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return any(gpu.get("compute_capability", (8, 0)) >= (8, 0) for gpu in gpus)  # it came with 8.0


def _product(multiply: Callable[..., tf.Tensor], left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Three TF32 products of the operands' leading and remaining bits are far quicker than one in float64."""
    if not (_tf32_possible.get() and left.dtype == tf.float32):
        return multiply(left, right)
    left_head, right_head = _round_to_tf32(left), _round_to_tf32(right)
    corrections = multiply(left - left_head, right_head) + multiply(left_head, right - right_head)
    return multiply(left_head, right_head) + corrections


def _round_to_tf32(tensor: tf.Tensor) -> tf.Tensor:
    unit = 2**_TF32_DROPPED_BITS
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(tensor, tf.int32) + unit // 2, -unit), tf.float32)


def gmatmul(matrix: tf.Tensor, tensor: tf.Tensor, axis: int, transpose: bool = False) -> tf.Tensor:
    """Multiplies one axis of `tensor` by the square `matrix`, or by its transpose.

    Leading axes of `matrix`, if it has any, pair with the leading axes of `tensor`.
    """
    axis %= tensor.shape.rank
    if axis == tensor.shape.rank - 1 > 0:
        return matmul(tensor, matrix, transpose_b=not transpose)
    shape = dims(tensor)
    columns = tf.reshape(tensor, [*shape[: axis + 1], -1])
    return tf.reshape(matmul(matrix, columns, transpose_a=transpose), shape)


def sum_of_products(left: tf.Tensor, right: tf.Tensor, group_axes: int = 0) -> tf.Tensor:
    """Σ l rᵀ over all leading axes: [..., *groups, m] and [..., *groups, n] → [*groups, m, n]."""
    left, right = (tf.reshape(rows, [-1, *rows.shape[-1 - group_axes :]]) for rows in (left, right))
    if group_axes:
        return einsum("r...m,r...n->...mn", left, right)
    return matmul(left, right, transpose_a=True)


def damping_shares(eigenvalues: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """mᵢ/m̄ for each factor: its mean eigenvalue over the geometric mean of all. For two, π and 1/π.

    All shares are 1 where a factor is zero, as in a dead layer or under a zero-initialised head.
    """
    means = tf.stack([tf.reduce_mean(values, axis=-1, keepdims=True) for values in eigenvalues])
    log_means = tf.math.log(tf.where(tf.reduce_all(means > 0, axis=0), means, tf.ones_like(means)))
    return tf.unstack(tf.exp(log_means - tf.reduce_mean(log_means, axis=0)))


def merge_duplicates(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """The same sparse vector with each index once, as squares and inner products need."""
    indices, positions = tf.unique(slices.indices)
    values = tf.math.unsorted_segment_sum(slices.values, positions, tf.size(indices))
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def scaled(vector: Vector, factor: tf.Tensor | float, dtype: tf.DType | None = None) -> Vector:
    """factor · vector, in `dtype` if one is given. A sparse vector stays sparse."""
    if isinstance(vector, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(vector.values, factor, dtype), vector.indices, vector.dense_shape)
    vector = tf.cast(vector, dtype or vector.dtype)
    if isinstance(factor, int) and factor == 1:
        return vector
    return vector * (tf.cast(factor, vector.dtype) if tf.is_tensor(factor) else factor)


def scale_all(vectors: Vectors, factor: tf.Tensor | float) -> Vectors:
    return [None if vector is None else scaled(vector, factor) for vector in vectors]


def inner(left: Vector, right: Vector) -> tf.Tensor:
    """⟨left, right⟩. A sparse `right` must have each index once, and the indices of a sparse `left`."""
    if isinstance(right, tf.IndexedSlices):
        left, right = merge_duplicates(left).values, right.values
    return tf.reduce_sum(tf.convert_to_tensor(left) * right)


class Moment(NamedTuple):
    """A statistic as a sum and a count, so that those of several batches or workers add."""

    total: tf.Tensor
    count: tf.Tensor


class MovingAverage:
    """S/w, where S ← ρS + X and w ← ρw + 1 both start at zero, so early values are unbiased."""

    def __init__(self, shape: Sequence[int], dtype: tf.DType) -> None:
        self.total = tf.Variable(tf.zeros(shape, dtype), trainable=False)
        self.weight = tf.Variable(tf.zeros([], dtype), trainable=False)

    def update(self, moment: Moment, decay: float) -> None:
        """Averages in X = total/count. An empty moment adds nothing."""
        self.total.assign(decay * self.total + moment.total * tf.math.reciprocal_no_nan(moment.count))
        self.weight.assign(decay * self.weight + tf.sign(moment.count))

    def value(self) -> tf.Tensor:
        return self.total * tf.math.reciprocal_no_nan(self.weight)

    def state(self) -> dict[str, tf.Variable]:
        return {"total": self.total, "weight": self.weight}
