"""Fits the settings to the user's environment and network."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from acktr.common import imports
from acktr.common.factory import Customisation, from_script
from acktr.common.observations import SMALLEST_IMAGE
from acktr.common.task import EnvLike, Task
from acktr.config.presets import PRESETS, default_preset, resolve_preset
from acktr.config.relevance import idle_settings
from acktr.config.replay_limits import fit_replay
from acktr.config.settings import ARCHITECTURE, FIELDS, NETWORKS, UNNAMED_NETWORK, Settings
from acktr.config.values import arguments_in, checked_settings
from acktr.errors import InputError

MAX_ROLLOUT_BYTES = 2**32
_ENVIRONMENT_SETTINGS = ("env_kwargs", "wrappers", "frame_stack", "action_masks", "info_keys")


def by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked settings, in which import paths stand for a network function, wrappers and an `eval_env`."""
    named = dict(values)
    if callable(network := named.get("network")):
        named["network"] = imports.path_of(network) or UNNAMED_NETWORK
    if isinstance(wrappers := named.get("wrappers"), list | tuple):
        named["wrappers"] = [_name_of(w) if callable(w) else w for w in wrappers]
    if not isinstance(other := named.get("eval_env", ""), str):
        named["eval_env"] = "" if other is None else _name_of(other)
    return checked_settings(named)


def _name_of(target: Any) -> str:
    return imports.path_of(target) or imports.StandIn.of(target)


def make_task(env: EnvLike, values: Mapping[str, Any]) -> Task:
    chosen = {name: value for name, value in values.items() if name in _ENVIRONMENT_SETTINGS}
    chosen["env_kwargs"] = arguments_in(chosen.get("env_kwargs", {}))
    chosen["wrappers"] = tuple(from_script(text, "wrappers") for text in chosen.get("wrappers", ()))
    return Task(env, Customisation(**chosen))


def with_architecture(given: Mapping[str, Any], trained: Settings) -> dict[str, Any]:
    """The given settings, with those that trained weights need. Only a network function may be replaced."""
    needed = {name: getattr(trained, name) for name in ARCHITECTURE}
    for name, value in needed.items():
        replaces_function = name == "network" and not {value, given.get(name)} & set(NETWORKS)
        if given.get(name, value) != value and not replaces_function:
            raise InputError(f"The stored weights need {name} {value}, not {given[name]}.")
    return needed | dict(given)


def preset_for(task: Task, name: str | None) -> str:
    """The preset for this kind of task, or the named preset's variant for it if there is one."""
    images, discrete = task.observations.has_image, bool(task.actions.classes)
    kind = default_preset(images=images, atari=task.is_atari, discrete=discrete)
    return kind if not name else f"{name}-{kind}" if f"{name}-{kind}" in PRESETS else name


def settings_for(task: Task, preset: str | None, given: Mapping[str, Any]) -> Settings:
    require_fixed_units(task)
    name = preset_for(task, preset)
    settings = resolve_preset(name, given)
    if settings.replay and name != "replay":
        raise InputError(f"Preset {name} cannot train with replay, nor from its weights. Use preset replay.")
    if name == "replay" and not settings.replay:
        raise InputError("Preset replay needs replay on, in the agent of init_from too. Use another preset.")
    return fit(task, settings, given)


def idle_choices(
    task: Task, preset: str | None, settings: Settings, chosen: Mapping[str, Any], has_weights: bool = False
) -> dict[str, str]:
    """Those of the user's choices that would have no effect, each with a message that says why."""
    defaults = resolve_preset(preset_for(task, preset), {"network": settings.network})
    idle = idle_settings(task, settings, has_weights)
    # It does no harm to repeat a default, or to turn off what is off anyway.
    is_off = {name for name, value in chosen.items() if value is False or value == 0 == FIELDS[name].default}
    return {
        name: f"{name} would have no effect here: it needs {idle[name]}. Leave it out."
        for name, value in chosen.items()
        if name in idle and name not in is_off and value != getattr(defaults, name)
    }


def fit(task: Task, settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Checks the settings against the environment, and takes over the number that the user has built."""
    task.choose_backend(settings.backend)
    if settings.replay:
        settings = fit_replay(task, settings, given)
    if settings.network in NETWORKS and settings.network != "mlp" and not task.observations.has_image:
        raise InputError(
            f"network {settings.network} needs images of at least {SMALLEST_IMAGE}×{SMALLEST_IMAGE}, "
            f"as uint8 or from 0 to 1. This environment has {task.observations}."
        )
    if settings.curvature == "series" and settings.recurrent == "none":
        raise InputError("curvature series is for a recurrent policy. Set recurrent to lstm or gru.")
    if settings.paper_inputs and (
        settings.network != "mlp" or settings.recurrent != "none" or settings.shared_trunk
    ):
        raise InputError("paper_inputs is for separate MLPs with no recurrent cell.")
    if task.fixed_count and settings.eval_every and not settings.eval_env:
        raise InputError("eval_every needs environments of its own. Pass an id or a factory, or an eval_env.")
    if task.fixed_count and given.get("num_envs", task.fixed_count) != task.fixed_count:
        raise InputError(
            f"num_envs is {settings.num_envs}, but the given environment has {task.fixed_count}."
        )
    count = task.fixed_count or task.whole_games(settings.num_envs)
    if given.get("num_envs", count) != count:
        raise InputError(f"num_envs counts agents, {len(task.agents)} to an environment. Try {count}.")
    if settings.whole_episodes and (count > 1 or settings.network != "mlp" or settings.recurrent != "none"):
        raise InputError(
            "whole_episodes is for one environment and an MLP with no recurrent cell. Turn it off."
        )
    if settings.workers > 1:
        task.require_maker()
    if settings.workers > count:
        raise InputError(
            f"workers is {settings.workers}, but each needs one of the {count} environments. Raise num_envs."
        )
    # The other settings suit the batch size, so that is kept.
    length = given.get("rollout_steps", -(-settings.batch_size // count))
    size = count * length * int(np.prod(task.observations.shape)) * task.observations.dtype.itemsize
    if size > MAX_ROLLOUT_BYTES:
        raise InputError(
            f"A rollout would take {size / 2**30:,.1f} GiB; the limit is 4. Lower num_envs or rollout_steps."
        )
    return dataclasses.replace(settings, num_envs=count, rollout_steps=length)


def require_fixed_units(task: Task) -> None:
    """A wrapper's running statistics would not be saved, nor shared with evaluation, `predict` or export."""
    if task.running_normalizer:
        raise InputError(
            f"Remove the wrapper {task.running_normalizer}: its statistics would be lost on saving, and "
            "the logs would not show the real returns. The settings normalize_observations "
            "and normalize_rewards do its job."
        )
