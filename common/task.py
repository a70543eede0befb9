"""What the user asked to train on, and the choice of a back end for it."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from acktr.common import atari, mujoco, registry
from acktr.common.gymnasium_vector import GymnasiumEnvironments
from acktr.common.spaces import Actions, Observations
from acktr.common.vector import Environments, environment_seeds
from acktr.errors import InputError

EnvLike = str | gym.Env[Any, Any] | VectorEnv[Any, Any, Any] | Callable[[], gym.Env[Any, Any]]


class Task:
    """An environment given as an id, a factory, an instance or a vector environment."""

    def __init__(self, env: EnvLike) -> None:
        self._env = env
        self.id = env if isinstance(env, str) else None  # only an id can be stored in a file
        self._spec = registry.find_spec(env) if isinstance(env, str) else None
        self.is_atari = self._spec is not None and atari.is_atari(self._spec)
        self.fixed_count: int | None = None  # the number of environments, where the user has built them
        if isinstance(env, VectorEnv):
            self.fixed_count, spaces = env.num_envs, (env.single_observation_space, env.single_action_space)
        elif isinstance(env, gym.Env):
            self.fixed_count, spaces = 1, (env.observation_space, env.action_space)
        elif isinstance(env, str) or callable(env):
            with self.make_env() as probe:
                spaces = probe.observation_space, probe.action_space
        else:
            raise InputError(
                f"Expected an id, a factory or a Gymnasium environment, not {type(env).__name__}."
            )
        self.observations, self.actions = Observations.of(spaces[0]), Actions.of(spaces[1])

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """One environment, as the agent sees it. The options are for `gymnasium.make`."""
        if options and self._spec is None:
            raise InputError("Options for gymnasium.make need an environment that was given by its id.")
        return self._factory(**options)()

    def open(self, backend: str, count: int, seed: np.random.SeedSequence) -> Environments:
        backend, seeds = self.choose_backend(backend), environment_seeds(seed, count)
        if isinstance(self._env, VectorEnv):
            return GymnasiumEnvironments(self._env, seeds, backend, owned=False)
        if self._spec and backend == "envpool":
            return mujoco.EnvPoolEnvironments(self._spec, seeds)
        if self._spec and backend == "ale":
            return atari.AleEnvironments(self._spec, seeds)
        return GymnasiumEnvironments.from_factory(self._factory(), seeds, backend, owned=not self.fixed_count)

    def backends(self) -> list[str]:
        """The back ends that run this very task, fastest first."""
        if self.fixed_count:
            return ["given" if isinstance(self._env, VectorEnv) else "serial"]
        if self._spec and atari.is_stock_game(self._spec):
            return ["ale", "serial", "workers"]
        if self._spec and mujoco.is_stock_task(self._spec) and mujoco.envpool_installed():
            return ["envpool", "serial", "workers"]
        return ["serial", "workers"]

    def choose_backend(self, requested: str) -> str:
        possible = self.backends()
        if requested == "envpool" and not mujoco.envpool_installed():
            raise registry.missing_extra("The envpool back end", "mujoco")
        if requested not in ("auto", *possible):
            name = self.id or "this environment"
            raise InputError(
                f"backend {requested} cannot run {name}. Choose from: auto, {', '.join(possible)}."
            )
        return possible[0] if requested == "auto" else requested

    def _factory(self, **options: Any) -> Callable[[], gym.Env[Any, Any]]:
        env = self._env
        if self._spec:
            return functools.partial(_make, self._spec, options)
        if isinstance(env, VectorEnv):
            raise InputError("A single environment cannot be made from a vector environment. Pass a factory.")
        return (lambda: env) if isinstance(env, gym.Env) else functools.partial(_call_factory, env)


def _make(spec: EnvSpec, options: dict[str, Any]) -> gym.Env[Any, Any]:
    try:
        if atari.is_atari(spec):
            return atari.make_game(spec, **options)
        return (
            mujoco.make_stock_task(spec, **options)
            if mujoco.is_stock_task(spec)
            else gym.make(spec, **options)
        )
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"{spec.id} cannot be made: {error}") from error


def _call_factory(factory: Any) -> gym.Env[Any, Any]:
    env = factory()
    if not isinstance(env, gym.Env):
        raise InputError(f"The factory must return a Gymnasium environment, not {type(env).__name__}.")
    return env
