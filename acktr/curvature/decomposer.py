"""The NumPy side of a queue. It computes decompositions, at once or ahead of need on another thread."""

import ctypes
import operator
import platform
import time
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from acktr.arrays import Tensor
from acktr.curvature.factors import Decomposition
from acktr.errors import CurvatureWarning, TrainingError
from acktr.runtime.team import Team
from acktr.runtime.threads import Background

_LARGE_BYTES = 2**22
_Snapshots = Sequence[Sequence[np.ndarray]]  # one for each decomposition
_Computed = dict[int, Sequence[np.ndarray | None]]  # results by the decomposition's index; None if it failed


class Renewal(NamedTuple):
    """What it takes to bring one decomposition up to date."""

    snapshot: Sequence[Tensor]
    old_results: Sequence[Tensor]  # they stay if the decomposition fails


class Decomposer:
    """Computes those of the decompositions that are its `own`, and gets the others from the team."""

    def __init__(
        self, decompositions: Sequence[Decomposition], own: Collection[Decomposition], team: Team
    ) -> None:
        self._own = {index: each for index, each in enumerate(decompositions) if each in own}
        self._team, self._background = team, Background("acktr-decomposition", awaited_at_exit=True)
        self._ahead: tuple[_Snapshots, Future[_Computed]] | None = None
        self.failure: Exception | None = None  # kept, since a graph passes on only its text
        self.seconds_waited = self.seconds_computed = 0.0  # in the caller's time

    def submit(self, snapshots: _Snapshots) -> None:
        """Starts on the snapshots in the background."""
        copies = [[array.copy() for array in snapshot] for snapshot in snapshots]
        self._ahead = copies, self._background.submit(lambda: self._compute_leanly(copies))

    def collect(self, renewals: Sequence[Renewal]) -> list[Sequence[np.ndarray | None]]:
        """The new results of each decomposition."""
        try:
            own = self._await_or_compute([renewal.snapshot for renewal in renewals])
            computed = self._team.join(own, operator.or_)
            failed = {index for index, results in computed.items() if results[0] is None}
            if failed:
                _report_failure(renewals)
            return [each.old_results if i in failed else computed[i] for i, each in enumerate(renewals)]
        except Exception as error:
            self.failure = error
            raise

    def _await_or_compute(self, snapshots: _Snapshots) -> _Computed:
        """After a checkpoint is restored, the snapshots may not be those that were submitted."""
        ahead, self._ahead = self._ahead, None
        was_submitted = ahead and _same(ahead[0], snapshots)
        started = time.perf_counter()
        if ahead and was_submitted:
            computed = ahead[1].result()
            self.seconds_waited += time.perf_counter() - started
        else:
            computed = self._compute(snapshots)
            self.seconds_computed += time.perf_counter() - started
        return computed

    def _compute(self, snapshots: _Snapshots) -> _Computed:
        computed: _Computed = {}
        for index, decomposition in self._own.items():
            results = decomposition.attempt(*snapshots[index])
            computed[index] = [None] * len(decomposition.results) if results is None else results
        return computed

    def _compute_leanly(self, snapshots: _Snapshots) -> _Computed:
        """LAPACK needs many times a large factor's memory, which sets the process's peak."""
        if max(array.nbytes for snapshot in snapshots for array in snapshot) < _LARGE_BYTES:
            return self._compute(snapshots)
        _release_spare_pages()
        computed = self._compute(snapshots)
        _release_spare_pages()
        return computed


def _same(these: _Snapshots, those: _Snapshots) -> bool:
    return all(all(map(np.array_equal, this, that)) for this, that in zip(these, those, strict=True))


def _report_failure(renewals: Sequence[Renewal]) -> None:
    failed = "An eigendecomposition failed, in double precision too"
    has_basis = any(result.any() for renewal in renewals for result in renewal.old_results)
    if not has_basis:  # every step would be zero
        raise TrainingError(f"{failed}, and it was the first. Look for huge values in the inputs.")
    warnings.warn(f"{failed}. Its old basis is kept.", CurvatureWarning, stacklevel=1)


def _release_spare_pages() -> None:
    """glibc keeps what each thread has freed, and lends none of it to another."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
