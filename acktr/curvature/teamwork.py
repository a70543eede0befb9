"""Averages tensors over a team, from within a graph. For a member that is alone it adds no op."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from acktr.kfac_utils import MovingAverage
from acktr.runtime.team import Team

_turns: weakref.WeakKeyDictionary[Team, tf.Variable] = weakref.WeakKeyDictionary()  # in no checkpoint


def in_turn(team: Team, function: Callable[..., Any], arguments: Sequence[tf.Tensor], dtypes: Any) -> Any:
    """`tf.numpy_function`, for one that calls on the team. All members must make such calls in one order.

    A graph runs its ops in any order, except those that write the same variable.
    """
    if team.size == 1:
        return tf.numpy_function(function, arguments, dtypes)
    if team not in _turns:
        with tf.init_scope():
            _turns[team] = tf.Variable(0.0, trainable=False)
    with tf.control_dependencies([_turns[team].assign(1.0, read_value=False)]):
        results = tf.numpy_function(function, arguments, dtypes)
    with tf.control_dependencies(tf.nest.flatten(results)):
        _turns[team].assign(0.0, read_value=False)
    return results


def team_mean(team: Team, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The tensors travel as one message."""
    if team.size == 1 or not tensors:
        return list(tensors)
    flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    means = tf.split(in_turn(team, team.mean, [flat], flat.dtype), [t.shape.num_elements() for t in tensors])
    return [tf.reshape(mean, tensor.shape) for mean, tensor in zip(means, tensors, strict=True)]


def pool(team: Team, averages: Sequence[MovingAverage]) -> None:
    """Moving averages are linear, so each member may keep its own until their mean is needed."""
    if team.size > 1:
        totals = [average.total for average in averages]
        for total, mean in zip(totals, team_mean(team, totals), strict=True):
            total.assign(mean)
