"""Recognises the ops that apply a weight, and reads their inputs and output gradients as rows."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from acktr.curvature.capture.graph import RESHAPES, Paths, Site, TracedUse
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


def extract_patches(
    images: tf.Tensor, window: Sequence[int], strides: Sequence[int], padding: str, dilations: Sequence[int]
) -> tf.Tensor:
    """What a convolution sees at each location: [B, H, W, C] → [B, locations, kh·kw, C]."""
    patches = tf.image.extract_patches(images, [1, *window, 1], [1, *strides, 1], [1, *dilations, 1], padding)
    batch, height, width, _ = dims(patches)
    return tf.reshape(patches, [batch, height * width, math.prod(window), images.shape[-1]])


def convolution(
    piece: Piece,
    images: tf.Tensor,
    outputs: tf.Tensor,
    strides: Sequence[int],
    padding: str,
    dilations: Sequence[int],
    depthwise: bool = False,
) -> TracedUse:
    """A channels-last convolution. A depthwise one has a group per channel."""
    *window, channels, filters = piece.shape
    area = math.prod(window)
    groups = channels if depthwise else images.shape[-1] // channels
    if depthwise:
        kernel = piece.transpose([2, 0, 1, 3]).reshape(groups, area, filters)
    elif groups > 1:
        kernel = piece.reshape(area * channels, groups, filters // groups).transpose([1, 0, 2])
    else:
        kernel = piece.reshape(area * channels, filters)
    *lead, fan_in, fan_out = kernel.shape

    def input_rows(images: tf.Tensor) -> tf.Tensor:
        patches = extract_patches(images, window, strides, padding, dilations)
        batch = dims(patches)[:2]
        by_group = tf.reshape(patches, [*batch, area, groups, fan_in // area])
        return tf.reshape(
            tf.transpose(by_group, [0, 1, 3, 2, 4]) if lead else patches, [*batch, *lead, fan_in]
        )

    def output_rows(gradient: tf.Tensor) -> tf.Tensor:
        batch, *locations, _ = dims(gradient)
        return tf.reshape(gradient, [batch, math.prod(locations), *lead, fan_out])

    kind = "depthwise" if depthwise else "conv"
    return TracedUse(kind, kernel, images, input_rows, outputs=outputs, output_rows=output_rows, window=area)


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


def _convolution(site: Site, paths: Paths) -> TracedUse | None:
    op, images, outputs = site.op, site.other, site.op.outputs[0]
    if site.slot != 1 or op.get_attr("data_format") != b"NHWC":
        return None
    strides, dilations = op.get_attr("strides")[1:3], op.get_attr("dilations")[1:3]
    padding = op.get_attr("padding").decode()
    if padding == "EXPLICIT":
        images, padding = tf.pad(images, np.reshape(op.get_attr("explicit_paddings"), [4, 2])), "VALID"
    elif padding == "VALID" and strides == dilations == [1, 1]:
        images, outputs, dilations = _before_dilation(images, outputs, paths)
    return convolution(site.piece, images, outputs, strides, padding, dilations, op.type != "Conv2D")


def _before_dilation(
    images: tf.Tensor, outputs: tf.Tensor, paths: Paths
) -> tuple[tf.Tensor, tf.Tensor, list[int]]:
    """TensorFlow dilates by SpaceToBatchND and BatchToSpaceND, between which the batch holds padding."""
    before, after = images.op, paths.sole_consumer(outputs)
    while before.type in RESHAPES:
        before = before.inputs[0].op
    while after is not None and after.type in RESHAPES:
        after = paths.sole_consumer(after.outputs[0])
    if before.type != "SpaceToBatchND" or after is None or after.type != "BatchToSpaceND":
        return images, outputs, [1, 1]
    source, rates, paddings = before.inputs
    padded = tf.pad(source, tf.pad(paddings - after.inputs[2], [[1, 1], [0, 0]]))
    padded = tf.ensure_shape(padded, [*[None] * (source.shape.rank - 1), source.shape[-1]])
    dilations = tf.get_static_value(rates).tolist()
    if len(dilations) == 1:  # Conv1D runs on images of height one
        return padded[:, None], after.outputs[0], [1, *dilations]
    return padded, after.outputs[0], dilations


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
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys((*ADDITIONS, "Sub", "BroadcastTo"), _shift),
    "Mul": _scale,
}
