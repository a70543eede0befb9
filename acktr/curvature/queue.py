"""Runs decompositions in the background, on a schedule that no thread timing can change.

A snapshot taken at update t is installed at update t + lag, and the caller waits if it is late. The snapshot
lives in variables and the worker only runs ahead, so a checkpoint holds a pending decomposition too.
"""

import ctypes
import functools
import operator
import platform
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.factors import Decomposition
from acktr.curvature.state import State, by_path
from acktr.curvature.teamwork import in_turn, pool
from acktr.errors import CurvatureWarning, TrainingError, require_range
from acktr.runtime.team import Team
from acktr.runtime.threads import Background

_NOT_PENDING = -1
_LARGE_BYTES = 2**22
Period = int | Callable[[int], int]  # or a function of the factor's size
Results = dict[int, Sequence[np.ndarray | None]]  # by decomposition; None where it failed


class Timing(NamedTuple):
    period: int  # updates between snapshots
    lag: int  # updates until a snapshot is installed; 0 is synchronous


def schedule_for(size: int, period: Period | None = None, lag: int | None = None) -> Timing:
    """The schedule for a factor, where the user sets none. A decomposition costs about size³."""
    tiers = {160: Timing(1, 0), 384: Timing(4, 1), 1024: Timing(10, 1)}
    default = next((schedule for largest, schedule in tiers.items() if size <= largest), Timing(20, 2))
    period = period(size) if callable(period) else period
    require_range("decompose_every", period, 1)
    return Timing(default.period if period is None else period, default.lag if lag is None else lag)


class _Worker:
    """The NumPy side of a queue."""

    def __init__(self, compute: Callable[[Sequence[np.ndarray]], Results], team: Team) -> None:
        self._compute, self._team, self._background = compute, team, Background("acktr-decomposition")
        self._job: tuple[Sequence[np.ndarray], Future[Results]] | None = None
        self.failure: Exception | None = None
        self.seconds_waited = self.seconds_computed = 0.0  # in the caller's time

    def submit(self, *snapshot: np.ndarray) -> None:
        copies = [array.copy() for array in snapshot]  # TensorFlow reuses the buffers
        self._job = copies, self._background.submit(lambda: self._compute_leanly(copies))

    def collect(self, length: int, *arrays: np.ndarray) -> list[np.ndarray]:
        """Takes a snapshot of that length, then the old results, which stay where a decomposition fails.

        The new results are the job's, if this snapshot is the one submitted, and else are computed here.
        """
        (job, self._job), snapshot = (self._job, None), arrays[:length]
        try:
            submitted = job and all(map(np.array_equal, job[0], snapshot))
            started = time.perf_counter()
            if job and submitted:
                own = job[1].result()
                self.seconds_waited += time.perf_counter() - started
            else:
                own = self._compute(snapshot)
                self.seconds_computed += time.perf_counter() - started
            joined = self._team.join(own, operator.or_)
            results = [result for index in sorted(joined) for result in joined[index]]
            if any(result is None for result in results):
                failed = "An eigendecomposition failed, in double precision too"
                if not any(old.any() for old in arrays[length:]):  # with no basis, every step would be zero
                    raise TrainingError(
                        f"{failed}, and it was the first. Look for huge values in the inputs."
                    )
                warnings.warn(f"{failed}. Its old basis is kept.", CurvatureWarning, stacklevel=1)
            return [old if new is None else new for old, new in zip(arrays[length:], results, strict=True)]
        except Exception as error:
            self.failure = error  # TensorFlow passes on only its text
            raise

    def _compute_leanly(self, snapshot: Sequence[np.ndarray]) -> Results:
        """LAPACK needs many times a large factor's memory, which sets the process's peak."""
        if max(array.nbytes for array in snapshot) < _LARGE_BYTES:
            return self._compute(snapshot)
        _release_spare_pages()
        results = self._compute(snapshot)
        _release_spare_pages()
        return results


class DecompositionQueue:
    """Keeps the decompositions that share a schedule up to date. The team computes those not its `own`."""

    def __init__(
        self,
        decompositions: Sequence[Decomposition],
        schedule: Timing,
        team: Team,
        own: Sequence[Decomposition],
    ) -> None:
        self._team = team
        self._decompositions, self._period, self._lag = list(decompositions), *schedule
        snapshots = [decomposition.snapshot() for decomposition in decompositions]
        lengths = [len(snapshot) for snapshot in snapshots]
        self.worker = _Worker(functools.partial(_compute_own, decompositions, own, lengths), team)
        self._next_snapshot = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._due = tf.Variable(_NOT_PENDING, dtype=tf.int64, trainable=False)
        kept = tf.nest.flatten(snapshots) if self._lag else []
        self.pending = [tf.Variable(tf.zeros(t.shape, t.dtype), trainable=False) for t in kept]

    def state(self) -> State:
        return by_path(_next_snapshot=self._next_snapshot, _due=self._due, pending=self.pending)

    def advance(self, update: tf.Tensor) -> None:
        """Does what is due after `update` (from 1) updates of the averages. Repeating it does nothing."""

        def take_snapshot() -> None:
            pool(self._team, [average for each in self._decompositions for average in each.averages()])
            snapshot = tf.nest.flatten([decomposition.snapshot() for decomposition in self._decompositions])
            if self._lag:  # the first result is awaited, so that no raw gradient is ever applied
                tf.cond(
                    tf.equal(self._next_snapshot, 0),
                    lambda: self._install(snapshot),
                    lambda: submit(snapshot),
                )
            else:
                self._install(snapshot)
            # Early averages change fast, so the intervals double up to the period.
            self._next_snapshot.assign(update + tf.minimum(update, self._period))

        def submit(snapshot: Sequence[tf.Tensor]) -> None:
            for variable, tensor in zip(self.pending, snapshot, strict=True):
                variable.assign(tensor)
            self._due.assign(update + self._lag)
            tf.numpy_function(self.worker.submit, snapshot, [])

        def install_pending() -> None:
            self._install([tf.convert_to_tensor(variable) for variable in self.pending])
            self._due.assign(_NOT_PENDING)

        if self._lag:
            tf.cond((self._due > _NOT_PENDING) & (update >= self._due), install_pending, lambda: None)
        is_due = tf.equal(self._due, _NOT_PENDING) & (update >= tf.maximum(self._next_snapshot, 1))
        tf.cond(is_due, take_snapshot, lambda: None)

    def _install(self, snapshot: Sequence[tf.Tensor]) -> None:
        variables = [variable for decomposition in self._decompositions for variable in decomposition.results]
        collect = functools.partial(self.worker.collect, len(snapshot))
        results = in_turn(self._team, collect, [*snapshot, *variables], [v.dtype for v in variables])
        for variable, result in zip(variables, results, strict=True):
            variable.assign(result)


def _compute_own(
    decompositions: Sequence[Decomposition],
    own: Sequence[Decomposition],
    lengths: Sequence[int],
    snapshot: Sequence[np.ndarray],
) -> Results:
    arrays = iter(snapshot)
    results: Results = {}
    for index, (decomposition, length) in enumerate(zip(decompositions, lengths, strict=True)):
        arguments = [next(arrays) for _ in range(length)]
        if decomposition in own:
            found = decomposition.attempt(*arguments)
            results[index] = [None] * len(decomposition.results) if found is None else found
    return results


def _release_spare_pages() -> None:
    """glibc keeps what each thread has freed, and lends none of it to another."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
