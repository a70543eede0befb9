"""Keeps a step within a bound on the KL divergence, as predicted or as measured."""

from collections.abc import Callable

import tensorflow as tf

_TOLERANCE = 1.1  # a measured KL may be this many times the bound
_MAX_GROWTH = 2.0
_MAX_SHRINK = 0.1
_MAX_TRIES = 12


def clip_scale(vFv: tf.Tensor, max_kl: tf.Tensor) -> tf.Tensor:
    """min(1, √(2δ/vFv)), which brings a step's predicted KL, vFv/2, down to δ."""
    return tf.where(vFv > 2 * max_kl, tf.sqrt(2 * max_kl / vFv), 1)


def search(
    kl_at: Callable[[tf.Tensor], tf.Tensor], max_kl: tf.Tensor, longest: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Finds the multiple of a step, at most `longest`, whose measured KL is the bound.

    The KL is nearly quadratic, so one correction by √(δ/KL) usually settles it. Only the first may lengthen
    the step. Returns the last multiple given to `kl_at`, its KL, and whether that is within the bound.
    """

    def attempt(tries: tf.Tensor, multiple: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        kl = kl_at(multiple)
        correction = tf.clip_by_value(tf.sqrt(max_kl / tf.maximum(kl, 1e-30)), _MAX_SHRINK, _MAX_GROWTH)
        corrected = tf.minimum(multiple * tf.where(tf.math.is_finite(kl), correction, _MAX_SHRINK), longest)
        too_short = (tries == 0) & (kl * _TOLERANCE < max_kl) & (corrected > multiple)
        return tries + 1, corrected, multiple, kl, (kl <= _TOLERANCE * max_kl) & ~too_short

    one = tf.ones_like(max_kl)
    _, _, multiple, kl, settled = tf.while_loop(
        lambda tries, _, __, ___, settled: ~settled & (tries < _MAX_TRIES), attempt, (0, one, one, one, False)
    )
    return multiple, kl, settled
