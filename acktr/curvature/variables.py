"""The variables under an optimizer, and the settings that users give per variable."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from acktr.errors import suggestion
from acktr.kfac_utils import Vectors, scaled

T = TypeVar("T")
PerVariable = Mapping[Any, T] | Iterable[tuple[Any, T]]


class Variables:
    """An ordered set of TensorFlow or Keras variables, with unique names."""

    def __init__(self, variables: Iterable[Any], double: bool = False) -> None:
        given = list({id(_unwrap(variable)): variable for variable in variables}.values())
        if not given:
            raise ValueError("There are no variables to optimize. Build the model, or call it once, first.")
        self.values: list[tf.Variable] = [_unwrap(variable) for variable in given]
        if not all(isinstance(value, tf.Variable) and value.dtype.is_floating for value in self.values):
            raise TypeError("Only floating-point TensorFlow and Keras variables can be optimized.")
        names = [getattr(variable, "path", variable.name).removesuffix(":0") for variable in given]
        repeats = Counter(names)
        self.names = [name if repeats[name] == 1 else f"{name}[{i}]" for i, name in enumerate(names)]
        double |= any(value.dtype.base_dtype == tf.float64 for value in self.values)
        self.dtype = tf.float64 if double else tf.float32  # of all the curvature's arithmetic
        self._positions = {id(value): index for index, value in enumerate(self.values)}

    def __len__(self) -> int:
        return len(self.values)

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
            raise ValueError(f"{name} is not among the optimizer's variables.{hint}")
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
                raise ValueError(f"{self.names[index]} is given twice.")
            if not isinstance(vector, tf.IndexedSlices):
                vector = tf.convert_to_tensor(vector, dtype_hint=self.dtype)
                if not vector.shape.is_compatible_with(variable.shape):
                    raise ValueError(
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

    def mover(self, steps: Vectors) -> Callable[[tf.Tensor], None]:
        """A function that sets the variables to their present values plus a multiple of the steps."""
        moving = [
            (variable, step) for variable, step in zip(self.values, steps, strict=True) if step is not None
        ]
        origins = [
            tf.gather(variable, step.indices) if isinstance(step, tf.IndexedSlices) else tf.identity(variable)
            for variable, step in moving
        ]

        def move(multiple: tf.Tensor) -> None:
            for (variable, step), origin in zip(moving, origins, strict=True):
                change = scaled(step, multiple, variable.dtype)
                if isinstance(change, tf.IndexedSlices):
                    variable.scatter_update(tf.IndexedSlices(origin + change.values, change.indices))
                else:
                    variable.assign(origin + change)

        return move


def _unwrap(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable. Its `value` may be a cast, under mixed precision."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", variable)
