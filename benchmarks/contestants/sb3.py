"""Stable-Baselines3, sb3-contrib and SBX: sb3.py ALGORITHM ENV SEED STEPS

MuJoCo gets the libraries' defaults, with normalised observations and rewards and batches of 2,048 steps for
PPO and TRPO, whose KL bounds are RL Baselines3 Zoo's. Atari gets the settings of the PPO and A2C papers.
`sbx-quick` has minibatches of 512 in place of 64, which gives more steps per second.
"""

import pkgutil
import sys
from typing import Any

import ale_py
import gymnasium
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize
from turns import Turns

PPO, A2C, TRPO, SBX_PPO = "stable_baselines3:PPO", "stable_baselines3:A2C", "sb3_contrib:TRPO", "sbx:PPO"
MUJOCO: dict[str, tuple[str, int, dict[str, Any]]] = {  # the class, its environments and its settings
    "ppo-1": (PPO, 1, {}),
    "ppo-16": (PPO, 16, {"n_steps": 128}),
    "trpo": (TRPO, 16, {"n_steps": 128, "target_kl": 0.04 if "Cheetah" in sys.argv[2] else 0.01}),
    "a2c": (A2C, 16, {}),
    "sbx": (SBX_PPO, 16, {"n_steps": 128}),
    "sbx-quick": (SBX_PPO, 16, {"n_steps": 128, "batch_size": 512}),
}
ATARI: dict[str, tuple[str, int, dict[str, Any]]] = {
    "ppo": (PPO, 8, {"n_steps": 128, "n_epochs": 3, "batch_size": 256, "clip_range": 0.1, "ent_coef": 0.01}),
    "a2c": (A2C, 16, {"ent_coef": 0.01, "vf_coef": 0.25}),
}
algorithm, name, seed, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
turns = Turns()


class TakeTurns(BaseCallback):
    def _on_step(self) -> bool:
        turns.record(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
        return True

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps:
            turns.after_update(self.model.num_timesteps)


if is_atari := "NoFrameskip" in name:
    gymnasium.register_envs(ale_py)
    trainer, count, settings = ATARI[algorithm]
    environments: VecEnv = VecFrameStack(make_atari_env(name, count, seed), 4)
else:
    torch.set_num_threads(1)  # these networks are too small to share out
    trainer, count, settings = MUJOCO[algorithm]
    environments = VecNormalize(make_vec_env(name, count, 1000 * seed))
policy = "CnnPolicy" if is_atari else "MlpPolicy"
model = pkgutil.resolve_name(trainer)(policy, environments, seed=seed, **settings)  # imports only its library
model.learn(steps, callback=TakeTurns())
