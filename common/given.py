"""A Gymnasium vector environment that the user built, in any autoreset mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from acktr.common.vector import EnvironmentFault, Environments, Interface, Step, seed_global_generators
from acktr.errors import InputError


class GivenEnvironments(Environments):
    backend = "given"

    def __init__(self, vector: VectorEnv[Any, Any, Any], interface: Interface, seeds: Sequence[int]) -> None:
        self._vector, self._interface, self.count = vector, interface, vector.num_envs
        # Only these two take a seed per environment. They share `metadata` between instances, too.
        core: Any = vector.unwrapped
        per_environment = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        self._seed: Any = list(seeds) if per_environment else seeds[0]
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(core, "autoreset_mode", declared))
        self.idles = self._mode == AutoresetMode.NEXT_STEP
        self._ended = np.zeros(self.count, bool)
        self._ask_masks = getattr(core, "action_masks", None)
        if interface.masked and per_environment and all(core.call("has_wrapper_attr", "action_masks")):
            self._ask_masks = lambda: core.call("action_masks")

    def reset(self) -> np.ndarray:
        try:
            seed_global_generators(int(np.ravel(self._seed)[0]))
            observations, info = self._vector.reset(seed=self._seed)
            if not isinstance(info, dict):
                raise InputError("Its info should be a dict. Remove the DictInfoToList wrapper.")
            self._read_masks([info])
            return self._pack(observations)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, None) from error

    def step(self, actions: np.ndarray) -> Step:
        try:
            raw, rewards, terminated, truncated, info = self._vector.step(actions)
            final = observations = self._pack(raw)
            infos, idle, self._ended = [info], self._ended & self.idles, terminated | truncated
            if self._ended.any() and self._mode == AutoresetMode.SAME_STEP:
                final = observations.copy()
                final[self._ended] = [
                    self._interface.observations.pack(o) for o in info["final_obs"][self._ended]
                ]
            elif self._ended.any() and self._mode == AutoresetMode.DISABLED:
                raw, fresh = self._vector.reset(options={"reset_mask": self._ended})
                observations, infos = self._pack(raw), [info, fresh]
            self._read_masks(infos)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, None) from error
        life_lost, reported = info.get("life_lost", False), info.get("monitored")
        # Copies, as a vector environment may reuse its arrays.
        rewards, terminated, truncated, life_lost = map(np.array, (rewards, terminated, truncated, life_lost))
        return Step(observations, rewards, terminated, truncated, final, life_lost, idle, reported)

    def close(self) -> None:
        """It is the user's to close."""

    def _pack(self, observations: Any) -> np.ndarray:
        return self._interface.observations.pack(observations, (self.count,)).copy()  # its buffer is reused

    def _read_masks(self, infos: Sequence[dict[str, Any]]) -> None:
        """Later infos override earlier ones. After an episode's end, an idle step's mask does not matter."""
        found: dict[int, Any] = {}
        if self._interface.masked and self._ask_masks:
            found = dict(enumerate(self._ask_masks()))
        elif self._interface.masked:
            for info in (info for info in infos if "action_mask" in info):
                present = np.flatnonzero(info.get("_action_mask", np.ones(self.count)))
                found |= {int(index): info["action_mask"][index] for index in present}
        self.masks = np.ones((self.count, self._interface.actions.size), bool) if found else None
        for index, mask in found.items():
            if self.masks is not None and not (self.idles and self._ended[index]):
                try:
                    self.masks[index] = self._interface.actions.checked_mask(mask)
                except ValueError as error:
                    raise EnvironmentFault(index, str(error)) from None
