"""What the user asked to train on, and the choice of a back end for it."""

import functools
from collections.abc import Callable
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from acktr.common import atari, factory, imports, legacy, mujoco, parallel, pools, registry
from acktr.common.actions import Actions
from acktr.common.attributes import attribute, running_normalizer
from acktr.common.factory import Customisation
from acktr.common.given import GivenEnvironments
from acktr.common.legacy_vector import VecEnvAdapter, is_foreign
from acktr.common.observations import Observations
from acktr.common.processes import WorkerEnvironments, can_serve
from acktr.common.randomness import GlobalRandomness
from acktr.common.serial import SerialEnvironments
from acktr.common.vector import Environments, Interface, environment_seeds
from acktr.common.watch import Watch
from acktr.errors import InputError, missing_extra

EnvLike = str | gym.Env[Any, Any] | VectorEnv[Any, Any, Any] | parallel.ParallelLike | Callable[..., Any]
_UNCHANGED = Customisation()
_WORTH_WORKERS = 1000  # `mujoco.work_per_step` of all environments: a few times the cost of the messages


class Task:
    """An environment given by name, as a factory, as an instance or as a vector environment."""

    def __init__(self, env: EnvLike, custom: Customisation = _UNCHANGED) -> None:
        self._custom = custom
        with GlobalRandomness().in_force():  # an environment may seed them when it is made
            self.source = source = _source_of(env)
            self._spec = source if isinstance(source, EnvSpec) else None
            self.name = self._storable_name(env)
            self.is_atari = self._spec is not None and atari.is_atari(self._spec, custom.env_kwargs)
            self.fixed_count = self._count_of_built()  # of environments, where the user has built them
            self._examine(source if isinstance(source, VectorEnv) else self.make_env())
        bare = self._spec and ":" not in str(env)  # its module, if it has one, is not imported by its name
        self.registration = registry.summary(source) if bare else None
        self.solved_at = self._spec.reward_threshold if self._spec else None
        self.is_customised = custom.changes_task

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy of an agent has the same environment, which may even hold that agent as its opponent."""
        return self

    def _storable_name(self, env: EnvLike) -> str | None:
        name, source = env if isinstance(env, str) else imports.path_of(env), self.source
        is_function = name and not (self._spec or factory.is_env_class(source))
        if not (is_function and self._custom.env_kwargs and imports.is_installed(source)):
            return name
        if isinstance(env, str):
            raise InputError(
                f"{env} is an installed function, and takes no env_kwargs by name. Register an id."
            )
        return None

    def _count_of_built(self) -> int | None:
        source, custom = self.source, self._custom
        if isinstance(source, VectorEnv) and custom.changes_task:
            raise InputError(
                "A vector environment takes no env_kwargs, wrappers or frame_stack. Pass a factory."
            )
        is_made = isinstance(source, gym.Env) or parallel.is_parallel(source)
        if is_made and custom.env_kwargs:
            raise InputError("env_kwargs need an id or a factory: this environment is made already.")
        if isinstance(source, VectorEnv):
            return source.num_envs
        return (1 if isinstance(source, gym.Env) else len(source.possible_agents)) if is_made else None

    def _examine(self, probe: Any) -> None:
        prefix = "single_" if isinstance(probe, VectorEnv) else ""
        spaces: list[Any] = [
            getattr(probe, f"{prefix}{kind}_space", None) for kind in ("observation", "action")
        ]
        self.agents = tuple(probe.possible_agents) if parallel.is_parallel(probe) else ()
        spaces = parallel.shared_spaces(probe) if parallel.is_parallel(probe) else spaces
        if any(space is None for space in spaces):
            raise InputError(
                f"The environment needs an {prefix}observation_space and an {prefix}action_space."
            )
        self.observations, self.actions = Observations.of(spaces[0]), Actions.of(spaces[1])
        self.time_limit: int | None = attribute(probe, "_max_episode_steps")
        self.running_normalizer = running_normalizer(probe)
        self.is_mujoco = hasattr(probe.unwrapped, "mujoco_renderer")
        self._lacks_noop = self.is_atari and not atari.has_noop(probe)
        self.is_atari |= isinstance(probe.unwrapped, pools.PooledEnv) and probe.unwrapped.is_atari
        self._work = mujoco.work_per_step(probe.unwrapped) if self.is_mujoco else 0
        if self.observations.has_image and (self.is_mujoco or self.is_atari):
            self._work = _WORTH_WORKERS
        if not self.fixed_count:
            probe.close()

    @property
    def interface(self) -> Interface:
        masked = self._custom.action_masks and bool(self.actions.classes)
        return Interface(self.observations, self.actions, masked, self._custom.info_keys, self.agents)

    @property
    def module(self) -> str | None:
        """The one that its name says to import."""
        return (self.name or "").removeprefix("gym:").rpartition(":")[0] or None

    @property
    def is_installed(self) -> bool:
        """Whether a machine with the same packages can make it, with none of the user's modules."""
        maker = self._spec.entry_point if self._spec else self.source
        module = maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
        return all(map(imports.is_installed_module, {module, self.module or module}))

    def is_made_as(self, other: Self) -> bool:
        """Whether the user has built the environments of both, and they are the same."""
        return bool(self.fixed_count) and self.source is other.source

    def require_maker(self) -> None:
        if self.fixed_count:
            raise InputError("Workers make their own environments. Pass an id or a factory.")
        if self.agents:
            raise InputError("An environment of several agents cannot train on Ray. Try backend workers.")

    def whole_games(self, count: int) -> int:
        """At least that many rows of a batch. Each agent of an environment is one."""
        return -(-count // self.interface.seats) * self.interface.seats

    def watch(self) -> Watch:
        """On whatever environments the user has built, and so may use between two calls of `learn`."""
        source = self.source
        if not self.fixed_count:
            return Watch([])
        core = source.unwrapped
        if isinstance(core, VecEnvAdapter):
            return Watch([getattr(core.adapted, "unwrapped", core.adapted)])
        if isinstance(core, SyncVectorEnv):
            return Watch([legacy.innermost(env) for env in core.envs])
        return Watch([core if isinstance(core, VectorEnv) else legacy.innermost(source)])

    def make_env(self, **options: Any) -> Any:
        """One environment, as the agent sees it. The options join the arguments that it is made with."""
        if isinstance(self.source, VectorEnv):
            raise InputError("A single environment cannot be made from a vector environment. Pass a factory.")
        for name, value in options.items() if self.fixed_count else ():
            if getattr(self.source, name, None) != value:
                raise InputError(f"This environment was made without {name}={value!r}. Pass a factory.")
        return factory.make(self.source, self._custom, **options)

    def open(
        self,
        backend: str,
        count: int,
        seed: np.random.SeedSequence,
        timeout: float = 600,
        part: slice = slice(None),
    ) -> Environments:
        """That part of `count` environments."""
        backend, seeds = self.choose_backend(backend), environment_seeds(seed, self.whole_games(count))[part]
        if backend == "given" and type(self.source) is SyncVectorEnv:  # it is only a loop, like ours
            envs = iter(self.source.envs)
            return SerialEnvironments(lambda: next(envs), self.interface, seeds, owned=False)
        if backend == "given":
            return GivenEnvironments(self.source, self.interface, seeds)
        if backend == "envpool":
            return self._open_pool(seeds)
        if backend == "ale":
            return atari.AleEnvironments(self.source, seeds)
        make = functools.partial(factory.make, self.source, self._custom)
        if backend == "workers":
            return WorkerEnvironments(make, self.interface, seeds, timeout, self.module)
        return parallel.own_environments(self.interface)(make, self.interface, seeds, not self.fixed_count)

    def _open_pool(self, seeds: list[int]) -> Environments:
        spec, custom = self.source, self._custom
        if not (pools.is_pooled(spec) or custom.info_keys):
            return mujoco.EnvPoolEnvironments(spec, seeds)
        arguments = custom.env_kwargs if pools.is_pooled(spec) else mujoco.stock_arguments(spec)
        return pools.PoolEnvironments(
            spec.id.removeprefix(pools.POOL_PREFIX), arguments, self.interface, seeds
        )

    def backends(self) -> list[str]:
        """The back ends that run this very task, the usual one first."""
        if self.fixed_count:
            return ["given" if isinstance(self.source, VectorEnv) else "serial"]
        return [*filter(None, [self._compiled_backend()]), "serial", "workers"]

    def _compiled_backend(self) -> str | None:
        spec, custom = self._spec, self._custom
        if pools.is_pooled(spec):
            return None if custom.wrappers or custom.frame_stack or self.agents else "envpool"
        if not spec or custom.changes_task:
            return None
        if atari.is_stock_game(spec) and not (self._lacks_noop or custom.info_keys):
            return "ale"
        if mujoco.is_stock_task(spec) and mujoco.envpool_installed():
            return "envpool" if not custom.info_keys or pools.logs_all(spec.id, custom.info_keys) else None
        return None

    def choose_backend(self, requested: str, may_share_out: int = 0) -> str:
        """`auto` may give that many environments to workers. No timing decides it, so runs repeat."""
        possible = self.backends()
        slow = may_share_out > 1 and may_share_out * self._work >= _WORTH_WORKERS
        if requested == "auto" and possible == ["serial", "workers"] and slow and can_serve(self.source):
            return "workers"
        if requested == "envpool" and not mujoco.envpool_installed():
            raise missing_extra("The envpool back end", "mujoco")
        if requested not in ("auto", *possible):
            name = "a customised task" if self._custom.changes_task else self.name or "this environment"
            name += " with these info_keys" if self._custom.info_keys else ""
            raise InputError(
                f"backend {requested} cannot run {name}. Choose from: auto, {', '.join(possible)}."
            )
        return possible[0] if requested == "auto" else requested


def _source_of(env: EnvLike) -> Any:
    """A spec, a factory, or an environment with one of Gymnasium's two interfaces or PettingZoo's."""
    if isinstance(env, str):
        return registry.find(env)
    source = VecEnvAdapter(env) if is_foreign(env) else legacy.modernised(env)
    if not (
        isinstance(source, gym.Env | VectorEnv | EnvSpec) or parallel.is_parallel(source) or callable(source)
    ):
        raise InputError(f"Expected an id, a factory or an environment, not {type(env).__name__}.")
    return source
