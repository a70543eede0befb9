"""Runs a suite's runs side by side, each in a process of its own on its own cores."""

import dataclasses
import json
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

from acktr.bench.board import Board
from acktr.bench.plan import Run
from acktr.bench.results import path_of
from acktr.common.vector import core_ids
from acktr.runs.signals import Signals


class Pool:
    def __init__(self, out: Path, jobs: int | None) -> None:
        self._out, self._jobs = out, jobs
        self._processes: list[subprocess.Popen[str]] = []
        self._lock, self._stopping = threading.Lock(), False
        self._free: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        self.failures: dict[str, str] = {}  # the cause, by the run's name

    def run(self, runs: Sequence[Run], board: Board) -> None:
        """A signal saves the runs under way, and is then raised."""
        cores = core_ids()
        width = min(self._jobs or len(cores), len(runs))
        for slot in range(width):
            self._free.put(cores[slot % len(cores) :: width])
        with Signals() as signals, futures.ThreadPoolExecutor(width) as threads:
            pending = [threads.submit(self._attend, run, board) for run in runs]
            try:
                with signals.allowed():
                    for future in futures.as_completed(pending):
                        future.result()
            finally:
                with self._lock:
                    self._stopping = True
                for process in self._processes:
                    process.terminate()

    def _attend(self, run: Run, board: Board) -> None:
        cores, log = self._free.get(), self._out / "runs" / f"{run.name}.log"
        try:
            with self._lock:
                if self._stopping:
                    return
                process = self._start(run, cores, log)
            with process:
                for line in process.stdout or ():
                    if steps := re.fullmatch(r"acktr steps (\d+)\n", line):
                        board.advance(run, int(steps[1]))
        finally:
            self._free.put(cores)
        if not process.returncode and path_of(run, self._out).exists():
            board.finish(run, None)
        elif not self._stopping:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            killed = f"Signal {-process.returncode} ended its process." if process.returncode < 0 else ""
            self.failures[run.name] = (
                killed or last_line or f"Its process ended with status {process.returncode}."
            )
            board.finish(run, f"{self.failures[run.name]} See {log}.")

    def _start(self, run: Run, cores: list[int], log: Path) -> subprocess.Popen[str]:
        order = json.dumps([dataclasses.asdict(run), str(self._out), cores])
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as errors:
            # In its own session, Ctrl-C reaches a run only through this process, which then starts no other.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "acktr.bench.worker", order],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        self._processes.append(process)
        return process
