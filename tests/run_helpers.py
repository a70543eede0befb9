import csv
from pathlib import Path

import numpy as np

from acktr.runs.snapshot import Snapshot

FORMAT_1 = Path(__file__).parent / "data/formats/1"


def column(run, name):
    with Path(run, "progress.csv").open() as file:
        return np.array([float(row[name]) for row in csv.DictReader(file)])


def stored_arrays(agent, path):
    agent.save(path)
    return Snapshot.read(Path(path)).arrays
