"""Keeps a run while it trains: its logs, its checkpoints and its best policy."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence

from acktr.common.episodes import Episode
from acktr.errors import InputError, TrainingError
from acktr.runs.folder import BEST, RunFolder
from acktr.runs.logs import Logs
from acktr.runs.metrics import RECENT_EPISODES, Metrics
from acktr.runs.snapshot import Snapshot

TakeSnapshot = Callable[[bool], Snapshot]  # with the optimizers' state, or without


@contextlib.contextmanager
def keeping(folder: RunFolder, snapshot: TakeSnapshot, continues: bool, backend: str) -> Iterator["Keeper"]:
    """However the block ends, the run is saved."""
    start = snapshot(False)
    with folder.claimed(start.progress.steps if continues else None):
        try:
            if not continues:  # first, so that any folder that looks like a run can be resumed
                folder.write_checkpoint(snapshot(True))
            folder.write_config(start)
            with Logs(folder.path, start.env, start.progress, start.settings.log_interval) as logs:
                keeper = Keeper(folder, logs, snapshot, start, backend)
                try:
                    yield keeper
                finally:
                    keeper.save()
        except OSError as error:
            if not folder.checkpoints() or error.errno is None:
                raise
            raise TrainingError(
                f"{error.strerror}: {error.filename or folder.path}. "
                f"The run can be resumed from {folder.checkpoints()[-1]}."
            ) from error


class Keeper:
    def __init__(
        self, folder: RunFolder, logs: Logs, snapshot: TakeSnapshot, start: Snapshot, backend: str
    ) -> None:
        self._folder, self._logs, self._snapshot, self._backend = folder, logs, snapshot, backend
        self._settings, self._progress = start.settings, start.progress
        self._saved_at, self._best_score = time.monotonic(), -math.inf
        self._unsaved_best: Snapshot | None = None
        with contextlib.suppress(InputError):
            score = Snapshot.read(folder.path / BEST).score
            self._best_score = -math.inf if score is None else score

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        self._logs.report(metrics, episodes)
        score = metrics.eval_return
        if episodes and not self._settings.eval_every and len(self._progress.episodes) == RECENT_EPISODES:
            score = metrics.eprewmean  # fewer would favour luck
        if score >= self._best_score:
            self._best_score = score
            self._unsaved_best = dataclasses.replace(
                self._snapshot(False), progress=self._progress.copy(), score=score
            )
        if time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        self._logs.sync()
        self._folder.write_checkpoint(self._snapshot(True))
        if self._unsaved_best or self._best_score == -math.inf:  # with no score yet, the latest is the best
            (self._unsaved_best or self._snapshot(False)).write(self._folder.path / BEST)
        progress = self._progress
        self._folder.write_summary(
            {
                "steps": progress.steps,
                "seconds": progress.seconds,
                "steps_per_second": progress.steps / progress.seconds if progress.seconds else 0.0,
                "mean_return_100": progress.mean("score"),
                "skipped_updates": progress.skipped_updates,
                "backend": self._backend,
                "workers": self._settings.workers,
            }
        )
        self._saved_at, self._unsaved_best = time.monotonic(), None
