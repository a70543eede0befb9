"""PyTorch's version of `acktr.arrays.Arrays`. A variable is a tensor that is written in place."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from acktr import arrays
from acktr.arrays import Axes

T = TypeVar("T")
_LEAST_HALVED = 200  # columns, below which the copies cost more than they save
_device: contextvars.ContextVar[Any] = contextvars.ContextVar("device", default=None)


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Within it, the maths makes its tensors on that device, with no gradients and no autocast."""
    token = _device.set(device)
    try:
        with torch.no_grad(), without_autocast(device):
            yield
    finally:
        _device.reset(token)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to whatever lies within lists, tuples and named tuples."""
    if not isinstance(value, list | tuple):
        return function(value)
    items = [map_nested(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _gram(rows: Tensor) -> Tensor:
    """RᵀR. It is symmetric, so what lies below the diagonal is copied from above."""
    if rows.shape[1] < _LEAST_HALVED:
        return rows.mT @ rows
    left, right = rows.chunk(2, dim=1)
    corner = left.mT @ right
    return torch.cat([torch.cat([_gram(left), corner], 1), torch.cat([corner.mT, _gram(right)], 1)])


class TorchArrays:
    boolean, int64, float64 = torch.bool, torch.int64, torch.float64

    zeros_like, ones_like = staticmethod(torch.zeros_like), staticmethod(torch.ones_like)
    einsum = staticmethod(torch.einsum)
    square, sqrt, exp = staticmethod(torch.square), staticmethod(torch.sqrt), staticmethod(torch.exp)
    log, sign, round = staticmethod(torch.log), staticmethod(torch.sign), staticmethod(torch.round)
    isfinite, where = staticmethod(torch.isfinite), staticmethod(torch.where)
    minimum, maximum = staticmethod(torch.clamp_max), staticmethod(torch.clamp_min)
    norm, eigh = staticmethod(torch.linalg.vector_norm), staticmethod(torch.linalg.eigh)
    diagonal, is_variable = staticmethod(torch.diagonal), staticmethod(torch.is_tensor)
    variable, read = staticmethod(torch.clone), staticmethod(torch.clone)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=_device.get())

    def ones(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=_device.get())

    def eye(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.eye(size, dtype=dtype, device=_device.get())

    def cast(self, value: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Tensor):
            return value if value.dtype == dtype else value.to(dtype)
        return torch.scalar_tensor(value, dtype=dtype, device=_device.get())

    def shape(self, tensor: Tensor) -> list[int]:
        return list(tensor.shape)

    def itemsize(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor if tensor.shape == tuple(shape) else tensor.reshape(shape)

    def transpose(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        return tensor.permute(order or [*reversed(range(tensor.ndim))])

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis) if len(tensors) > 1 else tensors[0]

    def stack(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.stack(list(tensors), axis)

    def unstack(self, tensor: Tensor) -> list[Tensor]:
        return list(tensor.unbind())

    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        return list(tensor.split_with_sizes(sizes, axis))

    def take(self, tensor: Tensor, ids: Any) -> Tensor:
        return tensor[ids]

    def pad(self, tensor: Tensor, axis: int, before: Any, after: Any) -> Tensor:
        later_axes = [0, 0] * (tensor.ndim - 1 - axis)
        return torch.nn.functional.pad(tensor, [*later_axes, int(before), int(after)])

    def equal(self, left: Any, right: Any) -> Tensor:
        return self.cast(left == right, torch.bool)

    def divide_or_zero(self, dividend: Any, divisor: Tensor) -> Tensor:
        quotient = dividend / divisor
        return quotient if divisor.all() else quotient.masked_fill_(divisor == 0, 0)

    def sum(self, tensor: Tensor, axis: Axes = None) -> Tensor:
        return tensor if axis == () else tensor.sum(axis)

    def mean(self, tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return tensor if axis == () else tensor.mean(axis, keepdims)

    def max(self, tensor: Tensor, axis: Axes = None) -> Tensor:
        return tensor if axis == () else tensor.amax(() if axis is None else axis)

    def all(self, tensor: Tensor, axis: Axes = None) -> Tensor:
        return tensor.all() if axis is None else tensor.all(axis)

    def global_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.norm(torch.stack([self.norm(tensor) for tensor in tensors]))

    def segment_sum(self, rows: Tensor, ids: Tensor, count: int) -> Tensor:
        rest = rows.shape[ids.ndim :]
        return rows.new_zeros([count, *rest]).index_add_(0, ids.flatten(), rows.reshape(-1, *rest))

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
        if transpose_a and not transpose_b and a.ndim == 2 and a.is_cpu and a.is_set_to(b):
            return _gram(a)
        return torch.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)

    @contextlib.contextmanager
    def full_precision(self, variables: Sequence[Tensor]) -> Iterator[None]:
        """PyTorch reads this switch at each product, so it can be off for ours alone."""
        switch = torch.backends.cuda.matmul if variables[0].is_cuda else torch.backends.mkldnn.matmul
        if (users := switch.fp32_precision) in ("none", "ieee"):
            yield
            return
        switch.fp32_precision = "ieee"
        try:
            yield
        finally:
            switch.fp32_precision = users

    def is_sparse(self, vector: Tensor | None) -> bool:
        return vector is not None and vector.is_sparse

    def dense(self, vector: Tensor) -> Tensor:
        return vector.to_dense() if vector.is_sparse else vector

    def ids_and_rows(self, sparse: Tensor) -> tuple[Tensor, Tensor]:
        merged = sparse.coalesce()
        return merged.indices()[0], merged.values()

    def with_rows(self, sparse: Tensor, rows: Tensor) -> Tensor:
        ids = sparse.coalesce().indices()
        return torch.sparse_coo_tensor(ids, rows, sparse.shape, is_coalesced=True, check_invariants=False)

    def merge_duplicates(self, sparse: Tensor) -> Tensor:
        return sparse.coalesce()

    def assign(self, variable: Tensor, value: Any) -> None:
        variable.copy_(value)

    def assign_add(self, variable: Tensor, value: Any) -> None:
        variable.add_(value)

    def assign_rows(self, variable: Tensor, ids: Tensor, rows: Tensor) -> None:
        variable[ids] = rows

    def attributes(self, value: Any) -> Mapping[str, Any]:
        return value.state_dict(keep_vars=True) if isinstance(value, torch.nn.Module) else {}

    def is_traced(self, value: Any) -> bool:
        return False

    def cond(self, condition: Tensor, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if condition else if_false()

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        if condition:
            action()

    def while_loop(self, goes_on: Callable[[T], Tensor], step: Callable[[T], T], start: T) -> T:
        while goes_on(start):
            start = step(start)
        return start

    def host_eigh(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """NumPy's threads would fight PyTorch's for the cores, which can make it a hundred times slower."""
        try:
            values, vectors = torch.linalg.eigh(torch.from_numpy(matrix))
        except torch.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(str(error)) from error
        return values.numpy(), vectors.numpy()

    def on_host(
        self, function: Callable[..., Any], arguments: Sequence[Any], like: Any = (), turns: object = None
    ) -> Any:
        def to_host(value: Any) -> Any:
            return value.numpy(force=True) if isinstance(value, Tensor) else value

        def to_device(value: Any) -> Any:
            return torch.from_numpy(value).to(_device.get()) if isinstance(value, np.ndarray) else value

        return map_nested(to_device, function(*map_nested(to_host, arguments)))


arrays.register("torch", TorchArrays())
