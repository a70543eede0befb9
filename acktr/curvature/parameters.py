"""The variables that are trained, θ, and how a step moves them."""

from collections.abc import Callable, Mapping, Sequence

from acktr import arrays
from acktr.arrays import DType, Tensor, Variable
from acktr.kfac_utils import Vectors, scaled

Constraint = Callable[[Tensor], Tensor]  # the nearest value that a variable may have


class Parameters:
    """Elsewhere, a variable is known by its position in `values`."""

    def __init__(
        self, values: Sequence[Variable], dtype: DType, constraints: Mapping[int, Constraint]
    ) -> None:
        self.values, self.constraints = values, constraints
        self.dtype = dtype  # of all the curvature's arithmetic
        self.units: Mapping[int, Variable | float] = {}  # the natural size of a variable's entries, if not 1

    def __len__(self) -> int:
        return len(self.values)


class StepLine:
    """The points θ + t · steps, where θ is the variables' value when this is made."""

    def __init__(self, parameters: Parameters, steps: Vectors) -> None:
        self._xp = xp = arrays.of(parameters.dtype)
        self._parameters = parameters
        self._ids: dict[int, Tensor] = {}  # of the rows that a sparse step moves
        self._steps: dict[int, Tensor] = {}
        self._origins: dict[int, Tensor] = {}
        for index, (variable, step) in enumerate(zip(parameters.values, steps, strict=True)):
            if step is None:
                continue
            # A constraint acts on a whole variable, so its step cannot stay sparse.
            if xp.is_sparse(step) and index not in parameters.constraints:
                self._ids[index], self._steps[index] = xp.ids_and_rows(step)
                self._origins[index] = xp.take(variable, self._ids[index])
            else:
                self._steps[index], self._origins[index] = xp.dense(step), xp.read(variable)

    def move_to(self, t: Tensor | int) -> None:
        """Sets the variables to that point, and then applies their constraints."""
        for index, origin in self._origins.items():
            value = origin + scaled(self._steps[index], t, origin.dtype)
            constraint = self._parameters.constraints.get(index)
            self._write(index, value if constraint is None else constraint(value))

    def move_back(self) -> None:
        for index, origin in self._origins.items():
            self._write(index, origin)

    def _write(self, index: int, value: Tensor) -> None:
        variable = self._parameters.values[index]
        if index in self._ids:
            self._xp.assign_rows(variable, self._ids[index], value)
        else:
            self._xp.assign(variable, value)
