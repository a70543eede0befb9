"""How many cores a process takes, and how a suite shares them out."""

import json
import subprocess
from pathlib import Path

import pytest

from acktr.bench import local
from acktr.bench.plan import Run
from acktr.cli import main
from acktr.common import cores

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


@pytest.fixture(autouse=True)
def eight_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cores, "_OWN_PROCESS", tmp_path)
    for name in ("ACKTR_CORES", *cores.thread_limits(1)):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, 8),
        ("0::/", "/", V2, {"cpu.max": "10000 100000"}, 1),
        ("0::/", "/", V2, {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", "/", V2, {"a/cpu.max": "250000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("0::/a/b", "/", V2, {"a/b/cpu.max": "400000 100000", "other/cpu.max": "100000 100000"}, 4),
        ("3:cpu,cpuacct:/a", "/", V1, {"a/cpu.cfs_quota_us": "150000", "a/cpu.cfs_period_us": "50000"}, 3),
        ("3:cpu,cpuacct:/a", "/", V1, {"a/cpu.cfs_quota_us": "-1", "a/cpu.cfs_period_us": "50000"}, 8),
        ("3:cpu:/docker/1", "/docker/1", V1, {"cpu.cfs_quota_us": "2000", "cpu.cfs_period_us": "1000"}, 2),
        ("3:cpuset:/a", "/", V1, {"a/cpu.cfs_quota_us": "1000", "a/cpu.cfs_period_us": "1000"}, 8),
    ],
)
def test_the_tightest_quota_over_the_process_holds(membership, root, kind, files, expected, tmp_path):
    tree = tmp_path / "tree"
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"4:memory:/other\n{membership}\n")
    (tmp_path / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 {root} {tree} rw shared:4 - {kind}\n"
    )
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(("stated", "expected"), [("3", 3), (" 3 ", 3), ("", 8), ("12", 12)])
def test_the_variable_gives_the_number(stated, expected, monkeypatch):
    monkeypatch.setenv("ACKTR_CORES", stated)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize("stated", ["0", "-1", "1.5", "many", "0-3"])
def test_a_bad_value_is_refused_before_any_run(stated, elsewhere, monkeypatch, capsys):
    monkeypatch.setenv("ACKTR_CORES", stated)
    assert main(["bench", "quick"]) == 2
    assert f"ACKTR_CORES must be a whole number from 1, not {stated}." in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("stated", "jobs", "expected"),
    [
        ("1", None, [([0, 1, 2, 3, 4, 5, 6, 7], 1)]),
        ("2", None, [([0, 2, 4, 6], 1), ([1, 3, 5, 7], 1)]),
        ("3", 2, [([0, 2, 4, 6], 2), ([1, 3, 5, 7], 1)]),
        ("1", 2, [([0, 2, 4, 6], 1), ([1, 3, 5, 7], 1)]),
        ("", 3, [([0, 3, 6], 3), ([1, 4, 7], 3), ([2, 5], 2)]),
    ],
)
def test_a_suites_jobs_share_the_usable_cores(stated, jobs, expected, tmp_path, monkeypatch):
    shares, popen = [], subprocess.Popen

    def note_share(command, env, **options):
        assert env["TF_NUM_INTRAOP_THREADS"] == env["OMP_NUM_THREADS"] == env["ACKTR_CORES"]
        shares.append((json.loads(command[-1])[-1], int(env["ACKTR_CORES"])))
        return popen([command[0], "-c", ""], **options)

    monkeypatch.setenv("ACKTR_CORES", stated)
    monkeypatch.setattr(subprocess, "Popen", note_share)
    host = local.Processes(tmp_path, jobs, runs=20)
    for seed in range(host.width):
        host.carry_out(Run("CartPole-v1", "a2c", {}, 1, seed), print)
    assert shares == expected
