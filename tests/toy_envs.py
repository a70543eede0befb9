"""Environments with known answers. Importing this module registers some of them."""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes its step count, pays 3 per step, and ends after `length` steps, by either flag."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncate=False, reuses=False):
        self.length, self.truncate, self.reuses = length, truncate, reuses
        self.state = np.float32([0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0
        return self.state.copy(), {}

    def step(self, action):
        self.state += 1
        ended = self.state.item() == self.length
        return (
            self.state if self.reuses else self.state.copy(),
            3.0,
            ended and not self.truncate,
            ended and self.truncate,
            {},
        )


class Echo(gym.Env):
    """One step. The best action is 5 + the observed sign, in a range that is far from ±1."""

    observation_space = spaces.Box(90, 110, (1,))
    action_space = spaces.Box(3, 7, (1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([100 + self.sign]), {}

    def step(self, action):
        assert action in self.action_space
        return np.float32([100]), -abs(action.item() - 5 - self.sign), True, False, {}


class Sides(gym.Env):
    """One step. Action 1 or 2 pays if it names the bright half of the image."""

    observation_space = spaces.Box(0, 255, (38, 41, 1), np.uint8)
    action_space = spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.image = self.np_random.integers(60, size=(38, 41, 1), dtype=np.uint8)
        self.image[:, 20 * self.side : 20 * self.side + 20] += 150
        return self.image, {}

    def step(self, action):
        return self.image, float(action - 1 == self.side), True, False, {}


class Unsupported(Counter):
    action_space = spaces.Text(3)


class ReportsTensorflow(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float("tensorflow" in sys.modules), *rest


class Broken(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


for env in (Counter, Echo, Unsupported, Broken):
    gym.register(f"{env.__name__}-v0", env)
