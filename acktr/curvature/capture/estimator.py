"""Back-propagates vectors from the predictions to the layers, so that Σ g gᵀ estimates the Fisher."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from acktr.curvature.capture.graph import TracedUse, ancestors
from acktr.curvature.layers import Activity, Layer, Rows
from acktr.distributions import Distribution
from acktr.errors import InputError
from acktr.kfac_utils import Vectors, dims


class Passes(NamedTuple):
    """The backward passes of one estimate."""

    starts: list[tuple[list[tf.Tensor], list[tf.Tensor]]]  # each pass: tensors, and the vectors v at them
    examples: tf.Tensor  # N
    batch_size: tf.Tensor | int
    predictions: Sequence[Distribution] = ()


def plan_passes(predictions: Sequence[Distribution], mode: str, seed: tf.Tensor) -> Passes:
    """Picks the vectors v, for which E[Σ v vᵀ] is the predictions' Fisher (except in `empirical` mode)."""
    first = predictions[0]
    examples = first.count()
    starts: list[tuple[list[tf.Tensor], list[tf.Tensor]]] = [] if mode == "exact" else [([], [])]
    for index, prediction in enumerate(predictions):
        # Each distribution is a mean over its own predictions, while all statistics are divided by one N.
        share = tf.math.divide_no_nan(tf.cast(examples, prediction.dtype), prediction.count())
        weights = 1 if prediction.weights is None else prediction.weights[..., None]
        scale = tf.sqrt(prediction.coefficient * share * weights)
        if mode in ("exact", "empirical"):
            # Where rows mix examples, cross terms must cancel. An example's heads share their sign.
            scale *= _signs([*prediction.batch_shape, 1], seed, prediction.dtype)
        for vectors in _vectors(prediction, mode, tf.add(seed, [0, index + 1])):
            if mode == "exact":
                starts.append(([], []))
            starts[-1][0].extend(prediction.parameters)
            starts[-1][1].extend(tf.stop_gradient(tf.math.multiply_no_nan(v, scale)) for v in vectors)
    return Passes(starts, examples, [*first.batch_shape, 1][0], predictions)


def _vectors(prediction: Distribution, mode: str, seed: tf.Tensor) -> list[list[tf.Tensor]]:
    """For each pass, one vector per parameter."""
    columns, dtype = prediction.fisher_columns, prediction.dtype
    shape = [*prediction.batch_shape, columns]
    if mode == "exact":
        units = (tf.broadcast_to(tf.one_hot(k, columns, dtype=dtype), shape) for k in range(columns))
        return [prediction.fisher_factor(unit) for unit in units]
    if mode == "curvature_prop":
        return [prediction.fisher_factor(_signs(shape, seed, dtype))]
    outcomes = prediction.sample(seed) if mode == "gradients" else prediction.targets
    if outcomes is None:
        raise InputError(f"The empirical mode needs targets: pass targets= to {type(prediction).__name__}.")
    surprise = -prediction.log_prob(tf.nest.map_structure(tf.stop_gradient, outcomes))
    return [tf.gradients(surprise, prediction.parameters, unconnected_gradients="zero")]


def _signs(shape: Sequence[tf.Tensor | int], seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.random.stateless_uniform(shape, seed) < 0.5, dtype) * 2 - 1


def backpropagate(
    passes: Passes, layers: Mapping[Layer, Sequence[TracedUse]], dtype: tf.DType
) -> dict[Layer, Activity]:
    """Runs the passes, and returns each layer's inputs and output gradients."""
    uses = [use for layer_uses in layers.values() for use in layer_uses]
    outputs = [use.outputs for use in uses]
    by_pass = [gradients_at(outputs, *start) for start in passes.starts]
    gradients = {
        use: tf.cast(tf.stack([use.output_rows(found[index]) for found in by_pass]), dtype)
        for index, use in enumerate(uses)
    }
    weighted = any(prediction.weights is not None for prediction in passes.predictions)
    heads = [(ancestors(p.parameters), p.weights) for p in passes.predictions] if weighted else []

    def rows(layer: Layer, use: TracedUse) -> Rows:
        """A use has the weights of the first distribution that it feeds."""
        weights = next((w for ops, w in heads if use.kind != "opaque" and use.outputs.op in ops), None)
        weights = _row_weights(gradients[use], weights)
        if use.valid is not None:
            weights = tf.cast(use.valid, dtype) * (1 if weights is None else weights)
        return Rows(layer, use, gradients[use], weights)

    examples = tf.cast(passes.examples, dtype)
    return {
        layer: Activity([rows(layer, use) for use in own], examples, passes.batch_size)
        for layer, own in layers.items()
    }


