"""Averages tensors over a team of processes. For a member that is alone it computes nothing."""

import math
from collections.abc import Sequence

from acktr import arrays
from acktr.arrays import Tensor
from acktr.kfac_utils import MovingAverage
from acktr.runtime.team import Team


def team_mean(team: Team, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors travel as one message. All members must send their messages in the same order."""
    if team.size == 1 or not tensors:
        return list(tensors)
    xp = arrays.of(tensors[0])
    message = xp.concat([xp.reshape(tensor, [-1]) for tensor in tensors], axis=0)
    answer = xp.on_host(team.mean, [message], like=message, turns=team)
    means = xp.split(answer, [math.prod(tensor.shape) for tensor in tensors], axis=0)
    return [xp.reshape(mean, tensor.shape) for mean, tensor in zip(means, tensors, strict=True)]


def pool(team: Team, averages: Sequence[MovingAverage]) -> None:
    """Moving averages are linear, so each member may keep its own until their mean is needed."""
    if team.size > 1:
        totals = [average.total for average in averages]
        for total, mean in zip(totals, team_mean(team, totals), strict=True):
            arrays.of(total).assign(total, mean)
