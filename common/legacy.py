"""Environments written for `gym`, and baselines' `VecEnv`s, behind Gymnasium's interfaces."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


def modernised(env: Any) -> Any:
    """A `gym` environment or a `VecEnv` in its adapter, and anything else as it is."""
    if isinstance(env, gym.Env | VectorEnv | type):
        return env
    if hasattr(env, "num_envs") and hasattr(env, "step_async") and not hasattr(env, "single_action_space"):
        return VecEnvAdapter(env)
    return GymAdapter(env) if is_gym_class(type(env)) else env


def innermost(env: gym.Env[Any, Any]) -> Any:
    core = env.unwrapped
    return core.adapted.unwrapped if isinstance(core, GymAdapter) else core


def is_gym_class(candidate: type) -> bool:
    return "gym" in sys.modules and issubclass(candidate, sys.modules["gym"].Env)


class GymAdapter(gym.Env[Any, Any]):
    """Takes either form of `reset`, `step` and `render`. Versions of `gym` mix them in every way."""

    def __init__(self, env: Any, render_mode: str | None = None) -> None:
        self.adapted, self.render_mode = env, render_mode or getattr(env, "render_mode", None)
        self.observation_space, self.action_space = _space(env.observation_space), _space(env.action_space)
        old = env.metadata
        self.metadata = {
            "render_modes": old.get("render_modes") or old.get("render.modes", []),
            "render_fps": old.get("render_fps") or old.get("video.frames_per_second", 30),
        }
        self._seeds_in_reset = _passes_seed(env)
        if hasattr(env, "action_masks"):
            self.action_masks = env.action_masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and not self._seeds_in_reset and hasattr(self.adapted, "seed"):
            self.adapted.seed(seed)
        result = self.adapted.reset(seed=seed) if self._seeds_in_reset else self.adapted.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        space = self.observation_space
        if has_info and isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict):
            has_info = result[1].keys() != space[-1].keys()  # else the pair is the observation
        return result if has_info else (result, {})

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.adapted.step(action)
        if len(result) == 4:
            observation, reward, done, info = result
            truncated = bool(done and info.get("TimeLimit.truncated"))
            result = observation, reward, bool(done) and not truncated, truncated, info
        if self.render_mode == "human" and self._takes_mode():
            self.render()
        return result

    def render(self) -> Any:
        return self.adapted.render(mode=self.render_mode) if self._takes_mode() else self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _takes_mode(self) -> bool:
        return "mode" in inspect.signature(self.adapted.unwrapped.render).parameters


class VecEnvAdapter(VectorEnv[Any, Any, Any]):
    """A time limit is told from a termination only where `info` has the true last observation."""

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs = env, env.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = _space(env.observation_space)
        self.single_action_space = _space(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations = self._env.reset()
        return observations, _masks_in(getattr(self._env, "reset_infos", []))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, done, infos = self._env.step(actions)
        final, truncated = np.empty(self.num_envs, object), np.zeros(self.num_envs, bool)
        if np.any(done):
            rows = gym.vector.utils.iterate(self.observation_space, observations)
            for index, (observation, info) in enumerate(zip(rows, infos, strict=True)):
                final[index] = info.get("terminal_observation", observation)
                truncated[index] = (
                    done[index] and "terminal_observation" in info and info.get("TimeLimit.truncated")
                )
        # An ended episode's info has the mask of its last observation, not of the new episode's first.
        starts = getattr(self._env, "reset_infos", [{}] * self.num_envs)
        merged = _masks_in(
            [start if ended else info for info, start, ended in zip(infos, starts, done, strict=True)]
        )
        episodes = {index: info["episode"] for index, info in enumerate(infos) if "episode" in info}
        merged |= {
            "final_obs": final,
            "monitored": {i: (float(e["r"]), int(e["l"])) for i, e in episodes.items()},
        }
        return observations, np.asarray(rewards), np.asarray(done, bool) & ~truncated, truncated, merged


def _masks_in(infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    masks = [info.get("action_mask") for info in infos]
    return {"action_mask": masks, "_action_mask": [mask is not None for mask in masks]}


def _passes_seed(env: Any) -> bool:
    """Whether `reset(seed=…)` gets through every wrapper."""
    parameters = inspect.signature(env.reset).parameters
    if env is env.unwrapped:
        return "seed" in parameters
    return (
        "seed" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    ) and _passes_seed(env.env)


def _space(space: Any) -> Any:
    """A `gym` space as Gymnasium's. Any other is left to be refused by its name."""
    if isinstance(space, gym.Space):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple(map(_space, space.spaces))
    if "Dict" in kinds:
        return spaces.Dict({key: _space(inner) for key, inner in space.spaces.items()})
    return space