def exact_products(
    predictions: Sequence[Distribution], variables: Sequence[tf.Variable], directions: Sequence[Vectors]
) -> list[list[tf.Tensor]]:
    """⟨u, F v⟩ = ⟨Bᵀ J u, Bᵀ J v⟩ among the directions, where J is the predictions' Jacobian.

    Jᵀ B z is linear in z, so the derivative of ⟨Jᵀ B z, u⟩ with respect to z is Bᵀ J u.
    """
    zs = [tf.zeros([*p.batch_shape, p.fisher_columns], p.dtype) for p in predictions]
    parameters = [parameter for p in predictions for parameter in p.parameters]
    vectors = [vector for p, z in zip(predictions, zs, strict=True) for vector in p.fisher_factor(z)]
    backward = gradients_at(variables, parameters, vectors)

    def forward(direction: Vectors) -> list[tf.Tensor]:
        pairs = [(g, tf.cast(u, g.dtype)) for g, u in zip(backward, direction, strict=True) if u is not None]
        return gradients_at(zs, *zip(*pairs, strict=True))

    def product(left: Sequence[tf.Tensor], right: Sequence[tf.Tensor]) -> tf.Tensor:
        terms = zip(predictions, left, right, strict=True)
        return sum(p.coefficient * p.average(tf.reduce_sum(u * v, axis=-1)) for p, u, v in terms)

    images = [forward(direction) for direction in directions]
    return [[product(left, right) for right in images] for left in images]


def gradients_at(
    targets: Sequence[tf.Tensor], tensors: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Dense gradients with their targets' static shapes, and zeros where the pass does not reach."""
    found = tf.gradients(list(tensors), list(targets), list(vectors))
    dense = [
        tf.zeros_like(t) if g is None else tf.convert_to_tensor(g)
        for t, g in zip(targets, found, strict=True)
    ]
    for target, gradient in zip(targets, dense, strict=True):
        gradient.set_shape(target.shape)
    return dense


def _row_weights(gradients: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor | None:
    """The weight of each row, [B, T], from those of the predictions.

    Normally each prediction owns an equal run of rows. Where that cannot be, as at one step of a recurrence,
    or where it would call a row padding that a gradient reaches, the rows that gradients reach count once.
    """
    if weights is None:
        return None
    weights = tf.cast(tf.reshape(weights, [-1]), gradients.dtype)
    reached = tf.reduce_any(gradients != 0, axis=[0, *range(3, gradients.shape.rank)])
    rows, predictions = math.prod(dims(reached)), dims(weights)[0]
    owners = tf.minimum(tf.range(rows) // tf.maximum(rows // predictions, 1), predictions - 1)
    inherited = tf.reshape(tf.gather(weights, owners), dims(reached))
    plausible = tf.equal(rows % predictions, 0) & ~tf.reduce_any(reached & (inherited == 0))
    return tf.where(plausible, inherited, tf.cast(reached, gradients.dtype))


def check_layers(
    passes: Passes,
    layers: Mapping[Layer, Sequence[TracedUse]],
    variables: Sequence[tf.Variable],
    dtype: tf.DType,
) -> tf.Tensor:
    """Adds ops that fail unless, in a single pass, each layer's Σ a gᵀ is the gradient of its variables.

    Returns whether all was finite, as it must be to prove anything.
    """
    truth = [tf.cast(gradient, dtype) for gradient in gradients_at(variables, *passes.starts[0])]
    finite = tf.reduce_all([tf.math.is_finite(tf.reduce_sum(v)) for v in passes.starts[0][1]])
    for layer, activity in backpropagate(passes, layers, dtype).items():
        if activity.uses[0].use.kind == "opaque":
            continue
        has_half_precision = any(use.outputs.dtype.size < 4 for use in layers[layer])
        wrong, is_finite = activity.misses(layer.stack(truth), has_half_precision)
        message = (
            f"{layer.name}: the inputs and outputs of this {layer.kind} layer do not reproduce its gradient. "
            "If it is tagged, correct the tag and tag every use. Otherwise give it a naive_diagonal block."
        )
        # The graph optimizer turns ~(a > b) into a <= b, false for NaN.
        tf.debugging.Assert(~wrong | ~is_finite, [message])
        finite &= is_finite
    return finite
