"""The returns of examples/torch_sb3.py, and of Stable-Baselines3's A2C and PPO with their default settings.

python benchmarks/torch_scores.py acktr a2c ppo ppo-1
"""

import argparse
import runpy
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

ACKTR = runpy.run_path(str(Path(__file__).parents[1] / "examples/torch_sb3.py"))["ACKTR"]
TRAINERS: dict[str, tuple[Any, int, dict[str, Any]]] = {  # the class, its environments and its settings
    "acktr": (ACKTR, 16, {}),
    "a2c": (A2C, 16, {}),
    "ppo": (PPO, 16, {"n_steps": 128}),  # its default batch of 2,048 steps
    "ppo-1": (PPO, 1, {}),
}


def score(name: str, env_id: str, steps: int, seed: int) -> float:
    """The mean return of the final policy's likeliest actions."""
    trainer, count, settings = TRAINERS[name]
    envs = VecNormalize(make_vec_env(env_id, count, seed=1000 * seed))
    model = trainer("MlpPolicy", envs, seed=1000 * seed, **settings).learn(steps)
    envs.training = False
    return float(evaluate_policy(model, envs, n_eval_episodes=16)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=TRAINERS)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # these networks are too small to share out
    for name in arguments.names:
        started = time.process_time()
        scores = [score(name, arguments.env, arguments.steps, seed) for seed in arguments.seeds]
        seconds = (time.process_time() - started) / len(scores)
        by_seed = "; ".join(f"{each:.0f}" for each in scores)
        print(
            f"{name}: {statistics.mean(scores):.0f} ({by_seed}), {seconds:.0f} CPU seconds each", flush=True
        )


if __name__ == "__main__":
    main()
