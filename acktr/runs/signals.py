"""Turns SIGINT, SIGTERM and SIGHUP into exceptions, at the points where a run can be saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from acktr.common.processes import STOP_SIGNALS
from acktr.runs import watchdog

_HANG_SECONDS = 5  # for an environment to come back to Python after a signal


class Signals:
    """Holds them back, except within `allowed`. A program's own handlers are left in place.

    Python runs no handler while an environment hangs in compiled code. After SIGTERM or SIGHUP, another
    thread then calls `rescue`, and ends the process.
    """

    def __init__(self) -> None:
        self.rescue: Callable[[], None] = lambda: None
        self._pending: int | None = None
        self._allowed, self._turn = False, threading.RLock()

    def __enter__(self) -> Self:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._before = {n: signal.signal(n, self._receive) for n in numbers if _is_unclaimed(n)}
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(watchdog.watching(set(self._before) - {signal.SIGINT}, self._await_stop))
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self._watching.close()
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._pending and not failure:
            self._stop()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """For waiting on environments, which changes nothing that is saved."""
        try:
            self._allowed = True
            if self._pending:
                self._stop()
            yield
        finally:
            with self._turn:
                self._allowed = False

    def _receive(self, number: int, _: object) -> None:
        self._pending = self._pending or number
        if self._allowed:
            self._stop()

    def _stop(self) -> NoReturn:
        assert self._pending
        with self._turn:
            self._allowed = False
        raise KeyboardInterrupt if self._pending == signal.SIGINT else SystemExit(128 + self._pending)

    def _await_stop(self, number: int) -> None:
        """On the watchdog's thread."""
        time.sleep(_HANG_SECONDS)
        with self._turn:
            if self._allowed and not self._pending:
                try:
                    self.rescue()
                finally:
                    os._exit(128 + number)


def _is_unclaimed(number: int) -> bool:
    """A shell ignores SIGINT for any job in the background, but only `nohup` ignores SIGHUP."""
    handler = signal.getsignal(number)
    is_ignored = handler == signal.SIG_IGN and number in (signal.SIGINT, signal.SIGTERM)
    return is_ignored or handler in (signal.SIG_DFL, signal.default_int_handler)
