"""Finds the size of actions that lack a bound, and so have no range to be measured in."""

import operator

import numpy as np

from acktr.runtime.team import ALONE, Team

_SIGNIFICANCE = 4  # standard errors
_FAR = 3  # deviations of the noise


def too_narrow(
    means: np.ndarray, noise: np.ndarray, advantages: np.ndarray, team: Team = ALONE
) -> np.ndarray:
    """The action elements whose best value lies far beyond their noise.

    `means` and the unit `noise` ε are [N, elements], and the centred `advantages` [N]. They are fitted as
    A ≈ gε + hε², whose peak is g / −2h deviations away: on the same side in all states, or further from zero.
    """
    a = advantages[:, None].astype(float)
    terms = [a * noise, a * noise * np.sign(means), a * (noise**2 - 1) / 2, (a * noise) ** 2]
    one_way, outward, h, square = team.join(np.sum(terms, axis=1), operator.add)
    g = np.maximum(np.abs(one_way), outward)
    return (g > _SIGNIFICANCE * np.sqrt(square)) & (g > -2 * h * _FAR)
