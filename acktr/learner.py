"""One ACKTR update: the actor's and the critic's losses, and their K-FAC steps."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr import runtime
from acktr.common.stopwatch import Stopwatch
from acktr.config import LOG_STD_LIMITS, NETWORKS, Settings
from acktr.curvature.layers import KINDS
from acktr.curvature.queue import in_background
from acktr.curvature.tracing import GraphFunction
from acktr.distributions import Gaussian
from acktr.errors import InputError, TrainingError
from acktr.policies import ActorCritic, History
from acktr.runner import Rollout
from acktr.trainable import SKIP_CAUSES, Batch, Objective, Trainable

__all__: list[str] = []

_KL_SAMPLE = 64  # transitions on which a large network's KL is measured for the logs
_XLA_PAYS_AFTER = 200  # updates
_BLOCKS = {
    "diagonal": dict.fromkeys(("dense", "conv", "depthwise", "bias"), "diagonal"),
    "none": dict.fromkeys(KINDS, "identity"),
}


class UpdateReport(NamedTuple):
    policy_loss: float  # with the entropy bonus
    policy_entropy: float
    kl: float  # the policy's, measured
    vFv: float
    scale: float
    skipped: str | None  # why the actor or the critic did not move


class Learner:
    """`stored` is what `arrays` gave in an earlier process. It is put in place at the first update."""

    def __init__(
        self,
        policy: ActorCritic,
        settings: Settings,
        weighted: bool,
        seed: int,
        stored: Mapping[str, np.ndarray],
    ) -> None:
        self._policy, self._settings, self._weighted, self._stored = policy, settings, weighted, stored
        self._joint, self._built = settings.shared_trunk or settings.joint_update, False
        per_row = settings.rollout_steps if policy.state_size else 1
        # Without convolutions, XLA and the graph optimizer win back their time only on a cell, in a long run.
        long_run = settings.steps > _XLA_PAYS_AFTER * settings.batch_size
        compiled = policy.is_mlp and bool(policy.state_size) and long_run
        common: dict[str, Any] = {
            "damping": settings.damping,
            "factored_damping": settings.factored_damping,
            "stats_decay": settings.stats_decay,
            "subsample": -(-settings.subsample // per_row) or None,
            "default_blocks": _BLOCKS.get(settings.curvature),
            "max_factor_size": settings.max_factor_size,
            "decomposition_lag": None if settings.background_decomposition else 0,
            "cold_steps": settings.cold_steps,
            "cold_max_norm": settings.cold_max_norm,
            "in_chunks": not policy.is_mlp,
            "jit_compile": compiled,
            "check": settings.network not in NETWORKS,  # the tests check ours
            "seed": seed,
        }
        self._actor = Trainable(
            self._joint_objective if self._joint else self._actor_objective,
            policy.trainable("actor", "policy", *(("critic", "value") if self._joint else ())),
            series=settings.curvature == "series",
            momentum=settings.momentum,
            measure_kl=settings.measure_kl,
            **common,
        )
        self._critic = None
        if not self._joint:
            self._critic = Trainable(
                self._critic_objective,
                policy.trainable("critic", "value"),
                series=settings.curvature == "series",
                learning_rate=settings.critic_learning_rate,
                max_kl=settings.critic_max_kl,
                momentum=settings.critic_momentum,
                estimation_mode="exact",  # one output, so the Gauss-Newton matrix takes a single pass
                **common,
            )
        self._trainables = {"actor": self._actor} | ({"critic": self._critic} if self._critic else {})
        plain = policy.is_mlp and not compiled
        self._graph_options = runtime.without_graph_optimizer if plain else contextlib.nullcontext
        self._statistics = GraphFunction(lambda batch: self._actor.optimizer.update_statistics(batch))
        self._step = GraphFunction(self._step_actor)

    def update(
        self, rollout: Rollout, max_kl: float, learning_rate: float, stopwatch: Stopwatch
    ) -> UpdateReport:
        """A separate critic is fitted meanwhile, on a thread of its own."""
        batch = tf.nest.map_structure(lambda a: None if a is None else tf.constant(a), self._batch(rollout))
        critics_batch = batch._replace(masks=None)  # they may appear mid-run, and it is traced only once
        try:
            with self._graph_options():
                if not self._built:
                    self._build(batch, critics_batch)
                fits = (
                    [in_background("acktr-critic", lambda: self._fit(critics_batch))] if self._critic else []
                )
                try:
                    *figures, actor = self._update_actor(batch, [max_kl, learning_rate], stopwatch)
                finally:
                    futures.wait(fits)
                critic = max((fit.result() for fit in fits), default=0)
                stopwatch.lap("waiting")
        except tf.errors.OpError as error:
            raise TrainingError(f"The update failed in TensorFlow: {error.message.strip()}") from error
        causes = {"actor": SKIP_CAUSES[int(actor)], "critic": SKIP_CAUSES[int(critic)]}
        skipped = [f"for the {role}, {cause}" for role, cause in causes.items() if cause]
        return UpdateReport._make([*figures, "; ".join(skipped) or None])

    def arrays(self) -> Mapping[str, np.ndarray]:
        """Factors, eigenbases, pending decompositions, momentum and counters."""
        return {name: v.numpy() for name, v in self._state().items()} if self._built else self._stored

    def _build(self, batch: Batch, critics_batch: Batch) -> None:
        for trainable in self._trainables.values():
            trainable.optimizer.build(batch)  # here, so that its check stays out of the graph
        for name, variable in self._state().items() if self._stored else ():
            if name not in self._stored or self._stored[name].shape != variable.shape:
                raise InputError(f"The checkpoint's {name} does not fit the network. Use init_from instead.")
            variable.assign(self._stored[name])
        if self._critic:  # tracing is not safe on two threads at once
            self._fit = GraphFunction(self._fit_critic).trace(critics_batch)
        self._built, self._stored = True, {}

    def _state(self) -> dict[str, tf.Variable]:
        states = (trainable.state(f"optimizer/{role}") for role, trainable in self._trainables.items())
        return {name: variable for state in states for name, variable in state.items()}

    def _batch(self, rollout: Rollout) -> Batch:
        advantages, count = rollout.advantages, len(rollout.state)
        if self._settings.normalize_advantages and rollout.valid.sum() > 1:
            known = advantages[rollout.valid]
            advantages = (advantages - known.mean()) / (known.std() + np.float32(1e-8))
        weights = rollout.valid.astype(np.float32) if self._weighted else None
        batch = Batch(
            rollout.inputs, None, rollout.actions, rollout.masks, advantages, rollout.returns, weights
        )
        if not self._policy.state_size:
            return batch

        def by_environment(rows: np.ndarray | None) -> np.ndarray | None:
            return None if rows is None else rows.reshape(-1, count, *rows.shape[1:]).swapaxes(0, 1)

        history = History(rollout.state, by_environment(rollout.starts))
        return tf.nest.map_structure(by_environment, batch)._replace(history=history)

    def _actor_objective(self, batch: Batch, outputs: tf.Tensor | None = None) -> Objective:
        """−mean(A · log π) − c · entropy."""
        policy = self._distribution(batch, outputs)
        entropy = policy.average(policy.entropy())
        surrogate = policy.average(batch.advantages * policy.log_prob(batch.actions))
        loss = -surrogate - self._settings.entropy_coef * entropy
        return Objective(loss, [policy], [loss, entropy])

    def _critic_objective(self, batch: Batch) -> Objective:
        """½ mean((V − return)²). Under a unit Gaussian, its Fisher is the Gauss-Newton matrix."""
        value = Gaussian(self._policy.heads(batch.inputs, batch.history)[1], weights=batch.weights)
        return Objective(-value.average(value.log_prob(batch.returns)), [value], [])

    def _joint_objective(self, batch: Batch) -> Objective:
        """The actor's loss + c · mean((V − return)²), in one trust region."""
        outputs, values = self._policy.heads(batch.inputs, batch.history)
        actor = self._actor_objective(batch, outputs)
        value = Gaussian(values, self._settings.value_std, weights=batch.weights)
        loss = actor.loss + self._settings.value_coef * value.average(
            tf.square(values[..., 0] - batch.returns)
        )
        return Objective(loss, [*actor.predictions, value], actor.logged)

    def _distribution(self, batch: Batch, outputs: tf.Tensor | None = None) -> Any:
        outputs = self._policy.heads(batch.inputs, batch.history)[0] if outputs is None else outputs
        return self._policy.distribution(outputs, batch.masks, weights=batch.weights)

    def _update_actor(self, batch: Batch, schedule: Sequence[float], stopwatch: Stopwatch) -> list[float]:
        optimizer = self._actor.optimizer
        stopwatch.lap("other")
        self._statistics(batch)
        stopwatch.lap("statistics")
        gradients, logged = self._actor.gradients(batch)
        stopwatch.lap("gradient")
        waited = optimizer.seconds_waited
        optimizer.decompose()
        stopwatch.lap("decomposition", {"waiting": optimizer.seconds_waited - waited})
        figures = self._step(batch, gradients, tf.constant(schedule, tf.float32))
        stopwatch.lap("step")
        return [*map(float, logged), *figures.numpy().tolist()]

    def _step_actor(self, batch: Batch, gradients: list[tf.Tensor], schedule: tf.Tensor) -> tf.Tensor:
        policy, settings, actor = self._policy, self._settings, self._actor
        sample = batch.rows(np.s_[:: 1 if policy.is_mlp else max(1, batch.transitions // _KL_SAMPLE)])
        optimizer_measures = settings.measure_kl and not self._joint  # this very KL
        before = None if optimizer_measures else self._distribution(sample)

        actor.optimizer.max_kl, actor.optimizer.learning_rate = tf.unstack(schedule)
        # Exploration would collapse if the log-std took its whole natural gradient.
        info = actor.descend(batch, gradients, slowed=policy.log_std, rate=settings.log_std_rate)
        if policy.log_std is not None:  # beyond these, float32 can no longer tell the noise from the mean
            policy.log_std.assign(tf.clip_by_value(policy.log_std, *LOG_STD_LIMITS))
        kl = info.kl if before is None else before.average(before.kl(self._distribution(sample)))
        return tf.stack([kl, info.vFv, info.scale, actor.skip_cause(info)])

    def _fit_critic(self, batch: Batch) -> tf.Tensor:
        """Returns the gravest cause of a skipped step."""
        critic = self._critic
        assert critic is not None

        def step(done: tf.Tensor, cause: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            info = critic.descend(batch, critic.gradients(batch)[0])
            return done + 1, tf.maximum(cause, critic.skip_cause(info))

        critic.optimizer.update_statistics(batch)
        steps = self._settings.critic_steps
        return tf.while_loop(lambda done, _: done < steps, step, (0, 0.0), parallel_iterations=1)[1]
