"""Averages tensors over a team, from within a graph. For a member that is alone it adds no op."""

from collections.abc import Sequence

import tensorflow as tf

from acktr.kfac_utils import MovingAverage
from acktr.team import Team


def team_mean(team: Team, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The tensors travel as one message. A graph's stateful ops run in order, so members stay in step."""
    if team.size == 1 or not tensors:
        return list(tensors)
    flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    means = tf.split(tf.numpy_function(team.mean, [flat], flat.dtype), [tf.size(t) for t in tensors])
    return [tf.reshape(mean, tensor.shape) for mean, tensor in zip(means, tensors, strict=True)]


def pool(team: Team, averages: Sequence[MovingAverage]) -> None:
    """Moving averages are linear, so each member may keep its own until their mean is needed."""
    if team.size > 1:
        totals = [average.total for average in averages]
        for total, mean in zip(totals, team_mean(team, totals), strict=True):
            total.assign(mean)
