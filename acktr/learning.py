"""What surrounds the training loop in a call of `learn`: its budget, trainer, run folder and display."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acktr.acting.evaluation import Scores
from acktr.algorithm.interface import Trainer
from acktr.common.episodes import Episode
from acktr.common.steering import Request
from acktr.common.watch import Watch
from acktr.config.budget import Stint, plan_stint
from acktr.config.schedules import kl_bound
from acktr.config.values import checked_settings
from acktr.errors import InputError, RunWarning
from acktr.runs.diagnosis import diagnose
from acktr.runs.display import Display
from acktr.runs.folder import Home, RunFolder
from acktr.runs.keeper import Keeper, keeping
from acktr.runs.metrics import Metrics, Reporter
from acktr.runs.notices import Detections, InfoWarnings, say_findings
from acktr.runs.signals import Signals
from acktr.runs.state import RunState
from acktr.runtime.output import say
from acktr.train import train

Callback = Callable[[Metrics], object]
_COMPILED = ("envpool", "ale")  # back ends whose environments are no Python objects


class Learning:
    """Between two calls the environments stay open, so that their episodes go on."""

    def __init__(self, run: RunState) -> None:
        self._run, self.is_under_way = run, False
        self._ray_address: str | None = None  # of the present trainer
        self._watch = Watch([])  # tells whether the user has used the environments meanwhile
        self._backend = ""  # of the open environments
        self._steered: dict[str, str] = {}  # the last change that the user made under each name
        self._is_reached = False  # whether the user's program has asked for the environments
        self._info_warnings = InfoWarnings()

    def learn(
        self,
        steps: float | None,
        out: Path | None,
        callback: Callback | None,
        evaluate: Callable[[], Scores],
        verbose: bool,
        allow_workers: bool,
        ray_address: str | None,
    ) -> None:
        """See `ACKTR.learn`."""
        run = self._run
        if self.is_under_way:
            raise InputError("This agent is learning already. A callback cannot call its learn.")
        if ray_address and run.settings.replay:
            raise InputError(
                "Replay cannot train on a Ray worker, whose loss would take the buffer with it. "
                "Leave out ray_address."
            )
        stint, folder = self._plan(steps), None if out is None else RunFolder(out)
        if folder:
            self._require_usable(folder)
        if run.settings.eval_every:
            run.evaluation_task()  # a wrong one is refused now, and not hours later
        run.stopwatch.restart()
        backend = self._choose_backend(allow_workers and not ray_address)
        if self._watch.end():
            self.close()
        run.settings = dataclasses.replace(run.settings, steps=stint.total)
        if has_work := stint.end > run.progress.steps:
            backend = self._start(backend, ray_address)

        with Signals() as signals, contextlib.ExitStack() as stack:
            self.is_under_way = True
            stack.push(lambda failure, *_: self._pause(stint, failed=failure is not None))
            reporters: list[Reporter] = []
            if folder:
                keeper = self._keep_in(folder, lambda: self._backend or backend, stack)
                signals.rescue = keeper.save
                reporters.append(keeper)
            if not has_work:
                return
            if verbose:
                self._announce(backend, folder, stint)
                reporters += [Detections(run), stack.enter_context(Display(stint.end))]
            run.progress.budget = stint.budget
            train(run, stint.end, evaluate, _publisher([*reporters, self._info_warnings], callback), signals)
        if verbose:
            say_findings(diagnose(run.snapshot(with_optimizers=False)))

    def reach(self, request: Request) -> list[Any]:
        """See `TrainingEnvironments`."""
        run, self._is_reached = self._run, True
        if self._backend in _COMPILED:
            message = (
                f"The {self._backend} back end's environments run in C++, out of a program's reach. "
                "Training goes on in the slower serial back end, with new episodes."
            )
            warnings.warn(message, RunWarning, stacklevel=4)
            self.close()
        self._start(self._choose_backend(allow_workers=False), self._ray_address)
        assert run.trainer
        answers = run.trainer.reach(request, run.progress.steps)
        # A method that returns something was probably only asked.
        is_change = request.kind == "set" or all(answer is None for answer in answers)
        if is_change and self._steered.get(request.name) != repr(request):
            self._steered[request.name] = repr(request)
            run.progress.vitals = run.progress.vitals.without_returns()
        return answers

    def close(self) -> None:
        self._watch.end()
        self._backend = ""
        if self._run.trainer:
            self._run.trainer.close()

    def _plan(self, steps: float | None) -> Stint:
        run = self._run
        done, total, budget = run.progress.steps, run.settings.steps, run.progress.budget
        if steps is None:
            steps = total - run.asked if done < total else total
        elif steps == 0:
            return Stint(run.asked, total, budget)
        return plan_stint(checked_settings({"steps": steps})["steps"], run.asked, done, total, budget)

    def _home_at(self, folder: RunFolder) -> Home | None:
        """The run's own folder, if that is the one."""
        home = self._run.home
        return home if home and home.folder.path.resolve() == folder.path.resolve() else None

    def _require_usable(self, folder: RunFolder) -> None:
        if home := self._home_at(folder):
            self._run.require_task()  # which may adjust the settings that are compared
            home.require_unchanged(self._run.snapshot(with_optimizers=False))
        else:
            folder.require_unused()

    def _choose_backend(self, allow_workers: bool) -> str:
        task, settings = self._run.require_task(), self._run.settings
        has_cores = allow_workers and settings.workers == 1
        backend = task.choose_backend(settings.backend, settings.num_envs if has_cores else 0)
        return "serial" if self._is_reached and backend in _COMPILED else backend

    def _start(self, backend: str, ray_address: str | None) -> str:
        """Opens the environments unless they are open, and returns their back end."""
        progress, task = self._run.progress, self._run.require_task()
        self._backend = self._trainer_at(ray_address).start(backend, progress.steps)
        if not (progress.vitals.updates or task.is_customised or self._steered):
            progress.vitals = dataclasses.replace(progress.vitals, solved_at=task.solved_at)
        return self._backend

    def _trainer_at(self, ray_address: str | None) -> Trainer:
        run = self._run
        if run.trainer and ray_address == self._ray_address:
            return run.trainer
        self.close()
        trainer: Trainer
        if ray_address or run.settings.workers > 1:
            from acktr.cluster import require_ray

            require_ray()
            from acktr.cluster.crew import Crew

            trainer = Crew(run, ray_address)
        else:
            from acktr.algorithm.local import LocalTrainer
            from acktr.algorithm.setup import Setup

            setup = Setup(run.policy, run.settings, run.stopwatch)
            trainer = LocalTrainer(setup, run.require_task(), run.optimizers())
        run.hand_over(trainer)
        self._ray_address = ray_address
        return trainer

    def _keep_in(self, folder: RunFolder, backend: Callable[[], str], stack: contextlib.ExitStack) -> Keeper:
        own = self._home_at(folder)
        home = own or Home(folder)
        home.folder = folder  # as the user names it now
        keeper = stack.enter_context(keeping(home, self._run.snapshot, own is not None, backend))
        self._run.home = home
        return keeper

    def _pause(self, stint: Stint, failed: bool) -> None:
        run = self._run
        self.is_under_way, run.asked = False, min(stint.end, run.progress.steps)
        if run.home:
            run.home.folder = RunFolder(run.home.folder.path.resolve())  # the working directory may change
        if failed:
            self.close()
        elif run.trainer:
            self._watch = run.require_task().watch()

    def _announce(self, backend: str, folder: RunFolder | None, stint: Stint) -> None:
        run = self._run
        settings, steps = run.settings, run.progress.steps
        start = f" from step {steps:,}" if steps else ""
        place = f", {settings.workers} workers" if settings.workers > 1 else ""
        on_gpu = settings.device == "gpu" if self._ray_address or place else "GPU" in run.policy.device
        place += ", on the GPU" if on_gpu else ""
        preset = f"preset {run.origin.preset}, " if run.origin.preset else ""
        say(
            f"Training {run.origin.env or 'the environment'}{start} to {stint.end:,} steps: "
            f"{preset}seed {settings.seed}, {settings.num_envs} environments, back end {backend}{place}."
        )

        def bound_under(budget: int) -> float:
            return kl_bound(dataclasses.replace(settings, steps=budget), steps, len(run.policy.actions.low))

        before = run.progress.budget
        if 0 < before < stint.budget and bound_under(stint.budget) > bound_under(before):
            say(f"The budget has grown, so the KL bound is now {bound_under(stint.budget):.4g}.")
        if folder:
            say(f"Run folder: {folder.path}")


def _publisher(
    reporters: Sequence[Reporter], callback: Callback | None
) -> Callable[[Metrics, list[Episode]], bool]:
    def publish(metrics: Metrics, episodes: list[Episode]) -> bool:
        for reporter in reporters:
            reporter.report(metrics, episodes)
        answer = callback(metrics) if callback else None
        return not (answer is False or answer is np.False_)

    return publish
