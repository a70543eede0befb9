"""Predictive distributions. A loss function returns them so that K-FAC can derive its Fisher matrix."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from acktr.errors import InputError
from acktr.kfac_utils import bernoulli_root, categorical_root, dims, log_std_root, mean_root

__all__ = ["Bernoulli", "Categorical", "DiagGaussian", "Distribution", "Gaussian", "MultiCategorical"]

_IMPOSSIBLE_LOGIT = -1e9  # finite, so that p·log p is 0 and not NaN
_LEAST_PROBABILITY = 1e-7  # as in Keras' cross-entropies
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(abc.ABC):
    """A batch of predictions. Subclass it to add a distribution, and compute from `self.parameters`.

    Args:
        parameters: tensors shaped [*batch, k], which the Fisher matrix is taken with respect to.
        targets: the observed outcomes. Only the `empirical` estimation mode needs them.
        weights: one per prediction, 0 for padding.
        coefficient: what this distribution's mean is multiplied by in the loss.
    """

    constants: Sequence[tf.Tensor] = ()  # what the Fisher takes as given, so no variable should feed it

    def __init__(
        self, parameters: Sequence[Any], *, targets: Any = None, weights: Any = None, coefficient: Any = 1.0
    ) -> None:
        # Copies, so that a derivative with respect to one never flows through another.
        self.parameters = [tf.identity(_floats(parameter)) for parameter in parameters]
        self.dtype = self.parameters[0].dtype
        self.batch_shape = dims(self.parameters[0])[:-1]
        self.targets = targets
        self.coefficient = tf.cast(coefficient, self.dtype)
        self.weights = None if weights is None else self._per_prediction(tf.cast(weights, self.dtype))

    @abc.abstractmethod
    def log_prob(self, outcomes: Any) -> tf.Tensor:
        """log p(outcomes), shaped [*batch]."""

    @abc.abstractmethod
    def sample(self, seed: Any = None) -> tf.Tensor:
        """One outcome per prediction. `seed` is a stateless seed: two integers."""

    @abc.abstractmethod
    def kl(self, other: Self) -> tf.Tensor:
        """KL(self ‖ other), shaped [*batch]."""

    @abc.abstractmethod
    def fisher_factor(self, u: tf.Tensor) -> list[tf.Tensor]:
        """B u, where B Bᵀ is a prediction's Fisher: [*batch, fisher_columns] → one tensor per parameter."""

    @property
    def fisher_columns(self) -> int:
        return sum(parameter.shape[-1] for parameter in self.parameters)

    def count(self) -> tf.Tensor:
        """N: the sum of the weights, or the number of predictions."""
        if self.weights is None:
            return tf.cast(math.prod(self.batch_shape), self.dtype)
        return tf.reduce_sum(self.weights)

    def average(self, values: tf.Tensor) -> tf.Tensor:
        """The weighted mean of one value per prediction."""
        weighted = values if self.weights is None else tf.math.multiply_no_nan(values, self.weights)
        return tf.math.divide_no_nan(tf.reduce_sum(weighted), self.count())

    def _per_prediction(self, weights: tf.Tensor) -> tf.Tensor:
        """Weights given per sequence, or with a last axis of one, as [*batch]."""
        rank = len(self.batch_shape)
        aligned = tf.reshape(weights, [*dims(weights), *[1] * rank][:rank])
        return tf.broadcast_to(aligned, self.batch_shape)


class Categorical(Distribution):
    """One of k classes, from logits or `probs` shaped [*batch, k]. A false `mask` rules a class out."""

    def __init__(self, logits: Any = None, *, probs: Any = None, mask: Any = None, **options: Any) -> None:
        super().__init__([_logits(logits, probs, "Softmax", tf.math.log)], **options)
        impossible = tf.constant(_IMPOSSIBLE_LOGIT, self.dtype)
        allowed = self.parameters[0]
        if mask is not None:
            allowed = tf.where(tf.cast(mask, tf.bool), allowed, impossible)
        # The comparison lets NaN through, so that a broken network is noticed.
        self.log_probs = tf.nn.log_softmax(tf.where(allowed < impossible, impossible, allowed))
        self.probs = tf.exp(self.log_probs)

    def log_prob(self, outcomes: Any) -> tf.Tensor:
        """Outcomes are class numbers, or one-hot rows shaped like the logits, which may be smoothed.

        What is no class, such as k or NaN, gets −∞ and spoils the gradient, unless it is padding.
        """
        outcomes, shape = tf.convert_to_tensor(outcomes), self.probs.shape
        if outcomes.shape.rank == shape.rank and outcomes.shape[-1] == shape[-1] != 1:
            rows = _reshaped(tf.cast(outcomes, self.dtype), dims(self.probs), "one row per choice")
            return tf.reduce_sum(rows * self.log_probs, axis=-1)
        if outcomes.dtype.is_floating:
            outcomes = tf.where(outcomes == tf.floor(outcomes), outcomes, -tf.ones_like(outcomes))
        classes = _reshaped(tf.cast(outcomes, tf.int32), self.batch_shape, "one class number per choice")
        chosen = tf.one_hot(classes, self.probs.shape[-1], dtype=self.dtype)
        matches = tf.reduce_sum(chosen, axis=-1)  # 1, or 0 for no class
        log_probs = tf.reduce_sum(chosen * self.log_probs, axis=-1) + (matches - 1)
        # The gradient of this product is 0, and not 0·∞, where the loss gives the result no weight.
        return tf.math.multiply_no_nan(1 / matches, log_probs)

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(self.probs * self.log_probs, axis=-1)

    def kl(self, other: Self) -> tf.Tensor:
        return tf.reduce_sum(self.probs * (self.log_probs - other.log_probs), axis=-1)

    def sample(self, seed: Any = None) -> tf.Tensor:
        gumbel = -tf.math.log(-tf.math.log(_uniform(self.probs, seed) + 1e-30))
        return tf.argmax(self.log_probs + gumbel, axis=-1)

    def mode(self) -> tf.Tensor:
        return tf.argmax(self.log_probs, axis=-1)

    def fisher_factor(self, u: tf.Tensor) -> list[tf.Tensor]:
        return [categorical_root(self.probs, u)]


