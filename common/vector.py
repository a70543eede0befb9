"""The one interface behind which all back ends step their environments."""

import abc
import os
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """One step of all environments. Arrays have one row per environment."""

    observations: np.ndarray  # what to act on next: after an episode's end, the start of a new one
    rewards: np.ndarray  # raw
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: np.ndarray  # the true last observation, in the rows where an episode ended
    life_lost: np.ndarray | bool = False  # Atari: a life ended, and the game goes on
    idle: np.ndarray | bool = False  # this step only reset the environment, and is no transition


class Environments(abc.ABC):
    backend: str
    count: int
    idles = False  # whether steps can be idle

    @abc.abstractmethod
    def reset(self) -> np.ndarray:
        """Starts the first episodes. Call it once."""

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> Step: ...

    @abc.abstractmethod
    def close(self) -> None: ...


def environment_seeds(seed: np.random.SeedSequence, count: int) -> list[int]:
    """Unrelated seeds below 2³¹. The libraries' own `seed + i` makes neighbouring seeds share streams."""
    return [int(word) >> 1 for word in seed.generate_state(count)]


def usable_cores() -> int:
    """The cores that this process may run on, which a scheduler may have narrowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
