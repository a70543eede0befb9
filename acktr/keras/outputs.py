"""Brings a regression's last layer to the scale and the offset of its targets.

A new network's outputs are near 0 ± 1 whatever the targets are. Steps that bridge a wide gap would wreck the
hidden layers, so the last layer bridges it alone, once. All later steps are then the same in any units.
"""

from collections.abc import Sequence

import tensorflow as tf

from acktr.curvature.capture.graph import RESHAPES
from acktr.curvature.capture.patterns import ADDITIONS
from acktr.keras.losses import Head
from acktr.kfac_utils import dims

_LINEAR = frozenset({"MatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"})
_TRAINED = 0.9  # a model whose squared error is below this share of the targets' variance is left alone
_SPREAD = 0.1  # of the new outputs, as a share of the targets'


def match_targets(head: Head, variables: Sequence[tf.Variable]) -> None:
    """Adds ops that do so, if the head ends in a linear layer with a bias."""
    if not (head.fits_targets and (layer := _last_layer(head.outputs, variables))):
        return
    kernel, bias = layer
    if bias.shape.num_elements() not in (1, head.outputs.shape[-1]):
        return
    padded = tf.reshape(head.weights, [*dims(head.weights), *[1] * (head.outputs.shape.rank - head.weights.shape.rank)])
    weights = tf.broadcast_to(tf.reshape(padded, dims(padded)[: head.outputs.shape.rank]), dims(head.outputs))
    f, y, w = (tf.reshape(t, [-1, bias.shape.num_elements()]) for t in (head.outputs, head.targets, weights))

    def mean(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(w * values, axis=0) / tf.reduce_sum(w, axis=0)

    def variance(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(mean(tf.square(values - mean(values))))

    gain = _SPREAD * tf.sqrt(variance(y) / variance(f))
    gain = tf.where(tf.math.is_finite(gain) & (gain > 0), gain, 1)  # as for a batch of one
    shift = mean(y) - gain * mean(f)

    def rescale() -> None:
        kernel.assign(kernel * tf.cast(gain, kernel.dtype))
        bias.assign(bias * tf.cast(gain, bias.dtype) + tf.cast(tf.reshape(shift, bias.shape), bias.dtype))

    is_untrained = (tf.reduce_sum(mean(tf.square(y - f))) > _TRAINED * variance(y)) & (variance(y) > 0)
    tf.cond(is_untrained & tf.math.is_finite(tf.reduce_sum(shift)), rescale, lambda: None)


def _last_layer(outputs: tf.Tensor, variables: Sequence[tf.Variable]) -> tuple[tf.Variable, tf.Variable] | None:
    """The kernel and the bias, if the outputs are x W + b."""
    by_handle = {outputs.graph.capture(variable.handle).name: variable for variable in variables}

    def variable_in(op: tf.Operation) -> tf.Variable | None:
        source = _source(op.inputs[1])
        return by_handle.get(source.inputs[0].name) if source.type == "ReadVariableOp" else None

    addition = _source(outputs)
    if addition.type not in ADDITIONS or (product := _source(addition.inputs[0])).type not in _LINEAR:
        return None
    kernel, bias = variable_in(product), variable_in(addition)
    return None if kernel is None or bias is None else (kernel, bias)


def _source(tensor: tf.Tensor) -> tf.Operation:
    return _source(tensor.op.inputs[0]) if tensor.op.type in RESHAPES else tensor.op
