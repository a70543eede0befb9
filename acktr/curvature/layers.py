"""What a curvature block is told about its variables: their layout, and what one batch did there.

Shapes: B examples, T rows per example (locations or time steps), P backward passes. `groups` is empty
except in depthwise and grouped layers, which are several small layers side by side.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import tensorflow as tf

from acktr.kfac_utils import dims, einsum, sum_of_products

KERNEL_KINDS = ("dense", "conv", "depthwise")
KINDS = (*KERNEL_KINDS, "embedding", "bias", "scale_shift", "opaque")


@dataclass(frozen=True, eq=False)
class Piece:
    """Entries of one variable, arranged as an op uses them: reshaped, transposed or sliced."""

    variable: int  # its position in the optimizer's list
    shape: tuple[int, ...]
    selection: np.ndarray | None = None  # flat positions in the variable; None for all, in order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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

    def take(self, vector: tf.Tensor) -> tf.Tensor:
        """This piece of a vector that is shaped like the variable."""
        if self.selection is not None:
            vector = tf.gather(tf.reshape(vector, [-1]), self.selection)
        return tf.reshape(vector, self.shape)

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
        *groups, _, columns = self.pieces[0].shape
        return (*groups, sum(piece.shape[-2] for piece in self.pieces), columns)

    @property
    def groups(self) -> tuple[int, ...]:
        return self.shape[:-2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stack(self, vectors: Sequence[tf.Tensor] | Mapping[int, tf.Tensor]) -> tf.Tensor:
        """V, from one vector per variable of the optimizer."""
        return tf.concat([piece.take(vectors[piece.variable]) for piece in self.pieces], axis=-2)

    def unstack(self, matrix: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(matrix, [piece.shape[-2] for piece in self.pieces], axis=-2)


@dataclass(frozen=True, eq=False)
class Use:
    """One application of a piece in the traced graph."""

    kind: str  # a kernel kind, "embedding", "scale", "shift" or "opaque"
    piece: Piece
    outputs: tf.Tensor
    output_rows: Callable[[tf.Tensor], tf.Tensor]  # a gradient at `outputs` → [B, T, *groups, out]
    inputs: tf.Tensor | None = None  # [B, ...]
    input_rows: Callable[[tf.Tensor], tf.Tensor] = field(default=lambda rows: rows)  # → [B, T, *groups, in]
    window: int = 1
    columns: tuple[int, ...] | None = None  # the axes of `outputs` that a row spans; None for the last ones


@dataclass(frozen=True)
class Rows:
    """The inputs a and back-propagated vectors g of one use."""

    layer: Layer
    use: Use
    gradients: tf.Tensor  # g: [P, B, T, *groups, out]
    weights: tf.Tensor | None  # [B, T], 0 for padding

    def inputs(self, examples: tf.Tensor | None = None) -> tf.Tensor:
        """a: [B, T, *groups, in], with a 1 appended for a joined bias. An embedding's are ids: [B, T]."""
        assert self.use.inputs is not None
        if self.use.kind == "embedding":
            return self.use.inputs[:examples]
        inputs = tf.cast(self.use.input_rows(self.use.inputs[:examples]), self.gradients.dtype)
        if self.use.kind in KERNEL_KINDS and len(self.layer.pieces) == 2:
            return tf.concat([inputs, tf.ones_like(inputs[..., :1])], axis=-1)
        return inputs

    def weighted_inputs(self, max_rows: int | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """√w·a and R = Σ w, from only as many examples as it takes to have `max_rows` rows."""
        examples = None if max_rows is None else -(-max_rows // dims(self.gradients)[2])
        inputs = self.inputs(examples)
        if self.weights is None:
            return inputs, tf.cast(math.prod(dims(inputs)[:2]), inputs.dtype)
        weights = self.weights[:examples]
        roots = tf.reshape(tf.sqrt(weights), [*dims(weights), *[1] * (inputs.shape.rank - 2)])
        return inputs * roots, tf.reduce_sum(weights)

    def example_gradients(self) -> tf.Tensor:
        """This use's part of each example's gradient, Σₜ a gᵀ: [P, B, *layer.shape]."""
        if self.use.kind in KERNEL_KINDS:
            return einsum("bt...i,pbt...o->pb...io", self.inputs(), self.gradients)
        products = self.gradients * self.inputs() if self.use.kind == "scale" else self.gradients
        row = tf.reduce_sum(products, axis=2)
        return tf.stack([row if p == self.use.piece else tf.zeros_like(row) for p in self.layer.pieces], 2)

    def summed_gradient(self) -> tf.Tensor:
        """Σ a gᵀ over all rows of the first pass, shaped like V."""
        if self.use.kind in KERNEL_KINDS:
            return sum_of_products(self.inputs(), self.gradients[0], len(self.layer.groups))
        if self.use.kind == "embedding":
            return tf.math.unsorted_segment_sum(self.gradients[0], self.inputs(), self.layer.shape[0])
        return tf.reduce_sum(self.example_gradients()[0], axis=0)


@dataclass(frozen=True)
class Activity:
    """Everything that one batch did at one layer."""

    uses: Sequence[Rows]
    examples: tf.Tensor  # N
    batch_size: tf.Tensor | int  # the length of the predictions' first axis

    def example_gradients(self) -> tf.Tensor:
        """Each example's gradient, its uses added up: [P, B, *layer.shape]."""
        parts = [rows.example_gradients() for rows in self.uses]
        if len(parts) == 1:
            return parts[0]
        sizes = [dims(part)[1] for part in parts]
        starts = []
        for index, rows in enumerate(self.uses):
            # Uses whose examples together make up the batch are towers. Otherwise they share examples.
            siblings = [i for i, other in enumerate(self.uses) if other.use.piece == rows.use.piece]
            towers = tf.equal(sum(sizes[i] for i in siblings), self.batch_size)
            starts.append(tf.where(towers, sum(sizes[i] for i in siblings if i < index), 0))
        length = tf.reduce_max(tf.add(starts, sizes))
        return sum(
            tf.pad(part, [[0, 0], [start, length - start - size], *[[0, 0]] * (part.shape.rank - 2)])
            for part, start, size in zip(parts, starts, sizes, strict=True)
        )
