"""The predictive distributions that a model's losses imply.

Each call of a Keras loss is a head. It gives one value ℓ for each prediction, and the total loss is Σ w ℓ
plus any penalties. So w = ∂ total / ∂ℓ holds the loss weight, the sample weight, the mask and the reduction.
A head's distribution is weighted so that its Fisher matrix is the curvature of Σ w ℓ.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from acktr.distributions import Bernoulli, Categorical, Distribution, Gaussian
from acktr.errors import InputError
from acktr.kfac_utils import dims
from acktr.runtime.substitutes import substituting

FAMILIES = ("gaussian", "bernoulli", "categorical")
Named = str | Mapping[str, str] | None  # a family for every unknown loss, or one for each by the loss's name

_KNOWN = {
    keras.losses.mean_squared_error: "gaussian",
    keras.losses.mean_absolute_error: "gaussian",
    keras.losses.huber: "gaussian",
    keras.losses.binary_crossentropy: "bernoulli",
    keras.losses.categorical_crossentropy: "categorical",
    keras.losses.sparse_categorical_crossentropy: "categorical",
}


class Head(NamedTuple):
    loss: keras.losses.Loss
    targets: Any
    outputs: tf.Tensor
    values: tf.Tensor  # ℓ
    weights: tf.Tensor  # w, shaped like ℓ

    @property
    def fits_targets(self) -> bool:
        """Whether the outputs are meant to be the targets themselves."""
        return _known_family(self.loss) == "gaussian"


def total_loss(model: keras.Model, batch: Any) -> tf.Tensor:
    """As Keras' `train_step` computes it."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    outputs = model(x, training=True) if model._call_has_training_arg else model(x)
    return model._compute_loss(x, y, outputs, sample_weight, training=True)


def run_model(model: keras.Model, batch: Any) -> tuple[tf.Tensor, list[Head]]:
    """The total loss of a training batch, and its heads."""
    calls = []

    def note(loss: keras.losses.Loss, call: Callable[..., Any], targets: Any, outputs: Any) -> tf.Tensor:
        values = call(targets, outputs)
        calls.append((loss, targets, outputs, values))
        return values

    def watch(original: Callable[..., Any], loss: keras.losses.Loss, *arguments: Any, **options: Any) -> Any:
        with substituting(loss, "call", functools.partial(note, loss)):
            return original(loss, *arguments, **options)

    with substituting(keras.losses.Loss, "__call__", watch):
        total = total_loss(model, batch)
    weights = tf.gradients(total, [values for *_, values in calls]) if calls else []
    heads = [
        Head(*call, tf.stop_gradient(w)) for call, w in zip(calls, weights, strict=True) if w is not None
    ]
    if not heads:
        raise InputError(
            "KFAC takes its curvature from the model's loss, and there is none. Pass loss= to compile. "
            "For a model that only has add_loss, use acktr.KfacOptimizer."
        )
    return total, heads


class Prediction(NamedTuple):
    distribution: Distribution
    nat: tf.Tensor  # how much of the head's loss makes one nat for each outcome
    outcomes: tf.Tensor  # how many equally weighted ones the batch is worth


def predict(head: Head, named: Named) -> Prediction:
    family, weights, mass = _family(head.loss, named), head.weights, tf.reduce_sum(head.weights)
    count = tf.math.divide_no_nan(mass**2, tf.reduce_sum(weights**2))
    if family == "gaussian":
        distribution, nat = _gaussian(head)
        return Prediction(distribution, nat, count * _width(distribution.parameters[0]))
    config = getattr(head.loss, "_fn_kwargs", vars(head.loss))
    if (logits := getattr(head.outputs, "_keras_logits", None)) is not None:  # Keras' losses prefer them too
        form, given = "logits", logits
    else:
        from_logits = config.get("from_logits", _known_family(head.loss) is None)
        form, given = "logits" if from_logits else "probs", head.outputs
    if family == "bernoulli":  # its loss is a mean over the elements
        rows = by_prediction(given, head)
        elements = Bernoulli(**{form: rows}, weights=weights, coefficient=mass / _width(rows))
        return Prediction(elements, mass, count * _width(rows))
    if config.get("axis", -1) != -1:
        given = keras.ops.moveaxis(given, config["axis"], -1)
    return Prediction(Categorical(**{form: given}, weights=weights, coefficient=mass), mass, count)


def _gaussian(head: Head) -> tuple[Distribution, tf.Tensor]:
    """ℓ is taken for a parabola ½ h ‖error‖², for which h = ‖∇ℓ‖² / 2ℓ.

    That is exact for the squared error. For a loss that grows more slowly, h falls as the errors grow.
    """
    rows = by_prediction(head.outputs, head)
    [slopes] = tf.gradients(head.values, head.outputs, unconnected_gradients="zero")
    squares = tf.reduce_sum(tf.square(by_prediction(slopes, head)), axis=-1)
    mass, loss = tf.reduce_sum(head.weights), tf.reduce_sum(head.weights * tf.abs(head.values))
    h = tf.math.divide_no_nan(tf.reduce_sum(head.weights * squares), 2 * loss)
    # With the errors' own variance σ², a change Δ of the output has the KL ½ Δ² / σ², and costs ½ h Δ².
    return Gaussian(rows, weights=head.weights, coefficient=tf.stop_gradient(mass * h)), 2 * loss


def by_prediction(outputs: tf.Tensor, head: Head) -> tf.Tensor:
    """[*shape of ℓ, the elements that each ℓ covers]."""
    covered = outputs.shape[head.values.shape.rank :].num_elements()
    return tf.reshape(outputs, [*dims(head.values), covered or -1])


def _width(rows: tf.Tensor) -> tf.Tensor:
    return tf.cast(dims(rows)[-1], rows.dtype)


def _known_family(loss: keras.losses.Loss) -> str | None:
    return _KNOWN.get(getattr(loss, "fn", None))


def _family(loss: keras.losses.Loss, named: Named) -> str:
    family = named.get(loss.name) if isinstance(named, Mapping) else None
    family = family or _known_family(loss) or (named if isinstance(named, str) else None)
    if family is None:
        raise InputError(
            f"KFAC does not know what the loss {loss.name} predicts. Name it, as in "
            f'KFAC(model, distribution={{"{loss.name}": ...}}). Choose "gaussian" for real numbers, '
            '"bernoulli" for yes-or-no outputs, or "categorical" for one class of several.'
        )
    return family
