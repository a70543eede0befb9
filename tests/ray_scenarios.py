"""What `test_cluster.py` runs in network namespaces of its own: `python ray_scenarios.py NAME DISK`."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import namespaces
import numpy as np

from acktr import ACKTR, cli
from acktr.common.cores import core_ids
from acktr.runs.snapshot import Snapshot


def processes(word):
    """By id. The namespace has only the scenario's own."""
    return sorted(int(p.parent.name) for p in Path("/proc").glob("[0-9]*/cmdline") if word in p.read_bytes())


def listening_hosts():
    table = subprocess.run(["ss", "-Hlntu"], capture_output=True, text=True, check=True).stdout
    return sorted({line.split()[4].rpartition(":")[0] for line in table.splitlines()})


def private(disk):
    namespaces.require_isolation()
    # Whatever is sent to any other address ends in this unconnected cable, and is counted.
    namespaces.ip("link add out type veth peer name end", "address add 10.77.0.1/24 dev out")
    for link in ("out", "end"):
        namespaces.ip(f"link set {link} addrgenmode none", f"link set {link} up")
    namespaces.ip("route add default via 10.77.0.2")
    os.environ.update(RAY_TMPDIR=str(disk), HOME=str(disk))

    def factory():  # it has no import path, and its episodes end within a rollout
        return gym.make("Pendulum-v1", max_episode_steps=11, g=5.0)

    settings = {"num_envs": 5, "rollout_steps": 8, "estimation_mode": "exact", "seed": 3, "stats_interval": 1}
    settings |= {"hidden_sizes": [6], "critic_hidden_sizes": [161], "max_factor_size": 161}
    found, logs = {}, {1: [], 2: []}
    handler = signal.getsignal(signal.SIGTERM)
    for workers in (1, 2):
        agent = ACKTR(factory, workers=workers, **settings)
        agent.save(disk / "start.zip")
        with warnings.catch_warnings(action="ignore"):  # of the diagonal factor
            agent.learn(
                200, out=disk / f"run{workers}", callback=lambda m, w=workers: logs[w].append(m._asdict())
            )
        agent.save(disk / f"agent{workers}.zip")
    found |= {"logs": logs, "hosts": listening_hosts(), "servers": processes(b"dashboard.py")}
    found["handler_kept"] = signal.getsignal(signal.SIGTERM) == handler
    found["token"] = (disk / ".ray/auth_token").exists()

    before = processes(b"ray::Member")

    def kill_one(metrics):  # after an update whose optimizer state only the workers have
        if metrics.nupdates == 6:
            os.kill(before[0], signal.SIGKILL)

    with warnings.catch_warnings(record=True) as caught:
        agent.learn(80, out=disk / "run2", callback=kill_one)
    found |= {"warnings": [str(w.message) for w in caught], "members": [before, processes(b"ray::Member")]}
    agent.close()
    found["left"] = processes(b"raylet") + processes(b"gcs_server") + processes(b"ray::")
    found["sent"] = namespaces.traffic()["out"][1]
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"a control", ("10.77.0.3", 9))
    time.sleep(0.1)
    found["sent_with_control"] = namespaces.traffic()["out"][1]
    return found


def suite(disk):
    os.environ.update(
        RAY_health_check_period_ms="500", RAY_health_check_timeout_ms="3000"
    )  # or a minute passes
    cluster = namespaces.Cluster(disk)
    with mock.patch.dict(os.environ, SLIDER_SECONDS="0.01"):  # too slow to finish before it is killed
        cluster.add_node(core_ids()[0], cpus=1)
    os.chdir(shutil.copytree(Path(__file__).parent / "user_project", disk / "project"))
    flags = "--tasks my_robot:Slider-v0 --preset a2c --seeds 1 --steps 12000 --checkpoint-seconds 1"
    command = [sys.executable, "-m", "acktr", "bench", "quick", *flags.split()]
    with (
        subprocess.Popen(
            [*command, "--out", disk / "out", "--ray-address", namespaces.ADDRESS],
            stdout=subprocess.PIPE,
            text=True,
        ) as bench,
        contextlib.ExitStack() as stack,
    ):
        stack.push(lambda failure, *_: failure and bench.kill())  # or it would wait for a node for ever
        while bench.poll() is None and not (saved := list(disk.glob("out/runs/*/checkpoints/*[1-9]*.zip"))):
            time.sleep(0.05)
        cluster.nodes[0].kill()
        early = Snapshot.read(saved[0]).progress.steps
        rows = (saved[0].parents[1] / "progress.csv").read_text().splitlines()[:2]
        cluster.add_node(core_ids()[-1], cpus=1)
        printed = bench.stdout.read()

    # A script's factory, whose module is in a subfolder, and which needs a file.
    Path("source").mkdir()
    Path("my_robot.py").rename("source/robots.py")
    sys.path.append(str(Path("source").absolute()))
    import robots

    agent = ACKTR(lambda: gym.wrappers.TimeLimit(robots.Slider(), 20), preset="a2c")
    agent.learn(320, out=disk / "remote", ray_address=namespaces.ADDRESS).close()
    refused = cli.main(["train", "CartPole-v1", "--ray-address", f"{namespaces.HEAD}:1", "--out", "unused"])
    return {"status": bench.returncode, "printed": printed, "early": early, "rows": rows, "refused": refused}


if __name__ == "__main__":
    disk = Path(sys.argv[2])
    (disk / "found.json").write_text(json.dumps(globals()[sys.argv[1]](disk), default=np.ndarray.tolist))
