"""Approximations to one layer's Fisher matrix. All but the series blocks are Kronecker products.

N counts examples and R rows; a is a row's input and g its back-propagated vector.
"""

import abc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import tensorflow as tf

from acktr.curvature.factors import Decomposition, Factor
from acktr.curvature.layers import KERNEL_KINDS, KINDS, Activity, Layer
from acktr.curvature.state import State, by_path, variables_in
from acktr.errors import CurvatureWarning, InputError
from acktr.kfac_utils import Moment, MovingAverage, Vector, damping_shares, dims, einsum, merge_duplicates


@dataclass(frozen=True)
class BlockOptions:
    damping: Callable[[], tf.Tensor]  # λ, with the layer's weight decay added
    dtype: tf.DType
    factored: bool
    balanced: bool
    max_factor_size: int
    max_rows: int | None  # for an input factor, per use


class Block(abc.ABC):
    """One diagonal block of the Fisher matrix. Subclass it, or `FactoredBlock`, to add an approximation."""

    kinds: ClassVar[Sequence[str]] = KINDS  # the layers that it suits
    joins: ClassVar[bool] = True  # whether its kernel takes a bias along, and its scale a shift
    needs_structure: ClassVar[bool] = True  # if not, it gets each variable flat, and only its summed gradient

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        self.layer, self.options = layer, options

    def averages(self) -> Sequence[MovingAverage]:
        return []

    def decompositions(self) -> Sequence[Decomposition]:
        return []

    @abc.abstractmethod
    def statistics(self, activity: Activity) -> Sequence[Moment]:
        """One moment for each of `averages()`."""

    @abc.abstractmethod
    def multiply(self, matrix: tf.Tensor, power: float) -> tf.Tensor:
        """The damped block to the given power, times V. Both V and the result have `layer.shape`."""

    def update(self, moments: Sequence[Moment], decay: float) -> None:
        for average, moment in zip(self.averages(), moments, strict=True):
            average.update(moment, decay)

    def state(self) -> State:
        """The variables to save. By default, those in the block's attributes, under the attributes' names."""
        return by_path(**variables_in(vars(self)))

    def decompose(self) -> None:
        """Decomposes at once, outside any graph. An optimizer leaves this to its queue."""
        for decomposition in self.decompositions():
            results = decomposition.attempt(*(tensor.numpy() for tensor in decomposition.snapshot()))
            for variable, result in zip(decomposition.results, results or [], strict=False):
                variable.assign(result)

    def to_dense(self, power: float = 1) -> tf.Tensor:
        """The damped block as a matrix that acts on V flattened row by row."""
        size, shape = self.layer.size, self.layer.shape
        units = tf.reshape(tf.eye(size, dtype=self.options.dtype), [size, *shape])
        return tf.reshape(tf.map_fn(lambda unit: self.multiply(unit, power), units), [size, size])

    def describe_factors(self) -> str:
        return ""


class Identity(Block):
    """No curvature: the gradient passes unchanged."""

    needs_structure = False

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        return []

    def multiply(self, matrix: tf.Tensor, power: float) -> tf.Tensor:
        return matrix


class FactoredBlock(Block):
    """F₁ ⊗ … ⊗ Fₙ, where factor i acts on axis i of V reshaped to [*groups, *sizes]."""

    factors: list[Factor]

    def factor(self, size: int, diagonal: bool = False, grouped: bool = True) -> Factor:
        """A new factor. Past the size limit it keeps only its diagonal."""
        if not diagonal and size > self.options.max_factor_size:
            diagonal = True
            warnings.warn(
                f"{self.layer.name}: a factor of size {size} is past max_factor_size="
                f"{self.options.max_factor_size}, so only its diagonal is kept.",
                CurvatureWarning,
                stacklevel=2,
            )
        return Factor(size, self.options.dtype, self.layer.groups if grouped else (), diagonal)

    def averages(self) -> Sequence[MovingAverage]:
        return [factor.average for factor in self.factors]

    def decompositions(self) -> Sequence[Decomposition]:
        return [factor for factor in self.factors if not factor.diagonal]

    def state(self) -> State:
        return super().state() | by_path(factors=[factor.state() for factor in self.factors])

    def multiply(self, matrix: tf.Tensor, power: float) -> tf.Tensor:
        return tf.reshape(self._in_eigenbasis(matrix, self.spectrum(), power), self.layer.shape)

    def spectrum(self, rows: tf.Tensor | None = None) -> tf.Tensor:
        """The damped eigenvalues E: [*groups, *sizes], or only the given `rows` of the first factor."""
        eigenvalues, damping = [factor.eigenvalues() for factor in self.factors], self.options.damping()
        if self.options.factored:  # E = ⊗ᵢ (eᵢ + λ^(1/n) mᵢ/m̄)
            n = len(eigenvalues)
            shares = damping_shares(eigenvalues) if self.options.balanced and n > 1 else [1] * n
            eigenvalues = [e + damping ** (1 / n) * s for e, s in zip(eigenvalues, shares, strict=True)]
        product = eigenvalues[0] if rows is None else tf.gather(eigenvalues[0], rows)
        for axes, values in enumerate(eigenvalues[1:], start=1):
            product = product[..., None] * values[(..., *[None] * axes, slice(None))]
        return product if self.options.factored else product + damping  # E = ⊗ᵢ eᵢ + λ

    def _in_eigenbasis(self, matrix: tf.Tensor, spectrum: tf.Tensor, power: float) -> tf.Tensor:
        """Q (E^power ∘ Qᵀ V), with Q = ⊗ᵢ Qᵢ."""
        tensor = tf.reshape(matrix, dims(spectrum))
        axes = list(enumerate(self.factors, start=-len(self.factors)))
        for axis, factor in axes:
            tensor = factor.rotate(tensor, axis)
        tensor = tf.math.divide_no_nan(tensor, spectrum) if power == -1 else tensor * spectrum**power
        for axis, factor in axes:
            tensor = factor.rotate(tensor, axis, back=True)
        return tensor

    def describe_factors(self) -> str:
        return " ⊗ ".join(str(factor) for factor in self.factors)

    def output_moment(self, activity: Activity) -> Moment:
        """G = Σ g gᵀ / N, for a block whose last factor is G."""
        total = sum(self.factors[-1].second_moment(rows.gradients) for rows in activity.uses)
        return Moment(total, activity.examples)


