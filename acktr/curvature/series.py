"""Blocks for recurrent weights that model the correlation between time steps.

From Martens, Ba and Johnson, "Kronecker-factored curvature approximations for recurrent neural networks"
(2018). With damped A and G, and their moments A₁ and G₁ at lag one, Ψ = P_A ⊗ P_G where P_A = A^-½ A₁ A^-½.
The block is (A ⊗ G)^½ H(Ψ) (A ⊗ G)^½, and the two options differ in H.
"""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.blocks import Block, BlockOptions
from acktr.curvature.factors import Decomposition, eigh
from acktr.curvature.layers import Activity, Layer
from acktr.curvature.state import State, by_path
from acktr.errors import InputError
from acktr.kfac_utils import Moment, MovingAverage, damping_shares, dims, matmul, sum_of_products

_MAX_CORRELATION = 0.9999  # H is singular at 1
_LANCZOS_STEPS = 100
_DOUBLINGS = 17  # 2¹⁷ terms of a geometric series in the largest correlation leave 1e-6


class _Results(NamedTuple):
    root: tf.Tensor  # the damped factor's square root
    inverse_root: tf.Tensor
    correlation: tf.Tensor  # P
    values: tf.Tensor  # the eigenvalues of the symmetrised P, or of P Pᵀ
    basis: tf.Tensor  # U


class _Side(Decomposition):
    """The input or the output side of a series block."""

    def __init__(self, size: int, dtype: tf.DType, symmetric: bool, damping: Callable[[], tf.Tensor]) -> None:
        self.size, self._symmetric, self._damping = size, symmetric, damping
        self.same_step, self.next_step = (MovingAverage([size, size], dtype) for _ in range(2))
        shapes = [[size] if name == "values" else [size, size] for name in _Results._fields]
        self.results = [tf.Variable(tf.zeros(shape, dtype), trainable=False) for shape in shapes]

    def state(self) -> State:
        return by_path(
            same_step=self.same_step.state(), next_step=self.next_step.state(), results=self.results
        )

    def averages(self) -> list[MovingAverage]:
        return [self.same_step, self.next_step]

    def snapshot(self) -> list[tf.Tensor]:
        damped = self.same_step.value() + self._damping() * tf.eye(self.size, dtype=self.results[0].dtype)
        return [damped, self.next_step.value()]

    def compute(self, *snapshot: np.ndarray) -> Sequence[np.ndarray]:
        damped, lagged = (matrix.astype(np.float64) for matrix in snapshot)
        values, basis = eigh(damped)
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
        self.steps = MovingAverage([], options.dtype)
        self.sides = [
            _Side(size, options.dtype, self.symmetric, lambda side=side: self._damping(side))  # type: ignore[misc]
            for side, size in enumerate(layer.shape)
        ]

    def averages(self) -> Sequence[MovingAverage]:
        return [*(average for side in self.sides for average in (side.same_step, side.next_step)), self.steps]

    def decompositions(self) -> Sequence[Decomposition]:
        return list(self.sides)

    def state(self) -> State:
        return by_path(steps=self.steps.state(), sides=[side.state() for side in self.sides])

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        inputs = [rows.weighted_inputs() for rows in activity.uses]
        a, row_count = tf.concat([a for a, _ in inputs], axis=1), sum(count for _, count in inputs)
        g = tf.concat([rows.gradients for rows in activity.uses], axis=2)
        weights = [
            tf.ones(dims(r.gradients)[1:3], a.dtype) if r.weights is None else r.weights
            for r in activity.uses
        ]
        sequences = tf.reduce_sum(tf.reduce_max(tf.concat(weights, axis=1), axis=1))
        return [
            Moment(sum_of_products(a, a), row_count),
            Moment(sum_of_products(a[:, 1:], a[:, :-1]), row_count),
            Moment(sum_of_products(g, g), activity.examples),
            Moment(sum_of_products(g[:, :, 1:], g[:, :, :-1]), activity.examples),
            Moment(row_count, sequences),  # T, without padding
        ]

    def multiply(self, matrix: tf.Tensor, power: float) -> tf.Tensor:
        if power not in (1, -1):  # the three matrices of the block share no eigenbasis
            sign = 1 if power > 0 else -1
            return _lanczos_power(lambda vector: self.multiply(vector, sign), matrix, abs(power))
        a, g = (_Results(*map(tf.convert_to_tensor, side.results)) for side in self.sides)
        left, right = (a.root, g.root) if power == 1 else (a.inverse_root, g.inverse_root)
        return _between(left, self._correlate(_between(left, matrix, right), a, g, power), right)

    def describe_factors(self) -> str:
        return " ⊗ ".join(f"{side.size}×{side.size}" for side in self.sides) + ", and at lag one"

    @abc.abstractmethod
    def _correlate(self, z: tf.Tensor, a: _Results, g: _Results, power: float) -> tf.Tensor:
        """H^power Z, for a power of 1 or −1."""

    def _damping(self, side: int) -> tf.Tensor:
        """Always factored, since whitening needs each side to be invertible."""
        diagonals = [tf.linalg.diag_part(side.same_step.value()) for side in self.sides]
        share = damping_shares(diagonals)[side] if self.options.balanced else 1
        return tf.sqrt(self.options.damping()) * share


