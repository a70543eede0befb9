"""What a block is told about its variables: their layout, and what one batch did there.

A layer computes s = Wᵀa from each of its input rows a, and the backward pass brings it a vector g = ∂/∂s
for each. The gradient of W is then Σ a gᵀ.

Shapes: B examples, T rows per example (locations or time steps), P backward passes. `groups` is empty
except in depthwise and grouped layers, which are several small layers side by side.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from acktr import arrays
from acktr.arrays import Tensor
from acktr.kfac_utils import dims, sum_of_products

KERNEL_KINDS = ("dense", "conv", "depthwise")
KINDS = (*KERNEL_KINDS, "embedding", "tied_embedding", "bias", "scale_shift", "opaque")


def layer_kind(use_kind: str) -> str:
    """That of a layer whose first piece has such uses."""
    return {"scale": "scale_shift", "shift": "bias"}.get(use_kind, use_kind)


@dataclass(frozen=True, eq=False)
class Piece:
    """Entries of one variable, arranged as an op uses them: reshaped, transposed or sliced."""

    variable: int  # its position in the optimizer's list
    shape: tuple[int, ...]
    selection: np.ndarray | None = None  # flat positions in the variable; None for all, in order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it has all of the variable's entries, in their order."""
        return self.selection is None

    def positions(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int32) if self.selection is None else self.selection

    def reshape(self, *shape: int) -> Self:
        return replace(self, shape=shape)

    def transpose(self, order: Sequence[int]) -> Self:
        long_axes = [axis for axis in order if self.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            return self.reshape(*(self.shape[axis] for axis in order))
        return self.select(self.positions().reshape(self.shape).transpose(order))

    def select(self, positions: np.ndarray) -> Self:
        return replace(self, shape=positions.shape, selection=positions.ravel())

    def take(self, vector: Tensor) -> Tensor:
        """This piece of a vector that is shaped like the variable."""
        xp = arrays.of(vector)
        entries = vector if self.is_whole else xp.take(xp.reshape(vector, [-1]), self.selection)
        return xp.reshape(entries, self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Piece) or (self.variable, self.shape) != (other.variable, other.shape):
            return False
        return self.selection is other.selection or np.array_equal(self.positions(), other.positions())

    def __hash__(self) -> int:
        return hash((self.variable, self.shape))


@dataclass(frozen=True)
class Layer:
    """The variables of one block. Stacked, their pieces form the matrix V that the block multiplies.

    A kernel is [*groups, in, out] with its bias as a last row; a scale and a shift are a row each.
    """

    kind: str
    name: str
    pieces: tuple[Piece, ...]
    window: int = 1  # a convolution's kh·kw

    @property
    def shape(self) -> tuple[int, ...]:
        """That of V."""
        *groups, _, columns = self.pieces[0].shape
        return (*groups, sum(piece.shape[-2] for piece in self.pieces), columns)

    @property
    def groups(self) -> tuple[int, ...]:
        return self.shape[:-2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stack(self, vectors: Sequence[Tensor] | Mapping[int, Tensor]) -> Tensor:
        """V, from one vector per variable of the optimizer."""
        parts = [piece.take(vectors[piece.variable]) for piece in self.pieces]
        return arrays.of(parts[0]).concat(parts, axis=-2)

    def unstack(self, matrix: Tensor) -> list[Tensor]:
        """V, cut into its pieces."""
        return arrays.of(matrix).split(matrix, [piece.shape[-2] for piece in self.pieces], axis=-2)


@dataclass(frozen=True, eq=False)
class Use:
    """One application of a piece in the forward pass."""

    # A kernel kind, "embedding", "scale", "shift", "opaque", or "readout": s = W a with an embedding's W.
    kind: str
    piece: Piece
    inputs: Tensor | None = None  # [B, ...]; a shift and an opaque variable have none
    # Makes them [B, T, *groups, in]. It runs after any subsample, since a convolution's patches are large.
    input_rows: Callable[[Tensor], Tensor] = field(default=lambda rows: rows)


@dataclass(frozen=True)
class Rows:
    """The inputs a and back-propagated vectors g of one use."""

    layer: Layer
    use: Use
    gradients: Tensor  # g: [P, B, T, *groups, out]
    weights: Tensor | None  # w: [B, T], 0 for padding; None if all are 1

    def inputs(self, examples: Tensor | None = None) -> Tensor:
        """a: [B, T, *groups, in], with a 1 appended for a joined bias. An embedding's are ids: [B, T]."""
        assert self.use.inputs is not None
        xp, inputs = arrays.of(self.gradients), self.use.inputs[:examples]
        if self.use.kind == "embedding":
            return inputs
        a = xp.cast(self.use.input_rows(inputs), self.gradients.dtype)
        if self.use.kind in KERNEL_KINDS and len(self.layer.pieces) == 2:
            return xp.concat([a, xp.ones_like(a[..., :1])], axis=-1)
        return a

    def row_weights(self) -> Tensor:
        """w: [B, T]."""
        if self.weights is None:
            return arrays.of(self.gradients).ones(dims(self.gradients)[1:3], self.gradients.dtype)
        return self.weights

    def weighted_inputs(self, max_rows: int | None = None) -> tuple[Tensor, Tensor]:
        """√w·a and R = Σ w, from only as many examples as it takes to have `max_rows` rows."""
        xp = arrays.of(self.gradients)
        examples = None if max_rows is None else -(-max_rows // dims(self.gradients)[2])  # ⌈max_rows / T⌉
        a = self.inputs(examples)
        if self.weights is None:
            return a, xp.cast(math.prod(dims(a)[:2]), a.dtype)
        w = self.weights[:examples]
        roots = xp.reshape(xp.sqrt(w), [*dims(w), *[1] * (len(a.shape) - 2)])
        return a * roots, xp.sum(w)

    def example_gradients(self) -> Tensor:
        """This use's part of each example's gradient, Σₜ a gᵀ: [P, B, *layer.shape]."""
        xp, g = arrays.of(self.gradients), self.gradients
        if self.use.kind in KERNEL_KINDS:
            return xp.einsum("bt...i,pbt...o->pb...io", self.inputs(), g)
        # A scale's gradient is Σₜ a ∘ g and a shift's is Σₜ g. Each fills its own row of V.
        row = xp.sum(g * self.inputs() if self.use.kind == "scale" else g, axis=2)
        rows = [row if piece == self.use.piece else xp.zeros_like(row) for piece in self.layer.pieces]
        return xp.stack(rows, axis=2)

    def summed_gradient(self) -> Tensor:
        """Σ a gᵀ over all rows of the first pass, shaped like V."""
        xp = arrays.of(self.gradients)
        if self.use.kind in KERNEL_KINDS:
            return sum_of_products(self.inputs(), self.gradients[0], len(self.layer.groups))
        if self.use.kind == "embedding":
            return xp.segment_sum(self.gradients[0], self.inputs(), self.layer.shape[0])
        if self.use.kind == "readout":
            return sum_of_products(self.gradients[0], self.inputs())
        return xp.sum(self.example_gradients()[0], axis=0)


@dataclass(frozen=True)
class Activity:
    """Everything that one batch did at one layer."""

    uses: Sequence[Rows]
    examples: Tensor  # N
    batch_size: Tensor | int  # the length of the predictions' first axis

    def example_gradients(self) -> Tensor:
        """Each example's gradient d, its uses added up: [P, B, *layer.shape]."""
        parts = [rows.example_gradients() for rows in self.uses]
        if len(parts) == 1:
            return parts[0]
        xp = arrays.of(parts[0])
        sizes = [dims(part)[1] for part in parts]
        starts = [self._first_example(index, sizes) for index in range(len(parts))]
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        length = xp.max(xp.stack(ends))
        return sum(
            xp.pad(part, axis=1, before=start, after=length - end)
            for part, start, end in zip(parts, starts, ends, strict=True)
        )

    def misses(self, truth: Tensor, has_half_precision: bool) -> tuple[Tensor, Tensor]:
        """Whether Σ a gᵀ of the first pass differs from the true gradient V, and whether all was finite."""
        xp = arrays.of(truth)
        error = xp.norm(sum(rows.summed_gradient() for rows in self.uses) - truth)
        # Rounding errors grow with the terms of the sum, which may cancel, as they do before a normalisation.
        terms = sum(xp.norm(rows.gradients) for rows in self.uses)
        precision = 0.05 if has_half_precision else 0.01
        return error > precision * (xp.norm(truth) + terms * 0.02) + 1e-12, xp.isfinite(error)

    def _first_example(self, index: int, sizes: Sequence[Tensor]) -> Tensor:
        """Where in the batch a use's examples start, given how many each use has.

        Uses whose examples together make up the batch are towers, side by side. Others share their examples.
        """
        xp, piece = arrays.of(self.examples), self.uses[index].use.piece
        siblings = [i for i, other in enumerate(self.uses) if other.use.piece == piece]
        are_towers = xp.equal(sum(sizes[i] for i in siblings), self.batch_size)
        return xp.where(are_towers, sum(sizes[i] for i in siblings if i < index), 0)
