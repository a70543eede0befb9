"""`ACKTR`: learn, predict, evaluate, save and load."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import numpy as np

from acktr import config, runtime
from acktr.common.episodes import Episode
from acktr.common.normalizers import RunningMoments
from acktr.common.spaces import Actions, Observations
from acktr.common.task import EnvLike, Task
from acktr.errors import InputError, require_range
from acktr.evaluation import play_episodes
from acktr.runner import Runner
from acktr.runs import archive
from acktr.runs.display import Display
from acktr.runs.folder import RunFolder, find_agent, require_unused
from acktr.runs.metrics import Reporter
from acktr.train import Progress, kl_bound, train

if TYPE_CHECKING:
    from acktr.learner import Learner
    from acktr.policies import Behaviour

__all__ = ["ACKTR"]

PathLike = str | os.PathLike[str]
_WEIGHTS, _ENVIRONMENTS, _ACTIONS, _CURVATURE, _PREDICTION, _EVALUATION = range(6)  # random streams


class ACKTR:
    """An actor-critic agent, trained with K-FAC steps in a KL trust region.

    Args:
        env: a Gymnasium id, `module:id`, a factory, an environment or a vector environment.
        preset: a key of `acktr.config.PRESETS`. By default it follows the kind of environment.
        **settings: fields of `acktr.config.Settings`, which override the preset.
    """

    def __init__(self, env: EnvLike, *, preset: str | None = None, **settings: Any) -> None:
        task = Task(env)
        resolved = _fit(task, config.resolve(preset or _default_preset(task), settings), settings)
        self._set_up(task.observations, task.actions, resolved, task.id, task)

    def _set_up(
        self,
        observations: Observations,
        actions: Actions,
        settings: config.Settings,
        env_id: str | None,
        task: Task | None,
    ) -> None:
        runtime.load_tensorflow()  # only now, so that wrong input is refused without the wait
        from acktr.policies import ActorCritic

        self._settings, self._env_id, self._task, self._progress = settings, env_id, task, Progress()
        self._policy = ActorCritic(observations, actions, settings, self._rng(_WEIGHTS))
        self._return_moments = RunningMoments()
        self._prediction_rng = self._rng(_PREDICTION)
        self._behaviour: Behaviour | None = None
        self._runner: Runner | None = None
        self._learner: Learner | None = None
        self._folder: RunFolder | None = None

    @property
    def settings(self) -> config.Settings:
        return self._settings

    @property
    def steps(self) -> int:
        """Transitions trained on so far."""
        return self._progress.steps

    def learn(
        self,
        steps: float | None = None,
        *,
        out: PathLike | None = None,
        verbose: bool = False,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Self:
        """Trains for that many more steps, by default the `steps` setting.

        Args:
            out: a folder for the logs and the checkpoint. Without it nothing is written.
            verbose: print the back end, and show progress.
            should_stop: asked before each rollout. The run then ends as if its budget were used up.
        """
        more = self._settings.steps if steps is None else config.checked({"steps": steps})["steps"]
        settings = dataclasses.replace(self._settings, steps=self.steps + more)
        continues = self._folder and out is not None and self._folder.path.resolve() == Path(out).resolve()
        if out is not None and not continues:
            require_unused(Path(out))
        runner, learner = self._start()
        if out is not None and not continues:
            self._folder = RunFolder(Path(out), self._env_id)
        folder = None if out is None else self._folder
        if verbose:
            self._announce(runner, settings, folder)

        with contextlib.ExitStack() as stack:
            reporters: list[Reporter] = []
            if folder:
                folder.write_config(settings)
                stack.callback(self._finish, folder, runner)  # also after a failure, so that nothing is lost
                reporters.append(stack.enter_context(folder.logs()))
            if verbose:
                reporters.append(stack.enter_context(Display(settings.steps)))
            stack.callback(setattr, self, "_behaviour", None)
            if self._require_task().fixed_count:
                stack.callback(self.close)  # the user may step their own instance before the next call
            train(self._policy, runner, learner, settings, self._progress, reporters, should_stop)
        return self

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, or for a batch of them, ready for the environment."""
        observations, shape = np.asarray(observation), self._policy.observations.shape
        single = observations.shape == shape
        if not single and observations.shape[1:] != shape:
            raise InputError(
                f"Expected an observation of shape {shape}, or a batch; got {observations.shape}."
            )
        batch = observations[None] if single else observations
        mask = None if action_mask is None else self._policy.actions.checked_mask(action_mask, len(batch))
        actions = self._act(batch, None if deterministic else self._prediction_rng, mask)
        return actions[0] if single else actions

    def actor(self, deterministic: bool = True) -> Actor:
        """A callable that acts through one episode after another."""
        return Actor(self, deterministic)

    def evaluate(
        self, episodes: int = 10, *, seed: int = 0, deterministic: bool = True, backend: str = "auto"
    ) -> list[float]:
        """The raw returns of fresh episodes: on Atari, whole games."""
        require_range("episodes", episodes, 1)
        require_range("seed", seed, 0)
        task = self._require_task()
        seeds = np.random.SeedSequence([seed, _EVALUATION])
        rng = None if deterministic else np.random.default_rng(seeds.spawn(1)[0])
        with contextlib.closing(
            task.open(backend, task.fixed_count or min(episodes, 16), seeds)
        ) as environments:
            return play_episodes(environments, lambda observations: self._act(observations, rng), episodes)

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """One Gymnasium environment, as the agent sees it. Options such as `render_mode` go to `gym.make`."""
        return self._require_task().make_env(**options)

    def close(self) -> None:
        """Ends the training environments and their workers. A later `learn` starts new ones."""
        if self._runner:
            self._runner.environments.close()
            self._runner = None

    def save(self, path: PathLike) -> None:
        """Writes the weights, normalisers, settings and counters to one file."""
        header = {
            "env": self._env_id,
            "settings": dataclasses.asdict(self._settings),
            "observations": dataclasses.asdict(self._policy.observations),
            "actions": dataclasses.asdict(self._policy.actions),
            "progress": {**vars(self._progress), "episodes": list(self._progress.episodes)},
        }
        archive.write(Path(path), header, self._arrays())

    @classmethod
    def load(cls, path: PathLike, env: EnvLike | None = None, network: None = None) -> Self:
        """Opens a saved agent or a run folder. No environment is made until one is needed.

        Args:
            env: replaces the stored id, or supplies an environment that had none.
            network: for a user's own network. The built-in ones are rebuilt from the file.
        """
        if network is not None:
            raise InputError("This agent's network is a built-in one, so load takes no network.")
        file = find_agent(Path(path))
        header, arrays = archive.read(file)
        task = None if env is None else Task(env)
        try:
            settings = config.Settings(**config.checked(header["settings"]))
            observations, actions = (
                Observations.from_json(header["observations"]),
                Actions.from_json(header["actions"]),
            )
            episodes = [Episode(*episode) for episode in header["progress"].pop("episodes")]
            progress, env_id = Progress(**header["progress"]), header["env"]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged: its description lacks or garbles {error}.") from None

        agent = cls.__new__(cls)
        agent._set_up(observations, actions, settings, env_id if task is None else task.id, None)
        if task:
            agent._adopt(task)
        for name, expected in agent._arrays().items():
            if name not in arrays or arrays[name].shape != expected.shape:
                raise InputError(f"{file} is damaged: {name} is missing or has the wrong shape.")
        agent._policy.set_state(arrays)
        agent._return_moments.set_state(
            {key: arrays[f"returns/{key}"] for key in agent._return_moments.state()}
        )
        agent._progress = progress
        agent._progress.episodes += episodes
        return agent

    def _arrays(self) -> dict[str, np.ndarray]:
        return self._policy.state() | {f"returns/{key}": a for key, a in self._return_moments.state().items()}

    def _act(self, observations: np.ndarray, rng: np.random.Generator | None, mask: Any = None) -> np.ndarray:
        self._behaviour = self._behaviour or self._policy.behaviour()
        return self._policy.actions.decode(
            self._behaviour.act(self._policy.prepare(observations), rng, mask)[0]
        )

    def _seeds(self, stream: int) -> np.random.SeedSequence:
        """The step count is mixed in so that a loaded agent does not replay its first episodes."""
        return np.random.SeedSequence(self._settings.seed, spawn_key=(stream, self.steps))

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(self._seeds(stream))

    def _require_task(self) -> Task:
        if self._task is None and self._env_id is None:
            raise InputError("This agent's environment has no id. Pass it again, as env= or --env.")
        if self._task is None and self._env_id:
            self._adopt(Task(self._env_id))
        assert self._task is not None
        return self._task

    def _adopt(self, task: Task) -> None:
        for kind in ("observations", "actions"):
            if (found := getattr(task, kind)) != (trained := getattr(self._policy, kind)):
                raise InputError(f"The agent was trained on {trained}, but this environment has {found}.")
        backend = self._settings.backend if self._settings.backend in task.backends() else "auto"
        self._task, self._settings = (
            task,
            _with_count(task, dataclasses.replace(self._settings, backend=backend)),
        )

    def _start(self) -> tuple[Runner, Learner]:
        from acktr.learner import Learner

        task, settings = self._require_task(), self._settings
        if self._runner is None:
            environments = task.open(settings.backend, settings.num_envs, self._seeds(_ENVIRONMENTS))
            self._runner = Runner(
                environments, self._policy, self._return_moments, settings, self._rng(_ACTIONS)
            )
        if self._learner is None:
            seed = int(self._seeds(_CURVATURE).generate_state(1)[0])
            self._learner = Learner(self._policy, settings, self._runner.environments.idles, seed)
        return self._runner, self._learner

    def _announce(self, runner: Runner, settings: config.Settings, folder: RunFolder | None) -> None:
        environments = runner.environments
        print(
            f"Training {self._env_id or 'the environment'} to {settings.steps:,} steps: "
            f"seed {settings.seed}, {environments.count} environments, back end {environments.backend}."
        )
        if self.steps and settings.max_kl_floor < 1:
            print(f"The budget has grown, so the KL bound is now {kl_bound(settings, self.steps):.4g}.")
        if folder:
            print(f"Run folder: {folder.path}", flush=True)

    def _finish(self, folder: RunFolder, runner: Runner) -> None:
        progress = self._progress
        self.save(folder.checkpoint_path(progress.steps))
        folder.write_summary(
            {
                "steps": progress.steps,
                "seconds": progress.seconds,
                "steps_per_second": progress.steps / progress.seconds if progress.seconds else 0.0,
                "mean_return_100": progress.mean("score"),
                "backend": runner.environments.backend,
                "workers": 1,  # the processes that learn
            }
        )


