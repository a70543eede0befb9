"""The tasks of the stored runs in data/formats. They must stay as they are."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Crane(gym.Env):
    """Actions that lack bounds, and a constant feature."""

    observation_space = spaces.Dict(place=spaces.Box(-np.inf, np.inf, (2,)), load=spaces.Box(0, 9, (1,)))
    action_space = spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, np.inf]))

    def __init__(self, load):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32(self.np_random.normal(size=2))
        return {"place": self.place, "load": np.float32([self.load])}, {}

    def step(self, action):
        reward = -float(np.abs(action - self.load - self.place).sum())
        return {"place": self.place, "load": np.float32([self.load])}, reward, True, False, {}


class Screen(gym.Env):
    """Pays for an action that matches the brightness."""

    observation_space = spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = np.full((16, 16), self.np_random.integers(256), np.uint8)
        return self.frame, {}

    def step(self, action):
        return self.frame, -abs(float(action[0]) - self.frame[0, 0] / 255), True, False, {}
