"""The driver's side of a run on workers: it orders their updates, and replaces those that are lost."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import ray
from ray.exceptions import RayError

from acktr.algorithm.interface import Interruptible, UpdatePlan, UpdateReport
from acktr.cluster.connection import Connection, connect
from acktr.cluster.member import Answer, page_count
from acktr.cluster.project import Project, Work
from acktr.cluster.roster import START_SECONDS, Lost, Roster, look_for_signal
from acktr.common.cores import usable_cores
from acktr.common.processes import packed_request
from acktr.common.steering import Request
from acktr.errors import InputError, RunWarning, TrainingError
from acktr.runs.state import RunState

_MAX_LOSSES_IN_A_ROW = 5
_MAX_WORKERS_PER_CORE = 4
_ANSWER_SECONDS = 10  # for each of the first three to stay silent
_SECONDS_BETWEEN_ADMISSIONS = 60  # each starts the episodes and the tracing anew


class Crew:
    """A `Trainer`. The driver's policy follows the workers', so that new ones can start from it."""

    def __init__(self, run: RunState, address: str | None) -> None:
        task, network, start = run.require_task(), run.network, run.snapshot(with_optimizers=True)
        settings, self._project = run.settings, None
        task.require_maker()
        if (
            not (address or ray.is_initialized())
            and settings.workers > _MAX_WORKERS_PER_CORE * usable_cores()
        ):
            raise InputError(
                f"workers is {settings.workers}; on one machine the limit is {_MAX_WORKERS_PER_CORE} "
                "for each core. Lower it, or give a cluster's ray_address."
            )
        if address:
            self._project = Project.of([Work(task, settings, network)])
        try:
            self._recipe = cloudpickle.dumps((task, network)), task.module
        except Exception as error:
            message = f"The environment or the network cannot be sent to a worker: {error}."
            raise InputError(message) from error
        self._policy, self._stopwatch = run.policy, run.stopwatch
        self._address, self._settings = address, settings
        # One more page is for the report. With it there are several, which Ray returns as a list.
        self._answer_pages = page_count(sum(array.nbytes for array in run.policy.arrays().values())) + 1
        # The task travels in the recipe, and evaluations stay here.
        theirs = dataclasses.replace(settings, wrappers=(), eval_env="")
        self._start = dataclasses.replace(start, arrays={}, settings=theirs)
        self._optimizers = start.named("optimizer/")
        self._connection: Connection | None = None
        self._roster: Roster | None = None
        self._has_learned = False  # the members have newer optimizers than the driver
        self._next_admission, self._briefed_at = 0.0, 0

    def start(self, backend: str, steps: int) -> str:
        """The workers are hired at the first update, where a signal can end the wait for them."""
        settings = self._settings
        if self._connection is None:
            self._connection, self._backend = connect(self._address, self._project), backend
        if (
            self._connection.is_private
            and self._connection.room(settings.device, settings.workers) < settings.workers
        ):
            self.close()
            raise InputError(
                f"device is gpu, but this machine has fewer GPUs than its {settings.workers} workers."
            )
        return self._backend

    def update(self, plan: UpdatePlan, interruptible: Interruptible) -> UpdateReport:
        look_for_signal(interruptible)  # here no member is in the middle of an update
        count = self._answer_pages
        letters = self._insist(
            lambda member: member.update.options(num_returns=count).remote(plan, count),
            plan.steps,
            interruptible,
        )
        answers = [Answer.read(letter) for letter in letters]
        self._policy.assign(answers[0].policy)
        self._policy.masked, self._has_learned = any(answer.masked for answer in answers), True
        self._stopwatch.lap("other", answers[0].seconds)
        return UpdateReport.join([answer.report for answer in answers])

    def reach(self, request: Request, steps: int) -> list[Any]:
        letter = packed_request(request)
        answers = self._insist(lambda member: member.reach.remote(letter), steps, contextlib.nullcontext)
        for refusal in (answer for answer in answers if isinstance(answer, InputError)):
            raise refusal
        return [one for share in answers for one in share]

    def arrays(self) -> Mapping[str, np.ndarray]:
        """Those of the first member that answers, or else the last that any gave."""
        deadline = time.monotonic() + 3 * _ANSWER_SECONDS
        for member in self._roster.members if self._roster and self._has_learned else ():
            if time.monotonic() > deadline:
                break
            with contextlib.suppress(RayError):
                shared = ray.get(member.optimizers.remote(), timeout=_ANSWER_SECONDS)
                self._optimizers = {name: np.array(a) for name, a in shared.items()}  # out of Ray's memory
                self._has_learned = False
                break
        if self._has_learned:
            self._has_learned = False
            _warn(
                "No worker answers. The weights are kept, but the optimizers go back to the last checkpoint."
            )
        return self._optimizers

    def close(self) -> None:
        self._dismiss()
        self._connection = None

    def _insist(self, call: Callable[[Any], Any], steps: int, interruptible: Interruptible) -> list[Any]:
        """Makes the call of each member, and of new ones if any is lost."""
        losses = 0
        while True:
            try:
                return self._attempt(call, steps, interruptible)
            except Lost as loss:
                self._dismiss()  # the others may be at different points of the update
                if (losses := losses + 1) == _MAX_LOSSES_IN_A_ROW:
                    message = f"Workers were lost {losses} times in a row at step {steps:,}. {loss}"
                    raise TrainingError(message) from None
                _warn(f"A worker was lost at step {steps:,}, and is being replaced. {loss}")
            except BaseException:
                self._dismiss()
                raise

    def _attempt(self, call: Callable[[Any], Any], steps: int, interruptible: Interruptible) -> list[Any]:
        assert self._connection
        settings, roster = self._settings, self._roster
        if roster is None:
            roster = self._roster = Roster(
                self._connection, settings.workers, settings.device, settings.env_timeout
            )
            roster.await_placement(interruptible)
            self._brief(roster, steps, interruptible)
        elif time.monotonic() > self._next_admission and roster.admit():
            self._brief(roster, steps, interruptible)
        tracing = START_SECONDS if steps == self._briefed_at else 0
        return roster.gather([*map(call, roster.members)], interruptible, tracing)

    def _brief(self, roster: Roster, steps: int, interruptible: Interruptible) -> None:
        members, wanted = roster.members, self._settings.workers
        if len(members) < wanted:
            _warn(f"Ray has room for {len(members)} of {wanted} workers. The others join when it has more.")
        start = dataclasses.replace(
            self._start,
            arrays={**self._policy.arrays(), **self.arrays()},
            progress=dataclasses.replace(self._start.progress, steps=steps),
            masked=self._policy.masked,
        )
        brief = ray.put(start), *self._recipe, self._backend
        starts = [member.start.remote(*brief, rank, members) for rank, member in enumerate(members)]
        roster.gather(starts, interruptible, START_SECONDS)
        self._briefed_at = steps
        self._next_admission = time.monotonic() + _SECONDS_BETWEEN_ADMISSIONS

    def _dismiss(self) -> None:
        if self._roster and ray.is_initialized():
            self._roster.call_off()
            self.arrays()
            self._roster.dismiss()
        self._roster = None


def _warn(message: str) -> None:
    warnings.warn(message, RunWarning, stacklevel=1)
