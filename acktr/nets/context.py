"""The further inputs of the paper's MuJoCo networks.

A state carries them from step to step: the previous inputs and the step count, zeros at an episode's start.
"""

from collections.abc import Sequence
from typing import Any

from acktr.common.actions import Actions
from acktr.common.observations import Observations
from acktr.nets.layers import Ops


def sizes(observations: Observations, actions: Actions) -> tuple[int, int]:
    """Of `previous` and of `for_critic`."""
    return sum(part.size for part in observations.parts), actions.size * (1 if actions.classes else 2) + 2


def previous(state: Any) -> Any:
    return state[:, :-1]


def for_critic(outputs: Any, log_std: Any, state: Any, ops: Ops) -> Any:
    """The policy's outputs and any std, a tenth of the step count, and a constant 1."""
    steps, std = state[:, -1:], [] if log_std is None else [ops.exp(log_std) + 0 * outputs]
    return ops.concat([outputs, *std, steps / 10, 0 * steps + 1], 1)


def following(inputs: Sequence[Any], state: Any, ops: Ops) -> Any:
    return ops.concat([*inputs, state[:, -1:] + 1], 1)
