"""A user's own robot, whose model is found relative to the working directory."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv


class Slider(MujocoEnv):
    """Pays for being near `goal`."""

    metadata = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, goal=0.0, **options):
        self.goal = goal
        space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        view = {"width": 64, "height": 48, "default_camera_config": {"distance": 3.0}}
        super().__init__("./slider.xml", 2, space, **view, **options)

    def reset_model(self):
        self.set_state(self.np_random.uniform(-0.1, 0.1, 1), np.zeros(1))
        return self.data.qpos.copy()

    def step(self, action):
        time.sleep(float(os.environ.get("SLIDER_SECONDS", 0)))
        self.do_simulation(action, self.frame_skip)
        return self.data.qpos.copy(), -abs(self.data.qpos[0] - self.goal), False, False, {}


gym.register("Slider-v0", "my_robot:Slider", max_episode_steps=20)
