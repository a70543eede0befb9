"""Traces a user's loss function so that its layers can be seen."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.curvature.capture.keras_layers import visible_layers
from acktr.curvature.capture.logits import refuse_squashed_logits
from acktr.curvature.capture.tags import Notes, recording_tags
from acktr.distributions import Distribution
from acktr.errors import InputError
from acktr.runtime.graphs import inlining

LossFunction = Callable[
    ..., tuple[tf.Tensor, Sequence[Distribution]] | tuple[tf.Tensor, Sequence[Distribution], Any]
]


class Trace(NamedTuple):
    loss: tf.Tensor
    predictions: Sequence[Distribution]
    tags: Notes
    aux: Any  # whatever else the loss function returned, or None

    @property
    def outputs(self) -> list[tf.Tensor]:
        return [parameter for prediction in self.predictions for parameter in prediction.parameters]


class Tracer:
    """Calls the loss function in the current graph.

    Nested `tf.function`s are inlined, which skips their AutoGraph and their XLA. For code that needs either,
    `autograph` converts the loss function and leaves them as opaque calls.
    """

    def __init__(self, loss_fn: LossFunction) -> None:
        self._loss_fn = getattr(loss_fn, "python_function", loss_fn)
        self.autograph = False

    def __call__(self, batch: Sequence[Any]) -> Trace:
        call = tf.autograph.to_graph(_call) if self.autograph else _call
        with recording_tags() as tags, visible_layers(), inlining(not self.autograph):
            result = call(self._loss_fn, batch)
        if not self.autograph and any(map(_needs_xla, tf.compat.v1.get_default_graph().get_operations())):
            raise NotImplementedError("A convolution may have been inlined out of its XLA function.")
        is_whole = isinstance(result, tuple | list) and len(result) in (2, 3)
        items: list[Any] = [*result, None] if is_whole else [None, [], None]
        loss, predictions, aux = items[:3]
        predictions = list(predictions) if isinstance(predictions, tuple | list) else [predictions]
        if not predictions or not all(isinstance(prediction, Distribution) for prediction in predictions):
            raise TypeError(
                "The loss function must return (loss, [distributions from acktr.distributions]). "
                "Any other outputs go into a third item."
            )
        loss = tf.convert_to_tensor(loss)
        if loss.shape.rank:
            raise InputError(
                f"The loss must be a scalar, the mean over the batch; its shape is {loss.shape}."
            )
        refuse_squashed_logits(predictions)
        return Trace(loss, predictions, tags, aux)


def _needs_xla(op: tf.Operation) -> bool:
    """A CPU has no plain kernels for grouped and channels-first convolutions, so they come compiled."""
    return op.type == "Conv2D" and (
        op.get_attr("data_format") == b"NCHW" or op.inputs[0].shape[-1] != op.inputs[1].shape[2]
    )


def _call(function: LossFunction, batch: Sequence[Any]) -> Any:
    return function(*batch)
