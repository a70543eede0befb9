"""Work on another thread, and the threads of NumPy's linear algebra."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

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


class _OneBlasThread:
    """Within it, NumPy's OpenBLAS uses one thread. Its own spin as they wait, so beside a framework's threads
    they can make a small decomposition a hundred times slower.

    The limit is the whole process's, so it lasts from the first thread that enters until the last one leaves.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @functools.cached_property
    def _pools(self) -> ThreadpoolController:
        """A build on OpenMP would share its limit with the framework."""
        return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._pools.limit(limits=1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()
