"""Turns an environment's name into its Gymnasium spec, or into a message that says what is missing."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import re
import sys
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from acktr.common import imports
from acktr.common.legacy import GymAdapter
from acktr.errors import InputError, missing_extra, suggestion

_LOOKS_LIKE_ATARI = re.compile(r"^ALE/|NoFrameskip|Deterministic|^(Pong|Breakout|Seaquest|Qbert)\b")


def find(name: str) -> Any:
    """The spec of `id` or `module:id`, where importing the module registers it; or else the factory."""
    module, _, env_id = name.rpartition(":")
    if module == "gym":
        _load_gym(name)
    elif module and hasattr(imports.load_module(module), env_id):
        return imports.load(name)
    if env_id not in gym.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # registers the games
    elif env_id not in gym.registry and _LOOKS_LIKE_ATARI.search(env_id):
        raise missing_extra(env_id, "atari")
    if env_id not in gym.registry and importlib.util.find_spec("gym"):
        _load_gym(name)  # and with it the ids of its plug-ins

    old = _gym_registry().get(env_id)
    if old and (module == "gym" or not _is_gyms_own(old)):
        return EnvSpec(
            env_id,
            functools.partial(_make_gym, old.entry_point),
            max_episode_steps=old.max_episode_steps,
            kwargs=dict(getattr(old, "kwargs", None) or getattr(old, "_kwargs", {})),
        )
    usable = {key: spec for key, spec in gym.registry.items() if not _retired(spec)}
    if env_id not in usable:
        stem = re.sub(r"-v\d+$", "", env_id).lower()
        versions = sorted(key for key, spec in usable.items() if spec.name.lower() == stem)
        newest = max(versions, key=lambda key: usable[key].version or 0, default=None)
        known = [*usable, *(key for key, spec in _gym_registry().items() if not _is_gyms_own(spec))]
        hint = f" Did you mean {newest}?" if newest else suggestion(env_id, known)
        verdict = "Retired" if env_id in gym.registry else "Unknown"
        raise InputError(f"{verdict} environment {env_id}.{hint or ' For one of your own, write module:id.'}")
    spec = usable[env_id]
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco") and not importlib.util.find_spec("mujoco"):
        raise missing_extra(env_id, "mujoco")
    return spec


def _retired(spec: EnvSpec) -> bool:
    """Gymnasium keeps ids such as Hopper-v2 registered, to a function of its own that only raises."""
    return callable(spec.entry_point) and getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"


def _load_gym(needed_by: str) -> None:
    if not importlib.util.find_spec("gym"):
        raise missing_extra(needed_by, "gym")
    with contextlib.redirect_stderr(io.StringIO()):  # its notice that it is unmaintained
        importlib.import_module("gym")


def _gym_registry() -> dict[str, Any]:
    registry = sys.modules["gym"].envs.registry if "gym" in sys.modules else {}
    return registry if isinstance(registry, dict) else registry.env_specs


def _is_gyms_own(spec: Any) -> bool:
    origin = spec.entry_point if isinstance(spec.entry_point, str) else spec.entry_point.__module__
    return origin.startswith(("gym.envs", "ale_py"))


def _make_gym(entry_point: Any, render_mode: str | None = None, **kwargs: Any) -> GymAdapter:
    """Without `gym.make`, whose wrappers each take only one form of `step`."""
    creator = imports.load(entry_point) if isinstance(entry_point, str) else entry_point
    if render_mode and "render_mode" in inspect.signature(creator).parameters:
        kwargs["render_mode"] = render_mode
    return GymAdapter(creator(**kwargs), render_mode)
