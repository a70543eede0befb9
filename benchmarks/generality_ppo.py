"""Stable-Baselines3's PPO on the `generality` suite, with its default settings and the same budgets.

python benchmarks/generality_ppo.py --first-seed 201 --seeds 5 --out results/generality

It writes results as `acktr bench` does, so that the report in that folder shows both trainers.
"""

import argparse
import importlib.metadata
import math
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import supersuit
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from acktr.bench.plan import Run
from acktr.bench.results import (
    EVALUATION_EPISODES,
    RANDOM_EPISODES,
    Result,
    curve_steps,
    result_path,
    rounded,
)
from acktr.bench.suites import SUITES
from acktr.common import registry

SUITE, NAME = SUITES["generality"], "sb3-ppo"
_FUSED_ADAM = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}  # PPO's own Adam, computed faster


def make(task: str, seed: int) -> Any:
    """One environment, or one game with a shared policy. Flat observations are not taken for images."""
    source = registry.find(task)
    env = source() if callable(source) else gym.make(source)
    if hasattr(env, "possible_agents"):
        agents = supersuit.pettingzoo_env_to_vec_env_v1(env)
        envs = supersuit.concat_vec_envs_v1(agents, 1, base_class="stable_baselines3")
        envs.venv.reset(seed=seed)  # SuperSuit's adapter has no working `seed`
        envs.seed = lambda seed: None
    else:
        envs = DummyVecEnv([lambda: gym.wrappers.FlattenObservation(env)])
        envs.seed(seed)
    return VecMonitor(envs)


class Curve(BaseCallback):
    """The mean return of the last 100 episodes, at each hundredth of the budget."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.points: list[float | None] = []
        self._due = [*curve_steps(budget), math.inf]

    def returns(self) -> list[float]:
        return rounded([episode["r"] for episode in self.model.ep_info_buffer])

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._due[len(self.points)]:
            self.points.append(rounded([float(np.mean(returns))])[0] if (returns := self.returns()) else None)
        return True


class Uniform:
    """A random policy, as `evaluate_policy` takes it."""

    def __init__(self, space: Any) -> None:
        self._space = space
        space.seed(0)

    def predict(self, observations: np.ndarray, **_: Any) -> tuple[np.ndarray, None]:
        return np.array([self._space.sample() for _ in observations]), None


def carry_out(run: Run) -> Result:
    model = PPO("MlpPolicy", make(run.task, run.seed), policy_kwargs=_FUSED_ADAM, seed=run.seed)
    curve = Curve(run.steps)
    started = time.perf_counter()
    model.learn(run.steps, curve)
    seconds = time.perf_counter() - started

    def returns(policy: Any, episodes: int) -> list[float]:
        envs = make(run.task, 10_000 + run.seed)
        return evaluate_policy(policy, envs, episodes, return_episode_rewards=True)[0]

    return Result(
        run,
        curve=curve.points,
        last_returns=curve.returns(),
        evaluation=rounded(returns(model, EVALUATION_EPISODES)),
        deterministic=True,
        random_return=rounded([float(np.mean(returns(Uniform(model.action_space), RANDOM_EPISODES)))])[0],
        solved_at=getattr(registry.find(run.task), "reward_threshold", None),
        seconds=round(seconds, 1),
        cores=1,
        settings={},
        versions={name: importlib.metadata.version(name) for name in ("stable-baselines3", "torch")},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=SUITE.tasks)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as each run of a suite has one core
    torch.distributions.Distribution.set_default_validate_args(False)  # it only saves time
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        for task in arguments.tasks:
            run = Run(task, NAME, {}, SUITE.budget(task), seed)
            if not result_path(run, arguments.out).exists():
                (result := carry_out(run)).write(arguments.out)
                print(f"{run.name}: {result.evaluation_score:.3g} in {result.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
