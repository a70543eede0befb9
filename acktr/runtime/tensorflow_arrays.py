"""TensorFlow's version of the operations that `acktr.arrays.Arrays` describes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

_TF32_DROPPED_BITS = 13  # of a float32's 23
_tf32_possible: ContextVar[bool] = ContextVar("acktr_tf32_possible", default=False)
_turns: weakref.WeakKeyDictionary[object, tf.Variable] = weakref.WeakKeyDictionary()  # in no checkpoint


class TensorFlowArrays:
    boolean, int64, float64 = tf.bool, tf.int64, tf.float64

    zeros = staticmethod(tf.zeros)
    ones = staticmethod(tf.ones)
    zeros_like = staticmethod(tf.zeros_like)
    ones_like = staticmethod(tf.ones_like)
    reshape = staticmethod(tf.reshape)
    transpose = staticmethod(tf.transpose)
    concat = staticmethod(tf.concat)
    stack = staticmethod(tf.stack)
    unstack = staticmethod(tf.unstack)
    split = staticmethod(tf.split)
    take = staticmethod(tf.gather)
    square = staticmethod(tf.square)
    sqrt = staticmethod(tf.sqrt)
    exp = staticmethod(tf.exp)
    log = staticmethod(tf.math.log)
    sign = staticmethod(tf.sign)
    round = staticmethod(tf.round)
    isfinite = staticmethod(tf.math.is_finite)
    equal = staticmethod(tf.equal)
    minimum = staticmethod(tf.minimum)
    maximum = staticmethod(tf.maximum)
    where = staticmethod(tf.where)
    divide_or_zero = staticmethod(tf.math.divide_no_nan)
    sum = staticmethod(tf.reduce_sum)
    mean = staticmethod(tf.reduce_mean)
    max = staticmethod(tf.reduce_max)
    all = staticmethod(tf.reduce_all)
    norm = staticmethod(tf.norm)
    global_norm = staticmethod(tf.linalg.global_norm)
    segment_sum = staticmethod(tf.math.unsorted_segment_sum)
    diagonal = staticmethod(tf.linalg.diag_part)
    eigh = staticmethod(tf.linalg.eigh)
    dense = staticmethod(tf.convert_to_tensor)
    read = staticmethod(tf.convert_to_tensor)
    is_traced = staticmethod(tf.is_symbolic_tensor)
    cond = staticmethod(tf.cond)

    def eye(self, size: int, dtype: tf.DType) -> tf.Tensor:
        return tf.eye(size, dtype=dtype)

    def cast(self, value: Any, dtype: tf.DType) -> tf.Tensor:
        # Without the hint, a Python float would pass through float32 on its way to float64.
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)

    def shape(self, tensor: tf.Tensor) -> list[Any]:
        return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]

    def itemsize(self, dtype: tf.DType) -> int:
        return dtype.size

    def pad(self, tensor: tf.Tensor, axis: int, before: Any, after: Any) -> tf.Tensor:
        return tf.pad(tensor, [[before, after] if i == axis else [0, 0] for i in range(tensor.shape.rank)])

    def matmul(
        self, a: tf.Tensor, b: tf.Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> tf.Tensor:
        return _product(functools.partial(tf.matmul, transpose_a=transpose_a, transpose_b=transpose_b), a, b)

    def einsum(self, equation: str, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return _product(functools.partial(tf.einsum, equation), a, b)

    @contextlib.contextmanager
    def full_precision(self, variables: Sequence[tf.Variable]) -> Iterator[None]:
        """Recent GPUs round a product's operands to TF32's three digits, which swamps small eigenvalues.

        The switch for that is the whole process's, and the user may turn it at any time, so it is not read.
        """
        token = _tf32_possible.set(_may_use_tf32(variables))
        try:
            yield
        finally:
            _tf32_possible.reset(token)

    def is_sparse(self, vector: Any) -> bool:
        return isinstance(vector, tf.IndexedSlices)

    def ids_and_rows(self, sparse: tf.IndexedSlices) -> tuple[tf.Tensor, tf.Tensor]:
        return sparse.indices, sparse.values

    def with_rows(self, sparse: tf.IndexedSlices, rows: tf.Tensor) -> tf.IndexedSlices:
        return tf.IndexedSlices(rows, sparse.indices, sparse.dense_shape)

    def merge_duplicates(self, sparse: tf.IndexedSlices) -> tf.IndexedSlices:
        ids, positions = tf.unique(sparse.indices)
        rows = tf.math.unsorted_segment_sum(sparse.values, positions, tf.size(ids))
        return tf.IndexedSlices(rows, ids, sparse.dense_shape)

    def variable(self, initial: tf.Tensor) -> tf.Variable:
        return tf.Variable(initial, trainable=False)

    def is_variable(self, value: Any) -> bool:
        return hasattr(value, "assign")  # Keras' variables are no tf.Variable

    def assign(self, variable: tf.Variable, value: tf.Tensor) -> None:
        variable.assign(value)

    def assign_add(self, variable: tf.Variable, value: Any) -> None:
        variable.assign_add(value)

    def assign_rows(self, variable: tf.Variable, ids: tf.Tensor, rows: tf.Tensor) -> None:
        variable.scatter_update(tf.IndexedSlices(rows, ids))

    def attributes(self, value: Any) -> Mapping[str, Any]:
        own = vars(value) if isinstance(value, tf.Module) else {}
        return {name: part for name, part in own.items() if not name.startswith("_self_")}  # its bookkeeping

    def when(self, condition: tf.Tensor, action: Callable[[], None]) -> None:
        if not tf.executing_eagerly():
            tf.cond(condition, action, lambda: None)
        elif condition:
            action()

    def while_loop(self, goes_on: Callable[[Any], tf.Tensor], step: Callable[[Any], Any], start: Any) -> Any:
        [last] = tf.while_loop(goes_on, lambda record: [step(record)], [start])
        return last

    def host_eigh(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh(matrix)  # three times as fast as TensorFlow's

    def on_host(
        self, function: Callable[..., Any], arguments: Sequence[Any], like: Any = (), turns: object = None
    ) -> Any:
        nesting = tf.nest.map_structure(lambda _: None, arguments)
        dtypes = [leaf.dtype for leaf in tf.nest.flatten(like)]

        def flat_function(*arrays: Any) -> list[Any]:
            result = function(*_nested(nesting, iter(arrays)))
            return tf.nest.flatten(result) if dtypes else []

        def call() -> list[tf.Tensor]:
            return tf.nest.flatten(tf.numpy_function(flat_function, tf.nest.flatten(arguments), dtypes))

        return _nested(like, iter(call() if turns is None else _in_turn(turns, call)))


def _nested(nesting: Any, leaves: Iterator[Any]) -> Any:
    """`tf.nest.pack_sequence_as` for lists and named tuples alone, since it runs at every step."""
    if not isinstance(nesting, list | tuple):
        return next(leaves)
    items = [_nested(item, leaves) for item in nesting]
    return nesting._make(items) if hasattr(nesting, "_make") else items


def _in_turn(turns: object, call: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """A graph runs its ops in any order, except those that write the same variable."""
    if turns not in _turns:
        with tf.init_scope():
            _turns[turns] = tf.Variable(0.0, trainable=False)
    with tf.control_dependencies([_turns[turns].assign(1.0, read_value=False)]):
        results = call()
    with tf.control_dependencies(results):
        _turns[turns].assign(0.0, read_value=False)
    return results


def _may_use_tf32(variables: Sequence[tf.Variable]) -> bool:
    if not any("GPU" in variable.device for variable in variables):
        return False
    gpus = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return any(gpu.get("compute_capability", (8, 0)) >= (8, 0) for gpu in gpus)  # it came with 8.0


def _product(multiply: Callable[..., tf.Tensor], left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Three TF32 products of the operands' leading and remaining bits are far quicker than one in float64."""
    if not (_tf32_possible.get() and left.dtype == tf.float32):
        return multiply(left, right)
    left_head, right_head = _round_to_tf32(left), _round_to_tf32(right)
    corrections = multiply(left - left_head, right_head) + multiply(left_head, right - right_head)
    return multiply(left_head, right_head) + corrections


def _round_to_tf32(tensor: tf.Tensor) -> tf.Tensor:
    unit = 2**_TF32_DROPPED_BITS
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(tensor, tf.int32) + unit // 2, -unit), tf.float32)
