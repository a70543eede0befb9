"""Fits the settings to the user's environment and network."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from acktr import config, runtime
from acktr.common import imports
from acktr.common.factory import Customisation
from acktr.common.observations import SMALLEST_IMAGE
from acktr.common.task import EnvLike, Task
from acktr.config import Settings
from acktr.errors import InputError
from acktr.presets import default_preset
from acktr.runs.snapshot import Snapshot
from acktr.schedules import Stream, seeds

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

__all__: list[str] = []

_ENVIRONMENT_SETTINGS = ("env_kwargs", "wrappers", "frame_stack", "action_masks")


def by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked settings, in which import paths stand for a network function and for wrappers."""
    named = dict(values)
    if callable(network := named.get("network")):
        named["network"] = imports.path_of(network) or config.UNNAMED_NETWORK
    if isinstance(wrappers := named.get("wrappers"), list | tuple):
        named["wrappers"] = [imports.path_of(w) if callable(w) else w for w in wrappers]
        if None in named["wrappers"]:
            raise InputError("A wrapper that has no import path, such as a lambda, belongs in a factory.")
    return config.checked(named)


def make_task(env: EnvLike, values: Mapping[str, Any], folder: str | None) -> Task:
    chosen = {name: value for name, value in values.items() if name in _ENVIRONMENT_SETTINGS}
    chosen["env_kwargs"] = config.arguments_in(chosen.get("env_kwargs", {}))
    return Task(env, Customisation(**chosen, folder=folder))


def stored_task(stored: Snapshot) -> Task:
    if stored.env is None:
        raise InputError(
            "This agent's environment has no id or import path. Pass it again, as env= or --env."
        )
    task = make_task(stored.env, vars(stored.settings), stored.folder)
    if task.registration != stored.registration:
        raise InputError(
            f"{stored.env} was registered as {stored.registration} for training, but is now "
            f"{task.registration}. Name the one that you mean, as env= or --env module:id."
        )
    require_same_spaces(task, stored)
    return task


def reopen(stored: Snapshot, env: EnvLike | None, given: Mapping[str, Any]) -> tuple[Snapshot, Task | None]:
    """A stored agent with the settings and the environment that its user now gives."""
    with_architecture(given, stored.settings)  # refuses another built-in network
    here = {
        key: str(Path(v).absolute())
        for key, v in given.get("env_kwargs", {}).items()
        if os.path.isfile(str(v))  # noqa: PTH113 (Path raises for a long text)
    }
    kwargs = {**stored.settings.env_kwargs, **given.get("env_kwargs", {}), **here}
    settings = dataclasses.replace(stored.settings, **{**given, "env_kwargs": kwargs})
    if settings.device == "gpu" and settings.workers == 1 and "device" not in given:
        settings = dataclasses.replace(settings, device="auto")  # this machine may have none
    if env is None:
        return dataclasses.replace(stored, settings=settings), None
    if stored.env and not (isinstance(env, str) or callable(env)):  # made already, as by `make_env`
        settings = dataclasses.replace(
            settings, env_kwargs={}, wrappers=given.get("wrappers", ()), frame_stack=0
        )
    task = make_task(env, vars(settings), stored.folder)
    require_same_spaces(task, stored)
    still_there = stored.folder and Path(stored.folder).is_dir()
    folder = stored.folder if still_there else own_folder(task, settings)
    return dataclasses.replace(
        stored, settings=settings, env=task.name, registration=task.registration, folder=folder
    ), task


def own_folder(task: Task, settings: Settings) -> str | None:
    """The working directory, if the run may need modules or files from it."""
    own = ":" in (task.name or "") + settings.network or settings.env_kwargs or settings.wrappers
    return str(Path.cwd()) if own else None


def network_function(name: str, given: Any, folder: str | None) -> Any:
    if callable(given):
        return given
    if name == config.UNNAMED_NETWORK:
        raise InputError(
            "This agent's network function has no import path. Pass it again, as network= or --network."
        )
    with imports.inside(folder):
        return None if name in config.NETWORKS else imports.load(name)


