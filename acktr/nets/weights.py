"""A policy's variables: how they start, and what each is for."""

import copy
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import tensorflow as tf

from acktr.errors import InputError

_MOST_WEIGHTS = 2**27  # with their momentum and curvature, more would not fit a checkpoint


class Owner(enum.StrEnum):
    """Whose loss trains a variable. A shared trunk is the actor's."""

    ACTOR = "actor"
    CRITIC = "critic"


class Role(enum.Enum):
    """What a variable is part of, where that decides its rate or its curvature."""

    OTHER, CONVOLUTION, RECURRENT, HEAD, LOG_STD = range(5)


class Weight(NamedTuple):
    variable: Any  # TensorFlow's or Keras's
    owner: Owner | None  # None if no optimizer moves it
    role: Role

    @property
    def is_kernel(self) -> bool:
        return len(self.variable.shape) > 1


class Normalizer(Protocol):
    def state(self) -> dict[str, np.ndarray]: ...

    def set_state(self, state: dict[str, np.ndarray]) -> None: ...


class Weights:
    """Makes a policy's variables, fresh or from stored arrays, and keeps them by name."""

    def __init__(
        self,
        rng: np.random.Generator,
        stored: Mapping[str, np.ndarray] | None = None,
        orthogonal: bool = True,
    ) -> None:
        self.rng, self._stored, self._orthogonal = rng, stored, orthogonal
        self._named: dict[str, Weight] = {}
        self._owner: Owner | None = None

    def of(self, owner: Owner) -> Self:
        """The same collection. What is added through the result is the `owner`'s."""
        view = copy.copy(self)
        view._owner = owner
        return view

    @property
    def variables(self) -> dict[str, Any]:
        return {name: weight.variable for name, weight in self._named.items()}

    def trainable(self, *owners: Owner) -> list[Weight]:
        """In the order in which they were made, which a checkpoint's optimizer state follows."""
        return [w for w in self._named.values() if w.owner in owners and w.variable.trainable]

    def has(self, name: str) -> bool:
        return name in (self._stored or ())

    def stored(self, name: str) -> np.ndarray | None:
        return (self._stored or {}).get(name)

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

    def restore(self, name: str, normalizer: Normalizer) -> None:
        fresh = normalizer.state().items()
        normalizer.set_state({key: self.value(f"{name}/{key}", a.shape, a.copy) for key, a in fresh})

    def add(
        self, name: str, shape: Sequence[int], fresh: Callable[[], Any], role: Role = Role.OTHER
    ) -> tf.Variable:
        variable = tf.Variable(np.asarray(self.value(name, shape, fresh), np.float32), name=name)
        self._named[name] = Weight(variable, self._owner, role)
        return variable

    def kernel(self, name: str, shape: Sequence[int], gain: float | None, role: Role) -> tf.Variable:
        """Orthogonal, or Gaussian with columns of norm 1, times the gain. None is a hidden layer's."""
        size = math.prod(shape) + sum(math.prod(variable.shape) for variable in self.variables.values())
        if size > _MOST_WEIGHTS and self._stored is None:
            raise InputError(
                f"With {name} of shape {tuple(shape)}, the network has more than the limit of "
                f"{_MOST_WEIGHTS:,} weights. Lower hidden_sizes, or use smaller observations."
            )
        draw, usual_gain = (_orthogonal, math.sqrt(2)) if self._orthogonal else (_unit_columns, 1)
        return self.add(name, shape, lambda: (gain or usual_gain) * draw(shape, self.rng), role)

    def adopt(self, name: str, variable: Any) -> None:
        """Adds a variable that Keras has made."""
        if any(variable is other for other in self.variables.values()):
            raise InputError(
                "The actor and the critic were given the same Keras layers. "
                "Make new ones in each call of the function, or set shared_trunk."
            )
        variable.assign(self.value(name, variable.shape, variable.numpy))
        self._named[name] = Weight(variable, self._owner, Role.OTHER)


def _orthogonal(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    fan_in, fan_out = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(fan_in, fan_out), min(fan_in, fan_out))))
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return (q if fan_in >= fan_out else q.T).reshape(shape)


def _unit_columns(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    matrix = rng.standard_normal((math.prod(shape[:-1]), shape[-1]))
    return (matrix / np.linalg.norm(matrix, axis=0)).reshape(shape)