class MultiCategorical(Distribution):
    """Independent choices among `sizes` classes. The logits and the `mask` are joined: [*batch, Σ sizes]."""

    def __init__(self, logits: Any, sizes: Sequence[int], *, mask: Any = None, **options: Any) -> None:
        super().__init__([logits], **options)
        if self.parameters[0].shape[-1] not in (None, sum(sizes)):
            raise InputError(
                f"The sizes {list(sizes)} need {sum(sizes)} logits, not {self.parameters[0].shape[-1]}."
            )
        self.sizes = sizes
        self._real = np.arange(max(sizes)) < np.array(sizes)[:, None]  # [choices, most classes]
        allowed = self._real if mask is None else self._padded(tf.cast(mask, tf.bool)) & self._real
        self._choices = Categorical(self._padded(self.parameters[0]), mask=allowed)

    def log_prob(self, outcomes: Any) -> tf.Tensor:
        """Outcomes are [*batch, choices]."""
        return tf.reduce_sum(self._choices.log_prob(outcomes), axis=-1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._choices.entropy(), axis=-1)

    def kl(self, other: Self) -> tf.Tensor:
        return tf.reduce_sum(self._choices.kl(other._choices), axis=-1)

    def sample(self, seed: Any = None) -> tf.Tensor:
        return self._choices.sample(seed)

    def mode(self) -> tf.Tensor:
        return self._choices.mode()

    def fisher_factor(self, u: tf.Tensor) -> list[tf.Tensor]:
        [padded] = self._choices.fisher_factor(self._padded(u))
        joined = tf.reshape(padded, [*self.batch_shape, self._real.size])
        return [tf.gather(joined, np.flatnonzero(self._real), axis=-1)]

    def _padded(self, joined: tf.Tensor) -> tf.Tensor:
        """[..., Σ sizes] → [..., choices, most classes]."""
        if self._real.all():
            return tf.reshape(joined, [*dims(joined)[:-1], *self._real.shape])
        return tf.gather(joined, np.cumsum(self._real).reshape(self._real.shape) - 1, axis=-1)


class _Elementwise(Distribution):
    """Independent components along the last axis.

    A vector holds one scalar prediction per element, and so does a tensor whose weights have its rank.
    """

    def __init__(self, parameters: Sequence[Any], weights: Any = None, **options: Any) -> None:
        first = _floats(parameters[0])
        weights = None if weights is None else tf.cast(weights, first.dtype)
        per_element = weights is not None and weights.shape.rank == first.shape.rank
        self._scalar = first.shape.rank <= 1 or (per_element and weights.shape[-1] != 1)
        self._shape = dims(first)
        # An explicit broadcast gives a free log-std a batch axis, and so per-example gradients.
        rest = [tf.broadcast_to(tf.cast(other, first.dtype), self._shape) for other in parameters[1:]]
        super().__init__([self._with_event_axis(p) for p in (first, *rest)], weights=weights, **options)

    def _with_event_axis(self, values: tf.Tensor) -> tf.Tensor:
        return tf.expand_dims(values, -1) if self._scalar else values

    def _events(self, outcomes: Any) -> tf.Tensor:
        """Reshapes, because broadcasting [N] against [N, 1] would pair every outcome with every mean."""
        return _reshaped(tf.cast(outcomes, self.dtype), dims(self.parameters[0]), "one outcome per output")

    def _outcomes(self, events: tf.Tensor) -> tf.Tensor:
        return tf.reshape(events, self._shape)


