"""Gymnasium environments in worker processes: one for each core, which steps its share in turn.

Gymnasium's `AsyncVectorEnv` has a process and a message for every environment, which costs more than a cheap
environment's step.
"""

import contextlib
import functools
import itertools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from acktr.common import imports
from acktr.common.cores import usable_cores
from acktr.common.parallel import own_environments
from acktr.common.serial import Factory, OwnEnvironments
from acktr.common.steering import Request
from acktr.common.vector import EnvironmentFault, Environments, Interface, Step
from acktr.errors import InputError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_START_SECONDS = 60  # added to the first wait, for the imports
_CLOSE_SECONDS = 2


def can_serve(source: Any) -> bool:
    """Whether there are cores for workers, and the environment's maker can travel to them."""
    try:
        cloudpickle.dumps(source)
    except Exception:
        return False
    return usable_cores() > 1 and not multiprocessing.current_process().daemon


def packed_request(request: Request) -> bytes:
    try:
        return cloudpickle.dumps(request)
    except Exception as error:
        raise InputError(f"The value for {request.name} cannot be sent to a worker ({error}).") from error


class WorkerEnvironments(Environments):
    backend = "workers"

    def __init__(
        self, factory: Factory, interface: Interface, seeds: Sequence[int], timeout: float, module: str | None
    ) -> None:
        if multiprocessing.current_process().daemon:
            raise InputError("A daemon process, such as a Pool's, cannot have workers. Use backend serial.")
        self.count, self._timeout, self._size = len(seeds), timeout, interface.actions.size
        self.seats, self.idles, self._starting = interface.seats, bool(interface.agents), _START_SECONDS
        try:
            recipe = cloudpickle.dumps((factory, interface))
        except Exception as error:
            raise InputError(
                f"The environment cannot be sent to a worker ({error}). Use backend serial."
            ) from error
        games = self.count // self.seats
        edges = (self.seats * np.linspace(0, games, min(games, usable_cores()) + 1).astype(int)).tolist()
        self._workers = [_Worker(module, recipe, seeds, slice(*share)) for share in itertools.pairwise(edges)]
        # When this is dropped, and at exit: multiprocessing would wait for ever, as workers outlast SIGTERM.
        self._end = multiprocessing.util.Finalize(self, _end, [self._workers], exitpriority=0)

    def reset(self) -> np.ndarray:
        return np.concatenate(self._call("reset", lambda share: ()))

    def step(self, actions: np.ndarray) -> Step:
        step = Step.joined(self._call("step", lambda share: (actions[share],)))
        # Unless an episode ended, a rollout need not hold the observations twice.
        return step if step.starts.any() else step._replace(final_observations=step.observations)

    def restart(self, which: np.ndarray) -> np.ndarray:
        return np.concatenate(self._call("restart", lambda share: (which[share],)))

    def reach(self, request: Request) -> list[Any]:
        letter = packed_request(request)
        answers = [cloudpickle.loads(answer) for answer in self._call("reach", lambda share: (letter,))]
        for refusal in (answer for answer in answers if isinstance(answer, InputError)):
            raise refusal
        return [*itertools.chain(*answers)]

    def close(self) -> None:
        self._end()

    def _call(self, method: str, arguments_for: Callable[[slice], tuple[Any, ...]]) -> list[Any]:
        for worker in self._workers:
            worker.send(method, arguments_for(worker.share))
        timeout, self._starting = self._timeout + self._starting, 0
        results, masks = zip(*(worker.receive(timeout) for worker in self._workers), strict=True)
        self.masks = None
        for worker, mask in zip(self._workers, masks, strict=True):
            if mask is not None:
                self.masks = np.ones((self.count, self._size), bool) if self.masks is None else self.masks
                self.masks[worker.share] = mask
        return list(results)


class _Worker:
    def __init__(self, module: str | None, recipe: bytes, seeds: Sequence[int], share: slice) -> None:
        context = multiprocessing.get_context("spawn")  # a fork of a process with TensorFlow can deadlock
        self.share, self._busy = share, context.RawArray("i", 1)
        self.pipe, theirs = context.Pipe()
        # A spawned process would take the empty entry for the folder that this one started in.
        searched = [entry or str(Path.cwd()) for entry in sys.path]
        self.process = context.Process(
            target=_serve, args=(searched, module, recipe, seeds[share], theirs, self._busy), daemon=True
        )
        self.process.start()
        theirs.close()

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a death
            self.pipe.send((method, arguments))

    def receive(self, timeout: float) -> tuple[Any, np.ndarray | None]:
        try:
            waiting_for = None
            while not self.pipe.poll(timeout):
                if waiting_for == self._busy[0] or self.share.stop - self.share.start == 1:
                    raise self._fault(f"It has not answered for {timeout:g} seconds (env_timeout).")
                waiting_for = self._busy[0]  # a long share may be slow and yet moving
            answer = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_CLOSE_SECONDS)
            code = self.process.exitcode or 0
            how = f"from {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            raise self._fault(f"Its worker died {how}.") from None
        if isinstance(answer, str):
            raise self._fault(answer)
        return answer

    def _fault(self, cause: str) -> EnvironmentFault:
        return EnvironmentFault(self.share.start + self._busy[0], cause)


def _end(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.pipe.close()
    for worker in workers:
        worker.process.join(_CLOSE_SECONDS)
        worker.process.kill()
        worker.process.join()


def _serve(
    searched: list[str], module: str | None, recipe: bytes, seeds: Sequence[int], pipe: Connection, busy: Any
) -> None:
    """Answers each call. A failure is answered with its cause."""
    sys.path[:] = searched
    for number in STOP_SIGNALS:  # sent to a whole job, they are the trainer's to act on
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass to an environment's own processes
    multiprocessing.current_process().daemon = False  # so that an environment may have some
    # Otherwise, waking this worker would take the core from the trainer before it has woken the next.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    end_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            factory, interface = imports.unpack(recipe, module)
            with contextlib.closing(
                own_environments(interface)(factory, interface, seeds, busy=busy)
            ) as group:
                while True:
                    method, arguments = pipe.recv()
                    serve = functools.partial(_reach, group) if method == "reach" else getattr(group, method)
                    pipe.send((serve(*arguments), group.masks))
        except EnvironmentFault as fault:
            pipe.send(fault.cause)
        except InputError as error:
            pipe.send(str(error))


def _reach(group: OwnEnvironments, letter: bytes) -> bytes:
    """A refusal is an answer too, so that the worker outlives it."""
    try:
        return cloudpickle.dumps(group.reach(cloudpickle.loads(letter)))
    except InputError as refusal:
        return cloudpickle.dumps(refusal)
    except Exception as error:
        return cloudpickle.dumps(InputError(f"The answer cannot be sent back from a worker ({error})."))


def end_with_parent() -> None:
    """Also when the parent is killed while an environment hangs."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