class Kronecker(FactoredBlock):
    """A ⊗ G with A = Σ a aᵀ / R. On a convolution this is KFC; on a depthwise one, KFC for each channel."""

    kinds: ClassVar[Sequence[str]] = KERNEL_KINDS

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        self.factors = [self.factor(size) for size in layer.shape[-2:]]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        inputs = [rows.weighted_inputs(self.options.max_rows) for rows in activity.uses]
        total = sum(self.factors[0].second_moment(a) for a, _ in inputs)
        return [Moment(total, sum(count for _, count in inputs)), self.output_moment(activity)]


class ReducedKronecker(Kronecker):
    """A ⊗ G from each example's mean input and summed gradient: cheaper where T is large."""

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        input_factor, output_factor = self.factors
        input_total = output_total = count = 0
        for rows in activity.uses:
            inputs, row_count = rows.weighted_inputs()
            input_total += input_factor.second_moment(tf.reduce_mean(inputs, axis=1))
            output_total += output_factor.second_moment(tf.reduce_sum(rows.gradients, axis=2))
            count += row_count / tf.cast(dims(inputs)[1], inputs.dtype)
        return [Moment(input_total, count), Moment(output_total, activity.examples)]


class ChannelFactored(FactoredBlock):
    """S ⊗ K ⊗ G. With a patch P as [kh·kw, C]: S = Σ P Pᵀ / R and K = Σ PᵀP / Σ ‖P‖²."""

    kinds = ("conv",)
    joins = False

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        if layer.groups:
            raise InputError(f"{layer.name}: a grouped convolution cannot be channel-factored.")
        fan_in, fan_out = layer.shape
        self.factors = [self.factor(size) for size in (layer.window, fan_in // layer.window, fan_out)]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        window, channel, _ = self.factors
        inputs = [rows.weighted_inputs(self.options.max_rows) for rows in activity.uses]
        patches = tf.concat([tf.reshape(a, [-1, window.size, channel.size]) for a, _ in inputs], axis=0)
        return [
            Moment(window.second_moment(tf.transpose(patches, [0, 2, 1])), sum(n for _, n in inputs)),
            Moment(channel.second_moment(patches), tf.reduce_sum(tf.square(patches))),
            self.output_moment(activity),
        ]


class Embedding(FactoredBlock):
    """A ⊗ G with A = diag(count of each id) / R. As A is diagonal, a sparse vector stays sparse."""

    kinds = ("embedding",)

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        self.factors = [self.factor(layer.shape[0], diagonal=True), self.factor(layer.shape[1])]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        counts = 0
        for rows in activity.uses:
            ids = rows.inputs()
            weights = tf.ones_like(ids, self.options.dtype) if rows.weights is None else rows.weights
            counts += tf.math.unsorted_segment_sum(weights, ids, self.layer.shape[0])
        return [Moment(counts, tf.reduce_sum(counts)), self.output_moment(activity)]

    def multiply_sparse(self, slices: tf.IndexedSlices, power: float) -> Vector:
        merged = merge_duplicates(slices)
        values = self._in_eigenbasis(merged.values, self.spectrum(merged.indices), power)
        return tf.IndexedSlices(tf.reshape(values, dims(merged.values)), merged.indices, merged.dense_shape)


class Full(FactoredBlock):
    """Σ d dᵀ / N over the examples' gradients d. An opaque layer has only their sum to offer."""

    kinds = tuple(kind for kind in KINDS if kind != "embedding")
    diagonal: ClassVar[bool] = False

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        self.factors = [self.factor(layer.size, self.diagonal, grouped=False)]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        rows, factor = activity.uses[0], self.factors[0]
        one_row_each = len(activity.uses) == 1 and rows.gradients.shape[2] == 1
        if factor.diagonal and one_row_each and rows.use.kind in KERNEL_KINDS:
            # (a gᵀ)² = a² (g²)ᵀ, which needs no gradient per example.
            squares = tf.square(rows.inputs()), tf.reduce_sum(tf.square(rows.gradients), axis=0)
            total = tf.reshape(einsum("bt...i,bt...o->...io", *squares), [-1])
        else:
            total = factor.second_moment(tf.reshape(activity.example_gradients(), [-1, factor.size]))
        return [Moment(total, activity.examples)]


class Diagonal(Full):
    """The diagonal of the full block."""

    diagonal = True


class NaiveDiagonal(Diagonal):
    """D² / N from the batch's summed gradient D. Noisy, but it suits any variable."""

    needs_structure = False
