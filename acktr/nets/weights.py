"""A policy's variables: how they start, and what each is for."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.errors import InputError

_MOST_WEIGHTS = 2**27  # with their momentum and curvature, more would not fit a checkpoint


class Weights:
    """Makes a policy's variables, fresh or from stored arrays, and keeps them by name."""

    def __init__(
        self,
        rng: np.random.Generator,
        stored: Mapping[str, np.ndarray] | None = None,
        orthogonal: bool = True,
    ) -> None:
        self.rng, self._stored, self._orthogonal = rng, stored, orthogonal
        self.named: dict[str, Any] = {}
        self._size = 0

    def has(self, name: str) -> bool:
        return name in (self._stored or ())

    def value(self, name: str, shape: Sequence[int], fresh: Callable[[], Any]) -> Any:
        if self._stored is None:
            return fresh()
        array = self._stored.get(name)
        if array is None or array.shape != tuple(shape):
            found = "none" if array is None else f"shape {array.shape}"
            raise InputError(f"The network needs {name} of shape {tuple(shape)}, but the file has {found}.")
        if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
            raise InputError(f"The file's {name} is not finite.")
        return array

    def add(self, name: str, shape: Sequence[int], fresh: Callable[[], Any]) -> tf.Variable:
        self.named[name] = tf.Variable(np.asarray(self.value(name, shape, fresh), np.float32), name=name)
        return self.named[name]

    def kernel(self, name: str, shape: Sequence[int], gain: float | None) -> tf.Variable:
        """Orthogonal, or Gaussian with columns of norm 1, times the gain. None is a hidden layer's."""
        self._size += math.prod(shape)
        if self._size > _MOST_WEIGHTS and self._stored is None:
            raise InputError(
                f"With {name} of shape {tuple(shape)}, the network has more than the limit of "
                f"{_MOST_WEIGHTS:,} weights. Lower hidden_sizes, or use smaller observations."
            )
        if self._orthogonal:
            return self.add(name, shape, lambda: (gain or math.sqrt(2)) * _orthogonal(shape, self.rng))
        return self.add(name, shape, lambda: (gain or 1) * _unit_columns(shape, self.rng))

    def adopt(self, name: str, variable: Any) -> None:
        if any(variable is other for other in self.named.values()):
            raise InputError(
                "The actor and the critic were given the same Keras layers. "
                "Make new ones in each call of the function, or set shared_trunk."
            )
        variable.assign(self.value(name, variable.shape, variable.numpy))
        self.named[name] = variable


def _orthogonal(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    fan_in, fan_out = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(fan_in, fan_out), min(fan_in, fan_out))))
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return (q if fan_in >= fan_out else q.T).reshape(shape)


def _unit_columns(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    matrix = rng.standard_normal((math.prod(shape[:-1]), shape[-1]))
    return (matrix / np.linalg.norm(matrix, axis=0)).reshape(shape)
