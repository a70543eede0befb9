"""Settings that may change while the optimizer's graphs stay as they were traced."""

from collections.abc import Callable
from typing import Any, TypeAlias

from acktr import arrays
from acktr.arrays import DType, Tensor, Variable
from acktr.curvature.state import State
from acktr.errors import InputError, require_range

Schedule: TypeAlias = float | Variable | Callable[[Tensor], Any]


class Hyperparameter:
    """A function of the step count, the user's variable, or a number, which gets a variable of its own."""

    def __init__(self, name: str, given: Schedule, steps: Variable, dtype: DType) -> None:
        self._xp = xp = arrays.of(dtype)
        self._name, self._given, self._steps, self._dtype = name, given, steps, dtype
        self._own: Variable | None = None
        if not (callable(given) or xp.is_variable(given)):
            self._own = xp.variable(xp.zeros([], dtype))
            self.assign(given)

    def __call__(self) -> Tensor:
        value = self._given if self._own is None else self._own
        if callable(value):
            value = value(self._xp.cast(self._steps, self._dtype))
        return self._xp.cast(value, self._dtype)

    def assign(self, value: Any) -> None:
        if self._own is None:
            raise AttributeError(f"{self._name} follows a schedule or a variable, so it cannot be assigned.")
        if value is None or callable(value):
            raise InputError(f"{self._name} must be a number here, not {value!r}.")
        if not self._xp.is_traced(value):
            require_range(self._name, value, 0)
        self._xp.assign(self._own, self._xp.cast(value, self._dtype))

    def state(self) -> State:
        return {} if self._own is None else {"variable": self._own}
