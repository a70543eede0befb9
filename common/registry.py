"""Turns an environment id into its Gymnasium spec, or into a message that says what is missing."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from acktr.errors import InputError, suggestion

_LOOKS_LIKE_ATARI = re.compile(r"^ALE/|NoFrameskip|Deterministic|^(Pong|Breakout|Seaquest|Qbert)\b")


def missing_extra(env_id: str, extra: str) -> InputError:
    return InputError(
        f'{env_id} needs the {extra} extra. In the acktr checkout, run: pip install ".[{extra}]"'
    )


def find_spec(name: str) -> EnvSpec:
    """The spec of `id`, or of `module:id`, where importing the module registers the id."""
    module, _, env_id = name.rpartition(":")
    if module:
        _import(module)
    if env_id not in gym.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # registers the games
    elif env_id not in gym.registry and _LOOKS_LIKE_ATARI.search(env_id):
        raise missing_extra(env_id, "atari")

    usable = {key: spec for key, spec in gym.registry.items() if not _retired(spec)}
    if env_id not in usable:
        stem = re.sub(r"-v\d+$", "", env_id).lower()
        versions = sorted(key for key, spec in usable.items() if spec.name.lower() == stem)
        newest = max(versions, key=lambda key: usable[key].version or 0, default=None)
        hint = f" Did you mean {newest}?" if newest else suggestion(env_id, usable)
        raise InputError(f"Unknown environment {env_id}.{hint or ' For one of your own, write module:id.'}")
    spec = usable[env_id]
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco") and not importlib.util.find_spec("mujoco"):
        raise missing_extra(env_id, "mujoco")
    return spec


def _retired(spec: EnvSpec) -> bool:
    """Gymnasium keeps ids such as Hopper-v2 registered, to a function of its own that only raises."""
    return callable(spec.entry_point) and getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"


def _import(module: str) -> None:
    if str(Path.cwd()) not in sys.path:  # a console script does not search the working directory
        sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise InputError(f"Cannot import {module}, here or among the installed packages: {error}.") from error
