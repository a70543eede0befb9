"""The examples, and the program in the manual."""

import re
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


class Guess(gym.Env):
    """One step, which pays for an action whose entries are all 1."""

    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), -float(np.square(action - 1.0).sum()), True, False, {}


def test_the_single_file_acktr_learns_cartpole():
    assert example("torch_acktr")["main"](steps=20_000) > 150  # random actions score 22


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Box(-2, 2, (2,)),
        gym.spaces.Discrete(3),
        gym.spaces.MultiDiscrete([3, 4]),
        gym.spaces.MultiBinary(2),
    ],
    ids=lambda space: type(space).__name__,
)
def test_the_subclass_of_a2c_finds_the_best_action(space):
    envs = make_vec_env(lambda: Guess(space), 8, seed=0)
    model = example("torch_sb3")["ACKTR"]("MlpPolicy", envs, n_steps=16, seed=0).learn(6000)
    np.testing.assert_allclose(model.predict(envs.reset(), deterministic=True)[0], 1, atol=0.15)


def test_the_subclass_of_a2c_is_saved_with_its_curvature(tmp_path):
    trainer, envs = example("torch_sb3")["ACKTR"], make_vec_env("Pendulum-v1", 2, seed=0)
    model = trainer("MlpPolicy", envs, max_kl=0.01, seed=0).learn(256)
    model.save(tmp_path / "model")
    loaded = trainer.load(tmp_path / "model", envs)
    assert loaded.max_kl == 0.01
    for old, new in (
        (model.policy.optimizer, loaded.policy.optimizer),
        (model.critic_optimizer, loaded.critic_optimizer),
    ):
        torch.testing.assert_close(
            *(each.state_dict()["curvature"]["tensors"] for each in (old, new)), rtol=0, atol=0
        )
    assert loaded.learn(64).policy.optimizer.last_step.kl > 0


def test_the_manuals_programs_learn():
    names = {}
    for program in re.findall(r"```python\n(.*?)```", (ROOT / "docs/torch.md").read_text(), re.S):
        exec(program, names)
        assert names["loss"] < 0.2  # a guess has 0.69
