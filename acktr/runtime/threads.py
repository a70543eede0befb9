"""Work on another thread."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_SECONDS_AT_EXIT = 20  # so that a job that hangs cannot keep the process alive
_awaited: weakref.WeakKeyDictionary[threading.Thread, queue.SimpleQueue[Any]] = weakref.WeakKeyDictionary()


class Background:
    """One daemon thread, from the first job until this is dropped.

    An executor's thread would keep the process alive, and would take no work once `__main__` has ended.
    Jobs whose results may never be asked for need `awaited_at_exit`: if Python shuts down while a thread is
    in C++ code, such as PyTorch's, the process aborts.
    """

    def __init__(self, name: str, *, awaited_at_exit: bool = False) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._jobs,), name=name, daemon=True)
        weakref.finalize(self, self._jobs.put, None).atexit = False
        if awaited_at_exit:
            _awaited[self._thread] = self._jobs

    def submit(self, function: Callable[[], _Result]) -> Future[_Result]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[_Result] = Future()
        self._jobs.put((function, future))
        return future


@atexit.register
def _await_jobs() -> None:
    """The threads stay alive, since a later exit handler may still give them work."""
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread, jobs in list(_awaited.items()):
        last: Future[None] = Future()
        jobs.put((lambda: None, last))
        while thread.is_alive() and not last.done() and time.monotonic() < deadline:
            thread.join(0.01)


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    while _run(jobs.get()):  # in a frame of its own, so that a finished job keeps nothing alive
        pass


def _run(job: tuple[Callable[[], Any], Future[Any]] | None) -> bool:
    if job is None:
        return False
    function, future = job
    try:
        future.set_result(function())
    except BaseException as error:  # such as an environment's `sys.exit`
        future.set_exception(error)
    return True
