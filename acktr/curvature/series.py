"""Blocks for recurrent weights that model the correlation between time steps.

From Martens, Ba and Johnson, "Kronecker-factored curvature approximations for recurrent neural networks"
(2018). With damped A and G, and their moments A₁ and G₁ at lag one, Ψ = P_A ⊗ P_G where P_A = A^-½ A₁ A^-½.
The block is (A ⊗ G)^½ H(Ψ) (A ⊗ G)^½, and the two options differ in H.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from acktr import arrays
from acktr.arrays import DType, Tensor
from acktr.curvature.blocks import Block, BlockOptions
from acktr.curvature.factors import Decomposition
from acktr.curvature.layers import Activity, Layer
from acktr.curvature.state import State, by_path
from acktr.errors import InputError
from acktr.kfac_utils import Moment, MovingAverage, damping_shares, sum_of_products

_MAX_CORRELATION = 0.9999  # H is singular at 1
_LANCZOS_STEPS = 100
_DOUBLINGS = 17  # 2¹⁷ terms of a geometric series in the largest correlation leave 1e-6


class _Results(NamedTuple):
    """Of one side, with the damped factor M. All are [size, size], except `values`."""

    root: Tensor  # M^½
    inverse_root: Tensor  # M^-½
    correlation: Tensor  # P
    values: Tensor  # the eigenvalues of the symmetrised P, or of P Pᵀ: [size]
    basis: Tensor  # their eigenvectors U


class _Side(Decomposition):
    """The input or the output side of a series block: A and A₁, or G and G₁."""

    def __init__(self, size: int, dtype: DType, symmetric: bool, damping: Callable[[], Tensor]) -> None:
        xp = arrays.of(dtype)
        self.size, self._dtype, self._symmetric, self._damping = size, dtype, symmetric, damping
        self.same_step, self.next_step = (MovingAverage([size, size], dtype) for _ in range(2))
        shapes = [[size] if name == "values" else [size, size] for name in _Results._fields]
        self.results = [xp.variable(xp.zeros(shape, dtype)) for shape in shapes]

    def state(self) -> State:
        return by_path(
            same_step=self.same_step.state(), next_step=self.next_step.state(), results=self.results
        )

    def averages(self) -> list[MovingAverage]:
        return [self.same_step, self.next_step]

    def snapshot(self) -> list[Tensor]:
        identity = arrays.of(self._dtype).eye(self.size, self._dtype)
        return [self.same_step.value() + self._damping() * identity, self.next_step.value()]

    def compute(self, *snapshot: np.ndarray) -> Sequence[np.ndarray]:
        damped, lagged = (matrix.astype(np.float64) for matrix in snapshot)
        values, basis = np.linalg.eigh(damped)
        roots = np.sqrt(np.maximum(values, 1e-20))
        root, inverse_root = (basis * roots) @ basis.T, (basis / roots) @ basis.T
        correlation = inverse_root @ lagged @ inverse_root
        correlation *= _MAX_CORRELATION / max(float(np.linalg.norm(correlation, 2)), _MAX_CORRELATION)
        inner = (correlation + correlation.T) / 2 if self._symmetric else correlation @ correlation.T
        return root, inverse_root, correlation, *np.linalg.eigh(inner)


class Series(Block):
    """Time steps are the rows of a single use, or else the layer's uses in the order of execution."""

    kinds = ("dense",)
    symmetric: ClassVar[bool]

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        if layer.groups:
            raise InputError(f"{layer.name}: a series block needs a plain dense layer.")
        self.steps = MovingAverage([], options.dtype)  # T
        self.sides = [
            _Side(size, options.dtype, self.symmetric, functools.partial(self._damping, side))
            for side, size in enumerate(layer.shape)
        ]

    def averages(self) -> Sequence[MovingAverage]:
        return [*(average for side in self.sides for average in side.averages()), self.steps]

    def decompositions(self) -> Sequence[Decomposition]:
        return list(self.sides)

    def state(self) -> State:
        return by_path(steps=self.steps.state(), sides=[side.state() for side in self.sides])

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        xp = arrays.of(self.options.dtype)
        inputs = [rows.weighted_inputs() for rows in activity.uses]
        a = xp.concat([a for a, _ in inputs], axis=1)  # [B, T, in]
        g = xp.concat([rows.gradients for rows in activity.uses], axis=2)  # [P, B, T, out]
        weights = xp.concat([rows.row_weights() for rows in activity.uses], axis=1)  # [B, T]
        row_count, sequences = sum(count for _, count in inputs), xp.sum(xp.max(weights, axis=1))
        return [
            Moment(sum_of_products(a, a), row_count),  # A
            Moment(sum_of_products(a[:, 1:], a[:, :-1]), row_count),  # A₁
            Moment(sum_of_products(g, g), activity.examples),  # G
            Moment(sum_of_products(g[:, :, 1:], g[:, :, :-1]), activity.examples),  # G₁
            Moment(row_count, sequences),  # T, without padding
        ]

    def multiply(self, matrix: Tensor, power: float) -> Tensor:
        if power not in (1, -1):  # the three matrices of the block share no eigenbasis
            sign = 1 if power > 0 else -1
            return _lanczos_power(lambda vector: self.multiply(vector, sign), matrix, abs(power))
        a, g = (_Results(*map(arrays.of(matrix).read, side.results)) for side in self.sides)
        left, right = (a.root, g.root) if power == 1 else (a.inverse_root, g.inverse_root)
        return _between(left, self._correlate(_between(left, matrix, right), a, g, power), right)

    def describe_factors(self) -> str:
        return " ⊗ ".join(f"{side.size}×{side.size}" for side in self.sides) + ", and at lag one"

    @abc.abstractmethod
    def _correlate(self, z: Tensor, a: _Results, g: _Results, power: float) -> Tensor:
        """H^power Z, for a power of 1 or −1."""

    def _damping(self, side: int) -> Tensor:
        """Always factored, since whitening needs each side to be invertible."""
        xp = arrays.of(self.options.dtype)
        diagonals = [xp.diagonal(each.same_step.value()) for each in self.sides]
        share = damping_shares(diagonals)[side] if self.options.balanced else 1
        return xp.sqrt(self.options.damping()) * share


