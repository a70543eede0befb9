"""Environments with known answers. Importing this module registers some of them."""

import os
import signal
import sys
import time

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


class Faulty(Counter):
    """Works for `after` steps. Then one with an odd seed fails in the given way."""

    def __init__(self, how, after=0):
        super().__init__()
        self.how, self.left = how, after

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed % 2 == 0:
            self.left = np.inf
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        if self.left >= 0:
            return observation, reward, *rest
        return {
            "raises": lambda: 1 / 0,
            "nan": lambda: (observation * np.nan, reward, *rest),
            "last nan": lambda: (observation * np.nan, reward, False, True, {}),
            "reward": lambda: (observation, np.inf, *rest),
            "rewards": lambda: (observation, [1, 2], *rest),
            "shape": lambda: (np.zeros(5), reward, *rest),
            "mask": lambda: (observation, reward, False, False, {"action_mask": [0, 0]}),
            "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "hangs": lambda: time.sleep(600),
        }[self.how]()


class OneStep(gym.Env):
    """Pays the share of the action's elements that equal `answer()`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=4)
        return self.observe(), self.info()

    def step(self, action):
        assert action in self.action_space
        return self.observe(), float(np.mean(action == self.answer())), True, False, self.info()

    def info(self):
        return {}


class Nested(OneStep):
    """Each kind of space tells one element of the answer. Two actions are illegal."""

    observation_space = spaces.Dict(
        box=spaces.Box(-9, 9, (2, 1)),
        pair=spaces.Tuple([spaces.Discrete(2, start=-1), spaces.Dict(Flags=spaces.MultiBinary((1, 2)))]),
        dials=spaces.MultiDiscrete([[2, 3]], start=[[5, 0]]),
    )
    action_space = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 7]])

    def observe(self):
        a, b, c, d = self.bits
        flags = {"Flags": np.int8([[0, c]])}
        return {"box": np.float32([[a], [3]]), "pair": (b - 1, flags), "dials": np.array([[5 + d, 2]])}

    def answer(self):
        return self.bits.reshape(2, 2) + self.action_space.start

    def action_masks(self):
        return (np.ones(2), np.ones(3)), (np.array([1, 1, 0, 0]), np.ones(2))

    def step(self, action):
        assert action[1, 0] < 2, "an illegal action"
        return super().step(action)


class Switches(OneStep):
    """Its mask, in `info`, forces the last switch, of which the observation says nothing."""

    observation_space = spaces.MultiBinary(3)
    action_space = spaces.MultiBinary((2, 2))

    def observe(self):
        return np.int8(self.bits[:3])

    def answer(self):
        return self.bits.reshape(2, 2)

    def info(self):
        return {"action_mask": np.r_[np.ones(6), np.arange(2) == self.bits[3]]}

    def step(self, action):
        assert action[1, 1] == self.bits[3], "an illegal action"
        return super().step(action)


class WholeNumbers(OneStep):
    observation_space = spaces.Box(0, 1, (2, 2))
    action_space = spaces.Box(10, 13, (2,), np.int32)

    def observe(self):
        return np.float32(self.bits.reshape(2, 2))

    def answer(self):
        return 11 + self.bits[[0, 3]]


class Camera(OneStep):
    """A small channels-first image of floats, and a number beside it."""

    observation_space = spaces.Dict(image=spaces.Box(0, 1, (2, 20, 24)), gauge=spaces.Box(0, 1e3, ()))
    action_space = spaces.MultiBinary(2)

    def observe(self):
        image = np.zeros((2, 20, 24), np.float32)
        image[self.bits[0], 4:16, 4:20] = 1
        return {"image": image, "gauge": np.float32(500 + self.bits[1])}

    def answer(self):
        return self.bits[:2]


class Recall(gym.Env):
    """Shows a bit, then two blanks, and pays for the bit at the end."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(1,)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = self.np_random.integers(2), 0
        return np.full(self.observation_space.shape, 255 * self.bit, np.uint8), {}

    def step(self, action):
        self.time += 1
        blank = np.full(self.observation_space.shape, 128, np.uint8)
        return blank, float(self.time == 3 and action == self.bit), self.time == 3, False, {}


class Scaled(Echo):
    """`Echo` with a tiny signal beside a huge, a constant and a zero observation, and tiny rewards."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def reset(self, **options):
        super().reset(**options)
        return np.array([1e-7 * self.sign, 1e20 * self.np_random.normal(), 1e9, 0]), {}

    def step(self, action):
        return np.zeros(4), 1e-9 * super().step(action)[1], True, False, {}


class Opaque(gym.vector.VectorWrapper):
    """It might have a state, so its environments are not reset one by one."""


def vector_of(factories, mode=gym.vector.AutoresetMode.NEXT_STEP):
    """A vector environment that keeps to its autoreset mode."""
    return Opaque(gym.vector.SyncVectorEnv(factories, autoreset_mode=mode))


def keras_trunk(inputs):
    import keras

    return keras.layers.Dense(16, "tanh")(keras.layers.LayerNormalization()(keras.layers.Dense(8)(inputs)))


for env in (Counter, Echo, Unsupported, Faulty):
    gym.register(f"{env.__name__}-v0", env)
gym.register("Broken-v0", Faulty, kwargs={"how": "raises"})
