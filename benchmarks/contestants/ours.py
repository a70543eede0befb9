"""acktr with its default settings, writing its run folder: ours.py ENV SEED STEPS [SETTING=VALUE ...]"""

import sys
import tempfile

from turns import Turns

from acktr import ACKTR, Metrics, config

name, seed, steps, *assignments = sys.argv[1:]
settings = {key: config.parse_value(value) for key, value in (text.split("=") for text in assignments)}
agent, turns = ACKTR(name, seed=int(seed), **settings), Turns()


def take_turns(metrics: Metrics) -> None:
    # The CNN's decompositions repeat every 20 updates. None may go on in the background of another's turn.
    if agent.settings.network == "mlp" or metrics.nupdates % 20 == 15:
        turns.after_update(metrics.total_timesteps, timings=agent.timings)


with tempfile.TemporaryDirectory() as folder:
    agent.learn(int(steps), out=folder, callback=take_turns)
