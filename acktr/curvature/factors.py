"""The factors of a Kronecker product: averaged second moments, and their eigendecompositions."""

import abc
import contextlib
from collections.abc import Sequence

import numpy as np

from acktr import arrays
from acktr.arrays import DType, Tensor, Variable
from acktr.curvature.state import State, by_path
from acktr.kfac_utils import MovingAverage, gmatmul, sum_of_products


class Decomposition(abc.ABC):
    """Results that are costly to compute from some averages, and so are computed in NumPy, now and then."""

    size: int  # the cost grows as its cube
    results: Sequence[Variable]

    @abc.abstractmethod
    def averages(self) -> list[MovingAverage]:
        """Those that `snapshot` is taken from."""

    @abc.abstractmethod
    def snapshot(self) -> list[Tensor]:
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

    def renew(self) -> None:
        """Brings `results` up to date at once. They stay as they are if that fails."""

        def compute(snapshot: Sequence[np.ndarray], old: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
            return self.attempt(*snapshot) or old

        xp = arrays.of(self.results[0])
        old = [xp.read(variable) for variable in self.results]
        self.install(xp.on_host(compute, [self.snapshot(), old], like=old))

    def install(self, values: Sequence[Tensor]) -> None:
        for variable, value in zip(self.results, values, strict=True):
            arrays.of(variable).assign(variable, value)


class Factor(Decomposition):
    """A moving average of r rᵀ, such as A or G, and its decomposition Q diag(e) Qᵀ.

    The average and Q are [*groups, size, size], and e is [*groups, size]. A `diagonal` factor averages only
    r², which is its own e, with Q = I.
    """

    def __init__(self, size: int, dtype: DType, groups: Sequence[int] = (), diagonal: bool = False) -> None:
        self._xp = xp = arrays.of(dtype)
        self.size, self.diagonal, self._groups = size, diagonal, groups
        vector, matrix = [*groups, size], [*groups, size, size]
        self.average = MovingAverage(vector if diagonal else matrix, dtype)
        self.results = [] if diagonal else [xp.variable(xp.zeros(shape, dtype)) for shape in (vector, matrix)]

    def second_moment(self, rows: Tensor) -> Tensor:
        """Σ r rᵀ over the leading axes of [..., *groups, size], or its diagonal."""
        if self.diagonal:
            leading_axes = tuple(range(len(rows.shape) - len(self._groups) - 1))
            return self._xp.sum(self._xp.square(rows), axis=leading_axes)
        return sum_of_products(rows, rows, len(self._groups))

    def diagonal_of(self, moment: Tensor) -> Tensor:
        return moment if self.diagonal else self._xp.diagonal(moment)

    def eigenvalues(self) -> Tensor:
        """e."""
        return self.average.value() if self.diagonal else self._result(0)

    def rotate(self, tensor: Tensor, axis: int, back: bool = False) -> Tensor:
        """Takes one axis of the tensor into the eigenbasis, with Qᵀ, or back, with Q."""
        if self.diagonal:
            return tensor
        return gmatmul(self._result(1), tensor, axis, transpose=not back)

    def averages(self) -> list[MovingAverage]:
        return [self.average]

    def snapshot(self) -> list[Tensor]:
        return [self.average.value()]

    def compute(self, *snapshot: np.ndarray) -> Sequence[np.ndarray]:
        values, vectors = self._xp.host_eigh(snapshot[0])
        return np.maximum(values, 0), vectors  # rounding can leave an eigenvalue below zero

    def state(self) -> State:
        return by_path(average=self.average.state(), results=self.results)

    def _result(self, index: int) -> Tensor:
        """It is used at once, so it needs no copy of its own."""
        return self._xp.cast(self.results[index], self.results[index].dtype)

    def __str__(self) -> str:
        shape = f"diag({self.size})" if self.diagonal else f"{self.size}×{self.size}"
        return "".join(f"{group} of " for group in self._groups) + shape


class KeptInverse:
    """Q diag(1/e) Qᵀ for a factor's damped eigenvalues e. It follows from the factor, so it is not saved."""

    def __init__(self, factor: Factor) -> None:
        self._xp = xp = arrays.of(factor.results[0])
        self._eigenvectors = factor.results[1]
        self._eigenvalues, self._inverse = (xp.variable(xp.zeros_like(each)) for each in factor.results)

    def given(self, eigenvalues: Tensor) -> Tensor:
        """It is computed anew when they have changed, as they do with a decomposition or the damping."""
        xp = self._xp

        def invert() -> None:
            Q = xp.read(self._eigenvectors)
            inverse = xp.matmul(xp.divide_or_zero(Q, eigenvalues[..., None, :]), Q, transpose_b=True)
            xp.assign(self._inverse, inverse)
            xp.assign(self._eigenvalues, eigenvalues)

        xp.when(~xp.all(xp.equal(eigenvalues, self._eigenvalues)), invert)
        return xp.cast(self._inverse, self._inverse.dtype)
