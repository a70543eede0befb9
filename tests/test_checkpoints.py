"""Runs survive interruptions, damage and failures."""

import dataclasses
import errno
import multiprocessing
import os
import shutil
import signal
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from run_helpers import FORMAT_1, column, stored_arrays
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from acktr import ACKTR
from acktr.acting import Scores
from acktr.cli import main
from acktr.common.episodes import Episode
from acktr.common.task import Task
from acktr.common.vector import EnvironmentFault, checked_step, environment_seeds
from acktr.errors import InputError, TrainingError
from acktr.runner import Runner
from acktr.runs import archive
from acktr.runs.folder import RunFolder
from acktr.runs.signals import Signals
from acktr.runs.snapshot import Snapshot

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.fixture
def run(elsewhere):
    return RunFolder(shutil.copytree(FORMAT_1 / "run", Path("run")))


def test_a_killed_run_resumes_to_the_very_same_end(capsys):
    # Episodes end with the rollouts and start alike, so nothing is lost when they restart.
    command = "train toy_envs:Counter-v0 --steps 1200 --num-envs 20 --rollout-steps 6 --resume --out "
    # A factor of 171 is decomposed in the background: the snapshot of update 4 is pending at its checkpoint.
    options = " --hidden-sizes 170 --momentum 0.5 --checkpoint-seconds 0 --keep-checkpoints 20"
    options += " --stats-interval 1"
    assert main((command + "whole" + options).split()) == 0
    whole, killed = RunFolder(Path("whole")), RunFolder(shutil.copytree("whole", Path("killed")))
    assert Snapshot.read(whole.checkpoint_path(480)).arrays["optimizer/actor/fisher/queues/1/due"] == 5
    for later in killed.checkpoints()[6:]:
        later.unlink()
    killed.checkpoint_path(600).write_bytes(whole.checkpoint_path(600).read_bytes()[:-999])
    with Path("killed/progress.csv").open("a") as file:
        file.write("3,9,0.")

    assert main((command + "killed" + options).split()) == 0
    assert "Falling back to step-000000000480.zip" in capsys.readouterr().err
    np.testing.assert_equal(killed.newest().arrays, whole.newest().arrays)
    for name in ("total_timesteps", "nupdates", "kl", "max_kl", "eprewmean"):
        np.testing.assert_array_equal(column("killed", name), column("whole", name))
    assert np.all(np.diff(column("killed", "time")) > 0)
    assert len(Path("killed/monitor.csv").read_text().splitlines()) == 2 + 400
    assert [event.step for event in EventAccumulator("killed").Reload().Scalars("kl")] == [
        *range(120, 1201, 120)
    ]
    assert killed.checkpoint_path(600).with_suffix(".damaged").exists()

    before = Path("killed/progress.csv").read_bytes()
    assert main((command + "killed" + options).split()) == 0
    assert "Done at step 1,200" in capsys.readouterr().out
    assert Path("killed/progress.csv").read_bytes() == before


