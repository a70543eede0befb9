"""Approximations to one layer's block of the Fisher matrix.

An example's gradient at a layer is d = Σₜ aₜ gₜᵀ, a sum over its rows, where a is a row's input and g its
back-propagated vector. The block is E[vec d vec dᵀ]. K-FAC takes a and g, and the rows, to be independent:

    F ≈ A ⊗ G,    A = Σ a aᵀ / R,    G = Σ g gᵀ / N        for N examples with R rows in all

It then has the eigenvectors Q_A ⊗ Q_G and the eigenvalues E = e_A e_Gᵀ, so for a gradient V, as [in, out],

    F⁻¹ V = Q_A (Q_Aᵀ V Q_G / E) Q_Gᵀ

`FactoredBlock` has this algebra for any number of factors. Its subclasses say what the factors are.
Shapes are as in `layers.py`.
"""

import abc
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from acktr import arrays
from acktr.arrays import DType, Tensor, Vector
from acktr.curvature.factors import Decomposition, Factor, KeptInverse
from acktr.curvature.layers import KERNEL_KINDS, KINDS, Activity, Layer
from acktr.curvature.state import State, by_path, variables_in
from acktr.errors import CurvatureWarning, InputError
from acktr.kfac_utils import Moment, MovingAverage, damping_shares, dims, sum_of_products


@dataclass(frozen=True)
class BlockOptions:
    damping: Callable[[], Tensor]  # λ, with the layer's weight decay added
    dtype: DType
    factored: bool  # whether each factor is damped, or their product
    balanced: bool  # whether factored damping is shared out by the factors' traces, or equally
    max_factor_size: int  # a larger factor keeps only its diagonal
    max_rows: int | None  # the rows of each use that an input factor is taken from
    relative_damping: float = 0.0  # times the block's mean eigenvalue, this adds to λ


class Block(abc.ABC):
    """One diagonal block of the Fisher matrix. Subclass it, or `FactoredBlock`, to add an approximation."""

    kinds: ClassVar[Sequence[str]] = KINDS  # the layers that it suits
    joins: ClassVar[bool] = True  # whether its kernel takes a bias along, and its scale a shift
    needs_structure: ClassVar[bool] = True  # if not, it gets each variable flat, and only its summed gradient

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        self.layer, self.options = layer, options

    @abc.abstractmethod
    def statistics(self, activity: Activity) -> Sequence[Moment]:
        """What one batch adds to the block: a moment for each of `averages()`."""

    @abc.abstractmethod
    def multiply(self, matrix: Tensor, power: float) -> Tensor:
        """The damped block to the given power, times V. Both V and the result have `layer.shape`."""

    def averages(self) -> Sequence[MovingAverage]:
        return []

    def decompositions(self) -> Sequence[Decomposition]:
        return []

    def update(self, moments: Sequence[Moment], decay: float) -> None:
        for average, moment in zip(self.averages(), moments, strict=True):
            average.update(moment, decay)

    def state(self) -> State:
        """The variables to save. By default, those in the block's attributes, under the attributes' names."""
        return by_path(**variables_in(vars(self), arrays.of(self.options.dtype)))

    def decompose(self) -> None:
        """Decomposes at once. An optimizer leaves this to its queue."""
        for decomposition in self.decompositions():
            decomposition.renew()

    def to_dense(self, power: float = 1) -> Tensor:
        """The damped block as a matrix that acts on V flattened row by row."""
        xp, size = arrays.of(self.options.dtype), self.layer.size
        units = xp.unstack(xp.reshape(xp.eye(size, self.options.dtype), [size, *self.layer.shape]))
        return xp.reshape(xp.stack([self.multiply(unit, power) for unit in units]), [size, size])

    def describe_factors(self) -> str:
        return ""


