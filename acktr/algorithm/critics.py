"""Critics: they estimate the values of states, and are fitted to returns."""

import abc
import contextlib
import functools
from collections.abc import Iterator
from concurrent import futures

import numpy as np
import tensorflow as tf

from acktr.algorithm.advantages import Values
from acktr.algorithm.interface import Skip
from acktr.algorithm.losses import value_loss
from acktr.algorithm.minimizers import Natural, make_minimizer
from acktr.algorithm.setup import Setup
from acktr.algorithm.transitions import Transitions
from acktr.config.step_settings import StepSettings
from acktr.curvature.teamwork import team_mean
from acktr.nets.weights import Owner
from acktr.runner import Rollout
from acktr.runtime.graphs import GraphFunction
from acktr.runtime.threads import Background

Fit = futures.Future[Skip]  # its result is the gravest cause of a skipped step


class Critic(abc.ABC):
    def __init__(self, setup: Setup) -> None:
        self._policy = setup.policy

    def values(self, rollout: Rollout) -> Values:
        """At the weights that the rollout was collected with. Ask before the fit."""
        return self._with_following(rollout, rollout.values)

    def use_outcome_damping(self, late_outcome: bool) -> None:  # noqa: B027
        """For the next fit, switches to the setting `outcome_damping` or back, if it has an effect."""

    @abc.abstractmethod
    def fitting(self, batch: Transitions, new_statistics: bool) -> contextlib.AbstractContextManager[Fit]:
        """Fits the values to `batch.returns` meanwhile. The fit is over when the block ends."""

    @abc.abstractmethod
    def fitted_values(self, rollout: Rollout) -> Values:
        """Within `fitting`: waits for the fit, and gives the values after it."""

    @abc.abstractmethod
    def build(self, batch: Transitions) -> None: ...

    @abc.abstractmethod
    def state(self) -> dict[str, tf.Variable]: ...

    def _with_following(self, rollout: Rollout, now: np.ndarray) -> Values:
        count = rollout.environments
        final = self._policy.behaviour().forward(rollout.final_inputs, rollout.final_states).values
        following = np.concatenate([now[count:], final[:count]])  # an environment's next step is E rows on
        following[rollout.cut] = final[count:]
        following[rollout.terminal] = 0
        return Values(now, following)


class ValueCritic(Critic):
    """It has an optimizer of its own, whose steps run on another thread."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy, settings = setup.policy, setup.settings
        self._setup, self._background = setup, Background("acktr-critic")
        weights, decay = policy.weights.trainable(Owner.CRITIC), settings.critic_weight_decay
        kernels = [weight.variable for weight in weights if weight.is_kernel]
        loss = functools.partial(value_loss, policy, decay, kernels)
        self.minimizer = make_minimizer(setup, loss, weights, StepSettings.of_critic(settings))
        self._statistics = setup.graph(self.minimizer.update_statistics)
        self._descend = setup.graph(self._steps)
        self._is_late: bool | None = None  # as the damping was last set; unknown after a restore

    def use_outcome_damping(self, late_outcome: bool) -> None:
        settings = self._setup.settings
        if settings.outcome_damping and isinstance(self.minimizer, Natural) and late_outcome != self._is_late:
            usual = StepSettings.of_critic(settings).damping
            self.minimizer.optimizer.damping = settings.outcome_damping if late_outcome else usual
            self._is_late = late_outcome

    @contextlib.contextmanager
    def fitting(self, batch: Transitions, new_statistics: bool) -> Iterator[Fit]:
        batch = batch._replace(masks=None)
        statistics = self._statistics.bind(batch) if new_statistics and self.minimizer.has_curvature else None
        steps = self._descend.bind(batch)

        def fit() -> Skip:
            if statistics:
                statistics()
            return Skip(steps().numpy())

        self._fit = self._background.submit(fit)
        try:
            if self._setup.team.size > 1:  # all members must exchange in the same order
                self._wait("step")
            yield self._fit
        finally:
            futures.wait([self._fit])
        self._wait("waiting")

    def fitted_values(self, rollout: Rollout) -> Values:
        self._setup.stopwatch.lap("other")
        self._wait("waiting")
        self._policy.refresh()
        now = self._policy.behaviour().forward(rollout.inputs, rollout.states).values
        return self._with_following(rollout, now)

    def build(self, batch: Transitions) -> None:
        self.minimizer.build(batch)

    def state(self) -> dict[str, tf.Variable]:
        return self.minimizer.state()

    def _wait(self, phase: str) -> None:
        self._fit.result()
        self._setup.stopwatch.lap(phase)

    def _steps(self, batch: Transitions) -> tf.Tensor:
        minimizer, setup = self.minimizer, self._setup
        gradient_of = GraphFunction(minimizer.gradient, True) if setup.uses_xla else minimizer.gradient

        def step(done: tf.Tensor, skip: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            gradients = team_mean(setup.team, gradient_of(batch).by_variable)
            return done + 1, tf.maximum(skip, minimizer.descend(batch, gradients).skip)

        count, start = setup.settings.critic_steps, (0, int(Skip.NONE))
        return tf.while_loop(lambda done, _: done < count, step, start, parallel_iterations=1)[1]


class JointCritic(Critic):
    """It takes no steps of its own. The actor's step moves it too, on `joint_loss`."""

    def fitting(self, batch: Transitions, new_statistics: bool) -> contextlib.AbstractContextManager[Fit]:
        finished = Fit()
        finished.set_result(Skip.NONE)
        return contextlib.nullcontext(finished)

    def fitted_values(self, rollout: Rollout) -> Values:
        return self.values(rollout)

    def build(self, batch: Transitions) -> None:
        pass

    def state(self) -> dict[str, tf.Variable]:
        return {}
