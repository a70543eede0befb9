"""Any environment, stepped by one of Gymnasium's vector environments."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from acktr.common.vector import Environments, Step
from acktr.errors import InputError

Factory = Callable[[], gym.Env[Any, Any]]


class GymnasiumEnvironments(Environments):
    def __init__(
        self, vector: VectorEnv[Any, Any, Any], seeds: Sequence[int], backend: str, owned: bool
    ) -> None:
        self._vector, self._owned, self.backend, self.count = vector, owned, backend, vector.num_envs
        # Only these two take a seed per environment. They share `metadata` between instances, too.
        per_environment = isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._seed: Any = list(seeds) if per_environment else seeds[0]
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", declared))
        self.idles = self._mode == AutoresetMode.NEXT_STEP
        self._ended = np.zeros(self.count, bool)

    @classmethod
    def from_factory(cls, factory: Factory, seeds: Sequence[int], backend: str, owned: bool = True) -> Self:
        """In this process, or in workers that get the factory through cloudpickle."""
        # An automatic reset would overwrite the last observation of an environment that reuses its array.
        factories, mode = [factory] * len(seeds), AutoresetMode.DISABLED
        if backend == "workers":  # spawned, because a fork of a process that runs TensorFlow can deadlock
            return cls(AsyncVectorEnv(factories, context="spawn", autoreset_mode=mode), seeds, backend, owned)
        vector = SyncVectorEnv(factories, autoreset_mode=mode)
        if len({id(env.unwrapped) for env in vector.envs}) < len(seeds):
            raise InputError(
                "The factory returns the same environment each time. Make a new one, or pass that one."
            )
        return cls(vector, seeds, backend, owned)

    def reset(self) -> np.ndarray:
        return np.array(self._vector.reset(seed=self._seed)[0])

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, terminated, truncated, info = self._vector.step(actions)
        final = observations = np.array(observations)  # the vector environment may reuse its buffer
        idle, self._ended = self._ended & self.idles, terminated | truncated
        if self._ended.any() and self._mode == AutoresetMode.SAME_STEP:
            final = observations.copy()
            final[self._ended] = np.stack(info["final_obs"][self._ended])
        elif self._ended.any() and self._mode == AutoresetMode.DISABLED:
            observations = np.array(self._vector.reset(options={"reset_mask": self._ended})[0])
        return Step(observations, rewards, terminated, truncated, final, info.get("life_lost", False), idle)

    def close(self) -> None:
        if self._owned:
            self._vector.close()
