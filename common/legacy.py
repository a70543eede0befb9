"""Environments written for `gym`, behind Gymnasium's interface."""

import inspect
import sys
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium import spaces


def modernised(env: Any) -> Any:
    """A `gym` environment in its adapter, and anything else as it is."""
    return GymAdapter(env) if is_gym_class(type(env)) else env


def innermost(env: Any) -> Any:
    core = getattr(env, "unwrapped", env)
    return core.adapted.unwrapped if isinstance(core, GymAdapter) else core


def is_gym_class(candidate: type) -> bool:
    return "gym" in sys.modules and issubclass(candidate, sys.modules["gym"].Env)


class GymAdapter(gym.Env[Any, Any]):
    """Takes either form of `reset`, `step` and `render`. Versions of `gym` mix them in every way."""

    def __init__(self, env: Any, render_mode: str | None = None) -> None:
        self.adapted, self.render_mode = env, render_mode or getattr(env, "render_mode", None)
        self.observation_space, self.action_space = (
            gymnasium_space(env.observation_space),
            gymnasium_space(env.action_space),
        )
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

    def layers(self) -> list[Any]:
        """Its wrappers, from the outermost, and the environment within them."""
        layers = [self.adapted]
        while layers[-1] is not self.adapted.unwrapped and hasattr(layers[-1], "env"):
            layers.append(layers[-1].env)
        return layers

    def _takes_mode(self) -> bool:
        return "mode" in inspect.signature(self.adapted.unwrapped.render).parameters


def _passes_seed(env: Any) -> bool:
    """Whether `reset(seed=…)` gets through every wrapper."""
    parameters = inspect.signature(env.reset).parameters
    if env is env.unwrapped:
        return "seed" in parameters
    return (
        "seed" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    ) and _passes_seed(env.env)


def gymnasium_space(space: Any) -> Any:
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
        return spaces.Tuple(map(gymnasium_space, space.spaces))
    if "Dict" in kinds:
        return spaces.Dict({key: gymnasium_space(inner) for key, inner in space.spaces.items()})
    return space
