"""One process's part in each update: its rollout, and the step that the whole team takes."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from acktr.algorithm.interface import Interruptible, Update, UpdatePlan
from acktr.algorithm.on_policy import Learner
from acktr.common.randomness import GlobalRandomness
from acktr.common.stopwatch import Stopwatch
from acktr.common.task import Task
from acktr.common.vector import EnvironmentFault
from acktr.config.schedules import Stream, seeds
from acktr.config.settings import Settings
from acktr.policies import ActorCritic
from acktr.runner import Runner
from acktr.runtime.team import ALONE, Team


class LocalTrainer:
    """`stored` is what `arrays` gave earlier. A team's rollouts are those that one process would collect."""

    def __init__(
        self,
        policy: ActorCritic,
        task: Task,
        settings: Settings,
        stored: Mapping[str, np.ndarray],
        team: Team = ALONE,
    ) -> None:
        self._policy, self._task, self._settings, self._team = policy, task, settings, team
        self._stored, self._first_environment = stored, team.own.start or 0
        self._runner: Runner | None = None
        self._learner: Learner | None = None
        self._randomness = GlobalRandomness()

    def start(self, backend: str, steps: int) -> str:
        policy, settings, team = self._policy, self._settings, self._team
        if self._runner is None:
            starts = seeds(settings, Stream.ENVIRONMENTS, steps)  # so that no episode is played twice
            with self._randomness.in_force():
                environments = self._task.open(
                    backend, settings.num_envs, starts, settings.env_timeout, team.own
                )
            self._runner = Runner(environments, policy, settings, self._task.time_limit, team)
        if self._learner is None:
            seed = int(seeds(settings, Stream.CURVATURE).generate_state(1)[0])
            idles = self._runner.environments.idles
            with tf.device(policy.device):
                self._learner, self._stored = Learner(policy, settings, idles, seed, self._stored, team), {}
        return self._runner.environments.backend

    def update(self, order: UpdatePlan, stopwatch: Stopwatch, interruptible: Interruptible) -> Update:
        runner, learner = self._runner, self._learner
        assert runner and learner
        rng = np.random.default_rng(seeds(self._settings, Stream.ACTIONS, order.updates))
        with tf.device(self._policy.device):
            try:
                with self._randomness.in_force(), interruptible():
                    rollout = runner.collect(rng, order.gamma, stopwatch)
            except EnvironmentFault as fault:
                fault.step = order.steps + runner.steps_in_rollout
                fault.index = None if fault.index is None else fault.index + self._first_environment
                raise
            report = learner.update(rollout, order, stopwatch)
        if not rollout.adapted:
            self._policy.adapt(rollout.observations, runner.environments.count, self._team)
        self._policy.refresh()
        return Update(
            report,
            [e._replace(environment=e.environment + self._first_environment) for e in rollout.episodes],
            rollout.values[rollout.valid],
            rollout.returns[rollout.valid],
            rollout.rewards[rollout.valid],
            float(np.abs(rollout.observations).max()) if report.skipped else math.nan,
        )

    def arrays(self) -> Mapping[str, np.ndarray]:
        return self._learner.arrays() if self._learner else self._stored

    def close(self) -> None:
        if self._runner:
            runner, self._runner = self._runner, None
            runner.environments.close()
