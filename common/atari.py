"""Atari games with the standard preprocessing, in ale-py's C++ vector environment or in Gymnasium.

An observation is the last four frames, each the maximum of two screens, grey and 84×84, with four emulator
frames to a step unless the id says otherwise. A game starts with up to 30 no-ops and FIRE. Rewards are raw
and episodes are whole games.
"""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from acktr.common.cores import simulator_threads
from acktr.common.vector import Environments, Step

FRAME_STACK = 4
_FRAME_SKIP = 4
_NOOPS = 30
_FIRE = 1  # its index, in the games that have it
_EMULATOR_OPTIONS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def is_atari(spec: EnvSpec, arguments: Mapping[str, Any]) -> bool:
    """Whether it is a game, seen through its screen."""
    is_game = spec.entry_point == "ale_py.env:AtariEnv"
    return is_game and {**spec.kwargs, **arguments}.get("obs_type") != "ram"


def is_stock_game(spec: EnvSpec) -> bool:
    """Whether the vector environment can honour everything that the spec asks for."""
    known = set(spec.kwargs) <= {*_EMULATOR_OPTIONS, "frameskip"} and isinstance(_frame_skip(spec), int)
    return is_atari(spec, {}) and known and not (spec.additional_wrappers or spec.max_episode_steps)


def has_noop(game: gym.Env[Any, Any]) -> bool:
    """A few board games have none, and a joystick's continuous actions have no names."""
    is_discrete = isinstance(game.action_space, gym.spaces.Discrete)
    return is_discrete and game.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"


def _frame_skip(spec: EnvSpec) -> Any:
    """A number, or a range to draw from. The NoFrameskip ids have 1, as they expect a wrapper to skip."""
    own = spec.kwargs.get("frameskip", _FRAME_SKIP)
    return _FRAME_SKIP if own == 1 else own


def lost_life(lives: Any, before: Any) -> Any:
    """Some games linger at zero lives before they end; that is left to the game's own end."""
    return (lives < before) & (lives > 0)


def _padded(observations: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Repeats a game's first frame. ale-py puts black ones before it, which are outliers once centred."""
    observations[starts] = observations[starts, -1:]
    return observations


def _silence_emulator() -> None:
    from ale_py import ALEInterface, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)


class AleEnvironments(Environments):
    backend, can_restart = "ale", False

    def __init__(self, spec: EnvSpec, seeds: Sequence[int]) -> None:
        from ale_py.vector_env import AtariVectorEnv

        _silence_emulator()
        self._seeds, self.count = np.array(seeds), len(seeds)
        options = {key: value for key, value in spec.kwargs.items() if key in _EMULATOR_OPTIONS}
        # episodic_life stays off, as ale-py would restart the whole game at the first lost life.
        with simulator_threads(self.count) as threads:
            self._games = AtariVectorEnv(
                num_envs=self.count,
                num_threads=threads,
                autoreset_mode="SameStep",
                reward_clipping=False,
                frameskip=_frame_skip(spec),
                **options,
            )
        self._has_fire = self._games.ale.get_action_set()[_FIRE].name == "FIRE"
        self._life_lost = np.zeros(self.count, bool)

    def reset(self) -> np.ndarray:
        observations, info = self._games.reset(seed=self._seeds)
        self._lives = info["lives"]
        return _padded(observations, np.ones(self.count, bool))

    def step(self, actions: np.ndarray) -> Step:
        actions = np.where(self._life_lost & self._has_fire, _FIRE, actions)  # else Breakout waits for ever
        observations, rewards, terminated, truncated, info = self._games.step(actions)
        self._life_lost = lost_life(info["lives"], self._lives) & ~(terminated | truncated)
        self._lives = info["lives"]
        final = info.get("final_obs", observations)
        observations = _padded(observations, terminated | truncated)
        return Step(observations, rewards, terminated, truncated, final, self._life_lost)

    def close(self) -> None:
        self._games.close()


class _PressFire(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE at the start and in place of the action after a lost life, which it reports in `info`."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._has_fire = has_noop(env) and env.get_wrapper_attr("get_action_meanings")()[_FIRE] == "FIRE"

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if self._has_fire:
            observation, *_, info = self.env.step(_FIRE)
        self._lives, self._life_lost = info["lives"], False
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        action = _FIRE if self._life_lost and self._has_fire else action
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._life_lost = bool(lost_life(info["lives"], self._lives)) and not (terminated or truncated)
        self._lives = info["lives"]
        return observation, reward, terminated, truncated, {**info, "life_lost": self._life_lost}


def make_game(spec: EnvSpec, frame_stack: int, **options: Any) -> gym.Env[Any, Any]:
    """One game in Gymnasium, as the vector environment presents it."""
    _silence_emulator()
    skip = options.pop("frameskip", _frame_skip(spec))
    # The emulator draws a random skip itself, and then shows only the last screen.
    own, wrappers = (1, skip) if isinstance(skip, int) else (tuple(skip), 1)
    game = gym.make(spec, frameskip=own, **options)
    game = gym.wrappers.AtariPreprocessing(game, _NOOPS if has_noop(game) else 0, wrappers)
    return gym.wrappers.FrameStackObservation(_PressFire(game), frame_stack)