class FactoredBlock(Block):
    """F₁ ⊗ … ⊗ Fₙ, where factor i acts on axis i of V reshaped to [*groups, *sizes]."""

    factors: list[Factor]

    def multiply(self, matrix: Tensor, power: float) -> Tensor:
        return arrays.of(matrix).reshape(
            self._in_eigenbasis(matrix, self.spectrum(), power), self.layer.shape
        )

    def spectrum(self, rows: Tensor | None = None) -> Tensor:
        """The damped eigenvalues E: [*groups, *sizes], or only the given `rows` of the first factor."""
        eigenvalues = [factor.eigenvalues() for factor in self.factors]
        if self.options.factored:  # E = ⊗ᵢ (eᵢ + its part of λ)
            return _outer_product(self._each_damped(eigenvalues), rows)
        return _outer_product(eigenvalues, rows) + self._damping(eigenvalues)  # E = ⊗ᵢ eᵢ + λ

    def _damping(self, eigenvalues: Sequence[Tensor]) -> Tensor:
        """λ."""
        damping = self.options.damping()
        if self.options.relative_damping:
            mean = math.prod(arrays.of(e).mean(e) for e in eigenvalues)
            damping = damping + self.options.relative_damping * mean
        return damping

    def _each_damped(self, eigenvalues: Sequence[Tensor]) -> list[Tensor]:
        """eᵢ + λ^(1/n) mᵢ/m̄. For two factors, these are the eigenvalues of A + π√λ and of G + √λ/π."""
        n, damping = len(eigenvalues), self._damping(eigenvalues)
        shares = damping_shares(eigenvalues) if self.options.balanced and n > 1 else [1] * n
        return [e + damping ** (1 / n) * share for e, share in zip(eigenvalues, shares, strict=True)]

    def _in_eigenbasis(self, matrix: Tensor, spectrum: Tensor, power: float) -> Tensor:
        """Q (E^power ∘ Qᵀ V), with Q = ⊗ᵢ Qᵢ, which is never formed: each Qᵢ rotates its own axis."""
        xp = arrays.of(matrix)
        tensor = xp.reshape(matrix, dims(spectrum))
        axes = list(enumerate(self.factors, start=-len(self.factors)))
        for axis, factor in axes:
            tensor = factor.rotate(tensor, axis)
        tensor = xp.divide_or_zero(tensor, spectrum) if power == -1 else tensor * spectrum**power
        for axis, factor in axes:
            tensor = factor.rotate(tensor, axis, back=True)
        return tensor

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

    def output_moment(self, activity: Activity) -> Moment:
        """G = Σ g gᵀ / N, for a block whose last factor is G."""
        total = sum(self.factors[-1].second_moment(rows.gradients) for rows in activity.uses)
        return Moment(total, activity.examples)

    def averages(self) -> Sequence[MovingAverage]:
        return [factor.average for factor in self.factors]

    def decompositions(self) -> Sequence[Decomposition]:
        return [factor for factor in self.factors if not factor.diagonal]

    def state(self) -> State:
        """The factors, and whatever else a user's subclass keeps."""
        return by_path(factors=[factor.state() for factor in self.factors]) | super().state()

    def describe_factors(self) -> str:
        return " ⊗ ".join(str(factor) for factor in self.factors)


def _outer_product(vectors: Sequence[Tensor], rows: Tensor | None) -> Tensor:
    """[*groups, size] for each factor → [*groups, *sizes], with only those `rows` of the first if given."""
    first, *others = vectors
    product = first if rows is None else arrays.of(first).take(first, rows)
    for earlier_axes, vector in enumerate(others, start=1):
        product = product[..., None] * vector[(..., *[None] * earlier_axes, slice(None))]
    return product


class Kronecker(FactoredBlock):
    """A ⊗ G. On a convolution, where a is a patch, this is KFC; on a depthwise one, KFC for each channel."""

    kinds: ClassVar[Sequence[str]] = KERNEL_KINDS

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        *_, fan_in, fan_out = layer.shape
        self.factors = [self.factor(fan_in), self.factor(fan_out)]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        return [self.input_moment(activity), self.output_moment(activity)]

    def input_moment(self, activity: Activity) -> Moment:
        """A = Σ a aᵀ / R."""
        total = row_count = 0
        for rows in activity.uses:
            a, count = rows.weighted_inputs(self.options.max_rows)
            total, row_count = total + self.factors[0].second_moment(a), row_count + count
        return Moment(total, row_count)


