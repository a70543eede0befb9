"""The tasks of the `generality` suite that need more than an id. Each is made as its package's guide says."""

import importlib
from types import ModuleType
from typing import Any

import gymnasium as gym

from acktr.errors import missing_extra


def _package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise missing_extra("The generality suite", "generality") from None


def _minigrid(level: str) -> gym.Env[Any, Any]:
    """The agent sees the 7×7 cells before it, and not the mission's text."""
    return _package("minigrid.wrappers").ImgObsWrapper(gym.make(f"MiniGrid-{level}-v0"))


def _dm_control(task: str) -> gym.Env[Any, Any]:
    _package("shimmy.dm_control_compatibility")
    return gym.make(f"dm_control/{task}-v0", disable_env_checker=True)


def cliff_walking() -> gym.Env[Any, Any]:
    """Gymnasium sets it no time limit, so a policy that never arrives would have no score."""
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def door_key_5x5() -> gym.Env[Any, Any]:
    return _minigrid("DoorKey-5x5")


def lava_gap_s6() -> gym.Env[Any, Any]:
    return _minigrid("LavaGapS6")


def dynamic_obstacles_6x6() -> gym.Env[Any, Any]:
    return _minigrid("Dynamic-Obstacles-6x6")


def empty_random_6x6() -> gym.Env[Any, Any]:
    return _minigrid("Empty-Random-6x6")


def finger_spin() -> gym.Env[Any, Any]:
    return _dm_control("finger-spin")


def walker_stand() -> gym.Env[Any, Any]:
    return _dm_control("walker-stand")


def cheetah_run() -> gym.Env[Any, Any]:
    return _dm_control("cheetah-run")


def cartpole_swingup() -> gym.Env[Any, Any]:
    return _dm_control("cartpole-swingup")


def ball_in_cup_catch() -> gym.Env[Any, Any]:
    return _dm_control("ball_in_cup-catch")


def simple_spread() -> Any:
    return _package("mpe2.simple_spread_v4").parallel_env()


def simple_reference() -> Any:
    return _package("mpe2.simple_reference_v3").parallel_env()
