"""acktr as its command runs it, writing a run folder: ours.py ENV SEED STEPS [SETTING=VALUE ...]"""

import functools
import sys
import tempfile
import time
from pathlib import Path
from typing import TextIO

from turns import Turns

from acktr import ACKTR, Metrics
from acktr.config.values import parse_value

CYCLE = 20  # new statistics after which the CNN's decompositions repeat
PAUSE = 7  # after so many none is under way, so none goes on in the background of another's turn


def main(env: str, seed: str, steps: str, *assignments: str) -> None:
    settings = {key: parse_value(value) for key, value in (text.split("=") for text in assignments)}
    every_update = settings.pop("every_update", False)
    agent, turns = ACKTR(env, seed=int(seed), steps=int(steps), **settings), Turns()

    @functools.cache
    def monitor() -> TextIO:
        return Path(folder, "monitor.csv").open()

    def take_turns(metrics: Metrics) -> None:
        turns.record(float(row.split(",")[0]) for row in monitor().readlines() if row[0] not in "#r")
        statistics = metrics.nupdates / agent.settings.stats_interval
        if every_update or agent.settings.network == "mlp" or statistics % CYCLE == PAUSE:
            turns.after_update(
                metrics.total_timesteps, timings=agent.timings, cpu_seconds=time.process_time()
            )

    with tempfile.TemporaryDirectory() as folder:
        agent.learn(out=folder, callback=take_turns, allow_workers=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