class InvertedKronecker(Kronecker):
    """The same block, which under factored damping keeps the inverses of its damped factors.

    F⁻¹ V = (A + π√λ)⁻¹ V (G + √λ/π)⁻¹ takes two products in place of four. That pays where many steps pass
    between changes of the decompositions and of the damping.
    """

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        can_invert = options.factored and not any(factor.diagonal for factor in self.factors)
        self._inverses = [KeptInverse(factor) for factor in self.factors] if can_invert else []

    def multiply(self, matrix: Tensor, power: float) -> Tensor:
        if power != -1 or not self._inverses:
            return super().multiply(matrix, power)
        damped = self._each_damped([factor.eigenvalues() for factor in self.factors])
        A_inverse, G_inverse = (kept.given(e) for kept, e in zip(self._inverses, damped, strict=True))
        xp = arrays.of(matrix)
        return xp.matmul(xp.matmul(A_inverse, matrix), G_inverse)


class CorrectedKronecker(Kronecker):
    """Keeps the eigenvectors of A ⊗ G, and measures the eigenvalues (George et al. 2018).

    They are Σ (Q_Aᵀ d Q_G)² / N over the examples' gradients d: the diagonal of the true block in that basis.
    """

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        self.eigenvalues = MovingAverage(layer.shape, options.dtype)

    def averages(self) -> Sequence[MovingAverage]:
        return [*super().averages(), self.eigenvalues]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        xp, rows, (inputs, outputs) = arrays.of(self.options.dtype), activity.uses[0], self.factors
        if len(activity.uses) == 1 and rows.gradients.shape[2] == 1 and not self.layer.groups:
            # (a gᵀ)² = a² (g²)ᵀ, which needs no gradient for each example.
            a, g = inputs.rotate(rows.inputs(), -1), outputs.rotate(rows.gradients, -1)
            total = sum_of_products(xp.square(a), xp.sum(xp.square(g), axis=0))
        else:
            d = xp.reshape(activity.example_gradients(), [-1, *self.layer.shape])
            rank = len(self.layer.shape)
            d = xp.transpose(d, [*range(1, rank - 1), rank - 1, 0, rank])  # [*groups, in, P·B, out]
            d = inputs.rotate(d, -3)
            d = outputs.rotate(xp.reshape(d, [*self.layer.groups, -1, outputs.size]), -1)
            total = xp.sum(xp.square(xp.reshape(d, [*self.layer.shape[:-1], -1, outputs.size])), axis=-2)
        # Before the first decomposition Q is zero, and there is nothing to count.
        measured = Moment(total, activity.examples * xp.sign(xp.sum(total)))
        return [*super().statistics(activity), measured]

    def spectrum(self, rows: Tensor | None = None) -> Tensor:
        """The measured eigenvalues, with as much damping as the product would have had."""
        xp = arrays.of(self.options.dtype)
        product = _outer_product([factor.eigenvalues() for factor in self.factors], None)
        measured = xp.where(self.eigenvalues.weight > 0, self.eigenvalues.value(), product)
        return measured + xp.maximum(super().spectrum() - product, self.options.damping())


class ReducedKronecker(Kronecker):
    """A ⊗ G from each example's mean input and summed gradient: cheaper where T is large."""

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        xp = arrays.of(self.options.dtype)
        input_factor, output_factor = self.factors
        input_total = output_total = examples = 0
        for rows in activity.uses:
            a, row_count = rows.weighted_inputs()  # [B, T, *groups, in]
            input_total += input_factor.second_moment(xp.mean(a, axis=1))
            output_total += output_factor.second_moment(xp.sum(rows.gradients, axis=2))
            examples += row_count / xp.cast(dims(a)[1], a.dtype)
        return [Moment(input_total, examples), Moment(output_total, activity.examples)]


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
        xp = arrays.of(self.options.dtype)
        window, channel, _ = self.factors
        inputs = [rows.weighted_inputs(self.options.max_rows) for rows in activity.uses]
        patches = xp.concat([xp.reshape(a, [-1, window.size, channel.size]) for a, _ in inputs], axis=0)
        row_count = sum(count for _, count in inputs)
        return [
            Moment(window.second_moment(xp.transpose(patches, [0, 2, 1])), row_count),
            Moment(channel.second_moment(patches), xp.sum(xp.square(patches))),
            self.output_moment(activity),
        ]


