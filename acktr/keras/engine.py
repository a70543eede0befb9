"""One step of `fit` with K-FAC.

Keras' own `train_step` computes the gradient, and the step from it needs no Python, so XLA may compile both.
Now and then, a pass of its own over the batch gathers the curvature first.

The curvature is that of the loss, in the loss's own units. The damping and the KL bound are in nats, and
`_nat` converts them.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from acktr.curvature.capture.loss_state import LossState
from acktr.curvature.skips import DEFAULT_MAX_SKIPS, Cause, SkipWatch
from acktr.curvature.state import State, by_path
from acktr.distributions import Distribution
from acktr.keras.averaging import Average
from acktr.keras.losses import Named, predict, run_model
from acktr.keras.outputs import match_targets
from acktr.kfac import KfacOptimizer
from acktr.runtime.graphs import GraphFunction

import os
E = lambda k, d: type(d)(os.environ.get(k, d))
K = {k: tf.Variable(0.0) for k in ("kl", "damp", "rel", "avg", "warm")}
_STATISTICS_PERIOD = E("PERIOD", 10)
_STATISTICS_DECAY = E("DECAY", 0.9)


@dataclass(frozen=True)
class Recipe:
    distribution: Named
    options: dict[str, Any]


class Engine:
    """It serves one `compile` of a model."""

    def __init__(self, model: keras.Model, recipe: Recipe, learning_rate: Callable[[], Any]) -> None:
        self._model, self._recipe, self._variables = model, recipe, list(model.trainable_weights)
        self._nat = tf.Variable(0.0, trainable=False)
        self._average, self._skips = Average(self._variables), SkipWatch(DEFAULT_MAX_SKIPS)
        self._batch: Any = None  # of the step that is being traced
        self.optimizer = KfacOptimizer(
            self._loss,
            self._variables,
            **{
                "learning_rate": lambda _: learning_rate(),
                "max_kl": lambda _: K["kl"] * self._nat,
                "damping": lambda _: K["damp"] * self._nat,
                "relative_damping": lambda _: K["rel"] * 1,
                "estimation_mode": "curvature_prop",
                "stats_decay": _STATISTICS_DECAY,
                "decomposition_lag": 0,
                "decompose_every": lambda size: 1 if size <= 160 else 4 if size <= 512 else 10,
                "check": False,
                "max_skips": None,
                **recipe.options,
            },
        )
        self._is_due = True
        self._skipped = 0

    def state(self) -> State:
        return self.optimizer.state() | by_path(nat=self._nat, leads=self._average.leads)

    def _loss(self, data: Any) -> tuple[tf.Tensor, Sequence[Distribution], tf.Tensor]:
        total, heads = run_model(self._model, data)
        predictions, nats = zip(*(predict(head, self._recipe.distribution) for head in heads), strict=True)
        self._has_regression = any(head.fits_targets for head in heads)
        return total, predictions, tf.cast(sum(nats), tf.float32)

    def start(self, data: Any) -> None:
        self.optimizer.build(data)

    def match_targets(self, data: Any) -> None:
        state = LossState()

        def graph(data: Any) -> None:
            with state.preserved():
                _, heads = run_model(self._model, data)
            for head in heads:
                match_targets(head, [variable.value for variable in self._variables])

        if self._has_regression:
            GraphFunction(graph)(data)

    def observe(self, data: Any) -> None:
        steps = int(self.optimizer.iterations.numpy())
        period = min(1 + steps // E("RAMP", 10), _STATISTICS_PERIOD)
        if self._is_due or steps % period == 0:
            nat = float(self.optimizer.update_statistics(data))
            self.optimizer.decompose()
            if self.optimizer.statistics_finite:
                old = float(self._nat) if steps else nat
                self._nat.assign(0.7 * old + 0.3 * nat)
        self._is_due = False

    def train_step(self, original: Callable[[Any], Any], data: Any) -> Any:
        self._batch, averages = data, self._average.run_ahead()
        logs = original(data)
        steps = tf.cast(self.optimizer.iterations, tf.float32)
        self._average.catch_up(averages, 1 / (1 + K["avg"] * steps))
        return logs

    def descend(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        dense = [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
        info = self.optimizer.apply_gradients(dense, (self._batch,), decompose=False)
        K["warm"].assign(0.95 * K["warm"] + 0.05 * info.scale)
