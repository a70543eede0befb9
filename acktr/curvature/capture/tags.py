"""Tags, by which a user describes a layer that discovery cannot see into."""

import contextlib
import string
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.curvature.capture.convolutions import Geometry, convolution, extract_patches
from acktr.curvature.capture.graph import TracedUse
from acktr.curvature.capture.patterns import contraction, elementwise
from acktr.curvature.layers import Piece
from acktr.kfac_utils import dims


class Tag(NamedTuple):
    variable: Any
    outputs: tf.Tensor
    use: Callable[[Piece], TracedUse | None]
    is_users: bool = True  # if so, it overrides those that acktr has set for the same variable


class Folding(NamedTuple):
    """Ops whose batch is B·T rows: the T time steps of each of B examples."""

    ops: frozenset[tf.Operation]
    valid: tf.Tensor  # [B, T]; false for padding

    def unfold(self, use: TracedUse) -> TracedUse:
        """The use with its examples' axis back, if it is one of these ops'."""
        if use.outputs.op not in self.ops:
            return use

        def by_example(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(rows, [*dims(self.valid), *rows.shape[2:]])

        inputs = None if use.inputs is None else by_example(use.inputs)
        return replace(
            use, inputs=inputs, output_rows=lambda g: by_example(use.output_rows(g)), valid=self.valid
        )


Notes = Sequence[Tag | Folding]

_recording: ContextVar[list[Tag | Folding] | None] = ContextVar("acktr_tags", default=None)


@contextlib.contextmanager
def recording_tags() -> Iterator[Notes]:
    tags: list[Tag | Folding] = []
    token = _recording.set(tags)
    try:
        yield tags
    finally:
        _recording.reset(token)


@contextlib.contextmanager
def folding_time(valid: tf.Tensor) -> Iterator[None]:
    """Declares that the ops built within it are a `Folding`."""
    graph, tags = tf.compat.v1.get_default_graph(), _recording.get()
    first = len(graph.get_operations())
    yield
    if tags is not None:
        tags.append(Folding(frozenset(graph.get_operations()[first:]), valid))


def tag_dense(outputs: tf.Tensor, inputs: tf.Tensor, kernel: Any, bias: Any = None) -> tf.Tensor:
    """Declares that `outputs = inputs @ kernel + bias`. Go on with the tensor that it returns."""
    rows = string.digits[: len(inputs.shape) - 1]
    return _tag(outputs, kernel, bias, lambda w, y: contraction(w, inputs, y, "io", rows + "i", rows + "o"))


def tag_conv2d(
    outputs: tf.Tensor,
    inputs: tf.Tensor,
    kernel: Any,
    bias: Any = None,
    strides: Sequence[int] = (1, 1),
    padding: str = "VALID",
    dilations: Sequence[int] = (1, 1),
) -> tf.Tensor:
    """Declares a channels-last convolution. Go on with the tensor that it returns."""
    geometry = Geometry(kernel.shape[:-2], strides, padding.upper(), dilations)
    return tag_convolution(outputs, inputs, kernel, bias, geometry, is_users=True)


def tag_convolution(
    outputs: tf.Tensor, inputs: tf.Tensor, kernel: Any, bias: Any, geometry: Geometry, is_users: bool
) -> tf.Tensor:
    """`tag_conv2d` for any rank."""

    def use(piece: Piece, outputs: tf.Tensor) -> TracedUse:
        return convolution(piece, inputs, outputs, lambda images: extract_patches(images, geometry))

    return _tag(outputs, kernel, bias, use, is_users)


def tag_scale_shift(outputs: tf.Tensor, inputs: tf.Tensor, scale: Any = None, shift: Any = None) -> tf.Tensor:
    """Declares that `outputs = inputs * scale + shift`. Go on with the tensor that it returns."""
    return _tag(outputs, scale, shift, lambda w, y: elementwise(w, y, inputs))


def _tag(
    outputs: tf.Tensor,
    weight: Any,
    shift: Any,
    weight_use: Callable[[Piece, tf.Tensor], TracedUse | None],
    is_users: bool = True,
) -> tf.Tensor:
    tags = _recording.get()
    if tags is None:
        return outputs
    outputs = tf.identity(outputs)
    if weight is not None:
        tags.append(Tag(weight, outputs, lambda piece: weight_use(piece, outputs), is_users))
    if shift is not None:
        tags.append(Tag(shift, outputs, lambda piece: elementwise(piece, outputs)))
    return outputs
