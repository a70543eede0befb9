"""Brings a regression's last layer to the scale and the offset of its targets.

A new network's outputs are near 0 ± 1 whatever the targets are. Steps that bridge a wide gap would wreck the
hidden layers, so the last layer bridges it alone, once. All later steps are then the same in any units.
"""

from collections.abc import Sequence

import tensorflow as tf

from acktr.curvature.capture.graph import RESHAPES
from acktr.curvature.capture.patterns import ADDITIONS
from acktr.keras.losses import Head, by_prediction
from acktr.kfac_utils import dims

_LINEAR = frozenset(
    {"MatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"}
)
_TRAINED = 0.9  # a model whose squared error is below this share of the targets' variance is left alone
_ROUNDING = 1e-6
_SPREAD = 0.1  # of the new outputs, as a share of the targets'


def match_targets(head: Head, variables: Sequence[tf.Variable]) -> dict[int, tf.Tensor]:
    """Adds ops that do so, if the head ends in a linear layer with a bias.

    Returns the targets' deviation, which is the unit of that layer's weights, by its variables' positions.
    """
    layer = _last_layer(head.outputs, variables) if head.fits_targets else ()
    if not layer or (columns := variables[layer[1]].shape.num_elements()) not in (1, head.outputs.shape[-1]):
        return {}
    kernel, bias = (variables[index] for index in layer)
    rows = by_prediction(head.outputs, head)
    weights = tf.broadcast_to(head.weights[..., None], dims(rows))
    f, y, w = (tf.reshape(tf.cast(each, rows.dtype), [-1, columns]) for each in (rows, head.targets, weights))

    def mean(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(w * values, axis=0) / tf.reduce_sum(w, axis=0)

    def root_mean_square(values: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.reduce_mean(mean(tf.square(values))))

    centre = mean(y)
    # Equal targets, as in a batch of one, have no deviation. Their error is then all that tells their scale.
    spread, error = root_mean_square(y - centre), root_mean_square(y - f)
    unit = tf.where(spread > _ROUNDING * tf.reduce_max(tf.abs(centre)), spread, error)
    gain = _positive_or_one(_SPREAD * spread / root_mean_square(f - mean(f)))
    shift = centre - gain * mean(f)  # for each output

    def rescale() -> None:
        kernel.assign(kernel * tf.cast(gain, kernel.dtype))
        bias.assign(bias * tf.cast(gain, bias.dtype) + tf.cast(tf.reshape(shift, bias.shape), bias.dtype))

    tf.cond((error**2 > _TRAINED * unit**2) & tf.math.is_finite(tf.reduce_sum(shift)), rescale, lambda: None)
    return dict.fromkeys(layer, _positive_or_one(unit))


def _positive_or_one(value: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(value) & (value > 0), value, 1)


def _last_layer(outputs: tf.Tensor, variables: Sequence[tf.Variable]) -> tuple[int, ...]:
    """The positions of the kernel and the bias, if the outputs are x W + b."""
    by_handle = {
        outputs.graph.capture(variable.handle).name: index for index, variable in enumerate(variables)
    }

    def variable_in(op: tf.Operation) -> int | None:
        source = _source(op.inputs[1])
        return by_handle.get(source.inputs[0].name) if source.type == "ReadVariableOp" else None

    addition = _source(outputs)
    if addition.type not in ADDITIONS or (product := _source(addition.inputs[0])).type not in _LINEAR:
        return ()
    kernel, bias = variable_in(product), variable_in(addition)
    return () if kernel is None or bias is None else (kernel, bias)


def _source(tensor: tf.Tensor) -> tf.Operation:
    return _source(tensor.op.inputs[0]) if tensor.op.type in RESHAPES else tensor.op
