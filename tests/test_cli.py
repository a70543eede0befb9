"""The command line, the run folder and the messages for wrong input."""

import csv
import importlib.util
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from subprocesses import run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from acktr import ACKTR, config
from acktr.cli import main

BASELINES_COLUMNS = (
    "eplenmean,eprewmean,explained_variance,fps,nupdates,"
    "policy_entropy,policy_loss,total_timesteps,value_loss"
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_leaves_its_folder_and_can_be_evaluated(capsys):
    assert (
        main(["train", "toy_envs:Counter-v0", "--steps", "1e2", "--num-envs", "4", "--rollout-steps", "6"])
        == 0
    )
    output, [run] = capsys.readouterr().out, Path("runs").iterdir()
    assert "back end serial" in output
    assert re.search(r"step 120  return 9\.0  [\d,]+ steps/s  KL \d\.\d+  left 0:00:00\n", output)
    assert "\x1b" not in output

    lines = (run / "progress.csv").read_text().splitlines()
    assert lines[0].startswith(f"{BASELINES_COLUMNS},kl,max_kl,vFv,learning_rate,time")
    assert [row["total_timesteps"] for row in csv.DictReader(lines)] == ["24", "48", "72", "96", "120"]
    header, columns, *episodes = (run / "monitor.csv").read_text().splitlines()
    assert json.loads(header.removeprefix("#"))["env_id"] == "toy_envs:Counter-v0"
    assert columns == "r,l,t"
    assert [episode.split(",")[:2] for episode in episodes] == [["9.000000", "3"]] * 40
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["mean_return_100"], summary["backend"], summary["workers"]) == (
        120,
        9,
        "serial",
        1,
    )
    assert summary["steps_per_second"] == pytest.approx(120 / summary["seconds"])
    assert "tensorflow" in summary["versions"]
    assert [(e.step, e.value) for e in EventAccumulator(str(run)).Reload().Scalars("eprewmean")][-1] == (
        120,
        9,
    )
    assert ACKTR(**config.read_config(run / "config.toml")).settings == ACKTR.load(run).settings

    assert main(["eval", str(run), "--episodes", "19", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"mean": 9, "std": 0, "episodes": 19, "returns": [9] * 19}

    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert main(["train", "CartPole-v1", "--out", str(run)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_flags_override_the_config_file_and_that_the_preset(monkeypatch):
    seen = []
    monkeypatch.setattr(ACKTR, "learn", lambda self, **_: seen.append(self.settings))
    text = 'env = "CartPole-v1"\r\npreset = "continuous"\r\nsteps = 1e6\r\ngamma = 0.5\r\nseed = 1\r\n'
    Path("run.toml").write_bytes(text.encode("utf-8-sig"))
    assert (
        main(["train", "--config", "run.toml", "--seed", "2", "--no-measure-kl", "--hidden-sizes", "8", "4"])
        == 0
    )
    assert seen == [
        config.Settings(steps=1_000_000, gamma=0.5, seed=2, measure_kl=False, hidden_sizes=(8, 4))
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train HalfCheeta-v5", "Did you mean HalfCheetah-v5?"),
        ("train Hopper-v2", "Did you mean Hopper-v5?"),
        ("train cartpole", "Did you mean CartPole-v1?"),
        ("train PongNoFrameSkip-v4", "Did you mean PongNoFrameskip-v4?"),
        ("train no_such_module:Task-v0", "Cannot import no_such_module"),
        ("train toy_envs:Unsupported-v0", "action space Text"),
        ("train Blackjack-v1", "Tuple observations are not supported"),
        ("train", "Name an environment"),
        ("train CartPole-v1 --gamma 1.5", "gamma must be at least 0 and at most 1, not 1.5"),
        ("train CartPole-v1 --steps 0", "steps must be at least 1"),
        ("train CartPole-v1 --steps 1.5", "steps must be a whole number"),
        ("train CartPole-v1 --max-kl nan", "max_kl must be a finite number"),
        ("train CartPole-v1 --seed one", "--seed: invalid number"),
        ("train CartPole-v1 --num_envs 4", "Did you mean --num-envs?"),
        ("train CartPole-v1 --network cnn", "needs uint8 images"),
        ("train CartPole-v1 --num-envs 1e4 --rollout-steps 1e6", "the limit is 4"),
        ("train CartPole-v1 --config absent.toml", "Cannot read absent.toml"),
        ("eval absent", "Cannot read absent"),
        ("eval . --episodes 0", "episodes must be at least 1"),
    ],
)
def test_wrong_input_gets_one_line_and_status_2(arguments, message, capsys):
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "Unknown setting gama. Did you mean gamma?"),
        ('gamma = "0.9"', "gamma must be a finite number"),
        ("measure_kl = 1", "measure_kl must be true or false"),
        ("hidden_sizes = 64", "hidden_sizes must be a list"),
        ("gamma: 0.9", "not valid TOML"),
        ('preset = "mujoko"', "Unknown preset mujoko"),
    ],
)
def test_a_wrong_config_file_is_named(text, message, capsys):
    Path("run.toml").write_text(text)
    assert main(["train", "CartPole-v1", "--config", "run.toml"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "package", "extra"), [("Hopper-v5", "mujoco", "mujoco"), ("ALE/Pong-v5", "ale_py", "atari")]
)
def test_a_missing_extra_gives_the_install_command(env, package, extra, monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == package else find_spec(name)
    )
    monkeypatch.delitem(importlib.import_module("gymnasium").registry, "ALE/Pong-v5", raising=False)
    assert main(["train", env]) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


def test_a_failure_while_running_gives_status_1_and_a_checkpoint(capsys):
    assert main(["train", "toy_envs:Broken-v0", "--out", "run"]) == 1
    assert "Environment 0 returned a non-finite reward" in capsys.readouterr().err
    assert ACKTR.load("run").steps == 0


def test_the_module_trains_quietly_and_saves_on_sigterm(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    command = [sys.executable, "-m", "acktr.train", "CartPole-v1", "--steps", "1e9", "--out", "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not process.stdout.readline().startswith("step "):
            time.sleep(0.01)
        process.terminate()
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (128 + signal.SIGTERM, "")
    assert ACKTR.load("run").steps == json.loads(Path("run/summary.json").read_text())["steps"] > 0


def test_help_and_wrong_input_load_no_tensorflow():
    script = """
        import contextlib, sys
        from acktr.cli import main

        with contextlib.suppress(SystemExit):
            main(["train", "--help"])
        assert not {"numpy", "gymnasium", "rich"} & set(sys.modules)
        assert main(["train", "CartPole-v1", "--gamma", "2"]) == 2
        assert "tensorflow" not in sys.modules
    """
    output = run_python(script)
    assert all(f"--{name.replace('_', '-')}" in output for name in config.FIELDS)
