"""Any of EnvPool's tasks, named `envpool:TaskId`: as a whole pool in C++, or as one environment."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from acktr.common import mujoco
from acktr.common.atari import lost_life
from acktr.common.infos import InfoReader, info_of
from acktr.common.observations import row_of
from acktr.common.vector import Environments, Interface, Step
from acktr.errors import InputError, missing_extra, suggestion

POOL_PREFIX = "envpool:"
_ENTRY_POINT = "envpool:make"
_NO_LIMIT = 2**31 - 1
_OURS_TO_SET = {"num_envs", "batch_size", "num_threads", "seed", "env_seed", "env_type", "max_num_players"}


def pooled_spec(task_id: str) -> EnvSpec:
    if not mujoco.envpool_installed():
        raise missing_extra(POOL_PREFIX + task_id, "envpool")
    known = mujoco.load_envpool().list_all_envs()
    if task_id not in known:
        hint = suggestion(task_id, known) or " envpool.list_all_envs() lists them."
        raise InputError(f"EnvPool has no task {task_id}.{hint}")
    return EnvSpec(POOL_PREFIX + task_id, _ENTRY_POINT)


def is_pooled(source: Any) -> bool:
    return isinstance(source, EnvSpec) and source.entry_point == _ENTRY_POINT


def logs_all(task_id: str, keys: Sequence[str]) -> bool:
    """Whether EnvPool's version of a task has these keys in its `info`."""
    own = mujoco.load_envpool().make_spec(task_id).state_array_spec
    return all(f"info:{key}" in own for key in keys)


def make_pooled(spec: EnvSpec, render_mode: str | None = None, **arguments: Any) -> Any:
    """One Gymnasium environment, or for several players one with PettingZoo's parallel interface."""
    for name in sorted(_OURS_TO_SET & arguments.keys()):
        raise InputError(f"acktr sets EnvPool's {name} itself. Leave it out of env_kwargs.")
    lone = _LonePool(spec.id.removeprefix(POOL_PREFIX), arguments, draws=bool(render_mode))
    if lone.players == 1:
        env = PooledEnv(lone)
        return gym.wrappers.HumanRendering(env) if render_mode == "human" else env
    if render_mode == "human":
        raise InputError("EnvPool's games for several players have no window. Record them with --video.")
    return PooledGame(lone)


class PoolEnvironments(Environments):
    """For one player. `mujoco.EnvPoolEnvironments` is a quicker way for Gymnasium's own robots."""

    backend = "envpool"

    def __init__(
        self, task_id: str, arguments: Mapping[str, Any], interface: Interface, seeds: Sequence[int]
    ) -> None:
        self.count, self._interface, self._infos = len(seeds), interface, InfoReader(interface.info_keys)
        self._pool = _open_pool(task_id, seeds, arguments)
        self._actions, self._lives = _action_space(self._pool), np.zeros(self.count)

    def reset(self) -> np.ndarray:
        return self.restart(np.ones(self.count, bool))

    def step(self, actions: np.ndarray) -> Step:
        raw, rewards, terminated, truncated, info = self._pool.step(actions)
        ended, lives = terminated | truncated, info.get("lives", self._lives)
        life_lost = lost_life(lives, self._lives) & ~ended
        final = observations = self._noted(np.ones(self.count, bool), raw, info)
        if ended.any():  # left alone, EnvPool would spend the next step on the reset
            observations = final.copy()
            observations[ended] = self.restart(ended)
        figures = self._infos.read_batch(info, ended)
        return Step(observations, rewards, terminated, truncated, final, life_lost, figures=figures)

    def restart(self, which: np.ndarray) -> np.ndarray:
        return self._noted(which, *self._pool.reset(np.flatnonzero(which).astype(np.int32)))

    def close(self) -> None:
        self._pool.close()

    def _noted(self, rows: np.ndarray, raw: Any, info: dict[str, Any]) -> np.ndarray:
        """The packed observations of these rows, whose lives and masks it keeps."""
        self._lives[rows] = info.get("lives", 0)
        masks = _masks(self._actions, raw, info) if self._interface.masked else None
        if masks is not None:
            self.masks = (
                np.ones((self.count, masks.shape[1]), bool) if self.masks is None else self.masks.copy()
            )
            self.masks[rows] = masks
        return self._interface.observations.pack(raw, (int(rows.sum()),))


