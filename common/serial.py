"""Gymnasium environments, stepped one after another in this process.

A plain loop, unlike Gymnasium's `SyncVectorEnv`, can name the environment that failed, reads
`action_masks()`, and spends no time on merging `info`s.
"""

import functools
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from acktr.common.infos import Figures, InfoReader
from acktr.common.legacy import innermost
from acktr.common.randomness import seed_global_generators
from acktr.common.steering import Request
from acktr.common.vector import EnvironmentFault, Environments, Interface, Step
from acktr.errors import InputError

Factory = Callable[[], Any]


class OwnEnvironments(Environments):
    """Python objects of this process, which the factory makes.

    `busy[0]` is the index of the environment at work. A worker shares it with the process that waits.
    """

    backend = "serial"

    def __init__(
        self,
        factory: Factory,
        interface: Interface,
        seeds: Sequence[int],
        owned: bool = True,
        busy: MutableSequence[int] | None = None,
    ) -> None:
        self._interface, self._seeds, self._owned, self.count = interface, seeds, owned, len(seeds)
        self._busy = [0] if busy is None else busy
        self.seats, self._infos = interface.seats, InfoReader(interface.info_keys)
        seed_global_generators(seeds[0])
        self._envs: list[Any] = []
        try:
            for self._busy[0] in range(0, self.count, self.seats):  # noqa: B020
                self._envs.append(factory())
        except Exception as error:
            self.close()
            raise EnvironmentFault.caused_by(error, self._busy[0]) from error
        if len({id(innermost(env)) for env in self._envs}) < len(self._envs):
            raise InputError(
                "The factory returns the same environment each time. Make a new one, or pass that one."
            )

    def reach(self, request: Request) -> list[Any]:
        return request.put_to(self._envs)

    def close(self) -> None:
        while self._owned and self._envs:
            self._envs.pop().close()

    def _action(self, actions: np.ndarray, index: int) -> Any:
        return actions[index, ...] if self._interface.actions.low else actions[index]  # a Box may be 0-d


class SerialEnvironments(OwnEnvironments):
    @functools.cached_property
    def _read_masks(self) -> list[Callable[[dict[str, Any]], Any]]:
        return [mask_reader(env, self._interface) for env in self._envs]

    def reset(self) -> np.ndarray:
        self.masks = None
        return self._begin(dict(enumerate(self._seeds)))

    def restart(self, which: np.ndarray) -> np.ndarray:
        return self._begin(dict.fromkeys(np.flatnonzero(which).tolist()))[which]

    def step(self, actions: np.ndarray) -> Step:
        observations, final, rewards = self._empty_observations(), None, np.empty(self.count)
        terminated, truncated, life_lost = np.zeros((3, self.count), bool)
        figures: dict[int, Figures] = {}
        self.masks = None
        try:
            for index, env in enumerate(self._envs):
                self._busy[0] = index
                observation, reward, terminated[index], truncated[index], info = _sized(
                    env.step(self._action(actions, index)), "step", 5
                )
                rewards[index], life_lost[index] = _number(reward), info.get("life_lost", False)
                ended = terminated[index] or truncated[index]
                if found := self._infos.read(info, ended):
                    figures[index] = found
                if ended:
                    final = np.zeros_like(observations) if final is None else final
                    final[index] = self._interface.observations.pack(observation)
                    observation, info = env.reset()
                self._present(index, observations, observation, info)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, self._busy[0]) from error
        final = observations if final is None else final
        return Step(observations, rewards, terminated, truncated, final, life_lost, figures=figures)

    def _begin(self, seeds: Mapping[int, int | None]) -> np.ndarray:
        observations = self._empty_observations()
        try:
            for index, seed in seeds.items():
                self._busy[0] = index
                if self.masks is not None:
                    self.masks[index] = True
                self._present(index, observations, *_sized(self._envs[index].reset(seed=seed), "reset", 2))
        except Exception as error:
            raise EnvironmentFault.caused_by(error, self._busy[0]) from error
        return observations

    def _empty_observations(self) -> np.ndarray:
        return np.empty((self.count, *self._interface.observations.shape), self._interface.observations.dtype)

    def _present(self, index: int, observations: np.ndarray, observation: Any, info: dict[str, Any]) -> None:
        """Notes what the environment's next action is to be chosen from."""
        observations[index] = self._interface.observations.pack(observation)
        if (mask := self._read_masks[index](info)) is not None:
            if self.masks is None:
                self.masks = np.ones((self.count, self._interface.actions.size), bool)
            self.masks[index] = self._interface.actions.checked_mask(mask)


def mask_reader(env: gym.Env[Any, Any], interface: Interface) -> Callable[[dict[str, Any]], Any]:
    """A function from the latest `info` to the environment's action mask, or None if it has none."""
    if not interface.masked:
        return lambda info: None
    if env.has_wrapper_attr("action_masks"):
        return lambda info: env.get_wrapper_attr("action_masks")()
    return lambda info: info.get("action_mask")


def _sized(result: Any, method: str, length: int) -> Any:
    if not isinstance(result, tuple | list) or len(result) != length:
        form = "observation, info" if length == 2 else "observation, reward, terminated, truncated, info"
        raise InputError(f"Its {method} should return ({form}). For the older forms, derive it from gym.Env.")
    return result


def _number(reward: Any) -> float:
    if not isinstance(reward, float) and np.size(reward) != 1:
        raise InputError(f"The reward should be one number, not an array of shape {np.shape(reward)}.")
    return reward if isinstance(reward, float) else float(np.asarray(reward).item())
