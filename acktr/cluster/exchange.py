"""A team whose members join their values by recursive doubling: each sends about log₂(size) messages."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass
class _Rider:
    value: Any  # this member's, until it is joined
    combine: Callable[[Any, Any], Any]
    is_joined: bool = False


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
        self._riders: list[_Rider] = []
        self.stopwatch = Stopwatch()

    def join(self, own: T, combine: Callable[[T, T], T]) -> T:
        return self.join_later(own, combine)()

    def join_later(self, own: T, combine: Callable[[T, T], T]) -> Callable[[], T]:
        self._riders.append(rider := _Rider(own, combine))

        def result() -> T:
            if not rider.is_joined:
                self._join_riders()
            return rider.value

        return result

    def _join_riders(self) -> None:
        """In one message."""
        riders, self._riders, started = self._riders, [], time.perf_counter()

        def combine(these: list[Any], those: list[Any]) -> list[Any]:
            return [rider.combine(*pair) for rider, *pair in zip(riders, these, those, strict=True)]

        for rider, value in zip(riders, self._exchange([r.value for r in riders], combine), strict=True):
            rider.value, rider.is_joined = value, True
        self.stopwatch.set_aside("waiting", time.perf_counter() - started)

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
