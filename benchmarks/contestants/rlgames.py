"""rl_games' PPO on EnvPool, with the settings that it ships for the task: rlgames.py ENV SEED STEPS"""

import sys
import tempfile
from importlib import resources
from typing import Any

import yaml
from rl_games.common.algo_observer import AlgoObserver
from rl_games.torch_runner import Runner
from turns import Turns

CONFIGS = {
    "HalfCheetah-v4": "mujoco/halfcheetah_envpool.yaml",
    "Hopper-v4": "mujoco/hopper_envpool.yaml",
    "PongNoFrameskip-v4": "atari/ppo_pong_envpool.yaml",
}
name, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
turns = Turns()


class TakeTurns(AlgoObserver):
    def after_init(self, algo: Any) -> None:
        self._algo = algo

    def process_infos(self, infos: Any, done_indices: Any) -> None:
        turns.record(self._algo.current_rewards[done_indices].flatten().tolist())

    def after_print_stats(self, frame: int, epoch_num: int, total_time: float) -> None:
        turns.after_update(frame)


settings = yaml.safe_load((resources.files("rl_games") / "configs" / CONFIGS[name]).read_text())
config = settings["params"]["config"]
settings["params"]["seed"] = seed
config["env_config"] |= {"seed": 1000 * seed, "env_type": "gymnasium"}
config |= {"device": "cpu", "max_epochs": -1, "max_frames": steps, "print_stats": False}
config["torch_compile"] = False  # on a CPU it takes long, and gains nothing
with tempfile.TemporaryDirectory() as config["train_dir"]:
    runner = Runner(TakeTurns())
    runner.load(settings)
    runner.run({"train": True})
