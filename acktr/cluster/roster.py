"""A run's Ray actors: those at work, and those that Ray has yet to find room for."""

import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from acktr.algorithm.interface import Interruptible
from acktr.cluster.connection import Connection
from acktr.cluster.member import Member
from acktr.errors import EXPECTED, RunWarning, TrainingError, one_line

START_SECONDS = 60  # added to the first waits, for imports and tracing
_GRACE_SECONDS = 20  # for the rest to be placed, once one is
_PARTING_SECONDS = 10


class Lost(TrainingError):
    """A worker's process or node has gone, through no fault that the run could report."""


class Roster:
    """Those that wait stay as requests, which an autoscaler sees. All end when this is dropped."""

    def __init__(self, connection: Connection, count: int, device: str, patience: float) -> None:
        hiring = Member.options(**connection.resources(device))  # type: ignore[attr-defined]
        hired = [hiring.remote(device) for _ in range(count)]
        self._waiting = {member.is_placed.remote(): member for member in hired}
        self._patience = patience
        self._grace = patience + START_SECONDS if connection.is_private else _GRACE_SECONDS
        self.members: list[Any] = []
        # They hold each other's handles, so Ray would never collect them.
        self._kill = weakref.finalize(self, _kill, hired)
        self._kill.atexit = False

    def admit(self) -> bool:
        """Adds those that have been placed since the last call. Returns whether there were any."""
        placed = (
            ray.wait(list(self._waiting), num_returns=len(self._waiting), timeout=0)[0]
            if self._waiting
            else []
        )
        self.members += [self._waiting.pop(call) for call in placed]
        return bool(placed)

    def await_placement(self, interruptible: Interruptible) -> None:
        """Until all are placed, or some are and the rest have had their time."""
        if not self._await(1, self._grace, interruptible):
            message = f"Ray has no room for a worker. Waiting up to {self._patience:g} s (env_timeout)."
            warnings.warn(message, RunWarning, stacklevel=1)
            if not self._await(1, self._patience, interruptible):
                raise TrainingError(f"Ray found no room for a worker in {self._patience:g} s (env_timeout).")
        self._await(len(self._waiting), self._grace, interruptible)
        self.admit()

    def _await(self, count: int, seconds: float, interruptible: Interruptible) -> bool:
        deadline = time.monotonic() + seconds
        while len(ray.wait(list(self._waiting), num_returns=count, timeout=1)[0]) < count:
            look_for_signal(interruptible)
            if time.monotonic() > deadline:
                return False
        return True

    def gather(
        self, calls: Sequence[Any], interruptible: Interruptible, extra_seconds: float = 0
    ) -> list[Any]:
        """Raises the first failure, since the other members would wait for the failed one for ever.

        A call may be a list of references, which are all ready at once.
        """
        by_first = {call[0] if isinstance(call, list) else call: call for call in calls}
        pending, deadline = list(by_first), time.monotonic() + self._patience + extra_seconds
        results: dict[Any, Any] = {}
        while pending:
            done, pending = ray.wait(pending, timeout=1)
            results |= {first: _result(by_first[first]) for first in done}
            if not done:
                look_for_signal(interruptible)
                if time.monotonic() > deadline:
                    raise Lost(f"It has not answered for {self._patience:g} seconds (env_timeout).")
        return [results[first] for first in by_first]

    def call_off(self) -> None:
        for member in self.members:
            member.call_off.remote()

    def dismiss(self) -> None:
        if partings := [member.close.remote() for member in self.members]:
            ray.wait(partings, num_returns=len(partings), timeout=_PARTING_SECONDS)
        self._kill()


def look_for_signal(interruptible: Interruptible) -> None:
    """Not within Ray's own wait, which would rewrite the exception."""
    with interruptible():
        pass


def _kill(members: Sequence[Any]) -> None:
    for member in members if ray.is_initialized() else ():
        ray.kill(member)


def _result(call: Any) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, EXPECTED):
            raise error.cause from None
        raise TrainingError(f"A worker failed:\n{error.traceback_str}") from None
    except (RayActorError, OutOfMemoryError) as error:
        raise Lost(one_line(error)) from None
    except RayError as error:
        raise TrainingError(f"Ray failed: {one_line(error)}") from error
