"""Keeps decompositions up to date in the background, on a schedule that no thread timing can change.

A snapshot taken at update t is installed at update t + lag, and the caller waits if it is late. The snapshot
lives in variables and the thread only runs ahead, so a checkpoint holds a pending decomposition too.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from acktr import arrays
from acktr.arrays import Tensor
from acktr.curvature.decomposer import Decomposer, Renewal
from acktr.curvature.factors import Decomposition
from acktr.curvature.state import State, by_path
from acktr.curvature.teamwork import pool
from acktr.errors import require_range
from acktr.runtime.team import Team

_NOT_PENDING = -1
Period = int | Callable[[int], int]  # or a function of the factor's size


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


class DecompositionQueue:
    """The decompositions that share a schedule. The rest of the team computes those not its `own`."""

    def __init__(
        self,
        decompositions: Sequence[Decomposition],
        schedule: Timing,
        team: Team,
        own: Collection[Decomposition],
    ) -> None:
        self._xp = xp = arrays.of(decompositions[0].results[0])
        self._decompositions, self._schedule, self._team = decompositions, schedule, team
        self.decomposer = Decomposer(decompositions, own, team)
        self._next_snapshot = xp.variable(xp.cast(0, xp.int64))  # the update at which it is taken
        self._due = xp.variable(
            xp.cast(_NOT_PENDING, xp.int64)
        )  # the update at which `_pending` is installed
        self._pending = [
            [xp.variable(xp.zeros_like(tensor)) for tensor in each.snapshot()]
            for each in (decompositions if schedule.lag else [])
        ]

    def advance(self, update: Tensor) -> None:
        """Does what is due after `update` (from 1) updates of the averages. Repeating it does nothing."""
        xp = self._xp
        if self._schedule.lag:
            xp.when((self._due > _NOT_PENDING) & (update >= self._due), self._install_pending)
        is_free = xp.equal(self._due, _NOT_PENDING)
        xp.when(is_free & (update >= xp.maximum(self._next_snapshot, 1)), lambda: self._renew(update))

    def state(self) -> State:
        pending = [variable for snapshot in self._pending for variable in snapshot]
        return by_path(_next_snapshot=self._next_snapshot, _due=self._due, pending=pending)

    def _renew(self, update: Tensor) -> None:
        xp = self._xp
        pool(self._team, [average for each in self._decompositions for average in each.averages()])
        snapshots = [each.snapshot() for each in self._decompositions]
        if self._schedule.lag:  # the first result is awaited, so that no raw gradient is ever applied
            is_first = xp.equal(self._next_snapshot, 0)
            xp.cond(is_first, lambda: self._install(snapshots), lambda: self._submit(snapshots, update))
        else:
            self._install(snapshots)
        # Early averages change fast, so the intervals double up to the period.
        xp.assign(self._next_snapshot, update + xp.minimum(update, self._schedule.period))

    def _submit(self, snapshots: Sequence[Sequence[Tensor]], update: Tensor) -> None:
        for variables, snapshot in zip(self._pending, snapshots, strict=True):
            for variable, tensor in zip(variables, snapshot, strict=True):
                self._xp.assign(variable, tensor)
        self._xp.assign(self._due, update + self._schedule.lag)
        self._xp.on_host(self.decomposer.submit, [snapshots])

    def _install_pending(self) -> None:
        self._install([[self._xp.read(variable) for variable in snapshot] for snapshot in self._pending])
        self._xp.assign(self._due, _NOT_PENDING)

    def _install(self, snapshots: Sequence[Sequence[Tensor]]) -> None:
        old_results = [each.results for each in self._decompositions]
        renewals = list(map(Renewal, snapshots, old_results))
        turns = self._team if self._team.size > 1 else None
        results = self._xp.on_host(self.decomposer.collect, [renewals], like=old_results, turns=turns)
        for decomposition, values in zip(self._decompositions, results, strict=True):
            decomposition.install(values)