class Bernoulli(_Elementwise):
    """Independent binary outcomes, from logits or `probs` shaped [*batch, k] or [N]."""

    def __init__(self, logits: Any = None, *, probs: Any = None, **options: Any) -> None:
        super().__init__([_logits(logits, probs, "Sigmoid", lambda p: tf.math.log(p / (1 - p)))], **options)
        self.probs = tf.sigmoid(self.parameters[0])

    def log_prob(self, outcomes: Any) -> tf.Tensor:
        cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits(self._events(outcomes), self.parameters[0])
        return -tf.reduce_sum(cross_entropy, axis=-1)

    def entropy(self) -> tf.Tensor:
        return -self.log_prob(self.probs)

    def kl(self, other: Self) -> tf.Tensor:
        return self.log_prob(self.probs) - other.log_prob(self.probs)

    def sample(self, seed: Any = None) -> tf.Tensor:
        return self._outcomes(tf.cast(_uniform(self.probs, seed) < self.probs, self.dtype))

    def mode(self) -> tf.Tensor:
        return self._outcomes(tf.cast(self.probs > 0.5, self.dtype))

    def fisher_factor(self, u: tf.Tensor) -> list[tf.Tensor]:
        return [bernoulli_root(self.probs, u)]


class _Normal(_Elementwise):
    _log_std: tf.Tensor

    def log_prob(self, outcomes: Any) -> tf.Tensor:
        deviations = (self._events(outcomes) - self.parameters[0]) * tf.exp(-self._log_std)
        return -tf.reduce_sum(0.5 * tf.square(deviations) + self._log_std + _HALF_LOG_2PI, axis=-1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_std + 0.5 + _HALF_LOG_2PI, axis=-1)

    def kl(self, other: Self) -> tf.Tensor:
        log_ratio = self._log_std - other._log_std
        shift = (self.parameters[0] - other.parameters[0]) * tf.exp(-other._log_std)
        return tf.reduce_sum(0.5 * (tf.math.expm1(2 * log_ratio) + tf.square(shift)) - log_ratio, axis=-1)

    def sample(self, seed: Any = None) -> tf.Tensor:
        noise = tf.random.stateless_normal(dims(self._log_std), _stateless(seed), dtype=self.dtype)
        return self._outcomes(self.parameters[0] + tf.exp(self._log_std) * noise)

    def mode(self) -> tf.Tensor:
        return self._outcomes(self.parameters[0])


class Gaussian(_Normal):
    """A mean shaped [*batch, k] or [N], with a fixed `std`. At std 1, −log p is ½‖error‖² and a constant."""

    def __init__(self, mean: Any, std: Any = 1.0, **options: Any) -> None:
        super().__init__([mean], **options)
        log_std = tf.math.log(tf.cast(_floats(std, self.dtype), self.dtype))
        self._log_std = self._with_event_axis(tf.broadcast_to(log_std, self._shape))
        self.constants = [log_std]

    def fisher_factor(self, u: tf.Tensor) -> list[tf.Tensor]:
        return [mean_root(self._log_std, u)]


class DiagGaussian(_Normal):
    """A mean shaped [*batch, k] or [N], and a learned `log_std` that broadcasts against it."""

    def __init__(self, mean: Any, log_std: Any, **options: Any) -> None:
        super().__init__([mean, log_std], **options)
        self._log_std = self.parameters[1]

    def fisher_factor(self, u: tf.Tensor) -> list[tf.Tensor]:
        u_mean, u_log_std = tf.split(u, 2, axis=-1)
        return [mean_root(self._log_std, u_mean), log_std_root(u_log_std)]


def _logits(logits: Any, probs: Any, squash: str, inverse: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Probabilities straight from a `squash` op give way to its input, which rounding has not touched."""
    if (logits is None) == (probs is None):
        raise InputError("Give either logits or probs.")
    if probs is None:
        return logits
    probs = _floats(probs)
    if tf.is_symbolic_tensor(probs) and probs.op.type == squash:
        return probs.op.inputs[0]
    return inverse(tf.clip_by_value(probs, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))


def _floats(values: Any, dtype_hint: tf.DType = tf.float32) -> tf.Tensor:
    """A float tensor of at least single precision."""
    tensor = tf.convert_to_tensor(values, dtype_hint=None if hasattr(values, "dtype") else dtype_hint)
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _reshaped(outcomes: tf.Tensor, shape: Sequence[Any], needed: str) -> tf.Tensor:
    known = all(isinstance(size, int) for size in shape) and outcomes.shape.is_fully_defined()
    if known and outcomes.shape.num_elements() != math.prod(shape):
        raise InputError(f"log_prob needs {needed}, in the shape {list(shape)}, not {list(outcomes.shape)}.")
    return tf.reshape(outcomes, shape)


def _stateless(seed: Any) -> Any:
    return tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32) if seed is None else seed


def _uniform(like: tf.Tensor, seed: Any) -> tf.Tensor:
    return tf.random.stateless_uniform(dims(like), _stateless(seed), dtype=like.dtype)
