"""Environments that report figures in their info, or have something to steer."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_envs import Counter


class Reporting(Counter):
    """Pays its `level` at each step. Only every other episode is a success, and only that says so."""

    def __init__(self, level=1.0, length=3):
        super().__init__(length)
        self.level, self.episodes = level, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)[0], {"distance": -1.0}

    def step(self, action):
        observation, _, ended, *_ = super().step(action)
        info = {"distance": np.float32(10 * observation[0]), "time": 7, "phase": "run", "place": np.zeros(2)}
        info |= {"opening": True} if observation[0] == 1 else {}
        info |= {"is_success": np.True_} if ended and self.episodes % 2 else {}
        return observation, self.level, ended, False, info

    def raise_level(self, by):
        self.level += by
        return self.level


def wrapped():
    return gym.wrappers.TimeLimit(Reporting(), 9)


def script_wrapper():
    """A class as if the running script had defined it."""
    return type(
        "Doubled", (gym.RewardWrapper,), {"__module__": "__main__", "reward": lambda _, paid: 2 * paid}
    )


class Relay:
    """PettingZoo's parallel interface. Agent n is paid n at each step, and leaves after n steps."""

    possible_agents = (1, 2, 3)
    render_mode = None

    def __init__(self):
        self.unwrapped, self.level = self, 1

    def observation_space(self, agent):
        return spaces.Dict({"clock": spaces.Box(0, 99, (1,)), "action_mask": spaces.MultiBinary(3)})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.seen(), {agent: {} for agent in self.agents}

    def seen(self):
        return {n: {"clock": [10 * n + self.steps], "action_mask": np.arange(1, 4) == n} for n in self.agents}

    def step(self, actions):
        assert actions == {n: n - 1 for n in self.agents}  # the only legal ones, and none for those who left
        self.steps += 1
        seen, playing = self.seen(), self.agents
        self.agents = [n for n in playing if n > self.steps]
        terminated, truncated = (
            {n: n == self.steps and n in kind for n in playing} for kind in ((1, 2), (3,))
        )
        paid, infos = {n: self.level * n for n in playing}, {n: {"number": n} for n in playing}
        return seen, paid, terminated, truncated, infos

    def render(self):
        return np.full((16, 16, 3), 50 * self.steps, np.uint8)

    def close(self):
        pass


class Bandit(gym.Env):
    """Episodes of `length` steps, in which `pay(action, rng)` gives each reward."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, pay, action_space=None, length=1, info=None):
        self.pay, self.length, self.info = pay, length, info or {}
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32(self.np_random.uniform(-1, 1, 1)), {}

    def step(self, action):
        self.age += 1
        observation = np.float32(self.np_random.uniform(-1, 1, 1))
        return observation, float(self.pay(action, self.np_random)), self.age == self.length, False, self.info


def second_pays(**options):
    return Bandit(lambda action, _: action, **options)
