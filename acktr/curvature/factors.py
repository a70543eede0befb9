"""Averaged factors and their eigendecompositions."""

import abc
import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from acktr.curvature.state import State, by_path
from acktr.kfac_utils import MovingAverage, gmatmul, sum_of_products


class Decomposition(abc.ABC):
    """Results that are costly to compute from the averages, and so are computed in NumPy, now and then."""

    size: int
    results: Sequence[tf.Variable]

    @abc.abstractmethod
    def averages(self) -> list[MovingAverage]: ...

    @abc.abstractmethod
    def snapshot(self) -> list[tf.Tensor]:
        """The arguments for `compute`, as they are now."""

    @abc.abstractmethod
    def compute(self, *snapshot: np.ndarray) -> Sequence[np.ndarray]:
        """New values for `results`. It may run on another thread."""

    def attempt(self, *snapshot: np.ndarray) -> list[np.ndarray] | None:
        """`compute`, and if that fails once more in double precision. None if both do."""
        for precision in (snapshot[0].dtype, np.float64):
            with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
                computed = self.compute(*(array.astype(precision, copy=False) for array in snapshot))
                results = [result.astype(snapshot[0].dtype, copy=False) for result in computed]
                if all(np.isfinite(result).all() for result in results):
                    return results
        return None


def eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues, clamped at zero, and eigenvectors. NumPy frees the GIL meanwhile."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values, 0), vectors


class Factor(Decomposition):
    """The moving average of a second moment [*groups, size, size], or only of its diagonal."""

    def __init__(
        self, size: int, dtype: tf.DType, groups: Sequence[int] = (), diagonal: bool = False
    ) -> None:
        self.size, self.diagonal, self._group_axes = size, diagonal, len(groups)
        self.average = MovingAverage([*groups, size] if diagonal else [*groups, size, size], dtype)
        shapes = [] if diagonal else [[*groups, size], [*groups, size, size]]
        self.results = [tf.Variable(tf.zeros(shape, dtype), trainable=False) for shape in shapes]

    def state(self) -> State:
        return by_path(average=self.average.state(), results=self.results)

    def averages(self) -> list[MovingAverage]:
        return [self.average]

    def second_moment(self, rows: tf.Tensor) -> tf.Tensor:
        """Σ r rᵀ over the leading axes of [..., *groups, size], or its diagonal."""
        if self.diagonal:
            return tf.reduce_sum(tf.square(rows), axis=list(range(rows.shape.rank - 1 - self._group_axes)))
        return sum_of_products(rows, rows, self._group_axes)

    def snapshot(self) -> list[tf.Tensor]:
        return [self.average.value()]

    def compute(self, *snapshot: np.ndarray) -> Sequence[np.ndarray]:
        return eigh(snapshot[0])

    def eigenvalues(self) -> tf.Tensor:
        return self.average.value() if self.diagonal else tf.convert_to_tensor(self.results[0])

    def rotate(self, tensor: tf.Tensor, axis: int, back: bool = False) -> tf.Tensor:
        """Takes one axis of the tensor into the eigenbasis (Qᵀ), or back (Q)."""
        if self.diagonal:
            return tensor
        return gmatmul(tf.convert_to_tensor(self.results[1]), tensor, axis, transpose=not back)

    def __str__(self) -> str:
        *groups, _ = self.average.total.shape[: self._group_axes + 1]
        shape = f"diag({self.size})" if self.diagonal else f"{self.size}×{self.size}"
        return "".join(f"{group} of " for group in groups) + shape
