"""Tags, by which a user describes a layer that discovery cannot see into."""

import contextlib
import string
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.curvature.capture.graph import TracedUse
from acktr.curvature.capture.patterns import contraction, convolution, elementwise
from acktr.curvature.layers import Piece


class Tag(NamedTuple):
    variable: Any
    outputs: tf.Tensor
    use: Callable[[Piece], TracedUse | None]


_recording: ContextVar[list[Tag] | None] = ContextVar("acktr_tags", default=None)


@contextlib.contextmanager
def recording_tags() -> Iterator[list[Tag]]:
    tags: list[Tag] = []
    token = _recording.set(tags)
    try:
        yield tags
    finally:
        _recording.reset(token)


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
    geometry = (strides, padding.upper(), dilations)
    return _tag(outputs, kernel, bias, lambda w, y: convolution(w, inputs, y, *geometry))


def tag_scale_shift(outputs: tf.Tensor, inputs: tf.Tensor, scale: Any = None, shift: Any = None) -> tf.Tensor:
    """Declares that `outputs = inputs * scale + shift`. Go on with the tensor that it returns."""
    return _tag(outputs, scale, shift, lambda w, y: elementwise(w, y, inputs))


def _tag(
    outputs: tf.Tensor, weight: Any, shift: Any, weight_use: Callable[[Piece, tf.Tensor], TracedUse | None]
) -> tf.Tensor:
    tags = _recording.get()
    if tags is None:
        return outputs
    outputs = tf.identity(outputs)
    if weight is not None:
        tags.append(Tag(weight, outputs, lambda piece: weight_use(piece, outputs)))
    if shift is not None:
        tags.append(Tag(shift, outputs, lambda piece: elementwise(piece, outputs)))
    return outputs
