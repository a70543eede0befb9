"""Reads a channels-last convolution of any rank as a dense layer on patches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.capture.graph import RESHAPES, Paths, Site, TracedUse
from acktr.curvature.layers import Piece
from acktr.kfac_utils import dims


class Geometry(NamedTuple):
    """How a window moves, with one entry for each spatial axis."""

    window: Sequence[int]
    strides: Sequence[int]
    padding: str  # SAME or VALID
    dilations: Sequence[int]

    def taps(self, axis: int, inputs: tf.Tensor | int, outputs: tf.Tensor | int) -> tf.Tensor:
        """Output o reads, at place k of its window, input o·stride + taps[k]."""
        reach = tf.range(self.window[axis]) * self.dilations[axis]
        overhang = tf.maximum((outputs - 1) * self.strides[axis] + reach[-1] + 1 - inputs, 0)
        return reach - (overhang // 2 if self.padding == "SAME" else 0)


def extract_patches(images: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """What a convolution sees at each location: [B, *space, C] → [B, locations, window, C]."""
    window, strides, padding, dilations = geometry
    if len(window) == 2:  # TensorFlow's own op is quicker, and has no other rank with dilation
        patches = tf.image.extract_patches(
            images, [1, *window, 1], [1, *strides, 1], [1, *dilations, 1], padding
        )
        batch, height, width, _ = dims(patches)
        return tf.reshape(patches, [batch, height * width, math.prod(window), images.shape[-1]])
    sources = []
    for axis, size in enumerate(dims(images)[1:-1]):
        starts = size if padding == "SAME" else size - (window[axis] - 1) * dilations[axis]
        outputs = -(-starts // strides[axis])
        sources.append(tf.range(outputs)[:, None] * strides[axis] + geometry.taps(axis, size, outputs))
    return _gather_patches(images, sources, window)


def _transposed_patches(
    images: tf.Tensor, output_sizes: Sequence[tf.Tensor], geometry: Geometry
) -> tf.Tensor:
    """Input i adds to output i·stride + taps[k]. So a patch has zeros where no whole i solves that."""
    sources = []
    for axis, (size, outputs) in enumerate(zip(dims(images)[1:-1], output_sizes, strict=True)):
        scaled, stride = (
            tf.range(outputs)[:, None] - geometry.taps(axis, outputs, size),
            geometry.strides[axis],
        )
        sources.append(tf.where(scaled % stride == 0, scaled // stride, -1))
    return _gather_patches(images, sources, geometry.window)


def _gather_patches(images: tf.Tensor, sources: Sequence[tf.Tensor], window: Sequence[int]) -> tf.Tensor:
    """`sources` has the input of each location and tap along each axis. Outside the image it is zero."""
    rank, (batch, *sizes, channels) = len(window), dims(images)
    patches = tf.pad(images, [[0, 0], *[[0, 1]] * rank, [0, 0]])
    for axis in reversed(range(rank)):
        inside = (sources[axis] >= 0) & (sources[axis] < sizes[axis])
        patches = tf.gather(patches, tf.where(inside, sources[axis], sizes[axis]), axis=1 + axis)
    locations, taps = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    ordered = tf.transpose(patches, [0, *locations, *taps, 2 * rank + 1])
    count = math.prod(dims(source)[0] for source in sources)
    return tf.reshape(ordered, [batch, count, math.prod(window), channels])


def convolution(
    piece: Piece,
    images: tf.Tensor,
    outputs: tf.Tensor,
    patches_of: Callable[[tf.Tensor], tf.Tensor],
    depthwise: bool = False,
) -> TracedUse:
    """The use of a kernel [*window, channels, filters]. A depthwise one has a group per channel."""
    *window, channels, filters = piece.shape
    area = math.prod(window)
    groups = channels if depthwise else images.shape[-1] // channels
    if depthwise:
        kernel = piece.reshape(area, groups, filters).transpose([1, 0, 2])
    elif groups > 1:
        kernel = piece.reshape(area * channels, groups, filters // groups).transpose([1, 0, 2])
    else:
        kernel = piece.reshape(area * channels, filters)
    *lead, fan_in, fan_out = kernel.shape

    def input_rows(images: tf.Tensor) -> tf.Tensor:
        patches = patches_of(images)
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


def recognise_convolution(site: Site, paths: Paths) -> TracedUse | None:
    op, images, outputs = site.op, site.other, site.op.outputs[0]
    if site.slot != 1 or not op.get_attr("data_format").endswith(b"C"):
        return None
    geometry = _geometry(op, site.piece.shape[:-2])
    if geometry.padding == "EXPLICIT":
        images = tf.pad(images, np.reshape(op.get_attr("explicit_paddings"), [4, 2]))
        geometry = geometry._replace(padding="VALID")
    elif geometry.padding == "VALID" and {*geometry.strides, *geometry.dilations} == {1}:
        images, outputs, geometry = _before_dilation(images, outputs, geometry, paths)
    depthwise = op.type == "DepthwiseConv2dNative"
    return convolution(site.piece, images, outputs, lambda x: extract_patches(x, geometry), depthwise)


def recognise_transposed_convolution(site: Site, paths: Paths) -> TracedUse | None:
    """TensorFlow computes it as a convolution's backward pass, with a kernel [*window, filters, channels]."""
    op, rank = site.op, len(site.piece.shape) - 2
    geometry, (sizes, _, images) = _geometry(op, site.piece.shape[:-2]), op.inputs
    is_plain = op.get_attr("data_format").endswith(b"C") and geometry.padding != "EXPLICIT"
    if site.slot != 1 or not is_plain or op.outputs[0].shape[-1] != site.piece.shape[-2]:
        return None
    kernel, space = site.piece.transpose([*range(rank), rank + 1, rank]), tf.unstack(sizes)[1:-1]
    return convolution(kernel, images, op.outputs[0], lambda x: _transposed_patches(x, space, geometry))


def _geometry(op: tf.Operation, window: Sequence[int]) -> Geometry:
    strides, dilations = (op.get_attr(name)[1:-1] for name in ("strides", "dilations"))
    return Geometry(window, strides, op.get_attr("padding").decode(), dilations)


def _before_dilation(
    images: tf.Tensor, outputs: tf.Tensor, geometry: Geometry, paths: Paths
) -> tuple[tf.Tensor, tf.Tensor, Geometry]:
    """TensorFlow dilates by SpaceToBatchND and BatchToSpaceND, between which the batch holds padding."""
    before, after = images.op, paths.sole_consumer(outputs)
    while before.type in RESHAPES:
        before = before.inputs[0].op
    while after is not None and after.type in RESHAPES:
        after = paths.sole_consumer(after.outputs[0])
    if before.type != "SpaceToBatchND" or after is None or after.type != "BatchToSpaceND":
        return images, outputs, geometry
    source, rates, paddings = before.inputs
    padded = tf.pad(source, tf.pad(paddings - after.inputs[2], [[1, 1], [0, 0]]))
    padded = tf.ensure_shape(padded, [*[None] * (source.shape.rank - 1), source.shape[-1]])
    dilations = tf.get_static_value(rates).tolist()
    if len(dilations) < len(geometry.window):  # Conv1D runs on images of height one
        padded, dilations = padded[:, None], [1, *dilations]
    return padded, after.outputs[0], geometry._replace(dilations=dilations)
