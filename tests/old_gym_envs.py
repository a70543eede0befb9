"""Environments written for `gym`, with each form of `reset` and `step`. The cue is the best action."""

import gym
import numpy as np


class OldForm(gym.Env):
    observation_space = gym.spaces.Dict({"cue": gym.spaces.Discrete(3)})
    action_space = gym.spaces.Discrete(3)

    def seed(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.cue = self.rng.integers(3)
        return {"cue": self.cue}

    def step(self, action):
        reward = float(action == self.cue)
        return OldForm.reset(self), reward, False, {}


class NewForm(OldForm):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        return super().reset(), {}

    def step(self, action):
        observation, reward, done, info = super().step(action)
        return observation, reward, done, False, info


gym.register("OldForm-v0", "old_gym_envs:OldForm", max_episode_steps=4)
gym.register("NewForm-v0", NewForm, max_episode_steps=4)
gym.register("Lake-v0", "gym.envs.toy_text:FrozenLakeEnv", kwargs={"map_name": "8x8"})
