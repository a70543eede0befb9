"""NumPy's version of `acktr.arrays.Arrays`. A variable is an array that is written in place."""

import contextlib
from typing import NamedTuple

import numpy as np


class SparseRows(NamedTuple):
    ids: np.ndarray
    rows: np.ndarray
    count: int  # the rows of the whole

    @property
    def dtype(self):
        return self.rows.dtype


class NumpyArrays:
    boolean, int64, float64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
    AS_IN_NUMPY = frozenset(
        {"zeros", "ones", "zeros_like", "ones_like", "reshape", "transpose", "concat", "stack", "unstack"}
        | {"square", "sqrt", "exp", "log", "sign", "round", "isfinite", "equal", "minimum", "maximum"}
        | {"where", "sum", "mean", "max", "all", "einsum", "diagonal"}
    )

    def __getattr__(self, name):
        if name not in self.AS_IN_NUMPY:
            raise AttributeError(name)
        return getattr(np, name)

    def eye(self, size, dtype):
        return np.eye(size, dtype=dtype)

    def cast(self, value, dtype):
        return np.array(value, dtype)

    def shape(self, tensor):
        return list(tensor.shape)

    def itemsize(self, dtype):
        return dtype.itemsize

    def split(self, tensor, sizes, axis):
        return np.split(tensor, np.cumsum(sizes)[:-1], axis)

    def take(self, tensor, ids):
        return np.take(tensor, ids, axis=0)

    def pad(self, tensor, axis, before, after):
        return np.pad(tensor, [(before, after) if i == axis else (0, 0) for i in range(tensor.ndim)])

    def divide_or_zero(self, dividend, divisor):
        return np.where(divisor == 0, 0, dividend / np.where(divisor == 0, 1, divisor))

    def norm(self, tensor):
        return np.linalg.norm(np.ravel(tensor))

    def global_norm(self, tensors):
        return np.linalg.norm([self.norm(tensor) for tensor in tensors])

    def segment_sum(self, rows, ids, count):
        sums = np.zeros([count, *rows.shape[ids.ndim :]], rows.dtype)
        np.add.at(sums, ids, rows)
        return sums

    def matmul(self, a, b, transpose_a=False, transpose_b=False):
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    def eigh(self, matrix):
        return np.linalg.eigh(matrix)

    def full_precision(self, variables):
        return contextlib.nullcontext()

    def is_sparse(self, vector):
        return isinstance(vector, SparseRows)

    def dense(self, vector):
        return self.segment_sum(vector.rows, vector.ids, vector.count) if self.is_sparse(vector) else vector

    def ids_and_rows(self, sparse):
        return sparse.ids, sparse.rows

    def with_rows(self, sparse, rows):
        return sparse._replace(rows=rows)

    def merge_duplicates(self, sparse):
        ids = np.unique(sparse.ids)
        return SparseRows(ids, self.dense(sparse)[ids], sparse.count)

    def variable(self, initial):
        return np.array(initial)

    def is_variable(self, value):
        return isinstance(value, np.ndarray)

    def read(self, variable):
        return variable.copy()

    def assign(self, variable, value):
        variable[...] = value

    def assign_add(self, variable, value):
        variable += value

    def assign_rows(self, variable, ids, rows):
        variable[ids] = rows

    def attributes(self, value):
        return {}

    def is_traced(self, value):
        return False

    def cond(self, condition, if_true, if_false):
        return if_true() if _flag(condition) else if_false()

    def when(self, condition, action):
        if _flag(condition):
            action()

    def while_loop(self, goes_on, step, start):
        while _flag(goes_on(start)):
            start = step(start)
        return start

    host_eigh = eigh

    def on_host(self, function, arguments, like=(), turns=None):
        return function(*arguments)


def _flag(condition):
    """Refuses Python's own flags, and the integers that `~` makes of them."""
    assert condition.dtype == bool and condition.shape == ()
    return bool(condition)
