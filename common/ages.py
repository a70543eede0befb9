"""How far an episode has come, guessed from an observation.

Where all episodes terminate at one age, the critic learns from rewards without their mean. To give a value in
the environment's units, that mean must be added back for each step that is left.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from acktr.runtime.team import Team

_MOST_FEATURES = 512  # beyond that, only the mean age is learned
_DECAY = 0.99  # for each rollout, since the normaliser of the inputs moves
_RIDGE = 1e-5
_SPREAD = np.sqrt(3) * np.linspace(-1, 1, 17)[1::2]  # even quantiles of a uniform error with a deviation of 1


class AgeModel:
    """A linear regression of the age on the networks' inputs. It holds nothing until it is first needed."""

    def __init__(self) -> None:
        self.products: np.ndarray | None = None  # the sum of zzᵀ, for z = (inputs, 1, age)

    def update(self, inputs: Sequence[Any], ages: np.ndarray, valid: np.ndarray, team: Team) -> None:
        rows = np.column_stack([_features(inputs), ages])[valid]
        products = team.join(rows.T @ rows, np.add)
        self.products = products if self.products is None else _DECAY * self.products + products

    def likely_ages(self, inputs: Sequence[Any]) -> np.ndarray:
        """[B, some]: equally likely ones, which are all the same if the observation shows the time."""
        features = _features(inputs)
        if self.products is None:
            return np.zeros((len(features), 1))
        means = self.products / self.products[-2, -2]
        among, with_age = means[:-1, :-1], means[:-1, -1]
        weights = np.linalg.solve(among + _RIDGE * np.eye(len(among)), with_age)
        error = means[-1, -1] - 2 * weights @ with_age + weights @ among @ weights
        return (features @ weights)[:, None] + np.sqrt(max(error, 0)) * _SPREAD


def _features(inputs: Sequence[Any]) -> np.ndarray:
    flat = [part for part in inputs if len(part.shape) == 2]  # not the images
    usable = flat if sum(part.shape[1] for part in flat) <= _MOST_FEATURES else []
    return np.column_stack([*usable, np.ones(len(inputs[0]))])