class _LonePool:
    """A pool of one. EnvPool takes a seed only when a pool is made, so a seed makes a new one."""

    def __init__(self, task_id: str, arguments: Mapping[str, Any], draws: bool) -> None:
        self._task_id, self._arguments = task_id, {**arguments, "render_mode": "rgb_array" if draws else None}
        family = mujoco.load_envpool().registration.registry.specs[task_id][0]  # its module
        self.is_atari = family == "envpool.atari"
        if family.startswith("envpool.mujoco") and (draws or arguments.get("from_pixels")):
            mujoco.require_envpool_can_draw()
        self.pool = _open_pool(task_id, [0], self._arguments)
        self.observation_space, self.action_space = self.pool.observation_space, _action_space(self.pool)
        self.players, limit = self.pool.config["max_num_players"], self.pool.config["max_episode_steps"]
        self.time_limit = None if limit >= _NO_LIMIT else limit

    def reset(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.pool.close()
            self.pool = _open_pool(self._task_id, [seed % 2**31], self._arguments)
        return self.pool.reset()

    def info(self, raw: Any, batch: dict[str, Any]) -> dict[str, Any]:
        masks = _masks(self.action_space, raw, batch)
        return info_of(0, batch, batch) | ({} if masks is None else {"action_mask": masks[0]})


class PooledEnv(gym.Env[Any, Any]):
    def __init__(self, lone: _LonePool) -> None:
        self._lone, self.is_atari, self._max_episode_steps = lone, lone.is_atari, lone.time_limit
        self.observation_space, self.action_space = lone.observation_space, lone.action_space
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
        self.render_mode = lone.pool.render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        raw, batch = self._lone.reset(seed)
        self._lives = batch.get("lives", [0])[0]
        return row_of(raw, 0), self._lone.info(raw, batch)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        raw, [reward], [terminated], [truncated], batch = self._lone.pool.step(np.array([action]))
        info, before, self._lives = self._lone.info(raw, batch), self._lives, batch.get("lives", [0])[0]
        if lost_life(self._lives, before) and not (terminated or truncated):
            info["life_lost"] = True
        return row_of(raw, 0), float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self._lone.pool.render()[0]

    def close(self) -> None:
        self._lone.pool.close()


class PooledGame:
    """Where the players take turns, those who wait are allowed just one action, which is not passed on."""

    def __init__(self, lone: _LonePool) -> None:
        self._lone, self._max_episode_steps, self.unwrapped = lone, lone.time_limit, self
        self.possible_agents = [f"player_{seat}" for seat in range(lone.players)]
        self.metadata, self.render_mode = {"render_fps": 2}, lone.pool.render_mode

    def observation_space(self, agent: str) -> Any:
        return self._lone.observation_space

    def action_space(self, agent: str) -> Any:
        return self._lone.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.agents = list(self.possible_agents)
        return self._by_player(*self._lone.reset(seed))

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        movers = self.agents if self._turn is None else [self.agents[self._turn]]
        raw, rewards, *flags, batch = self._lone.pool.step(np.array([actions[agent] for agent in movers]))
        seen, infos = self._by_player(raw, batch)
        terminated, truncated = (dict.fromkeys(self.agents, bool(flag[0])) for flag in flags)
        paid = dict(zip(self.agents, rewards.tolist(), strict=True))
        self.agents = [] if np.any(flags) else self.agents
        return seen, paid, terminated, truncated, infos

    def render(self) -> Any:
        return self._lone.pool.render()[0]

    def close(self) -> None:
        self._lone.pool.close()

    def _by_player(self, raw: Any, batch: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        info = self._lone.info(raw, batch)
        self._turn = info.get("current_player")
        infos = dict.fromkeys(self.agents, info)
        for seat, agent in enumerate(self.agents):
            if self._turn not in (None, seat):
                infos[agent] = info | {"action_mask": np.arange(len(info["action_mask"])) == 0}
        return {agent: row_of(raw, seat) for seat, agent in enumerate(self.agents)}, infos


def _open_pool(task_id: str, seeds: Sequence[int], arguments: Mapping[str, Any]) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")  # of its spaces' bounds
        pool = mujoco.open_pool(task_id, seeds, arguments)
        _ = pool.observation_space, pool.action_space  # they are built at their first use
    return pool


def _action_space(pool: Any) -> Any:
    """EnvPool has no MultiDiscrete, and declares several choices as a Box of whole numbers."""
    space = pool.action_space
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer):
        return spaces.MultiDiscrete(space.high - space.low + 1, start=space.low)
    return space


def _masks(space: Any, raw: Any, info: Mapping[str, Any]) -> np.ndarray | None:
    """[rows, logits]. Some tasks mask combinations of choices, which no mask on each choice can express."""
    found = info.get("legal_action_mask", raw.get("action_mask") if isinstance(raw, dict) else None)
    if found is None or isinstance(space, spaces.Box):
        return None
    classes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    fits_each = isinstance(space, spaces.Discrete) or found.shape[1:] == (len(classes), classes[0])
    if not fits_each or found[0].size != classes.sum():
        return None
    masks = found.astype(bool).reshape(len(found), len(classes), -1)
    return (masks | ~masks.any(axis=2, keepdims=True)).reshape(len(found), -1)  # an empty one allows all
