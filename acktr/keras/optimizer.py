"""`KFAC`, as Keras sees it.

`fit` hands an optimizer nothing but gradients, and the curvature needs the batch. So the optimizer hooks
into its model's `make_train_function`. The hook does nothing while the model has another optimizer.
"""

import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from acktr.errors import InputError, RunWarning, require_range, suggestion
from acktr.keras.engine import USUAL_RATE, FitEngine, Recipe
from acktr.keras.losses import FAMILIES, Named
from acktr.kfac import KfacOptimizer

_PREFIX = "kfac."  # of the engine's variables in a saved file
_OPTIONS = {*inspect.signature(KfacOptimizer).parameters} - {"loss_fn", "variables", "max_skips", "_team"}
_KERAS_OPTIONS = {*inspect.signature(keras.optimizers.SGD).parameters} - {"momentum", "nesterov", "kwargs"}
_ONLY_IN_FIT = (
    "KFAC steps only within fit or train_on_batch of the model that it was given: "
    "model.compile(optimizer=KFAC(model), ...). For a training loop of your own, use acktr.KfacOptimizer."
)


@keras.saving.register_keras_serializable("acktr")
class KFAC(keras.optimizers.Optimizer):
    """K-FAC for `compile` and `fit`, with nothing to tune.

    Args:
        model: the model that is compiled with it.
        learning_rate: a number or a schedule. As with Adam, it is about the most that a step moves a weight.
        max_kl: the most that a step changes the predictions, in nats. It is for the default rate, and follows
            the rate's square.
        averaging: the model's weights average those of about this last share of the steps. 0 turns that off.
        statistics_every: the number of steps between two updates of the curvature.
        distribution: what a loss predicts, if it is not among the known ones: `gaussian`, `bernoulli` or
            `categorical`. A mapping gives one for each loss, by its name.
        **options: those of all Keras optimizers, such as `weight_decay`, and those of `KfacOptimizer`.
    """

    def __init__(
        self,
        model: keras.Model,
        learning_rate: Any = USUAL_RATE,
        *,
        max_kl: float = 0.01,
        averaging: float = 0.1,
        statistics_every: int = 10,
        distribution: Named = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise InputError(
                "KFAC needs the Keras model first, as in model.compile(optimizer=KFAC(model), ...)."
            )
        if keras.backend.backend() != "tensorflow":
            raise InputError(
                "KFAC needs Keras' TensorFlow back end. Set KERAS_BACKEND=tensorflow before the import."
            )
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise InputError("KFAC runs on one device. For several, use acktr.KfacOptimizer.")
        for name in options.keys() - _OPTIONS - _KERAS_OPTIONS:
            raise InputError(
                f"KFAC has no argument {name}.{suggestion(name, sorted(_OPTIONS | _KERAS_OPTIONS))}"
            )
        for family in distribution.values() if isinstance(distribution, Mapping) else [distribution]:
            if family not in (None, *FAMILIES):
                raise InputError(f"Unknown distribution {family!r}. Choose from: {', '.join(FAMILIES)}.")
        if not callable(learning_rate):
            require_range("learning_rate", learning_rate, 0)
            learning_rate = float(learning_rate)
        require_range("max_kl", max_kl, above=0)
        require_range("averaging", averaging, 0, 1)
        require_range("statistics_every", statistics_every, 1)
        for name in filter(options.get, ("clipnorm", "global_clipnorm", "clipvalue")):
            raise InputError(f"KFAC limits its own steps, and {name} would only stall them. Leave it out.")
        keras_options = {name: options.pop(name) for name in options.keys() & _KERAS_OPTIONS}
        super().__init__(learning_rate=learning_rate, **keras_options)
        self._holder = _Holder(Recipe(max_kl, averaging, statistics_every, distribution, options))
        model.make_train_function = functools.partial(_make_train_function, model)

    def describe(self) -> str:
        """A table of each variable's block, factor sizes and memory."""
        engine = self._holder.engine
        return (
            engine.optimizer.describe() if engine else "The layers are unknown until the first step of fit."
        )

    def get_config(self) -> dict[str, Any]:
        recipe = dataclasses.asdict(self._holder.recipe)
        options = recipe.pop("options")
        return super().get_config() | recipe | options

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """A config cannot hold the model, so this takes the one whose method is loading the optimizer."""
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), keras.Model):
            frame = frame.f_back
        found = {"model": frame.f_locals["self"] if frame else None}
        return super().from_config(found | config, custom_objects)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for name, array in self._holder.arrays().items():
            store[_PREFIX + name.replace("/", ".")] = array

    def load_own_variables(self, store: Any) -> None:
        arrays = {key: np.array(store[key]) for key in store.keys()}  # noqa: SIM118, as a store is no dict
        own = {key: arrays.pop(key) for key in list(arrays) if key.startswith(_PREFIX)}
        super().load_own_variables(arrays)
        self._holder.restore({key.removeprefix(_PREFIX).replace(".", "/"): own[key] for key in own})

    def _backend_update_step(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any], learning_rate: Any
    ) -> None:
        if not (self._holder.engine and self._holder.is_in_step):
            raise InputError(_ONLY_IN_FIT)
        self._holder.engine.descend(zip(grads, trainable_variables, strict=True))


