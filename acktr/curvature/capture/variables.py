"""The variables under an optimizer, and the settings that users give per variable."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from acktr.curvature.parameters import Parameters
from acktr.errors import InputError, suggestion
from acktr.kfac_utils import Vectors, scaled

T = TypeVar("T")
PerVariable = Mapping[Any, T] | Iterable[tuple[Any, T]]


class Variables(Parameters):
    """An ordered set of TensorFlow or Keras variables, with unique names."""

    def __init__(self, variables: Iterable[Any], double: bool = False) -> None:
        if not isinstance(variables, Iterable) or tf.is_tensor(variables):
            raise InputError("Pass a list of variables, such as model.trainable_variables.")
        given = list({id(_unwrap(variable)): variable for variable in variables}.values())
        if not given:
            raise InputError("There are no variables to optimize. Build the model, or call it once, first.")
        _require_tensorflow_backend(given)
        values = [_unwrap(variable) for variable in given]
        if not all(isinstance(value, tf.Variable) and value.dtype.is_floating for value in values):
            raise TypeError("Only floating-point TensorFlow and Keras variables can be optimized.")
        double |= any(value.dtype.base_dtype == tf.float64 for value in values)
        constraints = {i: v.constraint for i, v in enumerate(given) if v.constraint is not None}
        super().__init__(values, tf.float64 if double else tf.float32, constraints)
        names = [getattr(variable, "path", variable.name).removesuffix(":0") for variable in given]
        repeats = Counter(names)
        self.names = [name if repeats[name] == 1 else f"{name}[{i}]" for i, name in enumerate(names)]
        self.frozen = [name for name, v in zip(self.names, given, strict=True) if not v.trainable]
        self._positions = {id(value): index for index, value in enumerate(values)}

    def find(self, variable: Any) -> int | None:
        return self._positions.get(id(_unwrap(variable)))

    def index(self, key: Any) -> int:
        """The position of a variable, given as itself, as its `ref()` or by its name."""
        if isinstance(key, str):
            position = self.names.index(key) if key in self.names else None
        else:
            position = self.find(key.deref() if hasattr(key, "deref") else key)
        if position is None:
            name = key if isinstance(key, str) else getattr(key, "path", getattr(key, "name", repr(key)))
            hint = suggestion(key, self.names) if isinstance(key, str) else ""
            raise InputError(f"{name} is not among the optimizer's variables.{hint}")
        return position

    def by_position(self, settings: PerVariable[T]) -> dict[int, T]:
        pairs = settings.items() if isinstance(settings, Mapping) else settings
        return {self.index(key): value for key, value in pairs}

    def arrange(self, vectors_and_variables: Iterable[tuple[Any, Any]]) -> Vectors:
        """One vector per variable, in order and in the working precision; None where none is given."""
        arranged: Vectors = [None] * len(self)
        for vector, variable in vectors_and_variables:
            index = self.index(variable)
            if vector is None:
                continue
            if arranged[index] is not None:
                raise InputError(f"{self.names[index]} is given twice.")
            if not isinstance(vector, tf.IndexedSlices):
                vector = tf.convert_to_tensor(vector, dtype_hint=self.dtype)
                if not vector.shape.is_compatible_with(variable.shape):
                    raise InputError(
                        f"{self.names[index]} has shape {variable.shape}, its vector {vector.shape}."
                    )
            arranged[index] = scaled(vector, 1, self.dtype)
        return arranged

    def select(self, vectors: Vectors, variables: Iterable[Any]) -> Vectors:
        """The inverse of `arrange`: these variables' vectors, each in its variable's precision."""
        chosen = [
            (vectors[index], self.values[index].dtype.base_dtype) for index in map(self.index, variables)
        ]
        return [None if vector is None else scaled(vector, 1, dtype) for vector, dtype in chosen]


def _require_tensorflow_backend(variables: Iterable[Any]) -> None:
    keras = sys.modules.get("keras")  # if it is not loaded, no variable is its own
    if (
        keras
        and keras.backend.backend() != "tensorflow"
        and any(isinstance(v, keras.Variable) for v in variables)
    ):
        raise InputError(
            f"Keras is using its {keras.backend.backend()} back end, and K-FAC needs TensorFlow's. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )


def _unwrap(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable. Its `value` may be a cast, under mixed precision."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", variable)
