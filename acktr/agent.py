"""`ACKTR`: learn, predict, evaluate, save and load."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np

from acktr.acting import evaluation
from acktr.acting.actor import Actor
from acktr.acting.evaluation import Scores
from acktr.acting.values import in_reward_units
from acktr.common.randomness import GlobalRandomness, seed_global_generators
from acktr.common.task import EnvLike, Task
from acktr.config.files import is_complete
from acktr.config.schedules import Stream
from acktr.config.settings import Settings
from acktr.errors import InputError, require_range
from acktr.learning import Learning
from acktr.runs.access import TrainingEnvironments
from acktr.runs.diagnosis import Finding, diagnose
from acktr.runs.metrics import Metrics
from acktr.runs.snapshot import Snapshot
from acktr.runs.state import Network, RunState
from acktr.runtime.files import PathLike, user_path
from acktr.train import present_discount

__all__ = ["ACKTR", "Metrics"]


class ACKTR:
    """An actor-critic agent, trained with K-FAC steps in a KL trust region.

    Args:
        env: an id, `module:id`, `module:factory`, a factory, an environment or a vector environment.
        preset: a key of `acktr.config.PRESETS`. By default it follows the kind of environment.
        init_from: a saved agent or a run folder, whose network and weights a new run starts with.
        **settings: fields of `acktr.config.Settings`, which override the preset. `network`, `wrappers` and
            `eval_env` may be objects.
    """

    def __init__(
        self, env: EnvLike, *, preset: str | None = None, init_from: PathLike | None = None, **settings: Any
    ) -> None:
        chosen = () if is_complete(settings) else settings  # a run's config.toml lists the idle ones too
        self._take(RunState.begin(env, preset, init_from, settings, chosen))

    @classmethod
    def from_state(cls, state: RunState) -> Self:
        """For acktr's own commands, which begin a run in their own way. `state` is no stable interface."""
        agent = cls.__new__(cls)
        agent._take(state)
        return agent

    @classmethod
    def load(
        cls, path: PathLike, env: EnvLike | None = None, network: Network | None = None, **settings: Any
    ) -> Self:
        """Opens a saved agent, a run folder or stable-baselines' `.zip`. No environment is made until needed.

        Args:
            env, network: replace the stored ones, or supply those that had no import path.
            **settings: `env_kwargs`, `wrappers`, and those that a resumed run may change.
        """
        return cls.from_state(RunState.open(user_path(path), env, network, settings))

    def _take(self, state: RunState) -> None:
        self.state, self._learning = state, Learning(state)

    def __getstate__(self) -> tuple[Snapshot, Task | None, Network | None]:
        """A copy is as if saved and loaded: it shares no weights, no episodes and no run folder."""
        state, snapshot = self.state, self.state.snapshot(with_optimizers=True)
        return dataclasses.replace(snapshot, progress=state.progress.copy()), state.known_task, state.network

    def __setstate__(self, parts: tuple[Snapshot, Task | None, Network | None]) -> None:
        self._take(RunState(*parts))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        own, copied = (set(map(id, agent.state.policy.variables.values())) for agent in (self, twin))
        if own & copied:
            raise InputError("A copy needs Keras layers of its own. Make new ones in the network function.")
        return twin

    @property
    def settings(self) -> Settings:
        """`steps` is the run's total budget."""
        return self.state.settings

    @property
    def steps(self) -> int:
        """Transitions trained on so far."""
        return self.state.progress.steps

    @property
    def gamma(self) -> float:
        """The discount in force, which `horizon_scale` may have raised above the setting."""
        return present_discount(self.state)

    @property
    def envs(self) -> TrainingEnvironments:
        """`call`, `get_attr` and `set_attr` for the training environments, as for a curriculum."""
        return TrainingEnvironments(self._learning.reach)

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that `learn` has spent in each phase, in this process."""
        return dict(self.state.stopwatch.seconds)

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
            verbose: print what was detected, the progress, and at the end any `diagnose` findings.
            allow_workers: let backend `auto` step a slow simulator in other processes, as the command does.
            ray_address: `host:port` of the Ray cluster for the `workers`. By default they stay here.
        """
        folder = None if out is None else user_path(out)
        self._learning.learn(steps, folder, callback, self._evaluate_now, verbose, allow_workers, ray_address)
        return self

    def diagnose(self) -> list[Finding]:
        """What has gone wrong in training so far, each with what to try. A healthy run has nothing."""
        return diagnose(self.state.snapshot(with_optimizers=False))

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, or for a batch of them, ready for the environment."""
        return self._memoryless("predict", deterministic)(observation, action_mask)

    def value(self, observation: Any) -> Any:
        """The critic's estimate of the return to come, in the environment's reward units.

        It is discounted by `gamma`, and is that of the policy with sampled actions, or with replay that
        of the likeliest action. A batch gives an array.
        """
        return self._memoryless("value").value(observation)

    def probabilities(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """The probability of each discrete action. Several elements' are joined, as in an action mask."""
        return self._memoryless("probabilities").probabilities(observation, action_mask)

    def actor(self, deterministic: bool = True) -> Actor:
        """`predict`, `value` and `probabilities` with memory, for one episode after another."""
        state = self.state

        def to_reward_units(values: np.ndarray, inputs: list[Any]) -> np.ndarray:
            return in_reward_units(values, inputs, state.policy, state.settings, self.gamma)

        return Actor(state.policy, None if deterministic else state.prediction_rng, to_reward_units)

    def evaluate(
        self,
        episodes: int = 10,
        *,
        env: EnvLike | Task | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        seed: int = 0,
        deterministic: bool = True,
        backend: str = "auto",
        max_steps: int | None = None,
    ) -> Scores:
        """The raw returns of fresh episodes, cut off at `max_steps`. On Atari they are whole games.

        Args:
            env: another environment with the same spaces. Unless it is ready-made, it gets the agent's
                `wrappers` and `frame_stack`.
            env_kwargs: the arguments of `env`. Without that, they override those of the agent's environment.
        """
        require_range("episodes", episodes, 1)
        require_range("seed", seed, 0)
        require_range("max_steps", max_steps, 1)
        task = env if isinstance(env, Task) else self.state.task_like(env, env_kwargs or {})
        if self._learning.is_under_way and task.is_made_as(self.state.require_task()):
            raise InputError("The environment is in use for training. To evaluate meanwhile, pass a factory.")
        streams = np.random.SeedSequence([seed, Stream.EVALUATION])
        actor = Actor(
            self.state.policy, None if deterministic else np.random.default_rng(streams.spawn(1)[0])
        )
        count = task.fixed_count or min(episodes, 16) * task.interface.seats
        return evaluation.play_episodes(
            lambda: task.open(backend, count, streams.spawn(1)[0], self.settings.env_timeout),
            actor.go_on,
            episodes,
            max_steps or task.time_limit or evaluation.DEFAULT_MAX_STEPS,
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
        actor = Actor(self.state.policy, None if deterministic else np.random.default_rng(seed))
        with GlobalRandomness().in_force():
            seed_global_generators(seed % 2**32)
            return play.play(self.state.require_task(), actor, episodes, path, seed, max_steps)

    def export(self, path: PathLike) -> None:
        """Writes the deterministic policy: ONNX for a name that ends in `.onnx`, else a SavedModel folder."""
        from acktr.acting import export

        export.export(self.state.policy, user_path(path))

    def make_env(self, **options: Any) -> gym.Env[Any, Any]:
        """One Gymnasium environment, as the agent sees it. Options such as `render_mode` go to its maker."""
        return self.state.require_task().make_env(**options)

    def close(self) -> None:
        """Ends the training environments and their workers. A later `learn` starts new ones."""
        self._learning.close()

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint: all that it takes to predict, and to go on training."""
        self.state.snapshot(with_optimizers=True).write(user_path(path))

    def _memoryless(self, method: str, deterministic: bool = True) -> Actor:
        if self.state.policy.state_size:
            raise InputError(
                f"This policy has memory, which {method} would lose at each step. "
                "Use actor = agent.actor(), and call actor.reset() at each episode's start."
            )
        return self.actor(deterministic)

    def _evaluate_now(self) -> Scores:
        settings, task = self.settings, self.state.evaluation_task()
        backend = settings.backend if settings.backend in task.backends() else "auto"
        return self.evaluate(settings.eval_episodes, env=task, seed=self.steps, backend=backend)
