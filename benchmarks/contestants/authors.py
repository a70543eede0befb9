"""The authors' trainer for MuJoCo, as stable-baselines 2.7.0 carries it: authors.py ENV SEED STEPS"""

import sys
import types
from typing import Any
from unittest import mock

import gymnasium
import tensorflow as tf
from tensorflow.python.ops import array_ops

name, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


class OldInterface:
    """It prints the steps so far and the return at the end of each episode."""

    def __init__(self) -> None:
        env: Any = gymnasium.make(name, disable_env_checker=True)
        env.reset(seed=seed)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.spec = types.SimpleNamespace(timestep_limit=env.spec.max_episode_steps)
        self._env, self._steps, self._return = env, 0, 0.0

    def reset(self) -> Any:
        self._return = 0.0
        return self._env.reset()[0]

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = self._env.step(action)
        self._steps, self._return = self._steps + 1, self._return + reward
        if terminated or truncated:
            print("episode", self._steps, self._return, flush=True)
        return observation, reward, terminated or truncated, {}


def main() -> None:
    sys.modules["mpi4py"] = mock.MagicMock()  # the package imports it for its other algorithms
    array_ops._constant_if_small = lambda *_: None  # a shortcut that fails under Gymnasium's NumPy
    from stable_baselines import logger
    from stable_baselines.acktr.acktr_cont import learn
    from stable_baselines.acktr.policies import GaussianMlpPolicy
    from stable_baselines.acktr.value_functions import NeuralNetValueFunction
    from stable_baselines.common import set_global_seeds

    set_global_seeds(seed)
    logger.set_level(logger.DISABLED)
    env = OldInterface()
    sizes = env.observation_space.shape[0], env.action_space.shape[0]
    with tf.Session():
        with tf.variable_scope("vf"):
            critic = NeuralNetValueFunction(*sizes, verbose=0)
        with tf.variable_scope("pi"):
            actor = GaussianMlpPolicy(*sizes)
        learn(env, actor, critic, gamma=0.99, lam=0.97, timesteps_per_batch=2500, num_timesteps=steps)


if __name__ == "__main__":
    main()