def make_policy(stored: Snapshot, network: Any, device: str) -> ActorCritic:
    """With the stored weights, or fresh ones if there are none."""
    settings = stored.settings
    if settings.network not in config.NETWORKS:
        runtime.load_tensorflow()  # quietly, before the user's module does
    function = network_function(settings.network, network, stored.folder)
    runtime.load_tensorflow()  # only now, so that wrong input is refused without the wait
    import tensorflow as tf

    from acktr.networks import Weights
    from acktr.policies import ActorCritic

    rng = np.random.default_rng(seeds(settings, Stream.WEIGHTS))
    weights = Weights(rng, stored.arrays or None, settings.initialization == "orthogonal")
    with tf.device(runtime.choose_device(device, is_small=settings.network == "mlp")):
        policy = ActorCritic(stored.observations, stored.actions, settings, weights, function)
    policy.masked = stored.masked
    return policy


def with_architecture(given: Mapping[str, Any], trained: Settings) -> dict[str, Any]:
    """The given settings, with those that trained weights need. Only a network function may be replaced."""
    needed = {name: getattr(trained, name) for name in config.ARCHITECTURE}
    for name, value in needed.items():
        replaces_function = name == "network" and not {value, given.get(name)} & set(config.NETWORKS)
        if given.get(name, value) != value and not replaces_function:
            raise InputError(f"The stored weights need {name} {value}, not {given[name]}.")
    return needed | dict(given)


def preset_for(task: Task, name: str | None) -> str:
    """The preset for this kind of task, or the named preset's variant for it if there is one."""
    images, discrete = task.observations.has_image, bool(task.actions.classes)
    kind = default_preset(images=images, atari=task.is_atari, discrete=discrete)
    return kind if not name else f"{name}-{kind}" if f"{name}-{kind}" in config.PRESETS else name


def settings_for(task: Task, preset: str | None, given: Mapping[str, Any]) -> Settings:
    return fit(task, config.resolve(preset_for(task, preset), given), given)


def fit(task: Task, settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Checks the settings against the environment, and takes over the number that the user has built."""
    task.choose_backend(settings.backend)
    if settings.network in config.NETWORKS and settings.network != "mlp" and not task.observations.has_image:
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
    if settings.critic_optimizer != "kfac" and settings.is_joint:
        raise InputError("critic_optimizer is for a critic of its own, with no shared_trunk or joint_update.")
    for role in ("", "critic_"):
        is_idle = f"{role}learning_rate" in given and getattr(settings, f"{role}optimizer") != "kfac"
        if is_idle and "first_order_rate" not in given:
            raise InputError(f"{role}learning_rate is K-FAC's. For RMSProp and Adam, set first_order_rate.")
    if task.fixed_count and settings.eval_every:
        raise InputError("eval_every needs environments of its own. Pass an id or a factory.")
    if task.fixed_count and given.get("num_envs", task.fixed_count) != task.fixed_count:
        raise InputError(
            f"num_envs is {settings.num_envs}, but the given environment has {task.fixed_count}."
        )
    count = task.fixed_count or settings.num_envs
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
    if size > config.MAX_ROLLOUT_BYTES:
        raise InputError(
            f"A rollout would take {size / 2**30:,.1f} GiB; the limit is 4. Lower num_envs or rollout_steps."
        )
    return dataclasses.replace(settings, num_envs=count, rollout_steps=length)


def require_same_spaces(task: Task, trained: Snapshot) -> None:
    """Types may differ, as between the back ends."""
    for kind in ("observations", "actions"):
        found, expected = getattr(task, kind), getattr(trained, kind)
        if _untyped(found) != _untyped(expected):
            raise InputError(f"The agent was trained on {expected}, but this environment has {found}.")


def _untyped(space: Any) -> Any:
    if hasattr(space, "parts"):
        return [dataclasses.replace(part, dtype="") for part in space.parts]
    return space
