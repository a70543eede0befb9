"""Fits the settings to the user's environment and network."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from acktr import config, relevance, runtime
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


def make_task(env: EnvLike, values: Mapping[str, Any]) -> Task:
    chosen = {name: value for name, value in values.items() if name in _ENVIRONMENT_SETTINGS}
    chosen["env_kwargs"] = config.arguments_in(chosen.get("env_kwargs", {}))
    return Task(env, Customisation(**chosen))


def stored_task(stored: Snapshot) -> Task:
    if stored.env is None:
        raise InputError(
            "This agent's environment has no id or import path. Pass it again, as env= or --env."
        )
    task = _task_for(stored, stored.env)
    if task.registration != stored.registration:
        raise InputError(
            f"{stored.env} was registered as {stored.registration} for training, but is now "
            f"{task.registration}. Name the one that you mean, as env= or --env module:id."
        )
    return task


def _task_for(stored: Snapshot, env: EnvLike) -> Task:
    for name in stored.files:  # else a stock model of the same name might silently stand in
        if not Path(name).is_file():
            raise InputError(f"This agent's environment needs the file {name}. Work in its project's folder.")
    task = make_task(env, vars(stored.settings))
    show_as_trained(task, stored)
    if not stored.allows_normalizers:
        require_fixed_units(task)
    return task


def reopen(stored: Snapshot, env: EnvLike | None, given: Mapping[str, Any]) -> tuple[Snapshot, Task | None]:
    """A stored agent with the settings and the environment that its user now gives."""
    with_architecture(given, stored.settings)  # refuses another built-in network
    kwargs = {**stored.settings.env_kwargs, **given.get("env_kwargs", {})}
    settings = dataclasses.replace(stored.settings, **{**given, "env_kwargs": kwargs})
    if settings.device == "gpu" and settings.workers == 1 and "device" not in given:
        settings = dataclasses.replace(settings, device="auto")  # this machine may have none
    if stored.env and not (env is None or isinstance(env, str) or callable(env)):  # made, as by `make_env`
        settings = dataclasses.replace(
            settings,
            env_kwargs=given.get("env_kwargs", {}),
            wrappers=given.get("wrappers", ()),
            frame_stack=0,
        )
    kept = [name for name in stored.files if name in settings.env_kwargs.values()]
    files = tuple(dict.fromkeys([*kept, *config.files_in(given.get("env_kwargs", {}), ".")]))
    now = dataclasses.replace(stored, settings=settings, files=files, progress=stored.progress.copy())
    task = None if env is None else _task_for(now, env)
    if task:
        now = dataclasses.replace(now, env=task.name, registration=task.registration)
    if now.task != stored.task:
        now.progress.episodes.clear()  # their scores are another task's
    if settings.steps != stored.settings.steps:
        now.progress.budget = min(now.progress.budget or settings.steps, settings.steps)
    return now, task


def network_function(name: str, given: Any) -> Any:
    if callable(given):
        return given
    if name == config.UNNAMED_NETWORK:
        raise InputError(
            "This agent's network function has no import path. Pass it again, as network= or --network."
        )
    return None if name in config.NETWORKS else imports.load(name)


def make_policy(stored: Snapshot, network: Any, device: str) -> ActorCritic:
    """With the stored weights, or fresh ones if there are none."""
    settings = stored.settings
    if settings.network not in config.NETWORKS:
        runtime.load_tensorflow()  # quietly, before the user's module does
    function = network_function(settings.network, network)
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
    require_fixed_units(task)
    return fit(task, config.resolve(preset_for(task, preset), given), given)


def idle_choices(
    task: Task, preset: str | None, settings: Settings, chosen: Mapping[str, Any], has_weights: bool = False
) -> dict[str, str]:
    """Those of the user's choices that would have no effect, each with a message that says why."""
    defaults = config.resolve(preset_for(task, preset), {"network": settings.network})
    return relevance.idle_choices(chosen, defaults, relevance.idle_settings(task, settings, has_weights))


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


def show_as_trained(task: Task, trained: Snapshot) -> None:
    """Has the task give its observations as the agent takes them. Other spaces are refused."""
    observations = task.observations.as_trained(trained.observations)
    if observations is None:
        raise InputError(
            f"The agent was trained on {trained.observations}, but this environment has {task.observations}."
        )
    if task.actions != trained.actions:
        raise InputError(
            f"The agent was trained on {trained.actions}, but this environment has {task.actions}."
        )
    task.observations = observations


def require_fixed_units(task: Task) -> None:
    """A wrapper's running statistics would not be saved, nor shared with evaluation, `predict` or export."""
    if task.running_normalizer:
        raise InputError(
            f"Remove the wrapper {task.running_normalizer}: its statistics would be lost on saving, and "
            "the logs would not show the real returns. The settings normalize_observations "
            "and normalize_rewards do its job."
        )
