"""Keeps a run while it trains: its logs, its checkpoints and its best policy."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from acktr.common.episodes import Episode
from acktr.config.settings import ADJUSTABLE, Settings
from acktr.errors import InputError, TrainingError
from acktr.runs import archive
from acktr.runs.diagnosis import diagnose
from acktr.runs.folder import BEST, Home, RunFolder
from acktr.runs.logs import Logs
from acktr.runs.metrics import RECENT_EPISODES, Metrics, info_columns
from acktr.runs.snapshot import Snapshot

TakeSnapshot = Callable[[bool], Snapshot]  # with the optimizers' state, or without


@contextlib.contextmanager
def keeping(
    home: Home, snapshot: TakeSnapshot, continues: bool, backend: Callable[[], str]
) -> Iterator["Keeper"]:
    """However the block ends, the run is saved."""
    start, folder = snapshot(False), home.folder
    with folder.claimed(home if continues else None), contextlib.ExitStack() as stack:
        with _naming_the_last_checkpoint(folder):
            # First, so that any folder that looks like a run can be resumed, as its config.toml describes it.
            if not folder.checkpoints() or _fixed(start.as_config()) != _fixed(home.written):
                folder.write_checkpoint(first := snapshot(True))
                home.note(first)
            folder.write_config(start)
            logs = Logs(folder.path, start.env, start.progress, start.settings.log_interval)
            stack.callback(_close, logs, folder)
            keeper = Keeper(home, logs, snapshot, start, backend)
        try:
            yield keeper
        finally:
            keeper.save()


def _close(logs: Logs, folder: RunFolder) -> None:
    with _naming_the_last_checkpoint(folder), logs:
        pass


def _scoring(settings: Settings) -> tuple[Any, ...]:
    return (settings.eval_env, settings.eval_env_kwargs) if settings.eval_every else ()


def _fixed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in ADJUSTABLE}


@contextlib.contextmanager
def _naming_the_last_checkpoint(folder: RunFolder) -> Iterator[None]:
    """Only for writing to the folder. An error of the user's callback is not the folder's."""
    try:
        yield
    except OSError as error:
        if not folder.checkpoints() or error.errno is None:
            raise
        raise TrainingError(
            f"{error.strerror}: {error.filename or folder.path}. "
            f"The run can be resumed from {folder.checkpoints()[-1]}."
        ) from error


class Keeper:
    def __init__(
        self, home: Home, logs: Logs, snapshot: TakeSnapshot, start: Snapshot, backend: Callable[[], str]
    ) -> None:
        self._home, self._folder, self._logs = home, home.folder, logs
        self._snapshot, self._backend = snapshot, backend
        self._settings, self._progress = start.settings, start.progress
        self._saved_at, self._best_score = time.monotonic(), self._score_to_beat(start)
        self._unsaved_best: Snapshot | None = None
        steps = start.progress.steps
        self._resumed_at = [at for at in self._folder.resumes() if at <= steps]
        if home.is_reopened and 0 < steps < start.settings.steps and steps not in self._resumed_at:
            self._resumed_at.append(steps)
        home.is_reopened = False

    def _score_to_beat(self, start: Snapshot) -> float:
        """The best policy of another task, or by another kind of score, is set aside."""
        try:
            best = Snapshot.read(self._folder.path / BEST)
        except InputError:
            return -math.inf
        if best.score is None:
            return -math.inf
        if best.task == start.task and _scoring(best.settings) == _scoring(start.settings):
            return best.score
        (self._folder.path / BEST).rename(self._folder.spare_path(f"best-until-{start.progress.steps}.zip"))
        return -math.inf

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        with _naming_the_last_checkpoint(self._folder):
            self._logs.report(metrics, episodes)
        score = metrics.eval_return
        if episodes and not self._settings.eval_every and len(self._progress.episodes) == RECENT_EPISODES:
            score = metrics.eprewmean  # fewer would favour luck
        if score >= self._best_score:
            self._best_score = score
            self._unsaved_best = dataclasses.replace(
                self._snapshot(False), progress=self._progress.copy(), score=score
            )
        # The first shows at once whether the optimizers' state can be saved at all.
        if metrics.nupdates == 1:
            archive.require_room(sum(array.nbytes for array in self._snapshot(True).arrays.values()))
        if time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        with _naming_the_last_checkpoint(self._folder):
            self._save()

    def _save(self) -> None:
        self._logs.sync()
        self._folder.write_checkpoint(latest := self._snapshot(True))
        self._home.note(latest)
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
                "backend": self._backend(),
                "workers": self._settings.workers,
                **info_columns(progress.figures(), ()),
                "info": {
                    key: mean for key, mean in progress.figures().items() if key in self._settings.info_keys
                },
                "findings": {finding.name: str(finding) for finding in diagnose(latest)},
                "resumed_at": self._resumed_at,
            }
        )
        self._saved_at, self._unsaved_best = time.monotonic(), None
