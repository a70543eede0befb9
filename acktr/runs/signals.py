"""Turns SIGINT and SIGTERM into exceptions, at the points where a run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self


class Signals:
    """Holds them back, except within `allowed`. A program's own handlers are left in place."""

    def __enter__(self) -> Self:
        self._pending: int | None = None
        self._allowed = False
        usual = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler)
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        self._before = {n: signal.signal(n, self._receive) for n in numbers if signal.getsignal(n) in usual}
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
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
            self._allowed = False

    def _receive(self, number: int, _: object) -> None:
        self._pending = self._pending or number
        if self._allowed:
            self._stop()

    def _stop(self) -> NoReturn:
        self._allowed = False
        raise KeyboardInterrupt if self._pending == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
