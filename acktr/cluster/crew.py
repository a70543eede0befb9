"""The driver's side of a run on workers: it orders their updates, and replaces those that are lost."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from acktr.cluster.connection import Connection, connect
from acktr.cluster.member import Answer, Member
from acktr.cluster.project import needs_project
from acktr.common.stopwatch import Stopwatch
from acktr.common.task import Task
from acktr.common.vector import usable_cores
from acktr.errors import InputError, RunWarning, TrainingError, describe
from acktr.policies import ActorCritic
from acktr.runs.snapshot import Snapshot
from acktr.updates import Interruptible, Order, Update

_MAX_LOSSES_IN_A_ROW = 5
_MAX_WORKERS_PER_CORE = 4
_PARTING_SECONDS = 10
_ANSWER_SECONDS = 60
_SECONDS_BETWEEN_LOOKS = 30  # for room, while workers are missing


class _Lost(TrainingError):
    """A worker's process or node has gone, through no fault that the run could report."""


class Crew:
    """A `Trainer`. The driver's `policy` follows the workers', so that a new crew can start from it."""

    def __init__(
        self, policy: ActorCritic, task: Task, network: Any, start: Snapshot, address: str | None
    ) -> None:
        if task.fixed_count:
            raise InputError("Workers make their own environments. Pass an id or a factory.")
        if (
            not address
            and not ray.is_initialized()
            and start.settings.workers > _MAX_WORKERS_PER_CORE * usable_cores()
        ):
            raise InputError(
                f"workers is {start.settings.workers}; on one machine the limit is {_MAX_WORKERS_PER_CORE} "
                "for each core. Lower it, or give a cluster's ray_address."
            )
        try:
            self._recipe = cloudpickle.dumps((task, network))
        except Exception as error:
            raise InputError(
                f"The environment or the network cannot be sent to a worker: {error}."
            ) from error
        self._policy, self._task, self._address, self._settings = policy, task, address, start.settings
        self._start, self._optimizers = dataclasses.replace(start, arrays={}), start.named("optimizer/")
        self._connection: Connection | None = None
        self._members: list[Any] = []
        self._has_learned = False  # the members have newer optimizers than the driver
        self._makes_do, self._next_look = False, 0.0

    def start(self, backend: str, steps: int) -> str:
        """The workers are hired at the first update, where a signal can end the wait for them."""
        if self._connection is None:
            needed = needs_project(self._task, self._settings)
            project = (self._start.folder or str(Path.cwd())) if needed else None
            self._connection, self._backend = connect(self._address, project), backend
        if self._connection.is_private and (gpus := self._room()) < self._settings.workers:
            self.close()
            raise InputError(f"device is gpu, and each worker needs one, but this machine has {gpus}.")
        return self._backend

    def update(self, order: Order, stopwatch: Stopwatch, interruptible: Interruptible) -> Update:
        answers = self._attempt(order, interruptible)
        self._policy.assign(answers[0].policy)
        self._policy.masked, self._has_learned = any(answer.masked for answer in answers), True
        stopwatch.lap("other", answers[0].seconds)
        return Update.join([answer.update for answer in answers])

    def arrays(self) -> Mapping[str, np.ndarray]:
        """Those of the first member that answers, or else the last that any gave."""
        for member in self._members if self._has_learned else ():
            with contextlib.suppress(RayError):
                self._optimizers = dict(ray.get(member.optimizers.remote(), timeout=_ANSWER_SECONDS))
                self._has_learned = False
                break
        return self._optimizers

    def close(self) -> None:
        self._dismiss()
        self._connection = None

    def _attempt(self, order: Order, interruptible: Interruptible) -> list[Answer]:
        losses, size = 0, len(self._members)
        if 0 < size < self._settings.workers and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if self._room() > size:
                self._dismiss()
        while True:
            with interruptible():
                pass
            try:
                if not self._members:
                    self._hire(order.steps, interruptible)
                return _gather([member.update.remote(order) for member in self._members], interruptible)
            except _Lost as loss:
                self._dismiss()  # the others may be at different points of the update
                losses, self._makes_do = losses + 1, True
                if losses == _MAX_LOSSES_IN_A_ROW:
                    message = f"Workers were lost {losses} times in a row at step {order.steps:,}. {loss}"
                    raise TrainingError(message) from None
                _warn(f"A worker was lost at step {order.steps:,}, and is being replaced. {loss}")
            except BaseException:
                self._dismiss()
                raise

    def _hire(self, steps: int, interruptible: Interruptible) -> None:
        """The first crew waits for room, which an autoscaler takes as a request. Later ones make do."""
        assert self._connection
        wanted, patience = self._settings.workers, self._settings.env_timeout
        room, deadline = self._room(), time.monotonic() + patience
        size = max(room, 1) if self._makes_do else wanted
        if room < wanted:
            plan = (
                f"Waiting up to {patience:g} s (env_timeout)" if room < size else "They take all environments"
            )
            _warn(f"The cluster has room for {room} of the {wanted} workers. {plan}.")

        def watch() -> None:
            if time.monotonic() > deadline:
                raise TrainingError(f"The workers have not all started after {patience:g} s (env_timeout).")
            if self._makes_do and 0 < self._room() < size:  # a node's death may be known only later
                raise _Lost("Its node has gone.")

        hiring = Member.options(**self._connection.resources(self._settings.device))  # type: ignore[attr-defined]
        self._members = [hiring.remote() for _ in range(size)]
        start = dataclasses.replace(
            self._start,
            arrays=self._policy.arrays() | self._optimizers,
            progress=dataclasses.replace(self._start.progress, steps=steps),
            masked=self._policy.masked,
        )
        brief = ray.put(start), self._task.origin, self._recipe, self._backend
        starts = [
            member.start.remote(*brief, rank, self._members) for rank, member in enumerate(self._members)
        ]
        _gather(starts, interruptible, watch)

    def _room(self) -> int:
        """For how many of the workers, if nothing else ran on the cluster."""
        assert self._connection
        return self._connection.room(self._settings.device, self._settings.workers)

    def _dismiss(self) -> None:
        if not (self._members and ray.is_initialized()):
            self._members = []
            return
        for member in self._members:
            member.call_off.remote()
        self.arrays()
        members, self._members, self._has_learned = self._members, [], False
        ray.wait(
            [member.close.remote() for member in members], num_returns=len(members), timeout=_PARTING_SECONDS
        )
        for member in members:
            ray.kill(member)


def _gather(
    calls: Sequence[Any], interruptible: Interruptible, watch: Callable[[], None] = lambda: None
) -> list[Any]:
    """Raises the first failure, since the other members would wait for the failed one for ever."""
    pending = list(calls)
    results: dict[Any, Any] = {}
    while pending:
        done, pending = ray.wait(pending, timeout=1)
        results |= {call: _result(call) for call in done}
        if not done:
            with interruptible():  # not within Ray's own wait, which would rewrite the exception
                pass
            watch()
    return [results[call] for call in calls]


def _warn(message: str) -> None:
    warnings.warn(message, RunWarning, stacklevel=1)


def _result(call: Any) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, InputError | TrainingError):
            raise error.cause from None
        raise TrainingError(f"A worker failed with {describe(error.cause)}") from error
    except (RayActorError, OutOfMemoryError) as error:
        raise _Lost(" ".join(str(error).split())) from None
    except RayError as error:
        raise TrainingError(f"Ray failed: {' '.join(str(error).split())}") from error
