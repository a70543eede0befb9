"""Tasks with continuous actions and known values."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Ladder(gym.Env):
    """Observes its step count t, and pays `offset` + `scale` · (t + 1). It ends after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, length=4, truncate=False, scale=1.0, offset=0.0):
        self.length, self.truncate, self.scale, self.offset = length, truncate, scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32([0]), {}

    def step(self, action):
        self.age += 1
        ended, reward = self.age == self.length, self.offset + self.scale * self.age
        return np.float32([self.age]), reward, ended and not self.truncate, ended and self.truncate, {}


class Seesaw(gym.Env):
    """Two states take turns for ever, and the second pays 1. A time limit cuts it after five steps."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset = scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {}

    def step(self, action):
        reward = self.offset + self.scale * (self.age % 2)
        self.age += 1
        return self.age % 2, reward, False, self.age == 5, {}


class Aim(gym.Env):
    """One step, which pays −(a − 5 − side · distance)². The distance comes on a large offset."""

    observation_space = spaces.Dict(side=spaces.Discrete(2), distance=spaces.Box(0, np.inf, (1,), np.float64))
    action_space = spaces.Box(3, 7, (1, 1))
    OFFSET = 1e9

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.distance = int(self.np_random.integers(2)), self.np_random.random()
        return self.observation(self.side, self.distance), {}

    def step(self, action):
        assert action in self.action_space
        miss = action.item() - 5 - (2 * self.side - 1) * self.distance
        return self.observation(self.side, self.distance), -(miss**2), True, False, {}

    @classmethod
    def observation(cls, side, distance):
        return {"side": side, "distance": np.float64([cls.OFFSET + distance])}
