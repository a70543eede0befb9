"""Writes this folder's run folders. Run it here, with commit 179222c of acktr and tests/ on the path."""

import json
import shutil
from pathlib import Path

import numpy as np

from acktr import ACKTR

TINY = {"num_envs": 4, "hidden_sizes": [4], "keep_checkpoints": 1}
RUNS = {
    "run": ("MountainCarContinuous-v0", {"rollout_steps": 128, "critic_hidden_sizes": [4]}),
    "unbounded": ("format_envs:Crane", {"env_kwargs": {"load": 2}, "critic_hidden_sizes": [4]}),
    "images": (
        "format_envs:Screen",
        {"network": "cnn_small", "recurrent": "gru", "recurrent_size": 2, "max_factor_size": 40},
    ),
    "replay": (
        "Pendulum-v1",
        {"preset": "replay", "critic_hidden_sizes": [4], "replay_start": 256, "replay_size": 600},
    ),
}

record = {}
for name, (env, settings) in RUNS.items():
    shutil.rmtree(name, ignore_errors=True)
    agent = ACKTR(env, **TINY, **settings).learn(1024, out=name)
    for path in (Path(name, ".lock"), *Path(name).glob("events.*")):
        path.unlink()
    task, actor = agent.make_env(), agent.actor()
    observations = [task.reset(seed=seed)[0] for seed in range(3)]
    if name == "unbounded":
        observations[2]["place"] *= 1000  # far beyond 10 deviations
    record[name] = {"observations": observations, "actions": [actor(o) for o in observations]}
Path("actions.json").write_text(json.dumps(record, default=np.ndarray.tolist) + "\n")
