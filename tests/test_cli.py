"""The command line, the run folder and the messages for wrong input."""

import csv
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from subprocesses import run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from acktr import ACKTR
from acktr.cli import main
from acktr.config.files import read_config
from acktr.config.presets import PRESETS
from acktr.config.settings import FIELDS, Settings

BASELINES_COLUMNS = (
    "eplenmean,eprewmean,explained_variance,fps,nupdates,"
    "policy_entropy,policy_loss,total_timesteps,value_loss"
)


pytestmark = pytest.mark.usefixtures("elsewhere")


def test_a_run_leaves_its_folder_and_can_be_evaluated(capsys):
    command = "train toy_envs:Counter-v0 --steps 1e2 --num-envs 4 --rollout-steps 6 --profile"
    assert main(command.split()) == 0
    output, [run] = capsys.readouterr().out, Path("runs").iterdir()
    assert "back end serial" in output
    assert re.search(
        r"step 120  return 9  [\d,]+ steps/s  KL [\d.e-]+  entropy 0\.\d+  left 0:00:00\n", output
    )
    assert "\x1b" not in output
    shares = dict(re.findall(r"^([\w-]+) +[\d.]+ s +(\d+)%", output, re.MULTILINE))
    assert {"environments", "acting", "gradient", "statistics", "decomposition", "waiting"} < set(shares)
    assert sum(map(int, shares.values())) == pytest.approx(100, abs=5)

    lines = (run / "progress.csv").read_text().splitlines()
    assert lines[0].startswith(f"{BASELINES_COLUMNS},kl,max_kl,vFv,learning_rate,time")
    assert [row["total_timesteps"] for row in csv.DictReader(lines)] == ["24", "48", "72", "96", "120"]
    header, columns, *episodes = (run / "monitor.csv").read_text().splitlines()
    assert json.loads(header.removeprefix("#"))["env_id"] == "toy_envs:Counter-v0"
    assert columns == "r,l,t"
    assert [episode.split(",")[:2] for episode in episodes] == [["9.0", "3"]] * 40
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
    assert ACKTR(**read_config(run / "config.toml")).settings == ACKTR.load(run).settings

    assert main(["eval", str(run), "--episodes", "19", "--json"]) == 0
    scores = {"mean": 9, "std": 0, "episodes": 19, "returns": [9] * 19, "ci95": [9, 9]}
    assert json.loads(capsys.readouterr().out) == scores
    assert main(["plot", str(run)]) == 0
    assert {path.name for path in Path().glob("*.png")} == {"curves.png", "curves-diagnostics.png"}

    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert main(["train", "CartPole-v1", "--out", str(run)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_flags_override_the_config_file_and_that_the_preset(monkeypatch):
    seen = []
    monkeypatch.setattr(ACKTR, "learn", lambda self, *_, **__: seen.append(self.settings))
    text = 'env = "CartPole-v1"\r\npreset = "continuous"\r\nsteps = 1e6\r\ngamma = 0.5\r\nseed = 1\r\n'
    Path("run.toml").write_bytes(text.encode("utf-8-sig"))
    assert (
        main(["train", "--config", "run.toml", "--seed", "2", "--no-measure-kl", "--hidden-sizes", "8", "4"])
        == 0
    )
    chosen = {"steps": 1_000_000, "gamma": 0.5, "seed": 2, "measure_kl": False, "hidden_sizes": (8, 4)}
    assert seen == [Settings(**PRESETS["continuous"] | chosen | {"horizon_scale": 0})]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train HalfCheeta-v5", "Did you mean HalfCheetah-v5?"),
        ("train Hopper-v2", "Did you mean Hopper-v5?"),
        ("train cartpole", "Did you mean CartPole-v1?"),
        ("train PongNoFrameSkip-v4", "Did you mean PongNoFrameskip-v4?"),
        ("train no_such_module:Task-v0", "Cannot import no_such_module"),
        ("train toy_envs:Unsupported-v0", "Text actions are not supported"),
        ("train CartPole-v1 --env-kwargs colour=red", "unexpected keyword argument 'colour'"),
        ("train CartPole-v1 --env-kwargs colour", "write KEY=VALUE"),
        ("train CartPole-v1 --wrappers TimeLimt(5)", "Did you mean TimeLimit?"),
        ("train CartPole-v1 --wrappers TimeLimit(2**3)", "with plain values"),
        ("train CartPole-v1 --wrappers numpy:load", "neither a wrapper class nor"),
        ("train numpy:load --env-kwargs file=x", "installed function"),
        ("train os:getcwd", "not the name of a module of yours"),
        ("train toy_envs:sys", "no class or function sys"),
        ("train CartPole-v1 --network lstm", "set recurrent"),
        ("train CartPole-v1 --network toy_envs:keras_trnk", "Did you mean keras_trunk?"),
        ("train CartPole-v1 --curvature series", "for a recurrent policy"),
        ("train Hopper-v5 --frame-stack 2 --backend envpool", "cannot run a customised task"),
        ("train --resume absent", "absent holds no checkpoint"),
        ("train CartPole-v1 --resume", "needs the run's folder"),
        ("train CartPole-v1 --max-hours 0", "max_hours must be above 0"),
        ("play absent --video clip.avi", "must end in .mp4 or .gif"),
        ("export absent --format onnx --out folder", "does not go with"),
        ("train", "Name an environment"),
        ("train CartPole-v1 --gamma 1.5", "gamma must be at least 0 and at most 1, not 1.5"),
        ("train CartPole-v1 --steps 0", "steps must be at least 1"),
        ("train CartPole-v1 --steps 1.5", "steps must be a whole number"),
        ("train CartPole-v1 --max-kl nan", "max_kl must be a finite number"),
        ("train CartPole-v1 --seed one", "--seed: invalid number"),
        ("train CartPole-v1 --num_envs 4", "Did you mean --num-envs?"),
        ("train CartPole-v1 --network cnn", "needs images"),
        ("train CartPole-v1 --num-envs 1e4 --rollout-steps 1e6", "the limit is 4"),
        ("train CartPole-v1 --config absent.toml", "Cannot read absent.toml"),
        ("train CartPole-v1 --critic-step=2", "Did you mean --critic-steps?"),
        ("train CartPole-v1 --profil", "Did you mean --profile?"),
        ("train CartPole-v1 Acrobot-v1", "unrecognized arguments: Acrobot-v1. See acktr train --help."),
        ("eval absent --episode 3", "Did you mean --episodes?"),
        ("train CartPole-v1 --stps 9 --sed 1", "Did you mean --steps? Did you mean --seed?"),
        ("plot absent --gamma 0.9", "See acktr plot --help."),
        ("bench quick --env-kwargs g=1 g=2", "takes one value for each key"),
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


def test_the_module_trains_quietly_holds_its_folder_and_saves_on_sigterm(monkeypatch, capsys):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    arguments = ["CartPole-v1", "--steps", "1e9", "--out", "run", "--resume", "--backend", "workers"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", "acktr.train", *arguments], **pipes) as process:
        while process.poll() is None and not process.stdout.readline().startswith("step "):
            time.sleep(0.01)
        second = main(["train", *arguments])
        os.killpg(process.pid, signal.SIGTERM)  # as a scheduler does: to the workers too
        _, errors = process.communicate(timeout=120)  # which ends only when no worker holds the pipes
    assert (process.returncode, errors) == (128 + signal.SIGTERM, "")
    assert (second, "Another process" in capsys.readouterr().err) == (2, True)
    assert ACKTR.load("run").steps == json.loads(Path("run/summary.json").read_text())["steps"] > 0


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_thread_pools_follow_the_affinity_keras_loads_on_use_and_open_workers_let_a_script_end():
    script = """
        import os
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        from pathlib import Path
        from acktr import ACKTR
        from threadpoolctl import threadpool_info

        agent = ACKTR("CartPole-v1", backend="workers")
        agent._learning._trainer_at(None).start("workers", 0)
        environments = agent.state.trainer._runner.environments
        import tensorflow as tf
        tf.function(lambda x: x @ x, jit_compile=True)(tf.eye(2))
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        print(len(environments._workers), names.count("tf_XLAEigen\\n"))
        print(max(pool["num_threads"] for pool in threadpool_info()))

        import sys
        print("keras" in sys.modules)
        from tensorflow.keras import optimizers
        print(optimizers.SGD is tf.keras.optimizers.SGD)
    """
    assert run_python(script).split() == ["1", "1", "1", "False", "True"]


def test_help_and_wrong_input_load_no_tensorflow():
    script = """
        import contextlib, sys
        from acktr.cli import main

        for command in "", "train", "eval", "play", "plot", "export", "tune", "bench":
            with contextlib.suppress(SystemExit):
                main([*command.split(), "--help"])
        for command in "train", "bench":
            with contextlib.suppress(SystemExit):
                main([command, "--help-all"])
        assert not {"numpy", "gymnasium", "rich"} & set(sys.modules)
        assert main(["train", "CartPole-v1", "--gamma", "2"]) == 2
        assert "tensorflow" not in sys.modules
    """
    output = run_python(script)
    assert all(f"--{name.replace('_', '-')}" in output for name in FIELDS)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux may lack a display")
def test_play_names_what_it_lacks(monkeypatch, capsys):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    ACKTR("Hopper-v5").save("hopper.zip")
    assert main(["play", "hopper.zip"]) == 2
    assert "no display" in capsys.readouterr().err

    def fail(self):
        raise RuntimeError("an OpenGL platform library has not been loaded")

    monkeypatch.setattr("gymnasium.envs.mujoco.MujocoEnv.render", fail)
    assert main(["play", "hopper.zip", "--video", "a.mp4"]) == 2
    assert "apt install libegl1" in capsys.readouterr().err
    assert not list(Path().glob("*.mp4*"))
