"""CartPole with its velocities hidden, which takes a policy with memory.

python examples/memory.py, or: acktr train examples.memory:make_env --recurrent lstm --steps 5e5
"""

from typing import Any

import gymnasium as gym
import numpy as np

from acktr import ACKTR


def make_env(render_mode: str | None = None) -> gym.Env[Any, Any]:
    env = gym.make("CartPole-v1", render_mode=render_mode)
    positions = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], positions)


if __name__ == "__main__":
    agent = ACKTR(make_env, recurrent="lstm").learn(500_000, verbose=True)
    print("Returns:", agent.evaluate())
