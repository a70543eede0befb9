"""The variables that the loss function writes, such as batch normalisation's averages.

The optimizer may run the loss several times in a step. Every such pass is undone, and the writes of one are
made again if the step is taken.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from acktr.curvature.capture import replicas
from acktr.runtime.graphs import GraphFunction, TraceAgain


class Writes(NamedTuple):
    """The values of the state's variables on either side of one pass."""

    before: list[tf.Tensor]
    after: list[tf.Tensor]

    def spoil(self) -> tf.Tensor:
        """Whether they turn a finite number into one that is not."""
        pairs = [
            (old, new) for old, new in zip(self.before, self.after, strict=True) if old.dtype.is_floating
        ]
        stay_finite = [tf.reduce_all(tf.math.is_finite(new) | ~tf.math.is_finite(old)) for old, new in pairs]
        return ~tf.reduce_all([*stay_finite, True])


class LossState:
    """Finds those variables in the graphs that are traced. Nothing here goes into a checkpoint."""

    def __init__(self) -> None:
        # By replica, since each writes its own copy of a mirrored variable. The lists only grow.
        self._variables: dict[int | None, list[tf.Variable]] = defaultdict(list)
        # A copy of each, with the value that a skipped step goes back to.
        self._settled: dict[int | None, list[tf.Variable]] = defaultdict(list)
        self._settle = GraphFunction(_settle)

    def read(self) -> list[tf.Tensor]:
        return [variable.read_value() for variable in self._variables[_replica()]]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[list[tf.Tensor]]:
        """Undoes the writes of the ops that are built within it. Yields the values that they start from."""
        graph, known = tf.compat.v1.get_default_graph(), self._variables[_replica()]
        before, first_op = self.read(), len(graph.get_operations())
        yield before
        written = _written_variables(graph, graph.get_operations()[first_op:])
        if new := [variable for variable in written if not any(variable is other for other in known)]:
            known.extend(new)
            with tf.init_scope():  # not tf.Variable, which a strategy would mirror
                self._settled[_replica()].extend(ResourceVariable(v.read_value(), False) for v in new)
            raise TraceAgain  # it is too late in this graph to read their earlier values
        for variable, value in zip(known, before, strict=True):
            variable.assign(value)

    def commit(self, writes: Writes, skipped: tf.Tensor) -> None:
        """Makes the writes of a pass that was undone, unless the step was skipped."""

        def write() -> None:
            variables, settled = self._variables[_replica()], self._settled[_replica()]
            for variable, copy, old, new in zip(variables, settled, *writes, strict=False):
                if variable.trainable and variable.dtype.is_floating:
                    # Spectral normalisation writes a kernel, which the step has moved since.
                    new = tf.where(tf.equal(variable, old), new, variable + (new - old))
                variable.assign(new)
                copy.assign(new)

        if writes.after:
            tf.cond(skipped, lambda: None, write)

    def settle(self, skipped: tf.Tensor | bool = False) -> None:
        """Accepts what the caller's own passes wrote since the last call, or for a bad batch undoes it."""
        if variables := self._variables[_replica()]:
            self._settle(variables, self._settled[_replica()], tf.convert_to_tensor(skipped))


def _settle(variables: Sequence[tf.Variable], settled: Sequence[tf.Variable], skipped: tf.Tensor) -> None:
    writes = Writes([copy.read_value() for copy in settled], [v.read_value() for v in variables])
    undo = skipped | writes.spoil()
    for variable, copy, old, new in zip(variables, settled, *writes, strict=True):
        value = tf.where(undo, old, new)
        variable.assign(value)
        copy.assign(value)


def _replica() -> int | None:
    return replicas.replica_id() if replicas.in_replica() else None


def _written_variables(graph: tf.Graph, ops: Sequence[tf.Operation]) -> list[tf.Variable]:
    """The variables that the ops write, also from within a call, a branch or a loop."""
    handles = {
        handle.name for op in ops if op.op_def.is_stateful for handle in get_read_write_resource_inputs(op)[1]
    }
    used = list(graph._watched_variables) if handles else []
    return [variable for variable in used if graph.capture(variable.handle).name in handles]
