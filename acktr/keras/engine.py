"""One step of `fit` with K-FAC.

Keras' own `train_step` computes the gradient, and the step from it needs no Python, so XLA may compile both.
Now and then, a pass of its own over the batch gathers the curvature first.

The curvature is that of the loss, in the loss's own units. The KL bound and the damping are in nats, and
`_nat` converts them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr.curvature.capture.loss_state import LossState
from acktr.curvature.layers import KINDS
from acktr.curvature.skips import DEFAULT_MAX_SKIPS, Cause, SkipWatch
from acktr.curvature.state import State, by_path
from acktr.distributions import Distribution
from acktr.keras.averaging import Average
from acktr.keras.losses import Named, predict, run_model, total_loss
from acktr.keras.outputs import match_targets
from acktr.kfac import KfacOptimizer
from acktr.runtime.graphs import GraphFunction

USUAL_RATE = 0.012
_NATURAL_SHARE = 0.5  # of the whole Gauss-Newton step: the most that the usual rate takes
# Of one prediction's curvature. Below that a batch tells nothing, and a wide layer would learn it by heart.
_DAMPING = 0.15
_NAT_DECAY = 0.7
_RAMP = 10  # after so many steps, the statistics' period grows by one
_OPTIONS = {
    # A batch shows few of an embedding's rows, so a rare one's curvature is mostly a guess.
    "relative_damping": {**dict.fromkeys(KINDS, 0.1), "embedding": 30.0},
    "default_blocks": {"bias": "diagonal"},  # a table of positions is a bias too, and is large
    "estimation_mode": "curvature_prop",
    "stats_decay": 0.9,
    "decompose_every": lambda size: 2 if size <= 160 else 4 if size <= 512 else 10,
    "decomposition_lag": 0,
    "max_factor_size": 2048,
    "check": False,  # a layer that was misread would slow the training, but its gradient is still Keras' own
}


@dataclass(frozen=True)
class Recipe:
    """See `KFAC`."""

    max_kl: float
    averaging: float
    statistics_every: int
    distribution: Named
    options: Mapping[str, Any]


class FitEngine:
    """It serves one `compile` of a model. For each batch, `observe` it and then run `train_step`."""

    def __init__(self, model: keras.Model, recipe: Recipe, rate: Callable[[], Any], batch: Any) -> None:
        _build(model, batch)
        self._model, self._recipe, self._variables = model, recipe, list(model.trainable_weights)
        self._nat = tf.Variable(0.0, trainable=False)
        self._grain = tf.Variable(0.0, trainable=False)  # a single prediction's share of that
        self._units = [tf.Variable(1.0, trainable=False) for _ in self._variables]
        self._average = Average(self._variables if recipe.averaging else [])
        self._skips, self._skipped = SkipWatch(DEFAULT_MAX_SKIPS), 0
        self._has_regression = False  # known once the loss has been traced
        self._traced_batch: Any = None
        self._match_targets = GraphFunction(functools.partial(self._trace_matching, LossState()))

        def multiple() -> tf.Tensor:
            """Every limit follows the rate, so that a step is in proportion to it whichever one binds."""
            return tf.cast(rate(), tf.float32) / USUAL_RATE

        options = {
            **_OPTIONS,
            "learning_rate": lambda _: _NATURAL_SHARE * multiple(),
            "max_change": None
            if recipe.options.get("quadratic_model")
            else lambda _: USUAL_RATE * multiple(),
            "units": list(zip(self._variables, self._units, strict=True)),
            "max_kl": lambda _: recipe.max_kl * multiple() ** 2 * self._nat,
            "damping": lambda _: _DAMPING * self._grain,
            "weight_decay": [(v, 2 * float(getattr(v.regularizer, "l2", 0))) for v in self._variables],
            **recipe.options,
        }
        self.optimizer = KfacOptimizer(self._loss, self._variables, max_skips=None, **options)
        self.optimizer.build(batch)

    def state(self) -> State:
        return self.optimizer.state() | by_path(
            nat=self._nat, grain=self._grain, units=self._units, leads=self._average.leads
        )

    def restore(self, stored: Mapping[str, np.ndarray]) -> bool:
        """Unless that is the state of other layers or settings."""
        state = self.state()
        fits = state.keys() == stored.keys() and all(
            v.shape == stored[name].shape for name, v in state.items()
        )
        for name, variable in state.items() if fits else ():
            variable.assign(stored[name])
        self._skipped = int(self.optimizer.skipped_steps.numpy())
        return fits

    def observe(self, batch: Any) -> None:
        """Brings the curvature up to date, if that is due. Early on it is due more often."""
        optimizer, steps = self.optimizer, int(self.optimizer.iterations.numpy())
        if self._has_regression and not steps:
            self._match_targets(batch)
        period = min(1 + steps // _RAMP, self._recipe.statistics_every)
        if steps % period and optimizer.statistics_finite.numpy():
            return
        measured = optimizer.update_statistics(batch).numpy()
        optimizer.decompose()
        for variable, value in zip((self._nat, self._grain), measured, strict=True):
            if math.isfinite(value):
                variable.assign(value + _NAT_DECAY * (variable.numpy() - value) if steps else value)

    def train_step(self, keras_step: Callable[[Any], Any], batch: Any) -> Any:
        """Keras' step calls `descend` in its turn."""
        self._traced_batch, averages = batch, self._average.run_ahead()
        logs = keras_step(batch)
        steps = tf.cast(self.optimizer.iterations, tf.float32)
        self._average.catch_up(averages, 1 / (1 + self._recipe.averaging * steps))
        return logs

    def descend(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        dense = [(tf.convert_to_tensor(gradient), variable) for gradient, variable in grads_and_vars]
        self.optimizer.apply_gradients(dense, (self._traced_batch,), decompose=False)

    def report_skips(self) -> None:
        """The step's own graph cannot, since XLA makes no calls to Python."""
        optimizer = self.optimizer
        if (skipped := int(optimizer.skipped_steps.numpy())) > self._skipped:
            cause = Cause.GRADIENT if optimizer.statistics_finite else Cause.LOSS
            counts, self._skipped = range(self._skipped + 1, skipped + 1), skipped
            for count in counts:
                self._skips.report(cause, int(optimizer.iterations), count)

    def _loss(self, batch: Any) -> tuple[tf.Tensor, Sequence[Distribution], tf.Tensor]:
        total, heads = run_model(self._model, batch)
        predictions = [predict(head, self._recipe.distribution) for head in heads]
        self._has_regression = any(head.fits_targets for head in heads)
        nats = tf.stack([tf.cast(p.nat, tf.float32) for p in predictions])
        counts = tf.stack([tf.cast(p.outcomes, tf.float32) for p in predictions])
        # The finest head decides, or one in large units would damp the others to a halt.
        grain = tf.reduce_min(tf.where(nats > 0, nats / counts, tf.reduce_max(nats)))
        return total, [p.distribution for p in predictions], tf.stack([tf.reduce_sum(nats), grain])

    def _trace_matching(self, written: LossState, batch: Any) -> None:
        with written.preserved():
            _, heads = run_model(self._model, batch)
        for head in heads:
            for index, unit in match_targets(head, [v.value for v in self._variables]).items():
                self._units[index].assign(tf.cast(unit, tf.float32))


def _build(model: keras.Model, batch: Any) -> None:
    """Keras may have yet to make weights and metrics, which it cannot do in the optimizer's graphs."""
    if not all(layer.built for layer in (model, *model.layers)):
        model(keras.utils.unpack_x_y_sample_weight(batch)[0])
    with keras.StatelessScope([(variable, variable.value) for variable in model.variables]):
        total_loss(model, batch)
