"""While a loss is traced, lays open the stock Keras layers that hide their weights in a loop or in XLA."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from acktr.curvature.capture.convolutions import Geometry
from acktr.curvature.capture.tags import folding_time, tag_convolution
from acktr.kfac_utils import dims
from acktr.runtime.graphs import inlining
from acktr.runtime.substitutes import substituting


@contextlib.contextmanager
def visible_layers() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if layers := sys.modules.get("keras.layers"):  # if it is not loaded, no layer is its own
            stack.enter_context(substituting(sys.modules["keras.src.ops"], "conv", _grouped_convolution))
            for owner in (layers.LSTM, layers.GRU, layers.RNN):
                stack.enter_context(substituting(owner, "inner_loop", _recurrence))
        yield


def _grouped_convolution(
    original: Callable[..., Any], inputs: Any, kernel: Any, *rest: Any, **options: Any
) -> Any:
    """A layer names its options, and gives one stride and one rate for each axis."""
    is_a_layers = not rest and options.keys() == {"strides", "padding", "dilation_rate", "data_format"}
    if not is_a_layers or options["data_format"] != "channels_last" or inputs.shape[-1] == kernel.shape[-2]:
        return original(inputs, kernel, *rest, **options)
    with inlining(False):  # only XLA has its gradient on a CPU
        outputs = original(inputs, kernel, **options)
    geometry = Geometry(
        kernel.shape[:-2], options["strides"], options["padding"].upper(), options["dilation_rate"]
    )
    return tag_convolution(outputs, inputs, kernel, None, geometry, is_users=False)


def _recurrence(
    original: Callable[..., Any],
    layer: Any,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """Gives the same values and gradients as the layer's loop, but uses the weights outside of any loop.

    A first loop finds every step's state. The cell is then applied to all steps at once, as one batch. A
    second loop adds that result less its own value, which is zero and yet carries the weights' gradient.
    """
    import keras

    cell, stock = layer.cell, (keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell)
    if layer.unroll or type(cell) not in stock:  # another cell may draw new noise at each call
        return original(layer, sequences, initial_state, mask, training)
    examples, steps, _ = dims(sequences)
    mask = tf.nest.flatten(mask)[0]
    valid = (
        tf.ones([examples, steps], tf.bool)
        if mask is None
        else tf.reshape(tf.cast(mask, tf.bool), [examples, steps])
    )
    if layer.go_backwards:
        sequences, valid = tf.reverse(sequences, [1]), tf.reverse(valid, [1])
    first = tf.nest.flatten(initial_state)

    def run(offsets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The states after each step: [B, T, units]."""

        def step(states: list[tf.Tensor], now: list[tf.Tensor]) -> list[tf.Tensor]:
            inputs, is_valid, *added = now
            new = tf.nest.flatten(cell(inputs, states, training=training)[1])
            new = [state + offset for state, offset in zip(new, added, strict=True)] if added else new
            return [tf.where(is_valid, *pair) for pair in zip(new, states, strict=True)]

        with keras.StatelessScope([(v, tf.stop_gradient(v._value)) for v in cell.trainable_variables]):
            by_time = [_swap_axes(each) for each in (sequences, valid[..., None], *offsets)]
            return [_swap_axes(states) for states in tf.scan(step, by_time, first)]

    def as_batch(by_step: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(tf.reshape(by_step, [-1, by_step.shape[-1]]))

    before = [
        tf.concat([start[:, None], after[:, :-1]], 1) for start, after in zip(first, run([]), strict=True)
    ]
    with folding_time(valid), _same_dropout_at(cell, steps):
        at_once = tf.nest.flatten(
            cell(as_batch(sequences), list(map(as_batch, before)), training=training)[1]
        )
    states = run([tf.reshape(new - tf.stop_gradient(new), [examples, steps, cell.units]) for new in at_once])

    # Keras repeats the last output at a masked step, unless it is asked for zeros or there is none yet.
    has_output = valid if layer.zero_output_for_mask else tf.cumsum(tf.cast(valid, tf.int32), axis=1) > 0
    outputs = tf.where(has_output[..., None], states[0], tf.zeros_like(states[0]))
    return outputs[:, -1], outputs, [state[:, -1] for state in states]


@contextlib.contextmanager
def _same_dropout_at(cell: Any, steps: tf.Tensor | int) -> Iterator[None]:
    """A sequence has one dropout mask for all its steps, so each is repeated for their rows."""

    def repeated(original: Callable[..., Any], inputs: tf.Tensor) -> Any:
        masks = original(inputs)
        return None if masks is None else tf.nest.map_structure(lambda m: tf.repeat(m, steps, axis=0), masks)

    with (
        substituting(cell, "get_dropout_mask", repeated),
        substituting(cell, "get_recurrent_dropout_mask", repeated),
    ):
        yield


def _swap_axes(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, 2])
