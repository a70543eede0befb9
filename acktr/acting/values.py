"""The critic's values, brought back from the units that it learns in to those of the environment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from acktr.config.settings import Settings
from acktr.errors import InputError

if TYPE_CHECKING:
    from acktr.policies import ActorCritic


def in_reward_units(
    values: np.ndarray, inputs: Sequence[Any], policy: ActorCritic, settings: Settings, gamma: float
) -> np.ndarray:
    """Undoes `normalize_rewards` and `reward_scale`."""
    values, units = values.astype(float), policy.reward_units
    if settings.replay:
        values = policy.value_range.values(values)
    elif settings.normalize_rewards:
        # Without a signal all rewards have been the same, and the critic has learned only what it has seen.
        values = (units.scale * values if units.has_signal else 0) + _taken_out(inputs, policy, gamma)
    return values / settings.reward_scale


def _taken_out(inputs: Sequence[Any], policy: ActorCritic, gamma: float) -> np.ndarray:
    """The discounted sum of what centring takes from the rewards that are still to come."""
    units, count = policy.reward_units, len(inputs[0])
    each_step, at_the_end = -units.centred(np.zeros(2), np.array([False, True]), gamma)
    if units.lifetimes.vary:  # then it is the same for any number of steps, and so for one
        return np.full(count, at_the_end)
    length = units.lifetimes.earliest_termination
    if np.isfinite(length):
        further = np.clip(length - 1 - policy.ages.likely_ages(inputs), 0, length - 1)
        until_the_end = further if gamma == 1 else (1 - gamma**further) / (1 - gamma)
        return (each_step * until_the_end + at_the_end * gamma**further).mean(axis=1)
    if gamma == 1 and each_step:
        raise InputError("With gamma 1 and episodes that never terminate, a state has no finite value.")
    return np.full(count, each_step / (1 - gamma) if each_step else 0.0)
