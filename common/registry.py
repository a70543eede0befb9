"""Turns an environment's name into its Gymnasium spec, or into a message that says what is missing."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import json
import re
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, parse_env_id

from acktr.common import imports, pools
from acktr.common.legacy import GymAdapter
from acktr.errors import InputError, missing_extra, suggestion

_LOOKS_LIKE_ATARI = re.compile(r"^ALE/|NoFrameskip|Deterministic|^(Pong|Breakout|Seaquest|Qbert)\b")


def find(name: str) -> Any:
    """The spec of `id` or `module:id`, where importing the module registers it; or else the factory."""
    if name.startswith(pools.POOL_PREFIX):
        return pools.pooled_spec(name.removeprefix(pools.POOL_PREFIX))
    module, _, env_id = name.rpartition(":")
    if (file := module or env_id).endswith(".py") and Path(file).is_file():
        meant = f"{'.'.join(Path(file).with_suffix('').parts)}:{env_id if module else 'make_env'}"
        raise InputError(f"Name the module and what makes the environment, without .py, as in {meant}.")
    has_gym = importlib.util.find_spec("gym")
    if module == "gym" and not has_gym:
        raise missing_extra(name, "gym")
    shipped = _gyms_own_specs() if has_gym and module else {}  # before the user's module adds to them
    if module not in ("", "gym") and hasattr(imports.load_module(module), env_id):
        return imports.load(name)
    if env_id not in gym.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # registers the games
    elif env_id not in gym.registry and _LOOKS_LIKE_ATARI.search(env_id):
        raise missing_extra(env_id, "atari")
    if env_id not in gym.registry and has_gym:
        shipped = _gyms_own_specs()  # loads the ids of its plug-ins too

    old = _gym_registry().get(env_id) if shipped else None
    if old and (module == "gym" or shipped.get(env_id) is not old):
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
        known = [*usable, *(set(_gym_registry()) - set(shipped))]
        hint = f" Did you mean {newest}?" if newest else suggestion(env_id, known)
        verdict = "Retired" if env_id in gym.registry else "Unknown"
        if module not in ("", "gym") and not newest:
            hint = suggestion(env_id, [*dir(imports.load_module(module)), *known])
            raise InputError(f"{module} has no class or function {env_id}, and registers no such id.{hint}")
        hint = hint or " For one of your own, write module:function or module:id."
        raise InputError(f"{verdict} environment {env_id}.{hint}")
    spec = usable[env_id]
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco") and not importlib.util.find_spec("mujoco"):
        raise missing_extra(env_id, "mujoco")
    return spec


def summary(spec: EnvSpec) -> str:
    """Enough to notice a re-registered id, and little that changes with Gymnasium's version."""
    package = spec.entry_point.partition(".")[0] if isinstance(spec.entry_point, str) else "a function"
    described = [package, spec.max_episode_steps, spec.kwargs, *(w.name for w in spec.additional_wrappers)]
    return json.dumps(described, sort_keys=True, skipkeys=True, default=lambda value: type(value).__name__)


def _retired(spec: EnvSpec) -> bool:
    """Gymnasium keeps ids such as Hopper-v2 registered, to a function of its own that only raises."""
    return callable(spec.entry_point) and getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"


@functools.cache
def _gyms_own_specs() -> dict[str, Any]:
    """Those that Gymnasium has taken over, in some version."""
    with contextlib.redirect_stderr(io.StringIO()):  # its notice that it is unmaintained
        importlib.import_module("gym")
    names = {spec.name for spec in gym.registry.values()}
    return {
        key: spec
        for key, spec in _gym_registry().items()
        if str(spec.entry_point).startswith(("gym.envs", "ale_py")) and parse_env_id(key)[1] in names
    }


def _gym_registry() -> dict[str, Any]:
    registry = sys.modules["gym"].envs.registry if "gym" in sys.modules else {}
    return registry if isinstance(registry, dict) else registry.env_specs


def _make_gym(entry_point: Any, render_mode: str | None = None, **kwargs: Any) -> GymAdapter:
    """Without `gym.make`, whose wrappers each take only one form of `step`."""
    creator = imports.load(entry_point) if isinstance(entry_point, str) else entry_point
    if render_mode and "render_mode" in inspect.signature(creator).parameters:
        kwargs["render_mode"] = render_mode
    return GymAdapter(creator(**kwargs), render_mode)
