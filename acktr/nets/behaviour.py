"""A policy at its present weights, on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from acktr.common.actions import Actions


class Pass(NamedTuple):
    """One step through the networks."""

    outputs: Any  # logits, or the means of actions
    values: Any  # [B]; None if they were not asked for
    state: Any  # the next
    context: list[Any]  # any inputs that came from the state
    activations: dict[str, Any]  # of the actor's convolutions, as tensors
    sent: Sequence[Any] = ()  # the inputs as tensors, if they had to go to another device


class Behaviour(NamedTuple):
    forward: Callable[..., Pass]  # (inputs, state, whether the values are needed)
    actions: Actions
    std: np.ndarray | None
    units: np.ndarray | float  # of continuous actions

    def noise(self, rng: np.random.Generator, *batch: int) -> np.ndarray:
        """What makes `choose` sample: [*batch, outputs]."""
        shape = (*batch, self.actions.size)
        return (
            rng.gumbel(size=shape) if self.std is None else self.std * rng.standard_normal(shape, np.float32)
        )

    def choose(self, outputs: np.ndarray, noise: np.ndarray | float, masks: np.ndarray | None) -> np.ndarray:
        """With a noise of 0, the likeliest actions."""
        return self.actions.best(outputs + noise, masks)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """What `choose` gave, ready for the environments."""
        return self.actions.decode(actions, self.units)
