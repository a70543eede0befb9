"""Work on another thread."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Background:
    """One daemon thread, from the first job until this is dropped.

    An executor's thread would keep the process alive, and would take no work once `__main__` has ended.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._jobs,), name=name, daemon=True)
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, function: Callable[[], _Result]) -> Future[_Result]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[_Result] = Future()
        self._jobs.put((function, future))
        return future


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
