"""Carries out runs as Ray tasks. Their files travel as bytes, so no file system need be shared."""

import contextlib
import queue
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import NodeDiedError, OutOfMemoryError, RayError, RayTaskError, WorkerCrashedError
from ray.experimental import internal_kv

from acktr.bench import job
from acktr.bench.plan import Run
from acktr.bench.results import result_path
from acktr.cluster import keep_to_own_resources
from acktr.cluster.connection import connect
from acktr.cluster.project import Project, Work
from acktr.config.fitting import make_task
from acktr.config.settings import Settings
from acktr.errors import EXPECTED, InputError, TrainingError, describe, one_line
from acktr.runs.folder import BEST, CONFIG, RunFolder
from acktr.runtime.files import replacing
from acktr.runtime.output import say
from acktr.runtime.threads import Background

Files = dict[str, bytes]  # by their paths within the suite's folder, in the order in which to write them
_SECONDS_BETWEEN_REPORTS = 2
_MAX_LOSSES_IN_A_ROW = 3
_SECONDS_TO_SAVE = 60
_NEEDED_TO_RESUME = (CONFIG, BEST, "progress.csv", "monitor.csv", "summary.json")


class _Stopped(Exception):
    """Ends a run between two updates, where it saves itself."""


class _News(NamedTuple):
    steps: int
    files: Files


class Cluster:
    def __init__(
        self,
        out: Path,
        jobs: int | None,
        runs: Sequence[Run],
        settings: Mapping[str, Settings],
        address: str,
    ) -> None:
        if any(settings[run.name].workers > 1 for run in runs):
            raise InputError("On a cluster, each run of a suite has one core. Leave out --workers.")
        kinds = {(run.task, run.recipe): run for run in runs}.values()
        works = [Work(make_task(r.task, r.overrides), settings[r.name]) for r in kinds]
        self._connection = connect(address, Project.of(works))
        self._out, self._settings = out, settings
        room = max(
            self._connection.room(device, len(runs)) for device in {settings[r.name].device for r in runs}
        )
        if not (room or jobs):
            raise InputError(
                "The cluster has no CPU, or no GPU, for these runs. To wait for nodes, give --jobs."
            )
        self.width = min(jobs or room, len(runs))
        self._tasks: dict[str, Any] = {}
        self._under_way: set[str] = set()  # the runs that a node has reported on
        self._changed, self._stopping = threading.Condition(), False
        self._stop_key = f"acktr-stop-{uuid.uuid4().hex}"  # the runs look for it in Ray's key-value store

    def carry_out(self, run: Run, advance: Callable[[int], None]) -> str | None:
        folder = job.folder_of(run, self._out)
        try:
            if not folder.checkpoints():
                folder.require_unused()
            with folder.locked():
                return self._insist(run, advance)
        except InputError as error:
            return str(error)

    def _insist(self, run: Run, advance: Callable[[int], None]) -> str | None:
        """A run whose node dies starts again, wherever Ray finds room, from the files that it had sent."""
        folder, losses = job.folder_of(run, self._out), 0
        resources = self._connection.resources(self._settings[run.name].device)
        while True:
            saved = folder.checkpoints()
            with self._changed:
                if self._stopping:
                    return "It was not started."
                files = _read(self._out, _files_to_resume(folder))
                task = _carry_out.options(**resources).remote(run, files, self._stop_key)
                self._tasks[run.name] = task
            try:
                self._follow(run, task, advance)
                return None if result_path(run, self._out).exists() else "It was stopped."
            except RayTaskError as error:
                log = run.log_in(self._out)
                with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(error.traceback_str)
                cause = error.cause if isinstance(error.cause, EXPECTED) else describe(error.cause)
                return f"{cause} See {log}."
            except (
                NodeDiedError,
                WorkerCrashedError,
                OutOfMemoryError,
                ray.exceptions.ObjectLostError,
            ) as error:
                losses = losses + 1 if folder.checkpoints() == saved else 1
                if losses == _MAX_LOSSES_IN_A_ROW:
                    return f"It was lost {losses} times with no new checkpoint. {one_line(error)}"
                say(f"Lost: {run.name}. It goes on elsewhere from its last checkpoint.")
            except RayError as error:
                return one_line(error)

    def _follow(self, run: Run, task: Any, advance: Callable[[int], None]) -> None:
        try:
            for news in map(ray.get, task):
                self._under_way.add(run.name)
                self._keep(run, news.files)
                advance(news.steps)
        finally:
            with self._changed:
                self._under_way.discard(run.name)
                self._changed.notify()

    def stop(self) -> None:
        """The runs under way save themselves and send that. One that hangs keeps its last checkpoint."""
        with self._changed:
            self._stopping = True
            if self._under_way:
                internal_kv._internal_kv_put(self._stop_key, "stop")
                self._changed.wait_for(lambda: not self._under_way, _SECONDS_TO_SAVE)
                internal_kv._internal_kv_del(self._stop_key)
        for task in self._tasks.values():
            ray.cancel(task, force=True)

    def _keep(self, run: Run, files: Files) -> None:
        folder = job.folder_of(run, self._out)
        for name in files:
            path = (self._out / name).resolve()
            if not (
                path.is_relative_to(folder.path.resolve()) or path == result_path(run, self._out).resolve()
            ):
                raise TrainingError(f"A node sent {name}, which is no file of {run.name}.")
        _write(self._out, files)
        folder.drop_old_checkpoints(self._settings[run.name].keep_checkpoints)