def test_two_resumes_are_identical_and_max_hours_ends_them_cleanly(run, capsys):
    twin = RunFolder(shutil.copytree("run", Path("twin")))
    for folder in ("run", "twin"):
        assert main(f"train --resume {folder} --steps 1e6 --max-hours 1e-9 --keep-checkpoints 2".split()) == 0
    output = capsys.readouterr().out
    assert "The budget has grown" in output
    assert "Stopped at step 1,536. To continue: acktr train --resume run" in output
    np.testing.assert_equal(run.newest().arrays, twin.newest().arrays)
    assert run.newest().arrays["optimizer/actor/descent/iterations"] == 3
    assert [path.name[-8:-4] for path in run.checkpoints()] == ["1024", "1536"]
    assert ACKTR.load("run").settings.steps == 1e6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gamma 0.5", "has gamma 0.99, not 0.5"),
        ("CartPole-v1", "holds a run on Pendulum-v1"),
        ("--out x", "differ"),
    ],
)
def test_a_resume_that_asks_for_another_run_is_refused(run, arguments, message, capsys):
    assert main(["train", "--resume", "run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_stale_agent_cannot_overwrite_a_run_that_has_moved_on(run):
    agent, snapshot = ACKTR.load("run"), run.newest()
    snapshot.progress.steps += 512
    run.write_checkpoint(snapshot)
    with pytest.raises(InputError, match="trained further"):
        agent.learn(512, out="run")


def test_training_goes_on_from_a_best_policy_between_two_statistics():
    ACKTR(toy_envs.Counter, shared_trunk=True, hidden_sizes=(), stats_interval=2).learn(1, out="run")
    assert ACKTR.load("run/best.zip").learn(1).state.progress.skipped_updates == 0


def test_the_best_policy_is_kept_and_a_full_disk_loses_nothing(run, monkeypatch):
    scores = iter([1.0, 5.0, 2.0, 3.0])
    monkeypatch.setattr(ACKTR, "evaluate", lambda *_, **__: Scores([Episode(next(scores), 1, 0)]))
    agent, actions = ACKTR.load("run", eval_every=512, checkpoint_seconds=0), []
    agent.learn(1536, out="run", callback=lambda _: actions.append(agent.predict([1, 0, 0])))
    best = ACKTR.load("run/best.zip")
    assert (best.steps, best.predict([1, 0, 0])) == (2048, actions[1])
    assert list(column("run", "eval_return")[-3:]) == [1, 5, 2]

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in (*Path("run/checkpoints").iterdir(), Path("run/best.zip"))}
    monkeypatch.setattr(np, "save", full)
    with pytest.raises(TrainingError, match=r"No space left.*resumed from run/checkpoints/step-000000002560"):
        agent.learn(512, out="run")
    assert before == {
        path: path.read_bytes() for path in (*Path("run/checkpoints").iterdir(), Path("run/best.zip"))
    }


def test_non_finite_updates_change_nothing_and_stop_the_run_if_they_persist(run, monkeypatch):
    collect, agent, seen = Runner.collect, ACKTR.load("run"), []

    def poisoned(self, *arguments):
        rollout = collect(self, *arguments)
        rollout.inputs[0][7] = np.nan if len(seen) != 1 else 0
        return rollout

    def learned():
        arrays = stored_arrays(agent, "agent.zip").items()
        return {
            name: a for name, a in arrays if any(word in name for word in ("kernel", "average", "velocities"))
        }

    monkeypatch.setattr(Runner, "collect", poisoned)
    before = learned()
    with pytest.raises(
        TrainingError, match=r"10 updates in a row.*actor, the curvature statistics were not finite"
    ):
        agent.learn(
            1e6, out="run", callback=lambda metrics: seen.append((metrics.skipped_updates, learned()))
        )
    assert [skipped for skipped, _ in seen] == [1, 1, *range(2, 12)]
    np.testing.assert_equal(seen[0][1], before)
    np.testing.assert_equal(seen[-1][1], seen[1][1])
    assert np.any(seen[1][1]["policy/kernel"] != before["policy/kernel"])
    assert run.newest().progress.skipped_updates == 11


FAULTS = {
    "raises": r"It raised ZeroDivisionError: division by zero \(.*toy_envs.py, line \d+\)",
    "nan": "Its observation holds nan",
    "last nan": "Its last observation holds nan",
    "reward": "Its reward holds inf",
    "rewards": "The reward should be one number",
    "shape": r"observation should have shape \(1,\), not \(5,\)",
    "mask": "The action mask allows no action",
}


@pytest.mark.parametrize(
    ("backend", "how", "cause"),
    [
        *(("serial", how, cause) for how, cause in FAULTS.items()),
        ("workers", "raises", FAULTS["raises"]),
        ("workers", "dies", "Its worker died from SIGKILL"),
        ("workers", "hangs", "It has not answered for 1 seconds"),
    ],
)
def test_a_failing_environment_is_named(backend, how, cause):
    seed = next(
        sequence
        for sequence in map(np.random.SeedSequence, range(999))
        if [number % 2 for number in environment_seeds(sequence, 4)] == [0, 0, 0, 1]  # only the last fails
    )
    environments = Task(lambda: toy_envs.Faulty(how)).open(backend, 4, seed, timeout=1)
    environments.reset()
    with pytest.raises(EnvironmentFault, match=f"Environment 3 failed. {cause}"):
        checked_step(environments.step(np.zeros(4, int)))
    environments.close()
    assert not multiprocessing.active_children()


def test_a_failure_gives_its_step_status_1_and_a_checkpoint(capsys):
    command = "train toy_envs:Faulty-v0 --env-kwargs how=dies after=7 --backend workers --out run"
    assert main(command.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("failed at step 112. Its worker died from SIGKILL.")
    assert ACKTR.load("run").steps == 0
    assert not multiprocessing.active_children()


def test_any_flipped_byte_is_noticed_or_harmless(run):
    original, whole = run.checkpoints()[-1].read_bytes(), run.newest()
    noticed = 0
    for position in np.random.default_rng(0).integers(len(original), size=100):
        damaged = bytearray(original)
        damaged[position] ^= 0xFF
        Path("damaged.zip").write_bytes(damaged)
        try:
            np.testing.assert_equal(vars(Snapshot.read(Path("damaged.zip"))), vars(whole))
        except archive.DamagedFile:
            noticed += 1
    assert noticed > 50


def test_foreign_damaged_oversized_and_newer_files_are_refused(run):
    snapshot, original = run.newest(), run.checkpoints()[-1]
    Path("cut").write_bytes(original.read_bytes()[:2000])
    Path("pickle").write_bytes(b"\x80\x04N.")
    Path("empty").touch()
    with Path("huge").open("wb") as file:
        file.truncate(2**32)
    archive.write_archive(run.checkpoint_path(9999), {"acktr_format": 99}, {})
    for name, bias in {"short": np.zeros(7), "nan": np.full(1, np.nan)}.items():
        dataclasses.replace(snapshot, arrays={**snapshot.arrays, "policy/bias": bias}).write(Path(name))
    dataclasses.replace(snapshot, settings=dataclasses.replace(snapshot.settings, network="os:abort")).write(
        Path("code")
    )
    for name in ("foreign", "pickled"):
        with zipfile.ZipFile(name, "w") as file:
            file.writestr(
                "data" if name == "foreign" else "agent.json", '{"acktr_format": 1, "arrays": ["x"]}'
            )
            with file.open("x.npy", "w") as member:
                np.save(member, np.array([{}]), allow_pickle=True)
    reasons = {
        "cut": "cut short",
        "pickle": "a pickle, which acktr never opens",
        "empty": "empty",
        "huge": "limit of 2 GiB",
        "run": "format 99, of a newer acktr",
        "short": r"needs policy/bias of shape \(1,\)",
        "nan": "policy/bias is not finite",
        "code": "not the name of a module of yours",
        "foreign": "not saved by acktr",
        "pickled": "allow_pickle=False",
        "absent": "No such file",
        ".": "no checkpoint",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=reason):
            ACKTR.load(name)


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_ends_even_a_hung_environment_and_saves(number, raised, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))

    class Hangs(toy_envs.Counter):
        def step(self, action):
            threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
            time.sleep(600)

    before = signal.getsignal(number)
    with pytest.raises(raised):
        ACKTR(Hangs).learn(out="run")
    assert Path("run/summary.json").exists()
    assert signal.getsignal(number) == before


def test_a_signal_waits_for_the_update_to_end():
    done = []
    with pytest.raises(SystemExit, match="143"), Signals() as signals:
        signal.raise_signal(signal.SIGTERM)
        done.append("update")
        with signals.allowed():
            done.append("rollout")
    assert done == ["update"]
