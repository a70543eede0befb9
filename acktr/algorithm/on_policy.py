"""One ACKTR update: the actor's step, and before it or meanwhile a separate critic's fit."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.algorithm import paper_block
from acktr.algorithm.interface import UpdatePlan, UpdateReport
from acktr.algorithm.losses import Losses, Objective, Transitions
from acktr.algorithm.minimizers import SKIP_CAUSES, FirstOrder, Minimizer, Natural
from acktr.common.normalizers import Moments
from acktr.common.stopwatch import Stopwatch
from acktr.common.widening import too_narrow
from acktr.config.schedules import kl_share
from acktr.config.settings import LOG_STD_LIMITS, NETWORKS, Settings
from acktr.curvature.layers import KINDS
from acktr.curvature.queue import schedule_for
from acktr.curvature.teamwork import team_mean
from acktr.errors import InputError, TrainingError
from acktr.policies import ActorCritic
from acktr.runner import Rollout
from acktr.runtime.graphs import GraphFunction, QuickFunction
from acktr.runtime.team import ALONE, Team
from acktr.runtime.threads import Background

_KL_STRIDE = 21  # a large network's KL is measured for the logs on every so many transitions
_XLA_PAYS_AFTER = 200  # updates
_BLOCKS = {
    "diagonal": dict.fromkeys(("dense", "conv", "depthwise", "bias"), "diagonal"),
    "none": dict.fromkeys(KINDS, "identity"),
}


class Learner:
    """`stored` is what `arrays` gave in an earlier process. It is put in place at the first update."""

    def __init__(
        self,
        policy: ActorCritic,
        settings: Settings,
        weighted: bool,
        seed: int,
        stored: Mapping[str, np.ndarray],
        team: Team = ALONE,
    ) -> None:
        self._policy, self._settings, self._weighted, self._stored = policy, settings, weighted, stored
        self._losses, self._seed, self._team, self._built = Losses(policy, settings), seed, team, False
        # Without convolutions, XLA and the graph optimizer win back their time only on a cell, in a long run.
        # XLA cannot call out to a team.
        long_run = settings.steps > _XLA_PAYS_AFTER * settings.batch_size
        self._compiled = policy.is_mlp and policy.recurrent and long_run and team.size == 1
        # A factor that keeps only its diagonal predicts far too low a KL, so the bound needs the real one.
        self._measures_kl = settings.measure_kl or policy.widest_layer > settings.max_factor_size
        self._actor, self._critic = self._make_actor(), None if settings.is_joint else self._make_critic()
        self._trainables = {"actor": self._actor} | ({"critic": self._critic} if self._critic else {})

        graph = functools.partial(QuickFunction, optimize=self._compiled or not policy.is_mlp)
        self._statistics = graph(self._actor.observe)
        self._gradients = graph(self._actor.gradients, jit_compile=self._compiled)
        self._background = Background("acktr-critic")
        self._step = graph(self._step_actor)
        self._fits = {
            observes: graph(functools.partial(self._fit_critic, observes)) for observes in (False, True)
        }

    def update(self, rollout: Rollout, order: UpdatePlan, stopwatch: Stopwatch) -> UpdateReport:
        batch = Transitions.of(rollout, self._settings, self._weighted)
        std = self._policy.behaviour().std
        has_curvature = self._built or self._stored  # a run's best policy is saved without
        observes, fits = order.updates % self._settings.stats_interval == 0 or not has_curvature, []
        try:
            if not self._built:
                self._build(batch)
            if self._critic:
                fits.append(self._background.submit(self._fits[observes].bind(batch._replace(masks=None))))
            stopwatch.lap("other")
            try:
                if fits and self._team.size > 1:  # members must exchange in the same order
                    fits[0].result()
                    stopwatch.lap("step")
                if observes and self._settings.optimizer == "kfac":
                    self._statistics(batch)
                    stopwatch.lap("statistics")
                advantages = rollout.advantages
                if fits and self._settings.critic_first:
                    fits[0].result()
                    stopwatch.lap("waiting")
                    advantages = rollout.reassess()
                advantages, variance = self._standardized(advantages, rollout.valid)
                max_kl = order.max_kl * kl_share(self._settings, variance, order.usual_variance)
                *figures, actor = self._update_actor(
                    batch.with_advantages(advantages), rollout, [max_kl, order.learning_rate], stopwatch
                )
            finally:
                futures.wait(fits)
            critic = max((fit.result().numpy() for fit in fits), default=0)
            stopwatch.lap("waiting")
        except tf.errors.OpError as error:
            raise TrainingError(f"The update failed in TensorFlow: {error.message.strip()}") from error
        if self._policy.units is not None and not actor:
            self._widen_actions(rollout, std, advantages)
        causes = {"actor": SKIP_CAUSES[int(actor)], "critic": SKIP_CAUSES[int(critic)]}
        skipped = [f"for the {role}, {cause}" for role, cause in causes.items() if cause]
        return UpdateReport._make([*figures, variance, "; ".join(skipped) or None])

    def arrays(self) -> Mapping[str, np.ndarray]:
        """Factors, eigenbases, pending decompositions, momentum and counters."""
        return {name: v.numpy() for name, v in self._state().items()} if self._built else self._stored

    def _standardized(self, advantages: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, float]:
        """And their variance before, over the whole team. It is 0 if no setting needs it."""
        settings = self._settings
        if not ((settings.normalize_advantages or settings.usual_kl_share) and valid.any()):
            return advantages, 0.0
        rows, mean, variance = Moments.of(advantages[valid], self._team, np.float32)
        if settings.normalize_advantages and rows > 1:
            advantages = (advantages - mean) / (np.sqrt(variance) + np.float32(1e-8))
        return advantages, float(variance)

    def _widen_actions(self, rollout: Rollout, std: np.ndarray | None, advantages: np.ndarray) -> None:
        """At steps of a fraction of its noise, an action without a bound would take for ever to get far."""
        means, advantages = rollout.outputs[rollout.valid], advantages[rollout.valid]
        noise = (rollout.actions[rollout.valid] - means) / std
        centred = advantages - Moments.of(advantages, self._team).mean
        if (narrow := too_narrow(means, noise, centred, self._team) & ~self._policy.actions.bounded).any():
            self._policy.widen(narrow)

    def _update_actor(
        self, batch: Transitions, rollout: Rollout, schedule: Sequence[float], stopwatch: Stopwatch
    ) -> list[float]:
        stopwatch.lap("other")
        gradients, logged = self._gradients(batch, rollout.activations)
        rollout.activations.clear()  # they hold for the present weights only, and are large
        stopwatch.lap("gradient")
        before = self._actor.queue_seconds()
        figures = self._step(batch, gradients, logged, tf.constant(schedule, tf.float32))
        after = self._actor.queue_seconds()
        stopwatch.lap("step", {phase: after[phase] - before[phase] for phase in after})
        return figures.numpy().tolist()

    def _step_actor(
        self, batch: Transitions, gradients: list[tf.Tensor], logged: list[tf.Tensor], schedule: tf.Tensor
    ) -> tf.Tensor:
        policy, settings, distribution = self._policy, self._settings, self._losses.distribution
        sample = batch
        if not policy.is_mlp:
            sample = batch.map(lambda rows: tf.gather(rows, np.arange(0, rows.shape[0], _KL_STRIDE)))

        pairs = zip(team_mean(self._team, gradients), self._actor.variables, strict=True)
        gradients = [g if (rate := self._rate_of(v)) == 1 else rate * g for g, v in pairs]
        outcome = self._actor.descend(batch, gradients, schedule)
        if policy.log_std is not None:
            # The floor is a share of an action's range, so an action without one has none.
            floor = min(settings.min_log_std, settings.initial_log_std)
            floors = np.where(policy.actions.bounded, floor, LOG_STD_LIMITS[0]).astype(np.float32)
            policy.log_std.assign(tf.clip_by_value(policy.log_std, floors, LOG_STD_LIMITS[1]))
        if not self._measures_kl or settings.optimizer != "kfac" or settings.is_joint:  # else it is known
            before = distribution(sample, sample.outputs)
            outcome = outcome._replace(kl=before.average(before.kl(distribution(sample))))
        return tf.stack([*logged, *outcome])

    def _rate_of(self, variable: Any) -> float:
        """Exploration would collapse if the log-std took its whole natural gradient.

        In a CNN, the noise of the large dense layer fills the trust region and starves the small layers.
        """
        policy, settings = self._policy, self._settings
        name = next(name for name, other in policy.variables.items() if other is variable)
        if variable is policy.log_std:
            return settings.log_std_rate
        if name.startswith(("policy/", "value/")):
            return settings.head_rate
        return settings.conv_rate if re.search(r"/conv\d+/(kernel|bias)$", name) else 1

    def _fit_critic(self, observes: bool, batch: Transitions) -> tf.Tensor:
        """Returns the gravest cause of a skipped step."""
        critic = self._critic
        assert critic is not None
        evaluate = GraphFunction(critic.gradients, jit_compile=True) if self._compiled else critic.gradients

        def step(done: tf.Tensor, cause: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            gradients = team_mean(self._team, evaluate(batch)[0])
            return done + 1, tf.maximum(cause, critic.descend(batch, gradients).skip_cause)

        if observes:
            critic.observe(batch)
        steps = self._settings.critic_steps
        return tf.while_loop(lambda done, _: done < steps, step, (0, 0.0), parallel_iterations=1)[1]

    def _make_actor(self) -> Minimizer:
        settings, log_std = self._settings, self._policy.log_std
        is_fisher = settings.log_std_curvature or log_std is None
        return self._make(
            settings.optimizer,
            self._losses.joint if settings.is_joint else self._losses.actor,
            self._policy.trainable("actor", "policy", *(("critic", "value") if settings.is_joint else ())),
            blocks=[] if is_fisher else [(log_std, paper_block.block_for(log_std, self._team.share))],
            damping=settings.damping,
            stats_decay=settings.stats_decay,
            momentum=settings.momentum,
            measure_kl=self._measures_kl,
            cold_steps=settings.cold_steps,
            cold_learning_rate=settings.cold_learning_rate or None,
            estimation_mode=settings.estimation_mode,
        )

    def _make_critic(self) -> Minimizer:
        settings = self._settings
        return self._make(
            settings.critic_optimizer,
            self._losses.critic,
            self._policy.trainable("critic", "value"),
            blocks=[],
            learning_rate=settings.critic_learning_rate,
            max_kl=settings.critic_max_kl,
            damping=settings.critic_damping or settings.damping,
            stats_decay=settings.critic_stats_decay or settings.stats_decay,
            weight_decay=[(kernel, settings.critic_weight_decay) for kernel in self._losses.decayed],
            momentum=settings.critic_momentum,
            cold_steps=settings.critic_cold_steps or settings.cold_steps,
            cold_learning_rate=settings.critic_cold_learning_rate or None,
            estimation_mode="exact",  # one output, so the Gauss-Newton matrix takes a single pass
        )

    def _make(
        self,
        kind: str,
        objective: Callable[[Transitions], Objective],
        variables: list[Any],
        blocks: list[Any],
        **own: Any,
    ) -> Minimizer:
        settings, in_chunks = self._settings, not self._policy.is_mlp
        if kind != "kfac":
            return FirstOrder(
                objective, variables, in_chunks, kind, settings.first_order_rate, settings.max_grad_norm
            )
        if settings.curvature == "series":
            blocks += [(v, "series_long") for v in variables if v.name.endswith("_state/kernel:0")]
        per_row = settings.rollout_steps if self._policy.recurrent else 1
        return Natural(
            objective,
            variables,
            in_chunks,
            blocks=blocks,
            default_blocks=_BLOCKS.get(settings.curvature),
            factored_damping=settings.factored_damping,
            join_biases=settings.join_biases,
            subsample=math.ceil(settings.subsample * self._team.share / per_row) or None,
            max_factor_size=settings.max_factor_size,
            decompose_every=lambda size: max(settings.decompose_every, schedule_for(size).period),
            decomposition_lag=None if settings.background_decomposition else 0,
            cold_max_norm=settings.cold_max_norm,
            jit_compile=self._compiled,
            check=settings.network not in NETWORKS,  # the tests check ours
            seed=self._seed + self._team.rank,
            _team=self._team,
            **own,
        )

    def _build(self, batch: Transitions) -> None:
        for trainable in self._trainables.values():
            trainable.build(batch)  # here, so that its check stays out of the graph
        for name, variable in self._state().items() if self._stored else ():
            if name not in self._stored or self._stored[name].shape != variable.shape:
                raise InputError(f"The checkpoint's {name} does not fit the network. Use init_from instead.")
            variable.assign(self._stored[name])
        self._built, self._stored = True, {}

    def _state(self) -> dict[str, tf.Variable]:
        states = (trainable.state(f"optimizer/{role}") for role, trainable in self._trainables.items())
        return {name: variable for state in states for name, variable in state.items()}
