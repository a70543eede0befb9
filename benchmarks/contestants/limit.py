"""Our vector environment under random actions, with no agent: limit.py ENV COUNT BACKEND"""

import contextlib
import itertools
import sys

import numpy as np
from turns import Turns

from acktr.common.task import Task

task, count, rng, turns = Task(sys.argv[1]), int(sys.argv[2]), np.random.default_rng(0), Turns()
classes = task.actions.classes
draws = (
    rng.integers(classes, size=(count, len(classes)))
    if classes
    else rng.uniform(-1, 1, (count, task.actions.size))
    for _ in range(1000)
)
actions = [task.actions.decode(draw) for draw in draws]
with contextlib.closing(task.open(sys.argv[3], count, np.random.SeedSequence(0))) as environments:
    environments.reset()
    for done, action in enumerate(itertools.cycle(actions), start=1):
        environments.step(action)
        turns.after_update(done * count, np.nan)
