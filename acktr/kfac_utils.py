"""Tensor algebra that the curvature blocks share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from acktr import arrays
from acktr.arrays import DType, Tensor, Variable, Vector

__all__ = ["Moment", "MovingAverage", "gmatmul"]

Vectors: TypeAlias = list[Vector | None]  # one for each variable; None where it has no gradient


def dims(tensor: Tensor) -> list[Any]:
    """The tensor's shape: Python integers where it is known while tracing, scalar tensors elsewhere."""
    return arrays.of(tensor).shape(tensor)


def gmatmul(matrix: Tensor, tensor: Tensor, axis: int, transpose: bool = False) -> Tensor:
    """Multiplies one axis of `tensor` by the square `matrix`, or by its transpose.

    Leading axes of `matrix`, if it has any, pair with the leading axes of `tensor`.
    """
    xp, rank = arrays.of(tensor), len(tensor.shape)
    axis %= rank
    if axis == rank - 1 > 0:  # along the last axis, M acts as V Mᵀ
        return xp.matmul(tensor, matrix, transpose_b=not transpose)
    shape = dims(tensor)
    columns = xp.reshape(tensor, [*shape[: axis + 1], -1])
    return xp.reshape(xp.matmul(matrix, columns, transpose_a=transpose), shape)


def sum_of_products(left: Tensor, right: Tensor, group_axes: int = 0) -> Tensor:
    """Σ l rᵀ over all leading axes: [..., *groups, m] and [..., *groups, n] → [*groups, m, n]."""
    xp = arrays.of(left)
    left, right = (xp.reshape(rows, [-1, *rows.shape[-1 - group_axes :]]) for rows in (left, right))
    if group_axes:
        return xp.einsum("r...m,r...n->...mn", left, right)
    return xp.matmul(left, right, transpose_a=True)


def damping_shares(eigenvalues: Sequence[Tensor]) -> list[Tensor]:
    """mᵢ/m̄ for each factor: its mean eigenvalue over the geometric mean of all. For two, π and 1/π.

    All shares are 1 where a factor is zero, as in a dead layer or under a zero-initialised head.
    """
    xp = arrays.of(eigenvalues[0])
    means = xp.stack([xp.mean(e, axis=-1, keepdims=True) for e in eigenvalues])  # [factors, *groups, 1]
    log_means = xp.log(xp.where(xp.all(means > 0, axis=0), means, xp.ones_like(means)))
    return xp.unstack(xp.exp(log_means - xp.mean(log_means, axis=0)))


def categorical_root(probs: Tensor, u: Tensor) -> Tensor:
    """B u, where B Bᵀ is the distribution's Fisher at its logits: diag(p) − p pᵀ. Both are [*batch, k]."""
    xp = arrays.of(probs)
    weighted = xp.sqrt(probs) * u
    return weighted - probs * xp.sum(weighted, axis=-1)[..., None]


def bernoulli_root(probs: Tensor, u: Tensor) -> Tensor:
    """B u, where the Fisher at a logit is p (1 − p)."""
    return arrays.of(probs).sqrt(probs * (1 - probs)) * u


def mean_root(log_std: Tensor, u: Tensor) -> Tensor:
    """B u, where the Fisher at a Gaussian's mean is 1/σ²."""
    return u * arrays.of(log_std).exp(-log_std)


def log_std_root(u: Tensor) -> Tensor:
    """B u, where the Fisher at a Gaussian's log σ is 2."""
    return math.sqrt(2) * u


def scaled(vector: Vector, factor: Tensor | float, dtype: DType | None = None) -> Vector:
    """factor · vector, in `dtype` if one is given. A sparse vector stays sparse."""
    xp = arrays.of(vector)
    if xp.is_sparse(vector):
        _, rows = xp.ids_and_rows(vector)
        return xp.with_rows(vector, scaled(rows, factor, dtype))
    vector = xp.cast(vector, vector.dtype if dtype is None else dtype)
    if isinstance(factor, int) and factor == 1:
        return vector
    return vector * xp.cast(factor, vector.dtype)


def scale_all(vectors: Vectors, factor: Tensor | float) -> Vectors:
    return [None if vector is None else scaled(vector, factor) for vector in vectors]


def inner(left: Vector, right: Vector) -> Tensor:
    """⟨left, right⟩. A sparse `right` must have the ids of a sparse `left`, each once."""
    xp = arrays.of(right)
    if xp.is_sparse(right):
        (_, left), (_, right) = xp.ids_and_rows(xp.merge_duplicates(left)), xp.ids_and_rows(right)
    return xp.sum(xp.dense(left) * right)


class Moment(NamedTuple):
    """A statistic as a sum and a count, so that those of several batches or workers add."""

    total: Tensor
    count: Tensor


class MovingAverage:
    """S/w, where S ← ρS + X and w ← ρw + 1 both start at zero, so early values are unbiased."""

    def __init__(self, shape: Sequence[int], dtype: DType) -> None:
        xp = arrays.of(dtype)
        self.total = xp.variable(xp.zeros(shape, dtype))  # S
        self.weight = xp.variable(xp.zeros([], dtype))  # w

    def update(self, moment: Moment, decay: float) -> None:
        """Averages in X = total/count, with ρ = `decay`. An empty moment adds nothing."""
        xp = arrays.of(self.total)
        xp.assign(self.total, decay * self.total + moment.total * xp.divide_or_zero(1, moment.count))
        xp.assign(self.weight, decay * self.weight + xp.sign(moment.count))

    def value(self) -> Tensor:
        return self.total * arrays.of(self.total).divide_or_zero(1, self.weight)

    def state(self) -> dict[str, Variable]:
        return {"total": self.total, "weight": self.weight}
