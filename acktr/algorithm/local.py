"""One process's part in each update: its rollout, and the step that the whole team takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.algorithm.interface import BUFFER_ARRAYS, Interruptible, Learner, UpdatePlan, UpdateReport
from acktr.algorithm.on_policy import OnPolicyLearner
from acktr.algorithm.replay import ReplayLearner
from acktr.algorithm.setup import Setup
from acktr.common.randomness import GlobalRandomness
from acktr.common.steering import Request
from acktr.common.task import Task
from acktr.common.vector import EnvironmentFault
from acktr.config.schedules import Stream, seeds
from acktr.errors import InputError, TrainingError
from acktr.runner import Rollout, Runner

_CURVATURE = "/fisher/"  # in the names of its variables


class LocalTrainer:
    """A `Trainer`. A team's rollouts together are those that one process would collect.

    `stored` is what `arrays` gave earlier. It is put in place at the first update.
    """

    def __init__(self, setup: Setup, task: Task, stored: Mapping[str, np.ndarray]) -> None:
        self._setup, self._task, self._stored = setup, task, stored
        self._randomness = GlobalRandomness()
        self._runner: Runner | None = None
        self._is_built = False
        with tf.device(setup.policy.device):
            self._learner: Learner = ReplayLearner(setup) if setup.settings.replay else OnPolicyLearner(setup)

    def start(self, backend: str, steps: int) -> str:
        setup, settings, task = self._setup, self._setup.settings, self._task
        if self._runner is None:
            starts = seeds(settings, Stream.ENVIRONMENTS, steps)  # so that no episode is played twice
            with self._randomness.in_force():
                opened = task.open(backend, settings.num_envs, starts, settings.env_timeout, setup.team.own)
            self._runner = Runner(
                opened, setup.policy, settings, setup.stopwatch, task.time_limit, setup.team
            )
        return self._runner.environments.backend

    def update(self, plan: UpdatePlan, interruptible: Interruptible) -> UpdateReport:
        policy = self._setup.policy
        with tf.device(policy.device):
            rollout = self._collect(plan, interruptible)
            seen = rollout.observations, rollout.environments, self._setup.team
            adapt = None if rollout.is_normalized else policy.preprocessor.adaptation(*seen)
            report = self._learn(rollout, plan)
        if adapt:  # only now, as the update must see the inputs that the actions saw
            adapt()
        policy.refresh()
        return report

    def reach(self, request: Request, steps: int) -> list[Any]:
        assert self._runner
        with self._randomness.in_force():
            return self._runner.environments.reach(request)

    def arrays(self) -> Mapping[str, np.ndarray]:
        if not self._is_built:
            return self._stored
        arrays = {name: variable.numpy() for name, variable in self._state().items()}
        if (buffer := self._learner.buffer) is not None:
            arrays |= {BUFFER_ARRAYS + name: array for name, array in buffer.arrays().items()}
        return arrays

    def close(self) -> None:
        if self._runner:
            runner, self._runner = self._runner, None
            runner.environments.close()

    def _collect(self, plan: UpdatePlan, interruptible: Interruptible) -> Rollout:
        assert self._runner
        rng = np.random.default_rng(seeds(self._setup.settings, Stream.ACTIONS, plan.updates))
        try:
            with self._randomness.in_force(), interruptible():
                return self._runner.collect(rng)
        except EnvironmentFault as fault:
            fault.step = plan.steps + self._runner.steps_in_rollout
            fault.index = None if fault.index is None else fault.index + self._setup.team.first
            raise

    def _learn(self, rollout: Rollout, plan: UpdatePlan) -> UpdateReport:
        try:
            if not self._is_built:
                self._learner.build(rollout)
                if not self._restore():
                    plan = plan._replace(new_statistics=True)
            return self._learner.update(rollout, plan)
        except tf.errors.OpError as error:
            raise TrainingError(f"The update failed in TensorFlow: {error.message.strip()}") from error

    def _restore(self) -> bool:
        """Returns whether there is curvature to go on with. A run's best policy is saved without."""
        state, stored = self._state() if self._stored else {}, self._stored
        unfit = [name for name, v in state.items() if name not in stored or stored[name].shape != v.shape]
        if name := next((name for name in unfit if _CURVATURE not in name), None):
            raise InputError(f"The checkpoint's {name} does not fit the network. Use init_from instead.")
        # A Keras layer that had a diagonal block when the run was stored may have a better one now.
        for name, variable in state.items():
            if not (unfit and _CURVATURE in name):
                variable.assign(stored[name])
        kept = {
            name.removeprefix(BUFFER_ARRAYS): a
            for name, a in stored.items()
            if name.startswith(BUFFER_ARRAYS)
        }
        if kept and (buffer := self._learner.buffer) is not None:
            buffer.restore(kept)
        self._is_built, self._stored = True, {}
        return bool(state) and not unfit

    def _state(self) -> dict[str, Any]:
        return {f"optimizer/{name}": variable for name, variable in self._learner.state().items()}
