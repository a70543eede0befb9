"""The operations that the K-FAC maths needs from a framework, so that it imports none.

    xp = arrays.of(tensor)
    norm = xp.sqrt(xp.sum(xp.square(tensor)))

Besides these, the maths uses only a tensor's `shape`, `dtype`, slices and operators, and never `==`. It
suits a framework that traces graphs as well as one that runs at once: it branches on a tensor only through
`cond`, `when` and `while_loop`, and its flags are tensors, since Python's `~False` is −1.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

Tensor: TypeAlias = Any
Variable: TypeAlias = Any  # a tensor that can be assigned
Vector: TypeAlias = Any  # shaped like a variable: a tensor, or in a sparse one only some of its rows
DType: TypeAlias = Any
Shape: TypeAlias = Sequence[Any]  # integers, or scalar tensors where a size is not known while tracing
Axes: TypeAlias = int | tuple[int, ...] | None  # None is all axes, and () is none

T = TypeVar("T")


class Arrays(Protocol):
    """An operation with no description does what NumPy's of that name does."""

    boolean: DType
    int64: DType
    float64: DType

    # New tensors
    def zeros(self, shape: Shape, dtype: DType) -> Tensor: ...
    def ones(self, shape: Shape, dtype: DType) -> Tensor: ...
    def eye(self, size: int, dtype: DType) -> Tensor: ...
    def zeros_like(self, tensor: Tensor) -> Tensor: ...
    def ones_like(self, tensor: Tensor) -> Tensor: ...
    def cast(self, value: Any, dtype: DType) -> Tensor:
        """A number, a variable or a tensor, as a tensor of that type."""

    # Shapes
    def shape(self, tensor: Tensor) -> list[Any]: ...
    def itemsize(self, dtype: DType) -> int: ...
    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor: ...
    def transpose(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor: ...
    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...
    def stack(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor: ...
    def unstack(self, tensor: Tensor) -> list[Tensor]: ...
    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        """Parts of those sizes."""

    def take(self, tensor: Tensor, ids: Any) -> Tensor:
        """Those entries of the first axis."""

    def pad(self, tensor: Tensor, axis: int, before: Any, after: Any) -> Tensor:
        """Adds so many zeros at the ends of one axis."""

    # Entry by entry
    def square(self, tensor: Tensor) -> Tensor: ...
    def sqrt(self, tensor: Tensor) -> Tensor: ...
    def exp(self, tensor: Tensor) -> Tensor: ...
    def log(self, tensor: Tensor) -> Tensor: ...
    def sign(self, tensor: Tensor) -> Tensor: ...
    def round(self, tensor: Tensor) -> Tensor: ...
    def isfinite(self, tensor: Tensor) -> Tensor: ...
    def equal(self, left: Any, right: Any) -> Tensor: ...
    def minimum(self, left: Tensor, right: Any) -> Tensor: ...
    def maximum(self, left: Tensor, right: Any) -> Tensor: ...
    def where(self, condition: Tensor, chosen: Any, otherwise: Any) -> Tensor: ...
    def divide_or_zero(self, dividend: Any, divisor: Tensor) -> Tensor:
        """The quotient, or 0 where the divisor is 0."""

    # Reductions
    def sum(self, tensor: Tensor, axis: Axes = None) -> Tensor: ...
    def mean(self, tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor: ...
    def max(self, tensor: Tensor, axis: Axes = None) -> Tensor: ...
    def all(self, tensor: Tensor, axis: Axes = None) -> Tensor: ...
    def norm(self, tensor: Tensor) -> Tensor:
        """The root of the sum of all squares."""

    def global_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The norm of several tensors taken as one."""

    def segment_sum(self, rows: Tensor, ids: Tensor, count: int) -> Tensor:
        """Adds up the rows of each id: [*ids.shape, ...] → [count, ...]."""

    # Linear algebra
    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor: ...
    def einsum(self, equation: str, a: Tensor, b: Tensor) -> Tensor: ...
    def diagonal(self, matrix: Tensor) -> Tensor: ...
    def eigh(self, matrix: Tensor) -> tuple[Tensor, Tensor]: ...
    def full_precision(self, variables: Sequence[Variable]) -> AbstractContextManager[Any]:
        """Within it, `matmul` and `einsum` keep float32's precision on the device of these variables."""

    # Sparse vectors, such as an embedding's gradient
    def is_sparse(self, vector: Vector) -> bool: ...
    def dense(self, vector: Vector) -> Tensor:
        """Any vector as a tensor."""

    def ids_and_rows(self, sparse: Vector) -> tuple[Tensor, Tensor]: ...
    def with_rows(self, sparse: Vector, rows: Tensor) -> Vector:
        """A sparse vector with the same ids, and these rows."""

    def merge_duplicates(self, sparse: Vector) -> Vector:
        """The same sparse vector with each id once, as squares and inner products need."""

    # Variables
    def variable(self, initial: Tensor) -> Variable: ...
    def is_variable(self, value: Any) -> bool: ...
    def read(self, variable: Variable) -> Tensor:
        """Its present value, which later assignments leave alone."""

    def assign(self, variable: Variable, value: Tensor) -> None: ...
    def assign_add(self, variable: Variable, value: Any) -> None: ...
    def assign_rows(self, variable: Variable, ids: Tensor, rows: Tensor) -> None: ...
    def attributes(self, value: Any) -> Mapping[str, Any]:
        """The attributes of one of the framework's own modules. Any other value has none."""

    # Control
    def is_traced(self, value: Any) -> bool:
        """Whether it has no value until a graph runs."""

    def cond(self, condition: Tensor, if_true: Callable[[], T], if_false: Callable[[], T]) -> T: ...
    def when(self, condition: Tensor, action: Callable[[], None]) -> None: ...
    def while_loop(self, goes_on: Callable[[T], Tensor], step: Callable[[T], T], start: T) -> T:
        """Replaces the record `start` with `step` of it, for as long as it `goes_on`."""

    def host_eigh(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Acts as NumPy's `eigh` does: on any thread, without the GIL, and with its error."""

    def on_host(
        self, function: Callable[..., Any], arguments: Sequence[Any], like: Any = (), turns: object = None
    ) -> Any:
        """Calls a function of NumPy arrays, whose memory it must not keep.

        The arguments and the result may be nested in lists and named tuples. The result has the nesting and
        the types of `like`. Calls that are given the same object as `turns` run in the order written.
        """


_REGISTERED: dict[str, Arrays] = {}


def register(package: str, namespace: Arrays) -> None:
    """Supplies the operations for the tensors whose dtypes come from that package."""
    _REGISTERED[package] = namespace
    _for_dtypes.cache_clear()


def of(tensor_or_dtype: Any) -> Arrays:
    """The operations of the value's framework. That is TensorFlow, unless another is registered for it."""
    kind: type = type(getattr(tensor_or_dtype, "dtype", tensor_or_dtype))
    return _for_dtypes(kind)


@functools.cache
def _for_dtypes(kind: type) -> Arrays:
    return _REGISTERED.get(kind.__module__.partition(".")[0]) or _tensorflow()


@functools.cache
def _tensorflow() -> Arrays:
    from acktr.runtime.tensorflow_arrays import TensorFlowArrays

    return TensorFlowArrays()
