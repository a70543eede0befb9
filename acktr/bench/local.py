"""Carries out runs on this machine, each in a process of its own on its own cores."""

import dataclasses
import json
import os
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from acktr.bench.plan import Run
from acktr.bench.results import result_path
from acktr.common.cores import core_ids, thread_limits, usable_cores


class _Share(NamedTuple):
    """One job's part of the machine. Under a quota, it may run on more cores than it may keep busy."""

    core_ids: list[int]
    cores: int


class Processes:
    def __init__(self, out: Path, jobs: int | None, runs: int) -> None:
        ids, cores = core_ids(), usable_cores()
        self._out, self.width = out, min(jobs or cores, runs)
        self._processes: list[subprocess.Popen[str]] = []
        self._lock, self._stopping = threading.Lock(), False
        self._free: queue.SimpleQueue[_Share] = queue.SimpleQueue()
        for slot in range(self.width):
            own_cores = len(range(slot % cores, cores, self.width))
            self._free.put(_Share(ids[slot % len(ids) :: self.width], own_cores))

    def carry_out(self, run: Run, advance: Callable[[int], None]) -> str | None:
        share, log = self._free.get(), run.log_in(self._out)
        earlier_bytes = log.stat().st_size if log.exists() else 0
        try:
            with self._lock:
                if self._stopping:
                    return "It was not started."
                process = self._start(run, share, log)
            with process:
                for line in process.stdout or ():
                    if steps := re.fullmatch(r"acktr steps (\d+)\n", line):
                        advance(int(steps[1]))
        finally:
            self._free.put(share)
        if not process.returncode and result_path(run, self._out).exists():
            return None
        last_line = log.read_bytes()[earlier_bytes:].decode(errors="replace").strip().rpartition("\n")[2]
        killed = f"Signal {-process.returncode} ended its process." if process.returncode < 0 else ""
        cause = killed or last_line or f"Its process ended with status {process.returncode}."
        return f"{cause} See {log}."

    def stop(self) -> None:
        """Each run saves itself at SIGTERM."""
        with self._lock:
            self._stopping = True
        for process in self._processes:
            process.terminate()

    def _start(self, run: Run, share: _Share, log: Path) -> subprocess.Popen[str]:
        order = json.dumps([dataclasses.asdict(run), str(self._out), share.core_ids])
        variables = {**thread_limits(share.cores), **os.environ, "ACKTR_CORES": str(share.cores)}
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            # In its own session, Ctrl-C reaches a run only through this process, which then starts no other.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "acktr.bench.worker", order],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        self._processes.append(process)
        return process
