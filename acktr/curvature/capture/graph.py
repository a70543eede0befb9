"""Walks a traced graph: what the predictions depend on, and where each variable goes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.layers import Piece, Use

RESHAPES = frozenset({"Identity", "Cast", "Reshape", "ExpandDims", "Squeeze"})
REARRANGEMENTS = frozenset({"Transpose", "StridedSlice", "Slice", "Split", "SplitV", "Unpack"})
_NO_GRADIENT = frozenset({"StopGradient", "ZerosLike", "OnesLike"})
_MAKES_ROWS = frozenset({"Fill", "BroadcastTo", "Tile", "GatherV2", "ResourceGather"})


class Site(NamedTuple):
    """An input of an op that is fed by a piece of a variable."""

    op: tf.Operation
    slot: int
    piece: Piece

    @property
    def other(self) -> tf.Tensor:
        """The other operand of a binary op."""
        return self.op.inputs[1 - self.slot]


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedUse(Use):
    """A use, with the place in the graph at which its g is read."""

    outputs: tf.Tensor
    output_rows: Callable[[tf.Tensor], tf.Tensor]  # a gradient at `outputs` → [B, T, *groups, out]
    window: int = 1  # a convolution's kh·kw
    columns: tuple[int, ...] | None = None  # the axes of `outputs` that a row spans; None for the last ones
    valid: tf.Tensor | None = None  # [B, T]; false for the rows that the layer itself has masked


class Paths:
    """The part of a graph through which gradients flow back from `outputs` to `variables`."""

    def __init__(self, outputs: Sequence[tf.Tensor], variables: Sequence[tf.Variable]) -> None:
        self.graph = outputs[0].graph
        self._sources = [_source(self.graph, variable) for variable in variables]
        self._shapes = [tuple(variable.shape) for variable in variables]
        self._consumers: dict[str, list[tuple[tf.Operation, int]]] = defaultdict(list)
        for op in ancestors(outputs):
            for slot, tensor in _gradient_inputs(op):
                self._consumers[tensor.name].append((op, slot))
        self._outputs = {output.name for output in outputs}
        self.order = {op: index for index, op in enumerate(self.graph.get_operations())}
        self._weights_only = self._find_weights_only()

    def consumers(self, tensor: tf.Tensor) -> list[tuple[tf.Operation, int]]:
        return self._consumers.get(tensor.name, [])

    def sole_consumer(self, tensor: tf.Tensor) -> tf.Operation | None:
        """The op through which all of the tensor's gradient arrives, if there is one."""
        consumers = self.consumers(tensor)
        return consumers[0][0] if len(consumers) == 1 and tensor.name not in self._outputs else None

    def has_examples(self, tensor: tf.Tensor) -> bool:
        """False for a tensor made from weights and scalars alone, such as a product of two kernels."""
        return tensor.op not in self._weights_only

    def sites(self, variable: int) -> list[Site]:
        """Where the variable is computed with, after any rearranging, in the order of execution."""
        found = self._follow(self._sources[variable], Piece(variable, self._shapes[variable]))
        return sorted(found, key=lambda site: self.order[site.op])

    def _follow(self, tensor: tf.Tensor, piece: Piece) -> Iterator[Site]:
        if tensor.name in self._outputs:
            yield Site(tensor.op, 0, piece)
        for op, slot in self.consumers(tensor):
            views = _views(op, slot, piece)
            if views is None:
                yield Site(op, slot, piece)
            else:
                for output, view in zip(op.outputs, views, strict=True):
                    yield from self._follow(output, view)

    def _find_weights_only(self) -> set[tf.Operation]:
        sources = {source.op for source in self._sources}
        found = set(sources)
        for op in self.order:
            inputs = [tensor for tensor in op.inputs if _differentiable(tensor)]
            if op.type in _MAKES_ROWS or not op.outputs:
                continue
            rank = op.outputs[0].shape.rank
            if op.type == "ReadVariableOp" and inputs[0].op not in sources:
                weights_only = rank is not None and rank < 2  # a moving mean; a matrix may hold data
            else:
                weights_only = all(tensor.op in found for tensor in inputs) if inputs else rank == 0
            if weights_only and (inputs or op.outputs[0].dtype.is_floating):
                found.add(op)
        return found


def ancestors(tensors: Sequence[tf.Tensor]) -> dict[tf.Operation, None]:
    """The ops that gradients can reach from the tensors, as a set in a repeatable order."""
    found = dict.fromkeys(tensor.op for tensor in tensors)
    pending = list(found)
    while pending:
        for _, tensor in _gradient_inputs(pending.pop()):
            if tensor.op not in found:
                found[tensor.op] = None
                pending.append(tensor.op)
    return found


def _gradient_inputs(op: tf.Operation) -> list[tuple[int, tf.Tensor]]:
    inputs = () if op.type in _NO_GRADIENT else op.inputs
    return [(slot, tensor) for slot, tensor in enumerate(inputs) if _differentiable(tensor)]


def _source(graph: tf.Graph, variable: tf.Variable) -> tf.Tensor:
    """The tensor by which the variable enters a function's graph, or a `tf.compat.v1` graph."""
    return graph.capture(variable.handle) if graph.building_function else variable.op.outputs[0]


def _differentiable(tensor: tf.Tensor) -> bool:
    return not (tensor.dtype.is_integer or tensor.dtype.is_bool or tensor.dtype == tf.string)


def _views(op: tf.Operation, slot: int, piece: Piece) -> list[Piece] | None:
    """The op's outputs as pieces, if it only rearranges its input."""
    if not all(output.shape.is_fully_defined() for output in op.outputs):
        return None
    if op.type in RESHAPES or op.type == "ReadVariableOp":
        return [piece.reshape(*op.outputs[0].shape) if op.outputs[0].dtype != tf.resource else piece]
    if op.type not in REARRANGEMENTS:
        return None
    # Running the op on the entries' positions shows where each one goes.
    operands = [
        piece.positions().reshape(piece.shape) if index == slot else tf.get_static_value(tensor)
        for index, tensor in enumerate(op.inputs)
    ]
    if any(operand is None for operand in operands):
        return None
    names = ["axis" if arg.name == "split_dim" else arg.name for arg in op.op_def.input_arg]
    arguments = dict(zip(names, operands, strict=True))
    attributes = {attr.name: op.get_attr(attr.name) for attr in op.op_def.attr if attr.type != "type"}
    with tf.init_scope(), tf.__internal__.eager_context.eager_mode():
        outputs = tf.nest.flatten(getattr(tf.raw_ops, op.type)(**arguments, **attributes))
    return [piece.select(np.asarray(output)) for output in outputs]
