"""A task of the user's own, which therefore steps in Gymnasium."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv


class Courier(MujocoEnv):
    """Gymnasium's four-legged model, paid for nearing a goal."""

    def __init__(self) -> None:
        super().__init__("ant.xml", 5, gym.spaces.Box(-np.inf, np.inf, (29,), np.float64))

    def reset_model(self) -> np.ndarray:
        self._goal = self.np_random.uniform(-20, 20, 2)
        self.set_state(self.init_qpos + self.np_random.uniform(-0.1, 0.1, self.model.nq), self.init_qvel)
        return self._observation()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        before = np.linalg.norm(self._goal - self.data.qpos[:2])
        self.do_simulation(action, self.frame_skip)
        gained = before - np.linalg.norm(self._goal - self.data.qpos[:2])
        return self._observation(), gained / self.dt, not 0.2 < self.data.qpos[2] < 1, False, {}

    def _observation(self) -> np.ndarray:
        return np.concatenate([self._goal - self.data.qpos[:2], self.data.qpos[2:], self.data.qvel])


gym.register("Courier-v0", "robot:Courier", max_episode_steps=1000)
