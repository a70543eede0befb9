"""Hears of signals even while the main thread hangs in compiled code.

Python's own low-level handler writes each signal's number to a pipe. A small process passes it on to a thread
here. If the hang holds the interpreter's lock, that thread cannot answer, and the process kills this one.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator

KILL_SECONDS = 20
_PROGRAM = """
import os, select, signal, sys
trainer, patience = os.getppid(), float(sys.argv[1])
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
while byte := os.read(0, 1):
    if byte[0] in (signal.SIGTERM, signal.SIGHUP):
        os.write(1, byte)
        while byte and byte[0]:  # the answer is a zero
            if not select.select([0], [], [], patience)[0] and os.getppid() == trainer:
                os.kill(trainer, signal.SIGKILL)
            byte = os.read(0, 1)
"""


class _Watchdog:
    """It lasts as long as this process, whose end closes its pipe."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(KILL_SECONDS)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self.inlet, self._outlet = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self.inlet, False)
        self.listeners: dict[int, Callable[[int], None]] = {}
        threading.Thread(target=self._listen, name="acktr-watchdog", daemon=True).start()
        os.register_at_fork(after_in_child=self._leave)

    def _listen(self) -> None:
        while byte := os.read(self._outlet, 1):
            os.write(self.inlet, b"\0")
            if listener := self.listeners.get(byte[0]):
                threading.Thread(target=listener, args=(byte[0],), daemon=True).start()

    def _leave(self) -> None:
        """A forked child's signals are its own."""
        if self.listeners:
            signal.set_wakeup_fd(-1)
        self.listeners = {}
        _watchdog.cache_clear()


_watchdog = functools.cache(_Watchdog)


@contextlib.contextmanager
def watching(numbers: Collection[int], listener: Callable[[int], None]) -> Iterator[None]:
    """Calls the listener on another thread when one of these signals comes. Use it on the main thread."""
    if not numbers or os.name != "posix":
        yield
        return
    watchdog = _watchdog()
    before = signal.set_wakeup_fd(watchdog.inlet, warn_on_full_buffer=False)
    if before != -1:  # an event loop needs it
        signal.set_wakeup_fd(before)
    watchdog.listeners = dict.fromkeys(numbers, listener) if before == -1 else {}
    try:
        yield
    finally:
        watchdog.listeners = {}
        signal.set_wakeup_fd(before)
