"""What learning from a replay buffer cannot do, and how large the buffer may be."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from acktr.common.task import Task
from acktr.config.settings import Settings
from acktr.errors import InputError

MAX_BUFFER_BYTES = 3 * 2**29  # so that a checkpoint has room for it
_MAX_SAMPLE_BYTES = 2**28  # of all that one update draws
_FLOAT_BYTES = 4


def buffer_columns(observation_size: int, action_size: int) -> tuple[int, ...]:
    """The widths of a row's parts: the fields of `Experience`."""
    return observation_size, action_size, 1, 1, observation_size


def fit_replay(task: Task, settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Unless the user has chosen `replay_size`, it is lowered to what the limit allows."""
    _require_possible(task, settings)
    if given.get("steps", math.inf) <= settings.replay_start:
        raise InputError(
            f"A run of {settings.steps:,} steps would end before it learns. "
            f"Raise steps, or lower replay_start from {settings.replay_start:,}."
        )
    if settings.replay_size < settings.replay_start:
        raise InputError(f"replay_size must be at least replay_start, which is {settings.replay_start:,}.")
    row = _FLOAT_BYTES * sum(buffer_columns(math.prod(task.observations.shape), task.actions.size))
    most = MAX_BUFFER_BYTES // row
    if given.get("replay_size", 0) > most:
        raise InputError(
            f"A replay buffer of {settings.replay_size:,} transitions would take "
            f"{settings.replay_size * row / 2**30:,.2f} GiB; the limit is 1.5. "
            f"Lower replay_size to {most:,}."
        )
    if settings.replay_batch_size * (settings.critic_steps + 1) * row > _MAX_SAMPLE_BYTES:
        raise InputError(
            "An update's samples would pass the limit of 256 MiB. Lower replay_batch_size or critic_steps."
        )
    return dataclasses.replace(settings, replay_size=min(settings.replay_size, most))


def _require_possible(task: Task, settings: Settings) -> None:
    on_policy = "Use the default preset."
    refusals = {
        f"needs continuous actions, as it follows the critic's slope in them. {on_policy}": (
            task.actions.classes
        ),
        "needs actions with two bounds, as the critic knows nothing far from those that were tried. "
        "Bound the action space, or use the default preset.": task.actions.has_units,
        f"cannot learn from images, which would overfill its buffer. {on_policy}": (
            task.observations.has_image
        ),
        "cannot train a recurrent policy, as it samples single transitions. Use frame_stack for memory.": (
            settings.recurrent != "none"
        ),
        "needs workers 1, as one process holds its buffer. To step a slow simulator on several cores, "
        "use backend workers.": settings.workers > 1,
        "needs network mlp, as its critics take the action beside the observation. Shape it with "
        "hidden_sizes and critic_hidden_sizes.": settings.network != "mlp",
        "has separate critics of actions, so it takes no shared_trunk, joint_update or paper_inputs.": (
            settings.is_joint or settings.paper_inputs
        ),
        "needs a gamma below 1, as its critics' values must have a bound.": settings.gamma == 1,
    }
    for reason, applies in refusals.items():
        if applies:
            raise InputError(f"Replay {reason}")
