"""`ACKTR`: learn, predict, evaluate, save and load."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np

from acktr import config, evaluation, fitting
from acktr.acting import Actor
from acktr.common.stopwatch import Stopwatch
from acktr.common.task import EnvLike, Task
from acktr.errors import InputError, RunWarning, require_range
from acktr.runs import stable_baselines
from acktr.runs.display import Display
from acktr.runs.folder import RunFolder
from acktr.runs.keeper import keeping
from acktr.runs.metrics import Metrics, Progress, Reporter
from acktr.runs.signals import Signals
from acktr.runs.snapshot import Snapshot
from acktr.schedules import Stream, kl_bound, seeds
from acktr.train import train
from acktr.updates import Trainer

__all__ = ["ACKTR", "Metrics"]

PathLike = str | os.PathLike[str]
Network = str | Callable[[Any], Any]


class ACKTR:
    """An actor-critic agent, trained with K-FAC steps in a KL trust region.

    Args:
        env: an id, `module:id`, `module:factory`, a factory, an environment or a vector environment.
        preset: a key of `acktr.config.PRESETS`. By default it follows the kind of environment.
        init_from: a saved agent or a run folder, whose network and weights a new run starts with.
        **settings: fields of `acktr.config.Settings`, which override the preset. `network` may be a function.
    """

    def __init__(
        self, env: EnvLike, *, preset: str | None = None, init_from: PathLike | None = None, **settings: Any
    ) -> None:
        given, arrays = fitting.by_name(settings), {}
        if init_from is not None:
            trained = _read(Path(init_from), lambda: fitting.make_task(env, given, None))
            given = fitting.with_architecture(given, trained.settings)
            arrays = {name: a for name, a in trained.arrays.items() if not name.startswith("optimizer/")}
        task = fitting.make_task(env, given, None)
        if init_from is not None:
            fitting.require_same_spaces(task, trained)
        resolved = fitting.settings_for(task, preset, given)
        folder = fitting.own_folder(task, resolved)
        start = Snapshot(
            resolved,
            task.observations,
            task.actions,
            arrays,
            Progress(),
            task.name,
            task.registration,
            folder,
            preset=fitting.preset_for(task, preset),
        )
        self._set_up(start, task, settings.get("network"))

    @classmethod
    def load(
        cls, path: PathLike, env: EnvLike | None = None, network: Network | None = None, **settings: Any
    ) -> Self:
        """Opens a saved agent, a run folder or stable-baselines' `.zip`. No environment is made until needed.

        Args:
            env, network: replace the stored ones, or supply those that had no import path.
            **settings: those in `acktr.config.ADJUSTABLE`, `env_kwargs` and `wrappers`.
        """
        given = fitting.by_name(settings | ({} if network is None else {"network": network}))
        for name in set(settings) - config.ADJUSTABLE - {"env_kwargs", "wrappers"}:
            raise InputError(
                f"A loaded agent keeps its {name}. To change it, start a new run with init_from."
            )
        stored = _read(Path(path), lambda: None if env is None else fitting.make_task(env, given, None))
        stored, task = fitting.reopen(stored, env, given)
        agent = cls.__new__(cls)
        agent._set_up(stored, None, network)
        agent._home = Path(path).resolve()
        if task:
            agent._adopt(task)
        return agent

    def _set_up(self, start: Snapshot, task: Task | None, network: Network | None) -> None:
        # Workers have devices of their own, perhaps on other machines.
        self._policy = fitting.make_policy(
            start, network, "cpu" if start.settings.workers > 1 else start.settings.device
        )
        self._stored = dataclasses.replace(start, arrays=start.named("optimizer/"), score=None)
        self._settings, self._progress, self._task, self._network = (
            start.settings,
            start.progress,
            task,
            network,
        )
        self._prediction_rng = np.random.default_rng(seeds(start.settings, Stream.PREDICTION, self.steps))
        self._stopwatch = Stopwatch()
        self._trainer: Trainer | None = None
        self._ray_address: str | None = None
        self._is_training = False
        self._home: Path | None = None  # the run folder that `learn` may continue

    @property
    def settings(self) -> config.Settings:
        """`steps` is the run's total budget."""
        return self._settings

    @property
    def steps(self) -> int:
        """Transitions trained on so far."""
        return self._progress.steps

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that `learn` has spent in each phase, in this process."""
        return dict(self._stopwatch.seconds)

    def learn(
        self,
        steps: float | None = None,
        *,
        out: PathLike | None = None,
        callback: Callable[[Metrics], bool | None] | None = None,
        verbose: bool = False,
        allow_workers: bool = False,
        ray_address: str | None = None,
    ) -> Self:
        """Trains for that many more steps: by default the rest of the budget, or else as many again.

        SIGINT and SIGTERM save the run, and then raise KeyboardInterrupt and SystemExit.

        Args:
            out: a folder for logs and checkpoints: a new one, or this agent's own. Else nothing is written.
            callback: called after each update. If it returns False, the run ends there.
            verbose: print the back end, and show progress.
            allow_workers: let backend `auto` step a slow simulator in other processes, as the command does.
            ray_address: `host:port` of the Ray cluster for the `workers`. By default they stay here.
        """
        if steps is None:
            steps = self._settings.steps - (self.steps if self.steps < self._settings.steps else 0)
        more = steps and config.checked({"steps": steps})["steps"]
        folder = None if out is None else RunFolder(Path(out))
        continues = folder is not None and folder.path.resolve() == self._home
        if folder and not continues:
            folder.require_unused()
        task = self._require_task()
        self._stopwatch.restart()
        has_cores = allow_workers and self._settings.workers == 1 and not ray_address
        backend = task.choose_backend(self._settings.backend, self._settings.num_envs if has_cores else 0)
        if more:
            self._settings = dataclasses.replace(self._settings, steps=self.steps + more)
            trainer = self._trainer_at(ray_address)
            backend, self._is_training = trainer.start(backend, self.steps), True

        with Signals() as signals, contextlib.ExitStack() as stack:
            # After a failure the environments are of no use, and the user may step their own instance.
            stack.push(lambda failure, *_: self.close() if failure or task.fixed_count else None)
            reporters: list[Reporter] = []
            if folder:
                reporters.append(stack.enter_context(keeping(folder, self._snapshot, continues, backend)))
                self._home = folder.path.resolve()
            if not more:
                return self
            if verbose:
                self._announce(backend, folder)
                reporters.append(stack.enter_context(Display(self._settings.steps)))
            updates = train(
                trainer,
                self._settings,
                self._progress,
                len(task.actions.low),
                self._evaluate_now,
                signals,
                self._stopwatch,
            )
            for metrics, episodes in stack.enter_context(contextlib.closing(updates)):
                for reporter in reporters:
                    reporter.report(metrics, episodes)
                if callback and callback(metrics) in (False, np.False_):
                    break
        return self

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, or for a batch of them, ready for the environment."""
        if self._policy.state_size:
            warnings.warn(
                "predict has no memory. A recurrent policy needs actor().", RunWarning, stacklevel=2
            )
        return self.actor(deterministic)(observation, action_mask)

    def actor(self, deterministic: bool = True) -> Actor:
        """`predict` with memory, for one episode after another."""
        return Actor(self._policy, None if deterministic else self._prediction_rng)

    def evaluate(
        self,
        episodes: int = 10,
        *,
        seed: int = 0,
        deterministic: bool = True,
        backend: str = "auto",
        max_steps: int | None = None,
    ) -> list[float]:
        """The raw returns of fresh episodes, cut off at `max_steps`. On Atari they are whole games."""
        require_range("episodes", episodes, 1)
        require_range("seed", seed, 0)
        require_range("max_steps", max_steps, 1)
        task, streams = self._require_task(), np.random.SeedSequence([seed, Stream.EVALUATION])
        if task.fixed_count and self._is_training:
            raise InputError("The environment is in use for training. To evaluate meanwhile, pass a factory.")
        actor = Actor(self._policy, None if deterministic else np.random.default_rng(streams.spawn(1)[0]))
        count, timeout = task.fixed_count or min(episodes, 16), self._settings.env_timeout
        limit = max_steps or task.time_limit or evaluation.DEFAULT_MAX_STEPS
        return evaluation.play_episodes(
            lambda: task.open(backend, count, streams.spawn(1)[0], timeout), actor._go_on, episodes, limit
        )

    def play(
        self,
        episodes: int = 1,
        *,
        video: PathLike | None = None,
        seed: int = 0,
        deterministic: bool = True,
        max_steps: int | None = None,
    ) -> list[float]:
        """Shows episodes in a window, or records them to an `.mp4` or `.gif`. Returns their returns."""
        from acktr import play

        require_range("episodes", episodes, 1)
        require_range("seed", seed, 0)
        require_range("max_steps", max_steps, 1)
        path = None if video is None else Path(video)
        play.prepare(path)
        actor = Actor(self._policy, None if deterministic else np.random.default_rng(seed))
        return play.play(self._require_task(), actor, episodes, path, seed, max_steps)

    def export(self, path: PathLike) -> None:
        """Writes the deterministic policy: ONNX for a name that ends in `.onnx`, else a SavedModel folder."""
        from acktr import export

        export.export(self._policy, Path(path))

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """One Gymnasium environment, as the agent sees it. Options such as `render_mode` go to its maker."""
        return self._require_task().make_env(**options)

    def close(self) -> None:
        """Ends the training environments and their workers. A later `learn` starts new ones."""
        self._is_training = False
        if self._trainer:
            self._trainer.close()

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint: all that it takes to predict, and to go on training."""
        self._snapshot(True).write(Path(path))

    def _snapshot(self, with_optimizers: bool) -> Snapshot:
        arrays = self._policy.arrays()
        if with_optimizers:
            arrays |= self._trainer.arrays() if self._trainer else self._stored.arrays
        return dataclasses.replace(
            self._stored, settings=self._settings, masked=self._policy.masked, arrays=arrays
        )

    def _require_task(self) -> Task:
        if self._task is None:
            self._adopt(fitting.stored_task(dataclasses.replace(self._stored, settings=self._settings)))
        assert self._task is not None
        return self._task

    def _adopt(self, task: Task) -> None:
        """What the stored settings asked of another environment, or of another machine, gives way."""
        settings = self._settings
        backend = settings.backend if settings.backend in task.backends() else "auto"
        possible = dataclasses.replace(settings, backend=backend)
        if task.fixed_count:
            possible = dataclasses.replace(possible, eval_every=0, workers=1)
        self._task, self._settings = task, fitting.fit(task, possible, {})

    def _trainer_at(self, ray_address: str | None) -> Trainer:
        if self._trainer and ray_address == self._ray_address:
            return self._trainer
        self.close()
        task, start = self._require_task(), self._snapshot(True)
        optimizers = start.named("optimizer/")
        if ray_address or self._settings.workers > 1:
            from acktr.cluster import require_ray

            require_ray()
            from acktr.cluster.crew import Crew

            self._trainer = Crew(self._policy, task, self._network, start, ray_address)
        else:
            from acktr.trainer import LocalTrainer

            self._trainer = LocalTrainer(self._policy, task, self._settings, optimizers)
        self._stored, self._ray_address = dataclasses.replace(self._stored, arrays={}), ray_address
        return self._trainer

    def _evaluate_now(self) -> float:
        settings = self._settings
        return statistics.fmean(
            self.evaluate(settings.eval_episodes, seed=self.steps, backend=settings.backend)
        )

    def _announce(self, backend: str, folder: RunFolder | None) -> None:
        settings, start = self._settings, f" from step {self.steps:,}" if self.steps else ""
        place = f", {settings.workers} workers" if settings.workers > 1 else ""
        on_gpu = settings.device == "gpu" if self._ray_address or place else "GPU" in self._policy.device
        place += ", on the GPU" if on_gpu else ""
        print(
            f"Training {self._stored.env or 'the environment'}{start} to {settings.steps:,} steps: "
            f"seed {settings.seed}, {settings.num_envs} environments, back end {backend}{place}."
        )
        if 0 < self._progress.budget < settings.steps:
            was, bound = (
                kl_bound(
                    dataclasses.replace(settings, steps=budget), self.steps, len(self._policy.actions.low)
                )
                for budget in (self._progress.budget, settings.steps)
            )
            if bound > was:
                print(f"The budget has grown, so the KL bound is now {bound:.4g}.")
        if folder:
            print(f"Run folder: {folder.path}", flush=True)


def _read(path: Path, task: Callable[[], Task | None]) -> Snapshot:
    if path.is_dir():
        return RunFolder(path).newest()
    return stable_baselines.read(path, task()) if stable_baselines.recognises(path) else Snapshot.read(path)
