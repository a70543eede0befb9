"""The user's files and progress are kept, and what cannot be done is said plainly."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import toy_envs
from run_helpers import FORMAT_1, column
from subprocesses import run_python

from acktr import ACKTR
from acktr.acting import Scores
from acktr.cli import main
from acktr.common.episodes import Episode
from acktr.errors import InputError
from acktr.runs.folder import RunFolder
from acktr.runs.signals import Signals
from acktr.runtime import files

pytestmark = pytest.mark.usefixtures("elsewhere")
TINY = {"num_envs": 2, "rollout_steps": 4}


def test_a_replaced_file_keeps_its_link_and_its_mode_and_outlasts_a_failure():
    Path("real").write_text("old")
    Path("real").chmod(0o600)
    Path("link").symlink_to("real")
    with pytest.raises(ZeroDivisionError), files.replacing(Path("link")) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert Path("real").read_text() == "old"
    with files.replacing(Path("link")) as file:
        file.write(b"new")
    assert Path("link").is_symlink()
    assert (Path("real").read_text(), Path("real").stat().st_mode & 0o777) == ("new", 0o600)
    assert {path.name for path in Path().iterdir()} == {"real", "link"}


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    agent = ACKTR("CartPole-v1").learn(0, out="~/run")
    agent.save("~/a.zip")
    assert main(["export", "~/a.zip", "--out=~/model"]) == 0
    assert {path.name for path in Path("home").iterdir()} == {"run", "a.zip", "model"}
    assert [path.name for path in Path().iterdir()] == ["home"]


def test_only_a_runs_own_partial_files_are_cleared():
    Path("run/checkpoints").mkdir(parents=True)
    theirs = [".notes.partial", ".thesis.tex.12.partial"]
    for name in (*theirs, ".best.zip.12.partial", "checkpoints/.step-000000000008.zip.12.partial"):
        Path("run", name).touch()
    ACKTR(toy_envs.Counter).learn(0, out="run")
    assert sorted(path.name for path in Path("run").rglob("*.partial")) == theirs


def test_an_agent_cannot_take_back_a_folder_that_holds_another_run():
    first = ACKTR(toy_envs.Counter, **TINY).learn(16, out="run")
    shutil.rmtree("run")
    ACKTR(toy_envs.Counter, seed=1).learn(0, out="run")
    with pytest.raises(InputError, match="holds another run now"):
        first.learn(8, out="run")
    assert RunFolder(Path("run")).newest().settings.seed == 1


def test_another_task_gets_a_best_policy_of_its_own(monkeypatch):
    scores = iter([9.0, 1.0])
    monkeypatch.setattr(ACKTR, "evaluate", lambda *_, **__: Scores([Episode(next(scores), 1, 0)]))
    ACKTR("toy_envs:Counter-v0", eval_every=8, **TINY).learn(8, out="run")
    command = "train --resume run --env toy_envs:Counter --env-kwargs length=2 --steps 16"
    assert main(command.split()) == 0
    assert [ACKTR.load(f"run/{name}.zip").steps for name in ("best", "best-until-8")] == [16, 8]
    assert column("run", "eprewmean").tolist() == [9, 6]


def test_a_missing_checkpoint_is_noticed_and_the_logs_are_kept(capsys):
    ACKTR("toy_envs:Counter-v0", checkpoint_seconds=0, **TINY).learn(24, out="run")
    RunFolder(Path("run")).checkpoint_path(24).unlink()
    logs = {name: Path("run", name).read_bytes() for name in ("progress.csv", "monitor.csv")}
    assert main(["train", "--resume", "run", "--steps", "16"]) == 0
    assert "step-000000000024.zip, is missing. Falling back" in capsys.readouterr().err
    assert {name: Path("run", f"{name}.until-24").read_bytes() for name in logs} == logs


def test_nohup_keeps_its_meaning():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with Signals():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signal.signal(signal.SIGHUP, before)


@pytest.mark.skipif(sys.platform != "linux", reason="it hangs in Linux's C library")
@pytest.mark.parametrize(("library", "status", "saved"), [("CDLL", 143, 8), ("PyDLL", -signal.SIGKILL, 0)])
def test_sigterm_ends_a_hang_in_compiled_code(library, status, saved):
    """`PyDLL` keeps the interpreter's lock, so that nothing can be saved."""
    script = f"""
import ctypes, toy_envs
from acktr import ACKTR
from acktr.runs import signals, watchdog
signals._HANG_SECONDS, watchdog.KILL_SECONDS = 0.1, {60 if saved else 0.1}

class Hangs(toy_envs.Counter):
    def step(self, action):
        if self.state == 4:
            libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            print(flush=True)
            libc.pthread_mutex_lock(mutex)
        return super().step(action)

ACKTR(lambda: Hangs(-1), num_envs=2, rollout_steps=4).learn(out="run")"""
    environment = {**os.environ, "PYTHONPATH": str(Path(toy_envs.__file__).parent)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while not sleeps(process):
            time.sleep(0.01)
        process.terminate()
        assert process.wait(120) == status
    assert RunFolder(Path("run")).newest().progress.steps == saved


def sleeps(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] != "R"


def test_a_saved_model_is_refused_under_a_file_and_leaves_other_files(capsys):
    Path("file").touch()
    assert main(["export", str(FORMAT_1 / "run"), "--out", "file/model"]) == 2
    assert "is a file, not a folder" in capsys.readouterr().err
    agent = ACKTR.load(FORMAT_1 / "run")
    agent.export("model")
    Path("model/notes.json").write_text("1")
    agent.export("model")
    assert json.loads(Path("model/notes.json").read_text()) == 1
    assert not list(Path("model").glob(".*"))


def test_a_network_too_large_is_refused_at_once(capsys):
    assert main(["train", "CartPole-v1", "--hidden-sizes", "16384", "16384"]) == 2
    assert "more than the limit of 134,217,728 weights" in capsys.readouterr().err


def test_the_help_prints_in_any_encoding():
    script = """
        import contextlib, sys
        from acktr.cli import main
        sys.stdout.reconfigure(encoding="ascii")
        for command in "train", "bench":
            with contextlib.suppress(SystemExit):
                main([command, "--help"])
    """
    output = run_python(script)
    assert output.count("--gae-lambda") >= 2 and "\\u" not in output and "\\x" not in output


def test_an_onnx_export_is_quiet_after_the_programs_own_import_of_tensorflow():
    script = f"""
import sys, tensorflow
from acktr import ACKTR
agent = ACKTR.load({str(FORMAT_1 / "run")!r})
print("exporting", file=sys.stderr, flush=True)
agent.export("policy.onnx")"""
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.partition("exporting\n")[2]) == (0, "")
