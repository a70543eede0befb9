"""What surrounds the training loop in a call of `learn`: its budget, trainer, run folder and display."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from acktr.algorithm.interface import Trainer
from acktr.common.episodes import Episode
from acktr.common.watch import Watch
from acktr.config.budget import Stint, plan_stint
from acktr.config.schedules import kl_bound
from acktr.config.values import checked_settings
from acktr.errors import InputError
from acktr.runs.display import Display
from acktr.runs.folder import Home, RunFolder
from acktr.runs.keeper import Keeper, keeping
from acktr.runs.metrics import Metrics, Reporter
from acktr.runs.signals import Signals
from acktr.runs.state import RunState
from acktr.runtime.output import say
from acktr.train import train

Callback = Callable[[Metrics], object]


class Learning:
    """Between two calls the environments stay open, so that their episodes go on."""

    def __init__(self, run: RunState) -> None:
        self._run, self.is_under_way = run, False
        self._ray_address: str | None = None  # of the present trainer
        self._watch = Watch([])  # tells whether the user has used the environments meanwhile

    def learn(
        self,
        steps: float | None,
        out: Path | None,
        callback: Callback | None,
        evaluate: Callable[[], float],
        verbose: bool,
        allow_workers: bool,
        ray_address: str | None,
    ) -> None:
        """See `ACKTR.learn`."""
        run = self._run
        if self.is_under_way:
            raise InputError("This agent is learning already. A callback cannot call its learn.")
        stint, folder = self._plan(steps), None if out is None else RunFolder(out)
        if folder:
            self._require_usable(folder)
        run.stopwatch.restart()
        backend = self._choose_backend(allow_workers and not ray_address)
        if self._watch.end():
            self.close()
        run.settings = dataclasses.replace(run.settings, steps=stint.total)
        if has_work := stint.end > run.progress.steps:
            backend = self._trainer_at(ray_address).start(backend, run.progress.steps)

        with Signals() as signals, contextlib.ExitStack() as stack:
            self.is_under_way = True
            stack.push(lambda failure, *_: self._pause(stint, failed=failure is not None))
            reporters: list[Reporter] = []
            if folder:
                keeper = self._keep_in(folder, backend, stack)
                signals.rescue = keeper.save
                reporters.append(keeper)
            if not has_work:
                return
            if verbose:
                self._announce(backend, folder, stint)
                reporters.append(stack.enter_context(Display(stint.end)))
            run.progress.budget = stint.budget
            train(run, stint.end, evaluate, _publisher(reporters, callback), signals)

    def close(self) -> None:
        self._watch.end()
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
        return task.choose_backend(settings.backend, settings.num_envs if has_cores else 0)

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

    def _keep_in(self, folder: RunFolder, backend: str, stack: contextlib.ExitStack) -> Keeper:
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
