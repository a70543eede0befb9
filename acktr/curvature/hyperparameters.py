"""Settings that may change while the optimizer's graphs stay as they were traced."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from acktr.curvature.state import State, by_path
from acktr.errors import InputError, require_range

Schedule: TypeAlias = float | tf.Variable | Callable[[tf.Tensor], Any]


class Hyperparameter:
    """A number, held in a variable so that it can be assigned, or a function of the step count."""

    def __init__(self, name: str, value: Schedule, steps: tf.Variable, dtype: tf.DType) -> None:
        self.name = name
        self._dtype = dtype
        if callable(value):
            self._read = lambda: value(tf.cast(steps, dtype))
        elif hasattr(value, "assign"):
            self._read = lambda: value
        else:
            self.variable = tf.Variable(0, dtype=dtype, trainable=False)
            self._read = lambda: self.variable
            self.assign(value)

    def __call__(self) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(self._read(), dtype_hint=self._dtype), self._dtype)

    def state(self) -> State:
        return by_path(variable=self.variable) if hasattr(self, "variable") else {}

    def assign(self, value: Any) -> None:
        if not hasattr(self, "variable"):
            raise AttributeError(f"{self.name} follows a schedule or a variable, so it cannot be assigned.")
        if value is None or callable(value):
            raise InputError(f"{self.name} must be a number here, not {value!r}.")
        if not tf.is_symbolic_tensor(value):
            require_range(self.name, value, 0)
        self.variable.assign(tf.cast(tf.convert_to_tensor(value, dtype_hint=self._dtype), self._dtype))
