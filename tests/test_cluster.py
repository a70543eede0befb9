"""Real Ray. Each scenario runs once, in namespaces from which no other address can be reached."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import namespaces
import numpy as np
import pytest
from run_helpers import column

from acktr import ACKTR
from acktr.runs.snapshot import Snapshot

# No result depends on these. They are long enough for a machine whose cores are busy with something else.
HANG_SECONDS = 1800
PATIENCE = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_worker_niceness": "0",  # by default its workers get almost no time beside another test
}


@pytest.fixture
def disk():
    if not shutil.which("unshare") or subprocess.run([*namespaces.ISOLATED, "true"]).returncode:
        pytest.skip("needs Linux's user and network namespaces, and iproute2")
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for Ray's sockets
        yield Path(folder)


def play(scenario, disk):
    script = Path(__file__).with_name("ray_scenarios.py")
    folders = (Path(namespaces.__file__).parent, script.parents[1])
    environment = {**os.environ, **PATIENCE, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [*namespaces.ISOLATED, sys.executable, script, scenario, disk]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 0, result.stderr
    return json.loads((disk / "found.json").read_text()) | {"errors": result.stderr}


def test_a_run_on_a_private_ray(disk):
    found = play("private", disk)

    # Two workers, with two and three environments, learn what one process does.
    start, alone, team = (Snapshot.read(disk / f"{name}.zip") for name in ("start", "agent1", "agent2"))
    for name, first in start.arrays.items():
        moved = np.abs(alone.arrays[name] - first).max()
        assert moved > 0, name
        np.testing.assert_allclose(team.arrays[name], alone.arrays[name], atol=1e-3 * moved, err_msg=name)
    for own, truth in zip(found["logs"]["2"], found["logs"]["1"], strict=True):
        for name in set(truth) - {"fps", "time"}:
            assert own[name] == pytest.approx(truth[name], rel=1e-2, abs=1e-5, nan_ok=True), name

    assert found["gravity"] == [6] * 5  # a program reaches the environments of both

    # It is private, and ends with the run.
    assert found["hosts"] and set(found["hosts"]) <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}
    assert found["sent"] == 0 < found["sent_with_control"]
    assert found["servers"] == found["left"] == []
    assert found["handler_kept"] and found["token"]
    assert found["stranger"] == "UNAUTHENTICATED"
    assert "Failed to establish connection" not in found["errors"]

    # A killed worker is replaced, and no update or optimizer state is lost.
    before, after = found["members"]
    assert len(before) == len(after) == 2 and before[0] not in after
    assert sum("A worker was lost at step 240" in message for message in found["warnings"]) == 1
    assert column(disk / "run2", "total_timesteps").tolist() == list(range(40, 281, 40))
    assert json.loads((disk / "run2/summary.json").read_text())["workers"] == 2

    with pytest.warns(UserWarning, match="only its diagonal"):
        resumed = ACKTR.load(disk / "run2", "Pendulum-v1", workers=1).learn(40)
    assert resumed.state.optimizers()["optimizer/actor/descent/iterations"] == 8


def test_a_node_that_misses_rays_time_limit_is_started_again(disk):
    found = play("late_start", disk)
    assert (found["failed"], found["status"]) == (2, [None])


def test_a_suite_on_a_cluster_outlives_its_node(disk):
    found = play("suite", disk)
    assert found["status"] == 0, found["errors"]
    assert found["stopped"] == 143 and found["steps_at_stop"] > 0
    assert "MB):\n  my_robot.py\n  slider.xml\nIf" in found["errors"]
    assert "Lost: my_robot" in found["printed"]
    [run], [result] = disk.glob("out/runs/*"), disk.glob("out/results/*.json")
    steps = column(run, "total_timesteps")
    assert 0 < found["early"] < 12_000 == steps[-1] and np.all(np.diff(steps) > 0)
    assert (run / "progress.csv").read_text().splitlines()[:2] == found["rows"]  # the first node's timings
    assert len(json.loads(result.read_text())["evaluation"]) == 20
    assert (disk / "out/report.md").exists()
    assert column(disk / "remote", "eplenmean")[-1] == 20
    assert found["refused"] == 2 and "No Ray cluster answers" in found["errors"]
