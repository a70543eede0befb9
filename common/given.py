"""A Gymnasium vector environment that the user built, in any autoreset mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import vector
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from acktr.common.attributes import attribute
from acktr.common.infos import Figures, InfoReader
from acktr.common.legacy_vector import EACH_INFO, VecEnvAdapter
from acktr.common.observations import row_of
from acktr.common.randomness import seed_global_generators
from acktr.common.steering import Request
from acktr.common.vector import EnvironmentFault, Environments, Interface, Step
from acktr.errors import InputError

_TRANSFORMS = (vector.VectorObservationWrapper, vector.VectorActionWrapper, vector.VectorRewardWrapper)


class GivenEnvironments(Environments):
    backend = "given"

    def __init__(self, envs: VectorEnv[Any, Any, Any], interface: Interface, seeds: Sequence[int]) -> None:
        self._vector, self._interface, self.count = envs, interface, envs.num_envs
        # Only these two take a seed per environment. They share `metadata` between instances, too.
        core: Any = envs.unwrapped
        per_environment = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        self._seed: Any = list(seeds) if per_environment else seeds[0]
        declared = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(core, "autoreset_mode", declared))

        # A wrapper with a state may take one environment's reset for that of all.
        stateful = [wrapper for wrapper in _wrappers(envs) if not _only_transforms(wrapper)]
        resets_singly = per_environment or getattr(core, "can_restart", False)
        self._is_same_step = mode == AutoresetMode.SAME_STEP
        self._we_reset = mode == AutoresetMode.DISABLED or (
            mode == AutoresetMode.NEXT_STEP and resets_singly and not stateful  # which spares an idle step
        )
        self.idles = not (self._is_same_step or self._we_reset)
        self.can_restart = self._we_reset or (
            resets_singly and all(isinstance(wrapper, RecordEpisodeStatistics) for wrapper in stateful)
        )
        self._ended, self._infos = np.zeros(self.count, bool), InfoReader(interface.info_keys)
        self._ask_masks = next(
            (w.action_masks for w in (*_wrappers(envs), core) if hasattr(w, "action_masks")), None
        )
        if not self._ask_masks and per_environment and all(core.call("has_wrapper_attr", "action_masks")):
            self._ask_masks = lambda: core.call("action_masks")

    def reset(self) -> np.ndarray:
        try:
            seed_global_generators(int(np.ravel(self._seed)[0]))
            observations, info = self._vector.reset(seed=self._seed)
            if not isinstance(info, dict):
                raise InputError("Its info should be a dict. Remove the DictInfoToList wrapper.")
            self._read_masks(info, np.ones(self.count, bool))
            return self._pack(observations)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, None) from error

    def step(self, actions: np.ndarray) -> Step:
        try:
            raw, rewards, terminated, truncated, info = self._vector.step(actions)
            # Copies, as a vector environment may reuse its arrays.
            final = observations = self._pack(raw)
            rewards = np.array(rewards, float).reshape(self.count)
            terminated, truncated = np.array([terminated, truncated], bool).reshape(2, self.count)
            life_lost, reported = np.array(info.get("life_lost", False)), info.get("monitored")
            idle, self._ended = self._ended & self.idles, terminated | truncated
            figures = {index: own for index, own in self._figures(info).items() if not idle[index]}
            # No action follows an ended episode's last mask.
            self._read_masks(info, ~self._ended | self._is_same_step)
            if self._ended.any() and self._is_same_step:
                final = self._last_observations(observations, info, truncated & ~terminated)
            elif self._ended.any() and self._we_reset:
                observations = observations.copy()
                observations[self._ended] = self.restart(self._ended)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, None) from error
        return Step(observations, rewards, terminated, truncated, final, life_lost, idle, reported, figures)

    def restart(self, which: np.ndarray) -> np.ndarray:
        try:
            observations, info = self._vector.reset(options={"reset_mask": which.copy()})
            self._read_masks(info, which, kept=self.masks)
            return self._pack(observations)[which]
        except Exception as error:
            raise EnvironmentFault.caused_by(error, None) from error

    def reach(self, request: Request) -> list[Any]:
        core: Any = self._vector.unwrapped
        if isinstance(core, VecEnvAdapter):
            return core.reach(request)
        if not isinstance(core, AsyncVectorEnv):  # one that holds no single environments answers for all
            return request.put_to(core.envs if isinstance(core, SyncVectorEnv) else [self._vector])
        if not all(core.call("has_wrapper_attr", request.name)):  # to ask for it would end a worker
            raise request.refusal()
        if request.kind == "set":
            return list(core.call("set_wrapper_attr", request.name, *request.arguments))
        return list(core.call(request.name, *request.arguments, **request.keywords))

    def close(self) -> None:
        """It is the user's to close."""

    def _figures(self, info: dict[str, Any]) -> dict[int, Figures]:
        if EACH_INFO in info:
            return self._infos.read_each(info[EACH_INFO], self._ended)
        if "final_info" not in info:
            return self._infos.read_batch(info, self._ended)
        # Where an episode has ended, the rest of `info` is of the next one's start.
        last, running = self._infos.read_batch(info["final_info"], self._ended), np.zeros(self.count, bool)
        others = self._infos.read_batch(info, running)
        return {i: own for i, own in others.items() if not self._ended[i]} | last

    def _pack(self, observations: Any) -> np.ndarray:
        return self._interface.observations.pack(observations, (self.count,)).copy()  # its buffer is reused

    def _last_observations(self, started: np.ndarray, info: dict[str, Any], cut: np.ndarray) -> np.ndarray:
        """Only an episode that was `cut` by a time limit needs its last one."""
        final, given = started.copy(), info.get("final_obs", info.get("final_observation"))
        for index in np.flatnonzero(cut if given is None else self._ended).tolist():
            last = None if given is None else row_of(given, index)
            if last is not None:
                final[index] = self._interface.observations.pack(last)
            elif cut[index]:
                raise InputError(
                    "It truncated an episode without giving its last observation. In same-step autoreset, "
                    "put that in info['final_obs'], which has an entry for each environment."
                )
        return final

    def _read_masks(self, info: dict[str, Any], rows: np.ndarray, kept: np.ndarray | None = None) -> None:
        """Those of these rows. The others have the `kept` ones, or allow everything."""
        if not self._interface.masked:
            return
        if self._ask_masks:
            found, present = self._ask_masks(), rows
        else:
            found = info.get("action_mask")
            flagged = info.get("_action_mask", rows)  # a VecEnv that kept no reset infos gives none
            present = rows & (found is not None and len(flagged) == self.count and np.asarray(flagged))
        if kept is None and not present.any():
            self.masks = None
            return
        self.masks = np.ones((self.count, self._interface.actions.size), bool)
        if kept is not None:
            self.masks[~rows] = kept[~rows]
        for index in np.flatnonzero(present).tolist():
            try:
                self.masks[index] = self._interface.actions.checked_mask(found[index])
            except ValueError as error:
                raise EnvironmentFault(index, str(error)) from None


def _wrappers(envs: Any) -> list[Any]:
    return [envs, *_wrappers(envs.env)] if isinstance(envs, vector.VectorWrapper) else []


def _only_transforms(wrapper: Any) -> bool:
    is_gymnasiums = type(wrapper).__module__.startswith("gymnasium.")
    return is_gymnasiums and isinstance(wrapper, _TRANSFORMS) and attribute(wrapper, "obs_rms") is None
