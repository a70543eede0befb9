"""`ACKTR`: learn, predict, evaluate, save and load."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import statistics
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np

from acktr.acting import evaluation
from acktr.acting.actor import Actor
from acktr.algorithm.interface import Trainer
from acktr.common.episodes import Episode
from acktr.common.randomness import GlobalRandomness, seed_global_generators
from acktr.common.stopwatch import Stopwatch
from acktr.common.task import EnvLike, Task
from acktr.common.watch import Watch
from acktr.config.budget import Stint, plan_stint
from acktr.config.files import is_complete
from acktr.config.fitting import (
    by_name,
    fit,
    idle_choices,
    make_task,
    preset_for,
    settings_for,
    with_architecture,
)
from acktr.config.schedules import Stream, kl_bound, seeds
from acktr.config.settings import ADJUSTABLE, Settings
from acktr.config.values import checked_settings, files_in
from acktr.errors import InputError, require_range
from acktr.runs import stable_baselines
from acktr.runs.display import Display
from acktr.runs.folder import Home, RunFolder
from acktr.runs.keeper import keeping
from acktr.runs.metrics import Metrics, Progress, Reporter
from acktr.runs.restore import make_policy, reopen, show_as_trained, stored_task
from acktr.runs.signals import Signals
from acktr.runs.snapshot import Snapshot
from acktr.runtime.files import PathLike, user_path
from acktr.runtime.output import say
from acktr.train import train

__all__ = ["ACKTR", "Metrics"]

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
        self._begin(env, preset, init_from, settings, () if is_complete(settings) else settings)

    @classmethod
    def _of_recipe(
        cls,
        env: EnvLike,
        preset: str | None,
        init_from: PathLike | None,
        settings: Mapping[str, Any],
        chosen: Collection[str] = (),
    ) -> Self:
        """Only the `chosen` settings are the user's own, and must have an effect."""
        agent = cls.__new__(cls)
        agent._begin(env, preset, init_from, settings, chosen)
        return agent

    def _begin(
        self,
        env: EnvLike,
        preset: str | None,
        init_from: PathLike | None,
        settings: Mapping[str, Any],
        chosen: Collection[str],
    ) -> None:
        given, arrays = by_name(settings), {}
        choices = {name: given[name] for name in chosen}
        if init_from is not None:
            trained = _read(user_path(init_from), lambda: make_task(env, given))
            given = with_architecture(given, trained.settings)
            arrays = {name: a for name, a in trained.arrays.items() if not name.startswith("optimizer/")}
        task = make_task(env, given)
        if init_from is not None:
            show_as_trained(task, trained)
        resolved = settings_for(task, preset, given)
        for message in idle_choices(task, preset, resolved, choices, bool(arrays)).values():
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
            preset=preset_for(task, preset),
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
        given = by_name(settings | ({} if network is None else {"network": network}))
        for name in set(settings) - ADJUSTABLE - {"env_kwargs", "wrappers"}:
            raise InputError(
                f"A loaded agent keeps its {name}. To change it, start a new run with init_from."
            )
        path, home = user_path(path), None
        stored = _read(path, lambda: None if env is None else make_task(env, given))
        if path.is_dir():
            home = Home(RunFolder(path.resolve()))
            home.note(stored)
            given = home.follow_edits({"env_kwargs", "wrappers"} if env else set()) | given
        stored, task = reopen(stored, env, given)
        agent = cls.__new__(cls)
        agent._set_up(stored, None, network)
        agent._home = home
        if task:
            agent._adopt(task)
        return agent

    def __getstate__(self) -> tuple[Snapshot, Task | None, Network | None]:
        """A copy is as if saved and loaded: it shares no weights, no episodes and no run folder."""
        snapshot = self._snapshot(True)
        return dataclasses.replace(snapshot, progress=snapshot.progress.copy()), self._task, self._network

    def __setstate__(self, state: tuple[Snapshot, Task | None, Network | None]) -> None:
        self._set_up(*state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if set(map(id, twin._policy.variables.values())) & set(map(id, self._policy.variables.values())):
            raise InputError("A copy needs Keras layers of its own. Make new ones in the network function.")
        return twin

    def _set_up(self, start: Snapshot, task: Task | None, network: Network | None) -> None:
        # Workers have devices of their own, perhaps on other machines.
        self._policy = make_policy(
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
        self._home: Home | None = None  # the run folder that `learn` may continue
        self._asked = self.steps  # what `learn` has been asked for, before the rounding up to rollouts
        self._watch = Watch([])

    @property
    def settings(self) -> Settings:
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
        callback: Callable[[Metrics], object] | None = None,
        verbose: bool = False,
        allow_workers: bool = False,
        ray_address: str | None = None,
    ) -> Self:
        """Trains for that many more steps: by default the rest of the budget, or else as many again.

        Within a budget given as `steps=`, many calls give the same agent as one. SIGINT saves the run and
        raises KeyboardInterrupt; SIGTERM and SIGHUP save it and raise SystemExit.

        Args:
            out: a folder for logs and checkpoints: a new one, or this agent's own. Else nothing is written.
            callback: called after each update. If it returns False, the run ends there.
            verbose: print the back end, and show progress.
            allow_workers: let backend `auto` step a slow simulator in other processes, as the command does.
            ray_address: `host:port` of the Ray cluster for the `workers`. By default they stay here.
        """
        if self._is_training:
            raise InputError("This agent is learning already. A callback cannot call its learn.")
        stint = self._plan(steps)
        folder = None if out is None else RunFolder(user_path(out))
        continues = bool(folder and self._home and folder.path.resolve() == self._home.folder.path.resolve())
        if folder and not continues:
            folder.require_unused()
        task = self._require_task()
        if continues and self._home:
            self._home.require_unchanged(self._snapshot(False))
        self._stopwatch.restart()
        has_cores = allow_workers and self._settings.workers == 1 and not ray_address
        backend = task.choose_backend(self._settings.backend, self._settings.num_envs if has_cores else 0)
        if self._watch.end():
            self.close()
        self._settings = dataclasses.replace(self._settings, steps=stint.total)
        if has_work := stint.end > self.steps:
            trainer = self._trainer_at(ray_address)
            backend = trainer.start(backend, self.steps)

        with Signals() as signals, contextlib.ExitStack() as stack:
            self._is_training = True
            stack.push(lambda failure, *_: self._pause(stint, failed=failure is not None))
            reporters: list[Reporter] = []
            if folder:
                home = self._home if continues and self._home else Home(folder)
                home.folder = folder  # as the user names it now
                keeper = stack.enter_context(keeping(home, self._snapshot, continues, backend))
                self._home, signals.rescue = home, keeper.save
                reporters.append(keeper)
            if not has_work:
                return self
            if verbose:
                self._announce(backend, folder, stint)
                reporters.append(stack.enter_context(Display(stint.end)))

            def report(metrics: Metrics, episodes: list[Episode]) -> bool:
                for reporter in reporters:
                    reporter.report(metrics, episodes)
                answer = callback(metrics) if callback else None
                return not (answer is False or answer is np.False_)

            self._progress.budget = stint.budget
            train(
                trainer,
                dataclasses.replace(self._settings, steps=stint.budget),
                self._progress,
                stint.end,
                len(task.actions.low),
                self._evaluate_now,
                report,
                signals,
                self._stopwatch,
            )
        return self

    def _plan(self, steps: float | None) -> Stint:
        total, budget = self._settings.steps, self._progress.budget
        if steps is None:
            steps = total - self._asked if self.steps < total else total
        elif steps == 0:
            return Stint(self._asked, total, budget)
        return plan_stint(checked_settings({"steps": steps})["steps"], self._asked, self.steps, total, budget)

    def _pause(self, stint: Stint, failed: bool) -> None:
        """The episodes go on in the next call, unless the environments have failed or are used meanwhile."""
        self._is_training, self._asked = False, min(stint.end, self.steps)
        if self._home:
            self._home.folder = RunFolder(self._home.folder.path.resolve())  # the directory may change
        if failed:
            self.close()
        elif self._trainer:
            self._watch = self._require_task().watch()

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, or for a batch of them, ready for the environment."""
        if self._policy.state_size:
            raise InputError(
                "This policy has memory, which predict would lose at each step. "
                "Use actor = agent.actor(), and call actor.reset() at each episode's start."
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
            lambda: task.open(backend, count, streams.spawn(1)[0], timeout),
            actor._go_on,
            episodes,
            limit,
            task.observations,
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
        from acktr.acting import play

        require_range("episodes", episodes, 1)
        require_range("seed", seed, 0)
        require_range("max_steps", max_steps, 1)
        path = None if video is None else user_path(video)
        play.require_screen_or_encoder(path)
        actor = Actor(self._policy, None if deterministic else np.random.default_rng(seed))
        with GlobalRandomness().in_force():
            seed_global_generators(seed % 2**32)
            return play.play(self._require_task(), actor, episodes, path, seed, max_steps)

    def export(self, path: PathLike) -> None:
        """Writes the deterministic policy: ONNX for a name that ends in `.onnx`, else a SavedModel folder."""
        from acktr.acting import export

        export.export(self._policy, user_path(path))

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """One Gymnasium environment, as the agent sees it. Options such as `render_mode` go to its maker."""
        return self._require_task().make_env(**options)

    def close(self) -> None:
        """Ends the training environments and their workers. A later `learn` starts new ones."""
        self._watch.end()
        if self._trainer:
            self._trainer.close()

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint: all that it takes to predict, and to go on training."""
        self._snapshot(True).write(user_path(path))

    def _snapshot(self, with_optimizers: bool) -> Snapshot:
        arrays = self._policy.arrays()
        if with_optimizers:
            arrays |= self._trainer.arrays() if self._trainer else self._stored.arrays
        return dataclasses.replace(
            self._stored, settings=self._settings, masked=self._policy.masked, arrays=arrays
        )

    def _require_task(self) -> Task:
        if self._task is None:
            self._adopt(stored_task(dataclasses.replace(self._stored, settings=self._settings)))
        assert self._task is not None
        return self._task

    def _adopt(self, task: Task) -> None:
        """What the stored settings asked of another environment, or of another machine, gives way."""
        settings = self._settings
        backend = settings.backend if settings.backend in task.backends() else "auto"
        possible = dataclasses.replace(settings, backend=backend)
        if task.fixed_count:
            possible = dataclasses.replace(possible, eval_every=0, workers=1)
        self._task, self._settings = task, fit(task, possible, {})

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
            from acktr.algorithm.local import LocalTrainer

            self._trainer = LocalTrainer(self._policy, task, self._settings, optimizers)
        self._stored, self._ray_address = dataclasses.replace(self._stored, arrays={}), ray_address
        return self._trainer

    def _evaluate_now(self) -> float:
        settings = self._settings
        return statistics.fmean(
            self.evaluate(settings.eval_episodes, seed=self.steps, backend=settings.backend)
        )

    def _announce(self, backend: str, folder: RunFolder | None, stint: Stint) -> None:
        settings, start = self._settings, f" from step {self.steps:,}" if self.steps else ""
        place = f", {settings.workers} workers" if settings.workers > 1 else ""
        on_gpu = settings.device == "gpu" if self._ray_address or place else "GPU" in self._policy.device
        place += ", on the GPU" if on_gpu else ""
        say(
            f"Training {self._stored.env or 'the environment'}{start} to {stint.end:,} steps: "
            f"seed {settings.seed}, {settings.num_envs} environments, back end {backend}{place}."
        )
        if 0 < self._progress.budget < stint.budget:
            was, bound = (
                kl_bound(
                    dataclasses.replace(settings, steps=budget), self.steps, len(self._policy.actions.low)
                )
                for budget in (self._progress.budget, stint.budget)
            )
            if bound > was:
                say(f"The budget has grown, so the KL bound is now {bound:.4g}.")
        if folder:
            say(f"Run folder: {folder.path}")


def _read(path: Path, task: Callable[[], Task | None]) -> Snapshot:
    if path.is_dir():
        return RunFolder(path).newest()
    return (
        stable_baselines.read_model(path, task())
        if stable_baselines.recognises(path)
        else Snapshot.read(path)
    )
