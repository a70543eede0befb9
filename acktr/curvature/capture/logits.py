"""Refuses probabilities in place of logits, on which a model would train badly with no error."""

from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from acktr.curvature.capture.graph import REARRANGEMENTS, RESHAPES
from acktr.distributions import Bernoulli, Categorical, Distribution, MultiCategorical
from acktr.errors import InputError

_SQUASHES = frozenset({"Softmax", "Sigmoid"})
# Probabilities stay probabilities when they are moved, chosen from, clipped or averaged.
_KEEP_PROBABILITIES = (
    RESHAPES
    | REARRANGEMENTS
    | {"ConcatV2", "Pack", "Tile", "BroadcastTo", "ReverseV2", "Pad", "GatherV2", "GatherNd"}
    | {"Select", "SelectV2", "EnsureShape", "CheckNumerics", "StopGradient"}
    | {"ClipByValue", "Minimum", "Maximum", "Mean", "Max", "AvgPool", "MaxPool"}
)
_FUNCTIONS = {  # the attributes that name an op's functions
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
}
_ROUNDING = 1e-5
_EPSILON = 1e-3  # the most that is added to a probability to keep it from zero


def refuse_squashed_logits(predictions: Sequence[Distribution]) -> None:
    """Raises if the graph shows that some logits are the output of a softmax or a sigmoid."""
    for prediction in predictions:
        if isinstance(prediction, Categorical | MultiCategorical | Bernoulli):
            for squash in {source.op.type for source in _sources(prediction.parameters[0])} & _SQUASHES:
                raise InputError(_message(prediction, squash.lower()))


def check_logit_values(predictions: Sequence[Distribution]) -> None:
    """Adds ops that fail on rows that sum to 1: the sign of a softmax that is written out by hand."""
    for prediction in predictions:
        if isinstance(prediction, Categorical | MultiCategorical):
            values = prediction.parameters[0]
            choices = len(prediction.sizes) if isinstance(prediction, MultiCategorical) else 1
            sum_to_one = tf.reduce_all(tf.abs(tf.reduce_sum(values, axis=-1) / choices - 1) < _ROUNDING)
            # Constant and one-hot logits, which simple initial weights give, may sum to 1 by chance.
            varied = tf.reduce_any((values > 0) & (values < tf.reduce_max(values) - _ROUNDING))
            suspect = sum_to_one & varied & tf.reduce_all(values >= 0)
            tf.debugging.Assert(~suspect, [_message(prediction, "softmax")])


def _message(prediction: Distribution, squash: str) -> str:
    return (
        f"{type(prediction).__name__} takes logits, but it was given probabilities from a {squash}. "
        f"Remove the {squash} from the last layer, or pass its output as probs=."
    )


def _sources(tensor: tf.Tensor) -> list[tf.Tensor]:
    """The tensors that this one's values come from, by ops that keep probabilities what they are."""
    sources, seen, pending = [], {tensor.ref()}, [tensor]
    while pending:
        tensor = pending.pop()
        earlier = list(_step_back(tensor))
        if not earlier:
            sources.append(tensor)
        pending.extend(each for each in earlier if each.ref() not in seen)
        seen.update(each.ref() for each in earlier)
    return sources


def _step_back(tensor: tf.Tensor) -> Iterator[tf.Tensor]:
    op = tensor.op
    if op.type in _KEEP_PROBABILITIES:
        yield from (operand for operand in op.inputs if operand.dtype.is_floating)
    elif op.type == "IdentityN":
        yield op.inputs[tensor.value_index]
    elif op.type == "Sub" and _scalar(op.inputs[0]) == 1:
        yield op.inputs[1]
    elif op.type in ("Add", "AddV2") and 0 < _scalar(op.inputs[1]) <= _EPSILON:
        yield op.inputs[0]
    for attribute in _FUNCTIONS.get(op.type, ()):
        arguments = op.inputs if attribute == "f" else op.inputs[1:]  # a branch does not get the condition
        function = get_func_graph(op, [each.shape for each in arguments], op.get_attr(attribute).name)
        outside = {inner.ref(): outer for inner, outer in zip(function.inputs, arguments, strict=True)}
        yield from (outside.get(each.ref(), each) for each in _sources(function.outputs[tensor.value_index]))


def _scalar(tensor: tf.Tensor) -> float:
    """A constant's value, or NaN for any other tensor."""
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return float("nan") if value is None else float(value)
