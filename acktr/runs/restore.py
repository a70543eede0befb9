"""Brings a snapshot back to life: its task, its settings and its policy."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from acktr.algorithm.interface import BUFFER_ARRAYS
from acktr.common import imports
from acktr.common.task import EnvLike, Task
from acktr.config.fitting import make_task, require_fixed_units, with_architecture
from acktr.config.schedules import Stream, seeds
from acktr.config.settings import NETWORKS, UNNAMED_NETWORK
from acktr.config.values import files_in
from acktr.errors import InputError
from acktr.runs.snapshot import Snapshot
from acktr.runtime import loading

if TYPE_CHECKING:
    from acktr.policies import ActorCritic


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
    if stored.env and _is_made(env):
        settings = dataclasses.replace(
            settings,
            env_kwargs=given.get("env_kwargs", {}),
            wrappers=given.get("wrappers", ()),
            frame_stack=0,
        )
    kept = [name for name in stored.files if name in settings.env_kwargs.values()]
    files = tuple(dict.fromkeys([*kept, *files_in(given.get("env_kwargs", {}), ".")]))
    now = dataclasses.replace(stored, settings=settings, files=files, progress=stored.progress.copy())
    task = None if env is None else _task_for(now, env)
    if task:
        now = dataclasses.replace(now, env=task.name, registration=task.registration)
    if now.task != stored.task:
        now.progress.forget_episodes()  # their scores are another task's
        if bool(now.env) == bool(stored.env):  # else one has no name, and they may well be the same
            arrays = {name: a for name, a in now.arrays.items() if not name.startswith(BUFFER_ARRAYS)}
            now = dataclasses.replace(now, arrays=arrays)
    if settings.steps != stored.settings.steps:
        now.progress.budget = min(now.progress.budget or settings.steps, settings.steps)
    return now, task


def other_task(run: Snapshot, env: EnvLike, env_kwargs: Mapping[str, Any]) -> Task:
    """Another environment for a trained policy. One that is ready-made is taken as it is."""
    values = vars(run.settings) | {"env_kwargs": env_kwargs}
    task = make_task(env, values | ({"wrappers": (), "frame_stack": 0} if _is_made(env) else {}))
    show_as_trained(task, run)
    if not run.allows_normalizers:
        require_fixed_units(task)
    return task


def _is_made(env: EnvLike | None) -> bool:
    """Perhaps by `make_env`, and so within its wrappers."""
    return not (env is None or isinstance(env, str | EnvSpec) or callable(env))


def network_function(name: str, given: Any) -> Any:
    if callable(given):
        return given
    if name == UNNAMED_NETWORK:
        raise InputError(
            "This agent's network function has no import path. Pass it again, as network= or --network."
        )
    return None if name in NETWORKS else imports.load(name)


def make_policy(stored: Snapshot, network: Any, device: str) -> ActorCritic:
    """With the stored weights, or fresh ones if there are none."""
    settings = stored.settings
    if settings.network not in NETWORKS:
        loading.load_tensorflow()  # quietly, before the user's module does
    function = network_function(settings.network, network)
    loading.load_tensorflow()  # only now, so that wrong input is refused without the wait
    import tensorflow as tf

    from acktr.nets.weights import Weights
    from acktr.policies import ActorCritic

    rng = np.random.default_rng(seeds(settings, Stream.WEIGHTS))
    weights = Weights(rng, stored.policy_arrays or None, settings.initialization == "orthogonal")
    with tf.device(loading.choose_device(device, is_small=settings.network == "mlp")):
        policy = ActorCritic(stored.observations, stored.actions, settings, weights, function)
    policy.masked = stored.masked
    return policy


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
