"""What the wrappers of the user's environment tell about it."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from acktr.common.legacy import GymAdapter
from acktr.common.legacy_vector import VecEnvAdapter


def attribute(env: Any, name: str) -> Any:
    """That of the outermost layer which has it, or None. A vector environment's first stands for all."""
    if isinstance(env, VecEnvAdapter):
        return env.attribute(name)
    if isinstance(env, SyncVectorEnv):
        return attribute(env.envs[0], name)
    if isinstance(env, AsyncVectorEnv):  # to ask a worker for what it lacks would end it
        return env.get_attr(name)[0] if all(env.call("has_wrapper_attr", name)) else None
    if isinstance(env, GymAdapter):
        return next((vars(layer)[name] for layer in env.layers() if name in vars(layer)), None)
    if hasattr(env, name):
        return getattr(env, name)
    return attribute(env.env, name) if isinstance(env, gym.Wrapper | VectorWrapper) else None


def running_normalizer(env: Any) -> str | None:
    """The name of a wrapper that normalises by statistics which it still updates."""

    def has(*names: str) -> bool:
        return any(attribute(env, name) is not None for name in names)

    if attribute(env, "_update_running_mean") is False:
        return None
    if isinstance(env, VecEnvAdapter) and has("ret_rms", "ob_rms"):
        switches = [attribute(env, name) for name in ("norm_obs", "norm_reward")]
        return None if attribute(env, "training") is False or switches == [False, False] else "VecNormalize"
    return "NormalizeObservation" if has("obs_rms") else "NormalizeReward" if has("return_rms") else None
