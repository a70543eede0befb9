"""Q(s, a) as a distribution over bins. A value is a place from 0 to 1 in the policy's `ValueRange`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.nets.layers import Affine, Ops
from acktr.nets.trunks import Inputs, Trunk

BINS = 51
_EDGES = np.linspace(0, 1, BINS + 1, dtype=np.float32)
_CENTRES = (_EDGES[:-1, None] + _EDGES[1:, None]) / 2  # [BINS, 1]
_SMOOTHING = 0.75 / BINS  # the deviation of the Gaussian around a target
_ACTION_GAIN = 3  # so that a few actions from −1 to 1 are not lost among many standardised observations


class ActionValue:
    """One critic. Its trunk takes the actions as a last input."""

    def __init__(self, trunk: Trunk, head: Affine) -> None:
        self._trunk, self._head = trunk, head

    def logits(self, ops: Ops) -> Callable[[Inputs, Any], Any]:
        """A function: (inputs, actions) → [B, BINS]."""
        trunk, head = self._trunk.stepper(ops), self._head.dense(ops)
        return lambda inputs, actions: head(trunk([*inputs, _ACTION_GAIN * actions], None, {})[0])

    def mean(self, ops: Ops) -> Callable[[Inputs, Any], Any]:
        """A function: (inputs, actions) → Q, as [B]."""
        logits = self.logits(ops)
        return lambda inputs, actions: ops.matmul(ops.softmax(logits(inputs, actions)), _CENTRES)[:, 0]


def histogram(values: tf.Tensor) -> tf.Tensor:
    """[B] → [B, BINS]: each bin's share of a narrow Gaussian around the value (Imani and White, 2018)."""
    below = tf.math.erf((_EDGES - tf.clip_by_value(values, 0, 1)[:, None]) / (math.sqrt(2) * _SMOOTHING))
    return (below[:, 1:] - below[:, :-1]) / (below[:, -1:] - below[:, :1])