class SeriesSymmetric(Series):
    """Option 1: Ψ is taken to be symmetric, and H = Σₜₜ′ Ψ^|t−t′| / T."""

    symmetric = True

    def _correlate(self, z: tf.Tensor, a: _Results, g: _Results, power: float) -> tf.Tensor:
        # The closed form cancels badly in single precision as x nears 1.
        x = tf.cast(a.values[:, None] * g.values, tf.float64)
        steps = tf.round(tf.cast(self.steps.value(), tf.float64))
        h = (1 + x) / (1 - x) - 2 * x * (1 - x**steps) / (steps * (1 - x) ** 2)
        return _scale_in_basis(z, a, g, tf.cast(h**power, z.dtype))


class SeriesLong(Series):
    """Option 2: sequences are taken to be long, and H⁻¹ = (I − Ψᵀ)(I − ΨΨᵀ)⁻¹(I − Ψ)."""

    symmetric = False

    def _correlate(self, z: tf.Tensor, a: _Results, g: _Results, power: float) -> tf.Tensor:
        p_a, p_g, innovation = a.correlation, g.correlation, 1 - a.values[:, None] * g.values
        if power == -1:
            z = _scale_in_basis(z - _between(p_a, z, tf.transpose(p_g)), a, g, 1 / innovation)
            return z - _between(tf.transpose(p_a), z, p_g)
        z = _geometric_series(tf.transpose(p_a), z, p_g)
        return _geometric_series(p_a, _scale_in_basis(z, a, g, innovation), tf.transpose(p_g))


def _between(left: tf.Tensor, z: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return matmul(matmul(left, z), right)


def _scale_in_basis(z: tf.Tensor, a: _Results, g: _Results, scale: tf.Tensor) -> tf.Tensor:
    return _between(a.basis, scale * _between(tf.transpose(a.basis), z, g.basis), tf.transpose(g.basis))


def _geometric_series(left: tf.Tensor, z: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Σₖ leftᵏ Z rightᵏ, which undoes Z − left Z right. Each round doubles the number of terms."""
    for _ in range(_DOUBLINGS):
        z, left, right = z + _between(left, z, right), matmul(left, left), matmul(right, right)
    return z


def _lanczos_power(multiply: Callable[[tf.Tensor], tf.Tensor], matrix: tf.Tensor, power: float) -> tf.Tensor:
    """M^power V from products with the positive definite M, through its projection on a Krylov space."""
    size = matrix.shape.num_elements()
    steps, norm = min(size, _LANCZOS_STEPS), tf.norm(matrix)

    def extend(step: tf.Tensor, q: tf.Tensor, basis: tf.Tensor, images: tf.Tensor) -> tuple[tf.Tensor, ...]:
        image = tf.reshape(multiply(tf.reshape(q, matrix.shape)), [1, size])
        row = tf.one_hot([step], steps, axis=0, dtype=q.dtype)
        basis, images, rest = basis + row * q, images + row * image, image
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            rest -= matmul(matmul(rest, basis, transpose_b=True), basis)
        exhausted = tf.norm(rest) <= 1e-6 * tf.norm(image)
        return step + 1, tf.where(exhausted, tf.zeros_like(rest), rest / tf.norm(rest)), basis, images

    empty = tf.zeros([steps, size], matrix.dtype)
    first = tf.math.divide_no_nan(tf.reshape(matrix, [1, size]), norm)
    _, _, basis, images = tf.while_loop(lambda step, *_: step < steps, extend, (0, first, empty, empty))
    values, vectors = tf.linalg.eigh(matmul(basis, images, transpose_b=True))
    coordinates = matmul(vectors[:1] * tf.maximum(values, 0) ** power, tf.transpose(vectors))
    return tf.reshape(matmul(norm * coordinates, basis), matrix.shape)
