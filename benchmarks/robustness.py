"""Kills a run again and again, and watches a long run's memory. Linux only.

python benchmarks/robustness.py soak memory
"""

import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from training import ACKTR_COMMAND, anonymous_memory, columns, main, verdict

from acktr.runs.folder import RunFolder

KILLS = 50
EARLY_SHARE = 0.2  # of the kills, which come during start-up


def soak(out: Path) -> list[bool]:
    """One command line starts and continues the run. It saves at each update, so kills hit saves."""
    run, rng = RunFolder(out / "soak"), random.Random(0)
    flags = ["--out", str(run.path), "--resume", "--checkpoint-seconds", "0"]
    command = [*ACKTR_COMMAND, "train", "CartPole-v1", "--steps", "1e9", *flags]
    failures, early, in_saves, start_up = 0, 0, 0, 0.0
    for _ in range(KILLS):
        before, started = {run.checkpoint_path(0), *run.checkpoints()}, time.monotonic()
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            if start_up and rng.random() < EARLY_SHARE:
                early += 1
                time.sleep(rng.uniform(0, start_up))
            else:
                while process.poll() is None and before >= set(run.checkpoints()):
                    time.sleep(0.01)
                start_up = time.monotonic() - started
                time.sleep(rng.uniform(0, 1))
            ended = process.poll() is not None
            process.kill()
            errors = process.communicate()[1]
        in_saves += any(run.path.rglob("*.partial"))
        failures += ended or bool(errors)
        print(errors, end="")

    total = run.newest().progress.steps + 5120
    failures += subprocess.call(
        [*ACKTR_COMMAND, "train", *flags, "--steps", str(total)], stdout=subprocess.DEVNULL
    )
    progress, episodes = columns(run.path / "progress.csv"), columns(run.path / "monitor.csv")
    unbroken = np.array_equal(progress["total_timesteps"], np.arange(512, total + 1, 512))
    in_order = np.all(np.diff(progress["time"]) > 0) and np.isin(episodes["t"], progress["time"]).all()
    print(f"Of {KILLS} kills, {early} came in start-up and {in_saves} left a half-written file.")
    return [
        verdict("Soak: resumes that failed or complained", failures, most=0),
        verdict(
            f"Soak: the logs have each update once, to step {total:,}", bool(unbroken and in_order), least=1
        ),
    ]


def memory(out: Path) -> list[bool]:
    """Ten times the default budget, with checkpoints and evaluations."""
    flags = ["--steps", "1e7", "--eval-every", "5e5", "--checkpoint-seconds", "30"]
    samples = []
    command = [*ACKTR_COMMAND, "train", "InvertedPendulum-v5", *flags, "--out", str(out / "long")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            samples.append(anonymous_memory(process.pid))
            time.sleep(1)
    tenths = [float(np.median(part)) for part in np.array_split(samples, 10)]
    print("RssAnon in each tenth of the run, GB:", *(f"{size:.3f}" for size in tenths))
    return [
        verdict("Long run: exit status", process.returncode, most=0),
        verdict("Long run: memory in the last tenth over the second", tenths[-1] / tenths[1], most=1.05),
    ]


if __name__ == "__main__":
    sys.exit(main({"soak": soak, "memory": memory}, __doc__))