@ray.remote(max_calls=1, max_retries=0)  # a fresh process for each run, and a retry needs the newer files
def _carry_out(run: Run, files: Files, stop_key: str) -> Iterator[_News]:
    keep_to_own_resources(run.overrides.get("device", "auto"))
    with tempfile.TemporaryDirectory(prefix="acktr-") as temporary:
        out, news = Path(temporary), queue.SimpleQueue[_News | None]()
        _write(out, files)
        folder, due = job.folder_of(run, out), 0.0
        sent = folder.checkpoints()[-1:]

        def report_steps(steps: int) -> None:
            """It is called between updates, when no file is being written."""
            nonlocal sent, due
            if time.monotonic() >= due:
                newest = folder.checkpoints()[-1:]
                news.put(_News(steps, _read(out, _files_of(folder)) if newest != sent else {}))
                sent, due = newest, time.monotonic() + _SECONDS_BETWEEN_REPORTS
                if internal_kv._internal_kv_exists(stop_key):
                    raise _Stopped

        outcome = Background("acktr-run").submit(lambda: job.carry_out(run, out, report_steps))
        outcome.add_done_callback(lambda _: news.put(None))
        while item := news.get():
            yield item
        result = [] if outcome.exception() else [result_path(run, out)]
        steps = folder.newest().progress.steps if folder.checkpoints() else 0
        yield _News(steps, _read(out, [*_files_of(folder), *result]))
        with contextlib.suppress(_Stopped):
            outcome.result()


def _files_to_resume(folder: RunFolder) -> list[Path]:
    """Not what the user has put there. The second checkpoint is for when the newest is damaged."""
    newest, others = folder.checkpoints()[-2:], (folder.path / name for name in _NEEDED_TO_RESUME)
    return newest and [*filter(Path.is_file, others), *newest]


def _files_of(folder: RunFolder) -> list[Path]:
    """The newest checkpoint comes last, so that the logs are never behind. Without one, there is no run."""
    newest = folder.checkpoints()[-1:]
    return newest and [*(path for path in folder.path.glob("[!.]*") if path.is_file()), *newest]


def _read(out: Path, paths: list[Path]) -> Files:
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}


def _write(out: Path, files: Files) -> None:
    for name, content in files.items():
        with replacing(out / name) as file:
            file.write(content)
