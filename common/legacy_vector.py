"""Vector environments of other libraries, behind Gymnasium's interface.

They are the `VecEnv`s of baselines and Stable-Baselines, the vector environments of `gym`, and SuperSuit's.
All of them start a new episode in the step that ends one.
"""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from acktr.common.infos import info_of
from acktr.common.legacy import gymnasium_space
from acktr.common.steering import Request
from acktr.errors import InputError, RunWarning

Infos = list[dict[str, Any]]
EACH_INFO = "each_info"  # the key under which the adapter passes on each environment's own info


def is_foreign(env: Any) -> bool:
    if isinstance(env, type) or not hasattr(env, "num_envs"):
        return False
    if isinstance(env, VectorEnv):
        return not hasattr(env, "single_action_space")
    is_gyms = "gym" in sys.modules and isinstance(env, sys.modules["gym"].vector.VectorEnv)
    return is_gyms or (hasattr(env, "step_async") and not hasattr(env, "single_action_space"))


class VecEnvAdapter(VectorEnv[Any, Any, Any]):
    """A time limit is told from a termination only where `info` has the true last observation."""

    def __init__(self, env: Any) -> None:
        # SuperSuit's shim for Stable-Baselines3 loses the seed, and which episodes were only truncated.
        self.adapted = env.venv if isinstance(vars(env).get("venv"), VectorEnv) else env
        self.num_envs, self.metadata = env.num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        prefix = "single_" if hasattr(env, "single_action_space") else ""
        self.single_observation_space = gymnasium_space(getattr(env, f"{prefix}observation_space"))
        self.single_action_space = gymnasium_space(getattr(env, f"{prefix}action_space"))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        # A wrapper around the whole would not see one environment's reset.
        self.can_restart = (
            hasattr(env, "reset_infos") and hasattr(env, "env_method") and "venv" not in vars(env)
        )
        if ask := self._mask_source():
            self.action_masks = ask

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            return self._restart(np.flatnonzero(options["reset_mask"]).tolist())
        env = self.adapted
        takes_seed = not hasattr(env, "venv") and _takes_seed(env)
        if not takes_seed:
            self._seed(seed)
        result = env.reset(seed=seed) if takes_seed else env.reset()
        has_infos = isinstance(result, tuple) and len(result) == 2 and takes_seed and _is_infos(result[1])
        self._latest, infos = result if has_infos else (result, getattr(env, "reset_infos", []))
        return self._latest, _masks_in(self._listed(infos))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._latest, rewards, *flags, infos = self.adapted.step(actions)
        infos, done = self._listed(infos), np.any(flags, axis=0)
        final, truncated = np.full(self.num_envs, None), np.zeros(self.num_envs, bool)
        for index in np.flatnonzero(done):
            info = infos[index]
            final[index] = info.get("terminal_observation", info.get("final_observation"))
            at_limit = not flags[0][index] if len(flags) == 2 else info.get("TimeLimit.truncated")
            truncated[index] = final[index] is not None and bool(at_limit)
        # A VecEnv's info has the mask of an ended episode's last observation, not of the new one's first.
        starts = getattr(self.adapted, "reset_infos", None) or (
            infos if len(flags) == 2 else [{}] * len(infos)
        )
        merged = _masks_in([s if ended else i for i, s, ended in zip(infos, starts, done, strict=True)])
        episodes = {index: info["episode"] for index, info in enumerate(infos) if info.get("episode")}
        merged |= {
            "final_obs": final,
            EACH_INFO: [info.get("final_info") or info for info in infos],
            "monitored": {i: (float(e["r"]), int(e["l"])) for i, e in episodes.items()},
        }
        return self._latest, rewards, done & ~truncated, truncated, merged

    def attribute(self, name: str) -> Any:
        """That of the whole or of any of its wrappers, or else that of its first environment."""
        layer = env = self.adapted
        while layer is not None:
            if name in dir(layer):
                return getattr(layer, name)
            layer = vars(layer).get("venv", vars(layer).get("env"))
        # To ask a worker for what it lacks would end it.
        return env.get_attr(name)[0] if _has(env, name) else None

    def reach(self, request: Request) -> list[Any]:
        env, name = self.adapted, request.name
        if own := getattr(env, "envs", ()):
            return request.put_to(own)
        if not hasattr(env, "env_method"):
            raise InputError("This vector environment gives no access to its environments. Pass a factory.")
        if hasattr(env, "has_attr") and not _has(env, name):  # to ask for it would end a worker
            raise request.refusal()
        if request.kind == "set":  # its own set_attr would stop at the outermost wrapper
            return env.env_method("set_wrapper_attr", name, *request.arguments)
        if request.kind == "get":
            return env.get_attr(name)
        return env.env_method(name, *request.arguments, **request.keywords)

    def _mask_source(self) -> Callable[[], Any] | None:
        env = self.adapted
        if hasattr(env, "action_masks"):
            return env.action_masks
        if _has(env, "action_masks"):
            return lambda: env.env_method("action_masks")
        own = getattr(env, "envs", ())
        return (lambda: [e.action_masks() for e in own]) if own and hasattr(own[0], "action_masks") else None

    def _seed(self, seed: int | None) -> None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            self.adapted.seed(seed)
            return
        for offset, env in enumerate(own := getattr(self.adapted, "envs", ())):
            if seed is not None and hasattr(env, "seed"):
                env.seed(seed + offset)
        if not own and hasattr(self.adapted, "seed"):
            message = "This vector environment's seed method fails, so the run's seed does not reach it."
            warnings.warn(message, RunWarning, stacklevel=1)

    def _restart(self, indices: list[int]) -> tuple[Any, dict[str, Any]]:
        rows = list(iterate(self.observation_space, self._latest))
        infos: Infos = [{}] * self.num_envs
        for index, started in zip(indices, self.adapted.env_method("reset", indices=indices), strict=True):
            rows[index], infos[index] = started
        space = self.single_observation_space
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, rows, batch), _masks_in(infos)

    def _listed(self, infos: Any) -> Infos:
        """One dict for each environment. Later versions of `gym` give one dict of arrays."""
        if not isinstance(infos, dict):
            return list(infos)
        return [info_of(index, infos, infos) for index in range(self.num_envs)]


def _has(env: Any, name: str) -> bool:
    """Whether its single environments say that they have the attribute. Not every VecEnv can be asked."""
    with contextlib.suppress(AttributeError):
        return env.has_attr(name)
    return False


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters
    return "seed" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _is_infos(candidate: Any) -> bool:
    return isinstance(candidate, dict | list)


def _masks_in(infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    masks = [info.get("action_mask") for info in infos]
    return {"action_mask": masks, "_action_mask": [mask is not None for mask in masks]}
