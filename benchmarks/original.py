"""Runs the paper's authors' own trainer for MuJoCo on today's tasks, to tell their part in a miss from ours.

python benchmarks/original.py Hopper-v4 --seeds 1 2 3

It is installed under --out on first use, and needs python3.7, or its path in PYTHON37.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
from contest import CONTESTANTS, interpreter

STEPS, EPISODES = 1_000_000, 100


def returns(env: str, seed: int, out: Path) -> list[float]:
    command = [str(interpreter("authors", out)), "authors.py", env, str(seed), str(STEPS)]
    lines = subprocess.check_output(command, cwd=CONTESTANTS, text=True).splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("episode")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("env")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        means = (
            np.convolve(returns(arguments.env, seed, arguments.out), np.ones(EPISODES), "valid") / EPISODES
        )
        print(f"Seed {seed}, {EPISODES} episodes: the last {means[-1]:,.0f}, the best {means.max():,.0f}")


if __name__ == "__main__":
    main()
