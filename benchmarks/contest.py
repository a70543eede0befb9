"""Runs trainers as processes that take turns, so that a change in the machine's speed hits them all."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

from training import anonymous_memory

CONTESTANTS = Path(__file__).parent / "contestants"
PYTHON37 = os.environ.get("PYTHON37", "python3.7")
STABLE_BASELINES = [
    "--upgrade pip wheel",
    "tensorflow==1.15.5 protobuf<3.21 stable-baselines==2.10.2 gym==0.17.3 opencv-python<4.6",
    "mujoco==2.3.3 imageio",  # the last that reads this Gymnasium's Hopper
    # Gymnasium needs a NumPy that TensorFlow 1.15 does not admit, but works with.
    "--no-deps gymnasium==0.28.1 numpy==1.21.6 farama-notifications jax-jumpy",
]
PEERS = {  # each: the Python that it needs, and the arguments of each `pip install`
    "sb2": (PYTHON37, STABLE_BASELINES),
    "authors": (PYTHON37, [*STABLE_BASELINES, "--no-deps stable-baselines==2.7.0"]),
    "sb3": (
        sys.executable,
        [
            "torch==2.13.0",
            "stable-baselines3==2.9.2 sb3-contrib==2.9.2 gymnasium[mujoco] ale-py opencv-python-headless",
            "sbx-rl==0.28.0",
        ],
    ),
    "rlgames": (sys.executable, ["torch==2.13.0", "rl-games==1.6.5 envpool==1.2.5"]),
}
PEER_OF = {name: name for name in PEERS} | {"sac": "sb3"}  # by script


def interpreter(script: str, environments: Path) -> Path:
    """A peer's own Python, which is set up from PyPI on first use."""
    if script not in PEER_OF:
        return Path(sys.executable)
    (base, installs), folder = PEERS[PEER_OF[script]], environments.absolute() / PEER_OF[script]
    if not (folder / "ready").exists():
        subprocess.check_call([base, "-m", "venv", "--clear", folder])
        for arguments in installs:
            subprocess.check_call([folder / "bin/pip", "install", "--quiet", *arguments.split()])
        (folder / "ready").touch()
    return folder / "bin/python"


class Contestant:
    """A script in `contestants/` with its arguments. It has made its first update once this exists."""

    def __init__(self, command: str, environments: Path, goal: float = math.inf) -> None:
        script, *arguments = command.split()
        python, self._errors = interpreter(script, environments), tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.report: dict[str, Any] = {"steps": 0, "arrived": False}
        self.peak_memory = 0.0  # RssAnon in GB
        self.seconds, started = 0.0, time.perf_counter()
        self.process = subprocess.Popen(
            [python, f"{script}.py", *arguments],
            cwd=CONTESTANTS,
            env={**os.environ, "GOAL": str(goal)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        threading.Thread(target=self._watch_memory, daemon=True).start()
        self._await(started)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()  # a contestant ends with its input
        self._errors.close()

    def turn(self, seconds: float) -> float:
        """Lets it make whole updates for at least that long. Returns their steps per second."""
        steps, started = self.report["steps"], time.perf_counter()
        print(seconds, file=self.process.stdin, flush=True)
        taken = self._await(started)
        return (self.report["steps"] - steps) / taken

    def run_until(self, seconds: float) -> None:
        """Until its own clock shows that time, it reaches its goal, or its budget is spent."""
        if self.seconds < seconds and not self.report["arrived"] and self.process.returncode is None:
            self.turn(seconds - self.seconds)

    @property
    def arrival(self) -> float:
        return self.seconds if self.report["arrived"] else math.inf

    def standing(self) -> str:
        place = "there" if self.report["arrived"] else "not there"
        return f"{place} at {self.seconds:.0f} s, {self.report['steps']:,} steps"

    def _watch_memory(self) -> None:
        with contextlib.suppress(OSError):  # it has ended
            while True:
                self.peak_memory = max(self.peak_memory, anonymous_memory(self.process.pid))
                time.sleep(0.1)

    def _await(self, started: float) -> float:
        line = next((line for line in self.process.stdout or () if line.startswith("{")), None)
        taken = time.perf_counter() - started
        self.seconds += taken
        if line:
            self.report = json.loads(line)
        elif self.process.wait():
            self._errors.seek(0)
            raise SystemExit(f"{self.process.args!r} failed:\n{self._errors.read()}")
        return taken
