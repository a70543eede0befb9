"""A rollout as the tensors that losses are computed from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from acktr.config.settings import Settings
from acktr.nets.layers import Activations
from acktr.nets.trunks import History
from acktr.runner import Rollout


class Transitions(NamedTuple):
    """Each tensor has a row for each transition, [N, ...], or for a recurrent policy is [E, T, ...]."""

    inputs: Sequence[tf.Tensor]
    history: History | None  # for a recurrent policy
    actions: tf.Tensor
    masks: tf.Tensor | None
    advantages: tf.Tensor
    returns: tf.Tensor
    weights: tf.Tensor | None  # 0 for a row that is no transition, if there can be any
    outputs: tf.Tensor  # the policy's before the update
    barrier: tf.Tensor | None = None  # the present `barrier_coef`, if there is one
    activations: Activations | None = None  # of convolutions that need not be computed again

    @classmethod
    def of(cls, rollout: Rollout, returns: np.ndarray, settings: Settings, exploring: float = 0) -> Self:
        """Its advantages are zeros until `with_advantages`, as a critic may be fitted first."""
        rows = cls(
            inputs=rollout.inputs + rollout.context,
            history=None,
            actions=rollout.actions,
            masks=rollout.masks,
            advantages=np.zeros_like(returns),
            returns=returns,
            weights=rollout.valid.astype(np.float32) if rollout.may_idle else None,
            outputs=rollout.outputs,
            barrier=np.full_like(returns, exploring * settings.barrier_coef)
            if settings.barrier_coef
            else None,
        )
        if settings.recurrent == "none":
            return rows.map(tf.constant)
        arrange = functools.partial(_by_environment, count=rollout.environments)
        history = History(tf.constant(rollout.states[: rollout.environments]), arrange(rollout.starts))
        return rows.map(arrange)._replace(history=history)

    def with_advantages(self, rows: np.ndarray) -> Self:
        advantages = _by_environment(rows, self.returns.shape[0]) if self.history else tf.constant(rows)
        return self._replace(advantages=advantages)

    def map(self, function: Callable[[Any], Any]) -> Self:
        return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), self)

    @property
    def size(self) -> int:
        """N."""
        return self.returns.shape.num_elements()


def _by_environment(rows: Any, count: int) -> tf.Tensor:
    """[N, ...] → [E, T, ...]."""
    steps = tf.reshape(rows, [-1, count, *rows.shape[1:]])
    return tf.transpose(steps, [1, 0, *range(2, steps.shape.rank)])
