"""Runs a suite's runs side by side, and notes those that fail."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Protocol

from acktr.bench.board import Board
from acktr.bench.plan import Run
from acktr.runs.signals import Signals


class Host(Protocol):
    """Where runs are carried out: on this machine, or on a cluster."""

    width: int  # runs at a time

    def carry_out(self, run: Run, advance: Callable[[int], None]) -> str | None:
        """Returns the cause of a failure, or None once the result is in the suite's folder."""

    def stop(self) -> None:
        """Ends the runs under way, and starts no other."""


class Pool:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self.failures: dict[str, str] = {}  # the cause, by the run's name

    def run(self, runs: Sequence[Run], host: Host, board: Board) -> None:
        """A signal stops the runs under way, and is then raised."""
        with Signals() as signals, futures.ThreadPoolExecutor(host.width) as threads:
            pending = [threads.submit(self._attend, run, host, board) for run in runs]
            try:
                with signals.allowed():
                    for future in futures.as_completed(pending):
                        future.result()
            finally:
                self._stopping.set()
                host.stop()

    def _attend(self, run: Run, host: Host, board: Board) -> None:
        if self._stopping.is_set():
            return
        failure = host.carry_out(run, functools.partial(board.advance, run))
        if failure and not self._stopping.is_set():
            self.failures[run.name] = failure
        if not failure or run.name in self.failures:
            board.finish(run, failure)