class Actor:
    """`actor(observation)` gives an action. Call `actor.reset()` when an episode starts."""

    def __init__(self, agent: ACKTR, deterministic: bool) -> None:
        self._agent, self._deterministic = agent, deterministic

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        return self._agent.predict(observation, self._deterministic, action_mask)

    def reset(self) -> None:
        """Forgets the episode so far. The MLP and CNN policies remember nothing of it."""


def _default_preset(task: Task) -> str:
    if task.observations.is_image:
        return "atari" if task.is_atari else "images"
    return "discrete" if task.actions.classes else "continuous"


def _fit(task: Task, settings: config.Settings, given: dict[str, Any]) -> config.Settings:
    """Checks the settings against the environment, and adapts them to it."""
    task.choose_backend(settings.backend)
    if settings.network == "cnn" and not task.observations.is_image:
        raise InputError(
            f"network cnn needs uint8 images of at least 36×36, not shape {task.observations.shape}."
        )
    if task.fixed_count and given.get("num_envs", task.fixed_count) != task.fixed_count:
        raise InputError(f"num_envs must be {task.fixed_count} for this instance. For more, pass a factory.")
    settings = _with_count(task, settings, keep_batch="rollout_steps" not in given)
    size = settings.batch_size * task.observations.size * (1 if settings.network == "cnn" else 4)
    if size > config.MAX_ROLLOUT_BYTES:
        raise InputError(
            f"A rollout would take {size / 2**30:.0f} GiB; the limit is 4. Lower num_envs or rollout_steps."
        )
    return settings


def _with_count(task: Task, settings: config.Settings, keep_batch: bool = True) -> config.Settings:
    """Takes over the number of environments that the user built. The other settings suit the batch size."""
    count = task.fixed_count or settings.num_envs
    length = -(-settings.batch_size // count) if keep_batch else settings.rollout_steps
    return dataclasses.replace(settings, num_envs=count, rollout_steps=length)
