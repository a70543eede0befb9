"""Recognises the ops that apply a weight, and reads their inputs and output gradients as rows."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace

import tensorflow as tf

from acktr.curvature.capture.convolutions import recognise_convolution, recognise_transposed_convolution
from acktr.curvature.capture.graph import Paths, Site, TracedUse
from acktr.curvature.layers import Piece
from acktr.kfac_utils import dims

ADDITIONS = frozenset({"Add", "AddV2", "BiasAdd"})


def recognise(site: Site, paths: Paths) -> TracedUse | None:
    """The use that an op makes of a piece, or None if it follows no known pattern."""
    pattern = _PATTERNS.get(site.op.type)
    if pattern is None or any(tensor.shape.rank is None for tensor in (*site.op.inputs, *site.op.outputs)):
        return None
    use = pattern(site, paths)
    return use if use and paths.has_examples(use.outputs) else None


def as_rows(tensor: tf.Tensor, rows: Sequence[int], *columns: Sequence[int]) -> tf.Tensor:
    """[B, T, ...]: the first row axis, the other row axes merged, then each set of column axes merged."""
    shape = dims(tensor)
    sets = [rows[:1], rows[1:], *columns]
    order = [axis for axes in sets for axis in axes]
    ordered = tensor if order == sorted(order) else tf.transpose(tensor, order)
    return tf.reshape(ordered, [math.prod(shape[axis] for axis in axes) for axes in sets])


def contraction(
    piece: Piece, inputs: tf.Tensor, outputs: tf.Tensor, w: str, x: str, y: str
) -> TracedUse | None:
    """A dense layer written as the einsum `w,x->y`, where w labels the axes of the piece."""
    rows = [label for label in y if label not in w]
    groups = [label for label in w if label in x and label in y]
    fan_in = [label for label in w if label not in y]
    fan_out = [label for label in w if label not in x]
    if sorted(x) != sorted(rows + groups + fan_in) or sorted(y) != sorted(rows + groups + fan_out):
        return None
    if len(set(w)) < len(w) or any(inputs.shape[x.index(c)] != piece.shape[w.index(c)] for c in groups):
        return None

    def axes(labels: str, *sets: list[str]) -> list[list[int]]:
        return [[labels.index(label) for label in chosen] for chosen in sets]

    lead = [groups] if groups else []
    kernel_axes = axes(w, *lead, fan_in, fan_out)
    kernel = piece.transpose([axis for chosen in kernel_axes for axis in chosen])
    return TracedUse(
        "dense",
        kernel.reshape(*(math.prod(piece.shape[axis] for axis in chosen) for chosen in kernel_axes)),
        as_rows(inputs, *axes(x, rows, *lead, fan_in)),
        outputs=outputs,
        output_rows=lambda gradient: as_rows(gradient, *axes(y, rows, *lead, fan_out)),
        columns=_unless_last(axes(y, groups + fan_out)[0], outputs),
    )


def elementwise(piece: Piece, outputs: tf.Tensor, inputs: tf.Tensor | None = None) -> TracedUse | None:
    """A shift, or a scale of `inputs`. The axes along which the piece is broadcast are its rows."""
    aligned = (1,) * (outputs.shape.rank - len(piece.shape)) + piece.shape
    rows = [axis for axis, size in enumerate(aligned) if size == 1]
    columns = [axis for axis, size in enumerate(aligned) if size > 1]
    if not rows:
        return None

    def to_rows(tensor: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(as_rows(tensor, rows, columns), [None, None, piece.size])

    row = piece.reshape(1, piece.size)
    if inputs is None:
        return TracedUse(
            "shift", row, outputs=outputs, output_rows=to_rows, columns=_unless_last(columns, outputs)
        )
    scaled_rows = to_rows(tf.broadcast_to(inputs, dims(outputs)))
    return TracedUse("scale", row, scaled_rows, outputs=outputs, output_rows=to_rows)


def _unless_last(axes: Sequence[int], tensor: tf.Tensor) -> tuple[int, ...] | None:
    """The axes, or None if they end the tensor and so stay its last ones through a reshape."""
    long_axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    chosen = [axis for axis in axes if axis in long_axes]
    return None if chosen == long_axes[len(long_axes) - len(chosen) :] else tuple(chosen)


def _matmul(site: Site, paths: Paths) -> TracedUse | None:
    op, inputs, outputs = site.op, site.other, site.op.outputs[0]
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    left, right = (
        labels[::-1] if op.get_attr(flag) else labels
        for labels, flag in zip(("ij", "jk"), flags, strict=True)
    )
    if op.type == "MatMul" and site.slot == 1 and left == "ij":
        inputs, outputs = _before_flattening(inputs, outputs, paths)
    w, x = (right, left) if site.slot else (left, right)
    return _einsum_use(site.piece, inputs, outputs, f"...{w}", f"...{x}", "...ik")


def _before_flattening(inputs: tf.Tensor, outputs: tf.Tensor, paths: Paths) -> tuple[tf.Tensor, tf.Tensor]:
    """A dense layer of higher rank is Reshape, MatMul, Reshape. Outside that, examples have their axis."""
    after = paths.sole_consumer(outputs)
    if inputs.op.type != "Reshape" or after is None or after.type != "Reshape":
        return inputs, outputs
    x, y = inputs.op.inputs[0], after.outputs[0]
    same_rows = x.shape.rank and y.shape.rank and x.shape[:-1] == y.shape[:-1]
    if same_rows and x.shape.rank > 2 and (x.shape[-1], y.shape[-1]) == (inputs.shape[1], outputs.shape[1]):
        return x, y
    return inputs, outputs


def _einsum(site: Site, paths: Paths) -> TracedUse | None:
    operands, y = site.op.get_attr("equation").decode().split("->")
    labels = operands.split(",")
    if len(labels) != 2:
        return None
    return _einsum_use(
        site.piece, site.other, site.op.outputs[0], labels[site.slot], labels[1 - site.slot], y
    )


def _einsum_use(
    piece: Piece, inputs: tf.Tensor, outputs: tf.Tensor, w: str, x: str, y: str
) -> TracedUse | None:
    def spell_out(labels: str, rank: int) -> str:
        return labels.replace("...", string.digits[: rank - len(labels) + 3][::-1])

    w, x, y = (
        spell_out(w, len(piece.shape)),
        spell_out(x, inputs.shape.rank),
        spell_out(y, outputs.shape.rank),
    )
    kept = [axis for axis, label in enumerate(w) if not (label.isdigit() and piece.shape[axis] == 1)]
    piece = piece.reshape(*(piece.shape[axis] for axis in kept))  # a broadcast axis belongs to the rows
    return contraction(piece, inputs, outputs, "".join(w[axis] for axis in kept), x, y)


def _gather(site: Site, paths: Paths) -> TracedUse | None:
    op, piece = site.op, site.piece
    if op.get_attr("batch_dims") or (op.type == "GatherV2" and tf.get_static_value(op.inputs[2]) != 0):
        return None
    rows = list(range(op.inputs[1].shape.rank))
    columns = list(range(len(rows), op.outputs[0].shape.rank))
    table = piece.reshape(piece.shape[0], math.prod(piece.shape[1:]))
    ids = as_rows(op.inputs[1], rows)
    return TracedUse(
        "embedding", table, ids, outputs=op.outputs[0], output_rows=lambda g: as_rows(g, rows, columns)
    )


def _shift(site: Site, paths: Paths) -> TracedUse | None:
    op, piece = site.op, site.piece
    if op.type == "BiasAdd" and op.get_attr("data_format") == b"NCHW":
        piece = piece.reshape(piece.size, *[1] * (op.outputs[0].shape.rank - 2))
    # Batch normalisation first adds its shift to a tensor without examples; the gradient is the same later.
    while not ((use := elementwise(piece, op.outputs[0])) and paths.has_examples(use.outputs)):
        op = paths.sole_consumer(op.outputs[0])
        if op is None or op.type not in ADDITIONS:
            return None
    if site.op.type == "Sub" and site.slot == 1:
        return replace(use, output_rows=lambda gradient: -use.output_rows(gradient))
    return use


def _scale(site: Site, paths: Paths) -> TracedUse | None:
    return _batch_normalisation(site, paths) or elementwise(site.piece, site.op.outputs[0], site.other)


def _batch_normalisation(site: Site, paths: Paths) -> TracedUse | None:
    """y = x·k + (β − mean·k) with k = γ·rsqrt(variance). k has no examples, so read it as γ·x̂ + β."""
    products = paths.consumers(site.op.outputs[0])
    if site.other.op.type != "Rsqrt" or [op.type for op, _ in products] != ["Mul", "Mul"]:
        return None
    (scaling, x_slot), (centring, mean_slot) = sorted(products, key=lambda pair: paths.order[pair[0]])
    total, offset = paths.sole_consumer(scaling.outputs[0]), paths.sole_consumer(centring.outputs[0])
    if total is None or total.type not in ADDITIONS or offset is None:
        return None
    x, mean = scaling.inputs[1 - x_slot], centring.inputs[1 - mean_slot]
    if offset.type == "Sub" and offset.inputs[1] is centring.outputs[0]:
        centred = x - mean
    elif offset is total:  # without β, the mean is negated first
        centred = x + mean
    else:
        return None
    if offset is not total and paths.sole_consumer(offset.outputs[0]) is not total:
        return None
    return elementwise(site.piece, total.outputs[0], centred * site.other)


_PATTERNS: dict[str, Callable[[Site, Paths], TracedUse | None]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": _einsum,
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), recognise_convolution),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), recognise_transposed_convolution),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys((*ADDITIONS, "Sub", "BroadcastTo"), _shift),
    "Mul": _scale,
}
