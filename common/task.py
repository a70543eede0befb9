"""What the user asked to train on, and the choice of a back end for it."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from acktr.common import atari, factory, imports, legacy, mujoco, registry
from acktr.common.actions import Actions
from acktr.common.factory import Customisation
from acktr.common.given import GivenEnvironments
from acktr.common.observations import Observations
from acktr.common.serial import SerialEnvironments
from acktr.common.vector import Environments, Interface, environment_seeds
from acktr.common.workers import WorkerEnvironments, can_serve
from acktr.errors import InputError, RunWarning, missing_extra

EnvLike = str | gym.Env[Any, Any] | VectorEnv[Any, Any, Any] | Callable[..., Any]
_UNCHANGED = Customisation()
_WORTH_WORKERS = 1000  # `mujoco.work_per_step` of all environments: a few times the cost of the messages


class Task:
    """An environment given by name, as a factory, as an instance or as a vector environment."""

    def __init__(self, env: EnvLike, custom: Customisation = _UNCHANGED) -> None:
        with imports.inside(custom.folder):
            self._source = source = registry.find(env) if isinstance(env, str) else legacy.modernised(env)
        self._custom, self._spec = custom, source if isinstance(source, EnvSpec) else None
        self.name = env if isinstance(env, str) else imports.path_of(env)  # what a file can store
        if self.name and not (self._spec or factory.is_env_class(source)) and imports.is_installed(source):
            if isinstance(env, str) and custom.env_kwargs:
                raise InputError(
                    f"{env} is an installed function, and takes no env_kwargs by name. Register an id."
                )
            self.name = None if custom.env_kwargs else self.name
        bare = self._spec and ":" not in str(env)  # its module, if it has one, is not imported by its name
        self.registration = registry.summary(source) if bare else None
        self.solved_at = self._spec.reward_threshold if self._spec else None
        self.is_atari = self._spec is not None and atari.is_atari(self._spec)

        self.fixed_count: int | None = None  # the number of environments, where the user has built them
        self.time_limit: int | None = None
        self.is_mujoco, physics = False, 0
        if isinstance(source, VectorEnv):
            if custom.changes_task:
                raise InputError(
                    "A vector environment takes no env_kwargs, wrappers or frame_stack. Pass a factory."
                )
            self.fixed_count = source.num_envs
            spaces = source.single_observation_space, source.single_action_space
        elif isinstance(source, gym.Env | EnvSpec) or callable(source):
            self.fixed_count = 1 if isinstance(source, gym.Env) else None
            if self.fixed_count and custom.env_kwargs:
                raise InputError("env_kwargs need an id or a factory: this environment is made already.")
            probe = self.make_env()
            spaces = probe.observation_space, probe.action_space
            if probe.has_wrapper_attr("obs_rms"):
                message = (
                    "A wrapper's observation statistics are not saved. Use normalize_observations instead."
                )
                warnings.warn(message, RunWarning, stacklevel=2)
            self.is_mujoco = hasattr(probe.unwrapped, "mujoco_renderer")
            physics = mujoco.work_per_step(probe.unwrapped) if self.is_mujoco else 0
            if probe.has_wrapper_attr("_max_episode_steps"):
                self.time_limit = probe.get_wrapper_attr("_max_episode_steps")
            if not self.fixed_count:
                probe.close()
        else:
            raise InputError(f"Expected an id, a factory or an environment, not {type(env).__name__}.")
        self.observations, self.actions = Observations.of(spaces[0]), Actions.of(spaces[1])
        draws = self.observations.has_image and (self.is_mujoco or self.is_atari)
        self._work = _WORTH_WORKERS if draws else physics
        self.interface = Interface(
            self.observations, self.actions, custom.action_masks and bool(self.actions.classes)
        )

    @property
    def origin(self) -> imports.Origin:
        module = (self.name or "").removeprefix("gym:").rpartition(":")[0]
        return imports.Origin(self._custom.folder, module or None)

    @property
    def is_installed(self) -> bool:
        """Whether a machine with the same packages can make it, with none of the user's modules."""
        maker = self._spec.entry_point if self._spec else self._source
        module = maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
        return all(map(imports.is_installed_module, {module, self.origin.module or module}))

    def require_maker(self) -> None:
        if self.fixed_count:
            raise InputError("Workers make their own environments. Pass an id or a factory.")

    def uprooted(self) -> "Task":
        """The same, for another machine, where its modules and files are in the working directory."""
        task = copy.copy(self)
        task._custom = dataclasses.replace(self._custom, folder=None)
        return task

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """One environment, as the agent sees it. The options join the arguments that it is made with."""
        if isinstance(self._source, VectorEnv):
            raise InputError("A single environment cannot be made from a vector environment. Pass a factory.")
        return factory.make(self._source, self._custom, **options)

    def open(
        self,
        backend: str,
        count: int,
        seed: np.random.SeedSequence,
        timeout: float = 600,
        part: slice = slice(None),
    ) -> Environments:
        """That part of `count` environments."""
        backend, seeds = self.choose_backend(backend), environment_seeds(seed, count)[part]
        if backend == "given":
            return GivenEnvironments(self._source, self.interface, seeds)
        if backend == "envpool":
            return mujoco.EnvPoolEnvironments(self._source, seeds)
        if backend == "ale":
            return atari.AleEnvironments(self._source, seeds)
        make = functools.partial(factory.make, self._source, self._custom)
        if backend == "workers":
            return WorkerEnvironments(make, self.interface, seeds, timeout, self.origin)
        return SerialEnvironments(make, self.interface, seeds, owned=not self.fixed_count)

    def backends(self) -> list[str]:
        """The back ends that run this very task, the usual one first."""
        if self.fixed_count:
            return ["given" if isinstance(self._source, VectorEnv) else "serial"]
        spec = None if self._custom.changes_task else self._spec
        if spec and atari.is_stock_game(spec):
            return ["ale", "serial", "workers"]
        if spec and mujoco.is_stock_task(spec) and mujoco.envpool_installed():
            return ["envpool", "serial", "workers"]
        return ["serial", "workers"]

    def choose_backend(self, requested: str, may_share_out: int = 0) -> str:
        """`auto` may give that many environments to workers. No timing decides it, so runs repeat."""
        possible = self.backends()
        slow = may_share_out > 1 and may_share_out * self._work >= _WORTH_WORKERS
        if requested == "auto" and possible == ["serial", "workers"] and slow and can_serve(self._source):
            return "workers"
        if requested == "envpool" and not mujoco.envpool_installed():
            raise missing_extra("The envpool back end", "mujoco")
        if requested not in ("auto", *possible):
            name = "a customised task" if self._custom.changes_task else self.name or "this environment"
            raise InputError(
                f"backend {requested} cannot run {name}. Choose from: auto, {', '.join(possible)}."
            )
        return possible[0] if requested == "auto" else requested
