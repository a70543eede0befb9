"""Processes that each train and score one agent after another, on cores of their own."""

import contextlib
import dataclasses
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from acktr.common.cores import core_ids, thread_limits, usable_cores
from acktr.common.processes import STOP_SIGNALS, end_with_parent
from acktr.errors import EXPECTED, InputError, RunWarning, describe, one_line
from acktr.runs.signals import Signals

STAGES = 5  # equal parts of a run. After each but the last, it may be pruned.
_RUNS_PER_PROCESS = 12  # TensorFlow keeps some memory of every run


class Order(NamedTuple):
    config: Mapping[str, Any]
    seed: int
    score: str
    episodes: int


class Outcome(NamedTuple):
    score: float | None = None  # None if the run was pruned or has failed
    failure: str = ""
    warnings: tuple[str, ...] = ()


class Job(NamedTuple):
    order: Order
    finish: Callable[[Outcome], None]
    goes_on: Callable[[int, float], bool] = lambda stage, score: (
        True
    )  # with the score of its training episodes


class Trainees:
    def __init__(self, width: int, signals: Signals) -> None:
        ids, cores, self._signals = core_ids(), usable_cores(), signals
        self._all = [
            _Trainee(ids[slot % len(ids) :: width], len(range(slot % cores, cores, width)))
            for slot in range(width)
        ]

    def carry_out(self, jobs: Iterator[Job]) -> None:
        """A job is drawn only when a process is free for it, so that it can use all results so far."""
        while True:
            for trainee in self._all:
                if not trainee.job and (job := next(jobs, None)):
                    trainee.begin(job)
            if not (busy := {trainee.pipe: trainee for trainee in self._all if trainee.job}):
                return
            with self._signals.allowed():
                ready = multiprocessing.connection.wait(list(busy))
            for pipe, trainee in busy.items():
                if pipe in ready:
                    trainee.listen()

    def close(self) -> None:
        for trainee in self._all:
            trainee.end()


@dataclasses.dataclass
class _Trainee:
    core_ids: list[int]
    cores: int
    job: Job | None = None
    _process: Any = None
    _runs: int = 0

    def begin(self, job: Job) -> None:
        if self._runs == _RUNS_PER_PROCESS:
            self.end()
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self._process, self._runs = (
                context.Process(target=_work, args=(theirs, self.core_ids, self.cores)),
                0,
            )
            self._process.start()
            theirs.close()
        self.job, self._runs = job, self._runs + 1
        self._send(job.order)

    def listen(self) -> None:
        assert self.job
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            message = Outcome(failure=f"Its process ended with status {self.end()}.")
        if not isinstance(message, Outcome):
            self._send(self.job.goes_on(*message))
            return
        job, self.job = self.job, None
        job.finish(message)

    def end(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        self.pipe.close()
        process.join(0 if self.job else 2)
        process.kill()
        process.join()
        return process.exitcode

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `listen` reports a death
            self.pipe.send(message)


def _work(pipe: Connection, own_ids: list[int], cores: int) -> None:
    if hasattr(os, "sched_setaffinity"):  # before TensorFlow sizes its thread pools
        os.sched_setaffinity(0, own_ids)
    os.environ.update({**thread_limits(cores), **os.environ, "ACKTR_CORES": str(cores)})
    for number in STOP_SIGNALS:  # sent to a whole job, they are the parent's to act on
        signal.signal(number, lambda *_: None)
    end_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            order = pipe.recv()
            with warnings.catch_warnings(record=True) as caught:
                try:
                    outcome = Outcome(_trained_score(order, pipe))
                except Exception as error:
                    outcome = Outcome(
                        failure=one_line(error) if isinstance(error, EXPECTED) else describe(error)
                    )
            ours = (str(warning.message) for warning in caught if issubclass(warning.category, RunWarning))
            pipe.send(outcome._replace(warnings=tuple(ours)))


def _trained_score(order: Order, pipe: Connection) -> float | None:
    """It begins its run as `acktr train --config` does, so that the best trial's file repeats it."""
    from acktr.agent import ACKTR, Metrics
    from acktr.runs.state import RunState

    settings = {**order.config, "seed": order.seed}
    agent = ACKTR.from_state(RunState.begin(settings.pop("env"), settings.pop("preset"), None, settings))
    passed, is_pruned = 0, False

    def goes_on(metrics: Metrics) -> bool:
        nonlocal passed, is_pruned
        stage = STAGES * metrics.total_timesteps // agent.settings.steps
        score = metrics.eprewmean if order.score == "return" else metrics.success_rate
        if passed < stage < STAGES and not math.isnan(score):
            pipe.send((passed := stage, score))
            is_pruned = not pipe.recv()
        return not is_pruned

    with contextlib.closing(agent):
        agent.learn(callback=goes_on)
    if is_pruned:
        return None
    deterministic = not agent.state.require_task().is_atari  # the likeliest actions can stall in a game
    scores = agent.evaluate(order.episodes, seed=order.seed, deterministic=deterministic)
    if order.score == "return":
        return statistics.fmean(scores)
    if math.isnan(scores.success_rate) and not agent.state.progress.reports_success:
        raise InputError("The environment's info has no is_success, so there is no success rate.")
    return 0.0 if math.isnan(scores.success_rate) else scores.success_rate