class _Holder:
    """The engine, or its state until a batch lets it be made. Keras does not look inside this class."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.is_in_step = recipe, False
        self.engine: FitEngine | None = None
        self._stored: Mapping[str, np.ndarray] = {}

    def arrays(self) -> Mapping[str, np.ndarray]:
        return {name: v.numpy() for name, v in self.engine.state().items()} if self.engine else self._stored

    def restore(self, stored: Mapping[str, np.ndarray]) -> None:
        if not self.engine:
            self._stored = stored
        elif stored and not self.engine.restore(stored):
            message = "KFAC's earlier state is for other layers or settings, so it is not used."
            warnings.warn(message, RunWarning, stacklevel=2)

    def train_function(self, model: keras.Model, rate: Callable[[], Any]) -> Callable[[Iterator[Any]], Any]:
        """Keras' own, with the curvature around it. The loss or the trainable layers may be new."""
        self._stored, self.engine = self.arrays(), None

        keras_step, own_step = model.train_step, vars(model).get("train_step")
        model.train_step = lambda batch: self._require_engine().train_step(keras_step, batch)
        try:
            type(model).make_train_function(model, force=True)  # which keeps the step that it finds now
        finally:
            del model.train_step
            vars(model).update({"train_step": own_step} if own_step else {})
        keras_function = model.train_function

        def observed(batch: Any) -> Any:
            batch = keras.tree.map_structure(_as_tensor, batch)
            if not self.engine:
                self.engine = FitEngine(model, self.recipe, rate, batch)
                self.restore(self._stored)
                self._stored = {}
            self.engine.observe(batch)
            return batch

        def train(iterator: Iterator[Any]) -> Any:
            batches = [next(iterator), *itertools.islice(iterator, model.steps_per_execution - 1)]
            self.is_in_step = True
            try:
                logs = keras_function(map(observed, batches))
            finally:
                self.is_in_step = False
            self._require_engine().report_skips()
            return logs

        return train

    def _require_engine(self) -> FitEngine:
        assert self.engine
        return self.engine


def _make_train_function(model: keras.Model, force: bool = False) -> None:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)  # as under loss scaling
    if not isinstance(optimizer, KFAC):
        type(model).make_train_function(model, force)
    elif force or model.train_function is None:
        model.train_function = optimizer._holder.train_function(model, lambda: optimizer.learning_rate)


def _as_tensor(value: Any) -> Any:
    """`train_on_batch` passes on arrays, and a dataset may hold an absent input as an Optional."""
    if isinstance(value, tf.experimental.Optional):
        return None
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value
