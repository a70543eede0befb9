"""All that an agent is at one moment: its policy, settings, counters, task and trainer."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from acktr.algorithm.interface import Trainer
from acktr.common.factory import from_script
from acktr.common.stopwatch import Stopwatch
from acktr.common.task import EnvLike, Task
from acktr.config import fitting
from acktr.config.schedules import Stream, seeds
from acktr.config.settings import ADJUSTABLE
from acktr.config.values import checked_settings, files_in
from acktr.errors import InputError
from acktr.runs import stable_baselines
from acktr.runs.folder import Home, RunFolder
from acktr.runs.metrics import Progress
from acktr.runs.restore import make_policy, other_task, reopen, show_as_trained, stored_task
from acktr.runs.snapshot import Snapshot
from acktr.runtime.files import PathLike, user_path

Network = str | Callable[[Any], Any]


class RunState:
    """`ACKTR` is its public face. The commands, the suites and the training loop share it."""

    def __init__(self, start: Snapshot, task: Task | None, network: Network | None) -> None:
        # Workers have devices of their own, perhaps on other machines.
        device = "cpu" if start.settings.workers > 1 else start.settings.device
        self.policy = make_policy(start, network, device)
        self.settings, self.progress, self.network = start.settings, start.progress, network
        self.origin = dataclasses.replace(start, arrays={}, score=None)  # for what training does not change
        self.known_task = task  # None until it is needed, since a loaded agent can act without one
        self._evaluation_task: Task | None = None
        self.trainer: Trainer | None = None
        self.home: Home | None = None  # the run folder that `learn` may continue
        self.asked = self.progress.steps  # of `learn`, before the rounding up to whole rollouts
        self.stopwatch = Stopwatch()
        self.prediction_rng = np.random.default_rng(seeds(self.settings, Stream.PREDICTION, self.asked))
        self._optimizers = start.named("optimizer/")  # until a trainer takes them over

    @classmethod
    def begin(
        cls,
        env: EnvLike,
        preset: str | None,
        init_from: PathLike | None,
        settings: Mapping[str, Any],
        chosen: Collection[str] = (),
    ) -> Self:
        """A new run. Only the `chosen` settings are the user's own, and must have an effect."""
        given = fitting.by_name(settings)
        choices = {name: given[name] for name in chosen}
        if init_from is None:
            task, arrays = fitting.make_task(env, given), {}
        else:
            trained = _read(user_path(init_from), lambda: fitting.make_task(env, given))
            given = fitting.with_architecture(given, trained.settings)
            arrays = trained.policy_arrays
            task = fitting.make_task(env, given)
            show_as_trained(task, trained)
        preset = preset or ("replay" if given.get("replay") else None)  # as those weights need
        resolved = fitting.settings_for(task, preset, given)
        for message in fitting.idle_choices(task, preset, resolved, choices, bool(arrays)).values():
            raise InputError(message)
        start = Snapshot(
            resolved,
            task.observations,
            task.actions,
            arrays,
            Progress(budget=given.get("steps", 0)),
            task.name,
            task.registration,
            files=tuple(files_in(resolved.env_kwargs, ".")),
            preset=fitting.preset_for(task, preset),
        )
        return cls(start, task, settings.get("network"))

    @classmethod
    def open(
        cls, path: Path, env: EnvLike | None, network: Network | None, settings: Mapping[str, Any]
    ) -> Self:
        """A stored run or agent, with what its user now gives in place of what was stored."""
        given = fitting.by_name({**settings, **({} if network is None else {"network": network})})
        for name in set(settings) - ADJUSTABLE - {"env_kwargs", "wrappers"}:
            raise InputError(
                f"A loaded agent keeps its {name}. To change it, start a new run with init_from."
            )
        stored, home = _read(path, lambda: None if env is None else fitting.make_task(env, given)), None
        if path.is_dir():
            home = Home(RunFolder(path.resolve()), is_reopened=True)
            home.note(stored)
            given = home.follow_edits({"env_kwargs", "wrappers"} if env else set()) | given
        stored, task = reopen(stored, env, given)
        run = cls(stored, None, network)
        run.home = home
        if task:
            run._adopt(task)
        return run

    def require_task(self) -> Task:
        """A loaded run makes its task at the first call."""
        return self.known_task or self._adopt(stored_task(self.snapshot(with_optimizers=False)))

    def task_like(self, env: EnvLike | None, env_kwargs: Mapping[str, Any]) -> Task:
        """For evaluations: another environment, or the run's own, perhaps with other arguments."""
        arguments = checked_settings({"env_kwargs": env_kwargs})["env_kwargs"]
        if env is None and not arguments:
            return self.require_task()
        if env is None:
            env, arguments = self.require_task().source, self.settings.env_kwargs | arguments
        return other_task(self.snapshot(with_optimizers=False), env, arguments)

    def evaluation_task(self) -> Task:
        """That of the evaluations during training."""
        if self._evaluation_task is None:
            name = from_script(self.settings.eval_env, "eval_env")
            task = self.task_like(getattr(name, "target", name or None), self.settings.eval_env_kwargs)
            if task.is_made_as(self.require_task()):
                raise InputError("eval_env is the very environment that is trained on. Make another one.")
            self._evaluation_task = task
        return self._evaluation_task

    def snapshot(self, with_optimizers: bool) -> Snapshot:
        arrays = self.policy.arrays()
        if with_optimizers:
            arrays |= self.optimizers()
        return dataclasses.replace(
            self.origin, settings=self.settings, masked=self.policy.masked, arrays=arrays
        )

    def optimizers(self) -> Mapping[str, np.ndarray]:
        """Factors, eigenbases, pending decompositions, momentum and counters."""
        return self.trainer.arrays() if self.trainer else self._optimizers

    def hand_over(self, trainer: Trainer) -> None:
        """To a trainer that was made from this state. From now on it has the optimizers."""
        self.trainer, self._optimizers = trainer, {}

    def _adopt(self, task: Task) -> Task:
        """What the stored settings asked of another environment, or of another machine, gives way."""
        backend = self.settings.backend if self.settings.backend in task.backends() else "auto"
        possible = dataclasses.replace(self.settings, backend=backend)
        if task.fixed_count:
            eval_every = possible.eval_every if possible.eval_env else 0
            possible = dataclasses.replace(possible, eval_every=eval_every, workers=1)
        self.known_task, self.settings = task, fitting.fit(task, possible, {})
        return task


def _read(path: Path, task: Callable[[], Task | None]) -> Snapshot:
    if path.is_dir():
        return RunFolder(path).newest()
    if stable_baselines.recognises(path):
        return stable_baselines.read_model(path, task())
    return Snapshot.read(path)
