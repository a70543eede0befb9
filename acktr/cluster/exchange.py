"""A team whose members join their values by recursive doubling: each sends about log₂(size) messages."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from acktr.common.stopwatch import Stopwatch
from acktr.errors import TrainingError
from acktr.runtime.team import Team

T = TypeVar("T")
Label = tuple[int, int]  # the number of the join, and the sender's rank


class Mailbox:
    def __init__(self) -> None:
        self._letters: dict[Label, Any] = {}
        self._changed, self._closed = threading.Condition(), False

    def put(self, label: Label, value: Any) -> None:
        with self._changed:
            self._letters[label] = value
            self._changed.notify()

    def take(self, label: Label) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: label in self._letters or self._closed)
            if self._closed:
                raise TrainingError("The update was called off.")
            return self._letters.pop(label)

    def close(self) -> None:
        """Ends any wait for a member that will not answer."""
        with self._changed:
            self._closed = True
            self._changed.notify()


class Exchange(Team):
    """`send(rank, label, value)` puts a value into that member's mailbox, and need not wait."""

    def __init__(
        self,
        rank: int,
        size: int,
        environments: int,
        mailbox: Mailbox,
        send: Callable[[int, Label, Any], Any],
    ) -> None:
        super().__init__(rank, size, environments)
        self._mailbox, self._send, self._numbers = mailbox, send, itertools.count()
        self.stopwatch = Stopwatch()

    def join(self, own: T, combine: Callable[[T, T], T]) -> T:
        started = time.perf_counter()
        joined = self._exchange(own, combine)
        self.stopwatch.set_aside("waiting", time.perf_counter() - started)
        return joined

    def _exchange(self, own: T, combine: Callable[[T, T], T]) -> T:
        rank, number, levels = self.rank, next(self._numbers), self.size.bit_length() - 1
        core, label = 2**levels, (number, rank)  # members beyond a power of two work through one within it
        if rank >= core:
            self._send(rank - core, label, own)
            return self._mailbox.take((number, rank - core))
        if has_guest := rank + core < self.size:
            own = combine(own, self._mailbox.take((number, rank + core)))
        for partner in (rank ^ 2**level for level in range(levels)):
            self._send(partner, label, own)
            theirs = self._mailbox.take((number, partner))
            own = combine(own, theirs) if rank < partner else combine(theirs, own)  # so that both round alike
        if has_guest:
            self._send(rank + core, label, own)
        return own