class SeriesSymmetric(Series):
    """Option 1: Ψ is taken to be symmetric, and H = Σₜₜ′ Ψ^|t−t′| / T."""

    symmetric = True

    def _correlate(self, z: Tensor, a: _Results, g: _Results, power: float) -> Tensor:
        xp = arrays.of(z)
        # x are the eigenvalues of Ψ, and h those of H. This cancels badly in single precision as x nears 1.
        x = xp.cast(a.values[:, None] * g.values, xp.float64)
        steps = xp.round(xp.cast(self.steps.value(), xp.float64))
        h = (1 + x) / (1 - x) - 2 * x * (1 - x**steps) / (steps * (1 - x) ** 2)
        return _scale_in_basis(z, a, g, xp.cast(h**power, z.dtype))


class SeriesLong(Series):
    """Option 2: sequences are taken to be long, and H⁻¹ = (I − Ψᵀ)(I − ΨΨᵀ)⁻¹(I − Ψ)."""

    symmetric = False

    def _correlate(self, z: Tensor, a: _Results, g: _Results, power: float) -> Tensor:
        xp, p_a, p_g = arrays.of(z), a.correlation, g.correlation  # Ψ Z = P_A Z P_Gᵀ
        innovation = 1 - a.values[:, None] * g.values  # the eigenvalues of I − ΨΨᵀ
        if power == -1:
            z = _scale_in_basis(z - _between(p_a, z, xp.transpose(p_g)), a, g, 1 / innovation)
            return z - _between(xp.transpose(p_a), z, p_g)
        z = _geometric_series(xp.transpose(p_a), z, p_g)
        return _geometric_series(p_a, _scale_in_basis(z, a, g, innovation), xp.transpose(p_g))


def _between(left: Tensor, z: Tensor, right: Tensor) -> Tensor:
    xp = arrays.of(z)
    return xp.matmul(xp.matmul(left, z), right)


def _scale_in_basis(z: Tensor, a: _Results, g: _Results, scale: Tensor) -> Tensor:
    """U_A (scale ∘ U_Aᵀ Z U_G) U_Gᵀ."""
    xp = arrays.of(z)
    return _between(a.basis, scale * _between(xp.transpose(a.basis), z, g.basis), xp.transpose(g.basis))


def _geometric_series(left: Tensor, z: Tensor, right: Tensor) -> Tensor:
    """Σₖ leftᵏ Z rightᵏ, which undoes Z − left Z right. Each round doubles the number of terms."""
    xp = arrays.of(z)
    for _ in range(_DOUBLINGS):
        z, left, right = z + _between(left, z, right), xp.matmul(left, left), xp.matmul(right, right)
    return z


class _Krylov(NamedTuple):
    """An orthonormal basis of V, MV, M²V and so on, with each flattened to a row."""

    found: Tensor  # how many rows are filled
    newest: Tensor  # the next row: [1, size]
    basis: Tensor  # [steps, size]
    images: Tensor  # M times each row of the basis: [steps, size]


def _lanczos_power(multiply: Callable[[Tensor], Tensor], matrix: Tensor, power: float) -> Tensor:
    """M^power V from products with the positive definite M, through its projection on a Krylov space."""
    xp, size = arrays.of(matrix), math.prod(matrix.shape)
    steps, norm = min(size, _LANCZOS_STEPS), xp.norm(matrix)

    def extend(space: _Krylov) -> _Krylov:
        image = xp.reshape(multiply(xp.reshape(space.newest, matrix.shape)), [1, size])
        slot = xp.take(xp.eye(steps, matrix.dtype), space.found)[:, None]
        basis, images, rest = space.basis + slot * space.newest, space.images + slot * image, image
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            rest = rest - xp.matmul(xp.matmul(rest, basis, transpose_b=True), basis)
        exhausted = xp.norm(rest) <= 1e-6 * xp.norm(image)
        newest = xp.where(exhausted, xp.zeros_like(rest), rest / xp.norm(rest))
        return _Krylov(space.found + 1, newest, basis, images)

    empty = xp.zeros([steps, size], matrix.dtype)
    first = xp.divide_or_zero(xp.reshape(matrix, [1, size]), norm)
    start = _Krylov(xp.cast(0, xp.int64), first, empty, empty)
    space = xp.while_loop(lambda space: space.found < steps, extend, start)
    values, vectors = xp.eigh(xp.matmul(space.basis, space.images, transpose_b=True))
    coordinates = xp.matmul(vectors[:1] * xp.maximum(values, 0) ** power, xp.transpose(vectors))
    return xp.reshape(xp.matmul(norm * coordinates, space.basis), matrix.shape)
