"""Our vector environment under random actions, with no agent: limit.py ENV COUNT BACKEND"""

import contextlib
import itertools
import sys

import numpy as np
from turns import Turns

from acktr.common.task import Task


def main(env: str, count: int, backend: str) -> None:
    task, rng, turns = Task(env), np.random.default_rng(0), Turns()
    if classes := task.actions.classes:
        draws = rng.integers(classes, size=(1000, count, len(classes))).astype(float)
    else:
        draws = rng.uniform(-1, 1, (1000, count, task.actions.size))
    actions = [task.actions.decode(draw) for draw in draws]
    with contextlib.closing(task.open(backend, count, np.random.SeedSequence(0))) as environments:
        environments.reset()
        for done, action in enumerate(itertools.cycle(actions), start=1):
            environments.step(action)
            turns.after_update(done * count)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