class Embedding(FactoredBlock):
    """A ⊗ G, where a is one-hot, so A = diag(count of each id) / R and a sparse vector stays sparse."""

    kinds = ("embedding",)

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        vocabulary, width = layer.shape
        self.factors = [self.factor(vocabulary, diagonal=True), self.factor(width)]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        xp, counts = arrays.of(self.options.dtype), 0
        for rows in activity.uses:
            counts += xp.segment_sum(rows.row_weights(), rows.inputs(), self.layer.shape[0])
        return [Moment(counts, xp.sum(counts)), self.output_moment(activity)]

    def multiply_sparse(self, sparse: Vector, power: float) -> Vector:
        """`multiply`, for a V of which only some rows are given."""
        xp = arrays.of(self.options.dtype)
        merged = xp.merge_duplicates(sparse)
        ids, rows = xp.ids_and_rows(merged)
        product = self._in_eigenbasis(rows, self.spectrum(ids), power)
        return xp.with_rows(merged, xp.reshape(product, dims(rows)))


class TiedEmbedding(Embedding):
    """A table that also reads out logits, s = W h, has the sum of two products for its block.

    The lookups give diag(counts) / R ⊗ Σ g gᵀ / N, and the readout diag(Σ g²) / N ⊗ Σ h hᵀ / R. The one
    product that has the partial traces of that sum is kept.
    """

    kinds = ("tied_embedding",)

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        xp, (by_id, by_width) = arrays.of(self.options.dtype), self.factors
        lookups, readouts = (
            [r for r in activity.uses if r.use.kind == kind] for kind in ("embedding", "readout")
        )
        counts, g = super().statistics(replace(activity, uses=lookups))
        hidden = [rows.weighted_inputs(self.options.max_rows) for rows in readouts]
        h = sum(by_width.second_moment(a) for a, _ in hidden) * xp.divide_or_zero(
            1, sum(n for _, n in hidden)
        )
        squares = sum(by_id.second_moment(rows.gradients) for rows in readouts)
        shares = xp.divide_or_zero(counts.total, counts.count)
        ids = shares * xp.sum(by_width.diagonal_of(g.total)) + squares * xp.sum(by_width.diagonal_of(h))
        return [Moment(ids, xp.sum(ids)), Moment(g.total + h * xp.sum(squares), activity.examples)]


class Full(FactoredBlock):
    """Σ d dᵀ / N over the examples' gradients d. An opaque layer has only their sum to offer."""

    kinds = tuple(kind for kind in KINDS if not kind.endswith("embedding"))
    diagonal: ClassVar[bool] = False

    def __init__(self, layer: Layer, options: BlockOptions) -> None:
        super().__init__(layer, options)
        self.factors = [self.factor(layer.size, self.diagonal, grouped=False)]

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        xp, rows, [factor] = arrays.of(self.options.dtype), activity.uses[0], self.factors
        one_row_each = len(activity.uses) == 1 and rows.gradients.shape[2] == 1
        if factor.diagonal and one_row_each and rows.use.kind in KERNEL_KINDS:
            # d² = (a gᵀ)² = a² (g²)ᵀ, which needs no gradient for each example.
            a_squared, g_squared = xp.square(rows.inputs()), xp.sum(xp.square(rows.gradients), axis=0)
            total = xp.reshape(xp.einsum("bt...i,bt...o->...io", a_squared, g_squared), [-1])
        else:
            total = factor.second_moment(xp.reshape(activity.example_gradients(), [-1, factor.size]))
        return [Moment(total, activity.examples)]


class Diagonal(Full):
    """The diagonal of the full block."""

    diagonal = True


class NaiveDiagonal(Diagonal):
    """D² / N from the batch's summed gradient D. Noisy, but it suits any variable."""

    needs_structure = False


class Identity(Block):
    """No curvature: the gradient passes unchanged."""

    needs_structure = False

    def statistics(self, activity: Activity) -> Sequence[Moment]:
        return []

    def multiply(self, matrix: Tensor, power: float) -> Tensor:
        return matrix
