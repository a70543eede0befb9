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

import grpc
import gymnasium as gym
import namespaces
import numpy as np
import ray

from acktr import ACKTR, cli
from acktr.common.cores import core_ids


def processes(word):
    """By id. The namespace has only the scenario's own."""
    return sorted(int(p.parent.name) for p in Path("/proc").glob("[0-9]*/cmdline") if word in p.read_bytes())


def settled(look, is_right):
    """What `look` gives once it is right. Killed processes and sent packets take their time."""
    deadline = time.monotonic() + 60
    while not is_right(found := look()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def answer_to_a_stranger():
    """What our own Ray says to a call with no token."""
    with grpc.insecure_channel(
        ray.get_runtime_context().gcs_address, [("grpc.enable_http_proxy", 0)]
    ) as ours:
        try:
            ours.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"")
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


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
    os.environ.update(RAY_TMPDIR=str(disk), HOME=str(disk), RAY_AUTH_MODE="disabled")

    def factory():  # it has no import path, and its episodes end within a rollout
        with subprocess.Popen(["sleep", "60"]) as simulator:
            simulator.terminate()
        assert simulator.returncode == -signal.SIGTERM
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
    found["stranger"] = answer_to_a_stranger()

    agent.envs.set_attr("g", 6.0)
    found["gravity"] = agent.envs.get_attr("g")

    before = processes(b"ray::Member")
    for member in before:  # as a scheduler does to a whole job; they must outlast it
        os.kill(member, signal.SIGTERM)

    def kill_one(metrics):  # after an update whose optimizer state only the workers have
        if metrics.nupdates == 6:
            os.kill(before[0], signal.SIGKILL)

    with warnings.catch_warnings(record=True) as caught:
        agent.learn(80, out=disk / "run2", callback=kill_one)
    after = settled(lambda: processes(b"ray::Member"), lambda members: len(members) == 2)
    found |= {"warnings": [str(w.message) for w in caught], "members": [before, after]}
    agent.close()
    found["left"] = settled(
        lambda: processes(b"raylet") + processes(b"gcs_server") + processes(b"ray::"), lambda left: not left
    )
    found["sent"] = namespaces.traffic()["out"][1]
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"a control", ("10.77.0.3", 9))
    found["sent_with_control"] = settled(lambda: namespaces.traffic()["out"][1], bool)
    return found


def late_start(disk):
    """A stand-in for Ray, which fails at its first start on each address."""
    stand_in = """
import os, sys, time
mark = os.path.join(sys.argv[1], next(word for word in sys.argv if "node-ip-address" in word))
if not os.path.exists(mark):
    os.mkdir(mark)
    sys.exit("The current node timed out during startup.")
print("Ray runtime started", flush=True)
time.sleep(600)
"""
    (disk / "nodes").mkdir()
    with mock.patch.object(namespaces, "_START", (sys.executable, "-c", stand_in, str(disk))):
        cluster = namespaces.Cluster(disk / "nodes")
        cluster.add_node(core_ids()[0], cpus=1)
    return {"failed": len(list(disk.glob("--node*"))), "status": [node.poll() for node in cluster.nodes]}


@contextlib.contextmanager
def running_bench(disk, checkpoint_seconds):
    flags = "--tasks my_robot:Slider-v0 --preset a2c --seeds 1 --steps 12000 --checkpoint-seconds"
    command = [sys.executable, "-m", "acktr", "bench", "quick", *flags.split(), str(checkpoint_seconds)]
    command += ["--out", disk / "out", "--ray-address", namespaces.ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bench:
        try:
            yield bench
        except BaseException:
            bench.kill()  # or it would wait for a node for ever
            raise


def saved_steps(disk):
    """Of the newest checkpoint that has come from a node."""
    return max((int(path.stem[5:]) for path in disk.glob("out/runs/*/checkpoints/step-*.zip")), default=-1)


def await_checkpoint(disk, bench, after):
    while saved_steps(disk) <= after:
        assert bench.poll() is None, bench.stdout.read()
        time.sleep(0.05)


def suite(disk):
    # Or a minute passes until the killed node counts as dead. A live one has 20 seconds to answer.
    os.environ.update(RAY_health_check_period_ms="1000", RAY_health_check_timeout_ms="3000")
    cluster = namespaces.Cluster(disk)
    with mock.patch.dict(os.environ, SLIDER_SECONDS="0.02"):  # too slow to finish before it is killed
        cluster.add_node(core_ids()[0], cpus=1)
    os.chdir(shutil.copytree(Path(__file__).parent / "user_project", disk / "project"))
    Path(".env").write_text("PASSWORD=1")

    with running_bench(disk, checkpoint_seconds=10_000) as bench:
        await_checkpoint(disk, bench, after=-1)  # the one of step 0, which is sent after an update
        bench.terminate()
        bench.communicate()
    found = {"stopped": bench.returncode, "steps_at_stop": saved_steps(disk)}

    with running_bench(disk, checkpoint_seconds=1) as bench:
        await_checkpoint(disk, bench, after=found["steps_at_stop"])
        cluster.nodes[0].kill()
        found["early"] = saved_steps(disk)
        found["rows"] = next(disk.glob("out/runs/*/progress.csv")).read_text().splitlines()[:2]
        cluster.add_node(core_ids()[-1], cpus=1)
        found["printed"] = bench.stdout.read()

    # A script's factory, whose module is in a subfolder, and which needs a file.
    Path("source").mkdir()
    Path("my_robot.py").rename("source/robots.py")
    sys.path.append(str(Path("source").absolute()))
    import robots

    def factory():
        with_it = [path.as_posix() for path in Path().rglob("*.*") if path.suffix != ".pyc"]
        assert Path.cwd() == project or len(with_it) == 2, with_it  # its module and its model
        return gym.wrappers.TimeLimit(robots.Slider(), 20)

    project = Path.cwd()
    agent = ACKTR(factory, preset="a2c")
    agent.learn(320, out=disk / "remote", ray_address=namespaces.ADDRESS).close()
    refused = cli.main(["train", "CartPole-v1", "--ray-address", f"{namespaces.HEAD}:1", "--out", "unused"])
    return found | {"status": bench.returncode, "refused": refused}


if __name__ == "__main__":
    disk = Path(sys.argv[2])
    (disk / "found.json").write_text(json.dumps(globals()[sys.argv[1]](disk), default=np.ndarray.tolist))
