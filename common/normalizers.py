"""Running moments, and the standardisation of observations by them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from acktr.runtime.team import ALONE, Team

LIMIT = 10.0  # standard deviations
_RESOLUTION = 1e-12  # a smaller deviation, relative to the mean, is the rounding of a constant


class Moments(NamedTuple):
    rows: Any
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, team: Team, dtype: type = np.float64) -> Self:
        """Those of the whole team's rows."""
        return cls.later(rows, team, dtype)()

    @classmethod
    def later(cls, rows: np.ndarray, team: Team, dtype: type = np.float64) -> Callable[[], Self]:
        """`of`, with no message of its own if the team exchanges anything meanwhile."""
        own = cls(len(rows), rows.mean(axis=0, dtype=dtype), rows.var(axis=0, dtype=dtype))
        return team.join_later(own, cls.merge)

    def merge(self, other: Self) -> Self:
        """After Chan, Golub and LeVeque."""
        rows = self.rows + other.rows
        share, shift = other.rows / rows, other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        between = share * (1 - share) * shift**2
        return type(self)(rows, self.mean + share * shift, within + between)


class RunningMoments:
    """The mean and variance of all rows so far."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.set_state({"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.zeros(shape)})

    def update(self, rows: np.ndarray, team: Team = ALONE) -> None:
        self.add(Moments.of(rows, team))

    def add(self, moments: Moments) -> None:
        if self.count:
            moments = Moments(self.count, self.mean, self.variance).merge(moments)
        self.set_state(
            {"count": np.float64(moments.rows), "mean": moments.mean, "variance": moments.variance}
        )

    def standardize(self, rows: np.ndarray, clip: bool = False) -> np.ndarray:
        """Beyond ±10 they grow only as a logarithm, so outliers stay apart and yet do no harm.

        A feature that has never varied is 0, whatever its value is now: it has no unit to be measured in.
        """
        scores = rows - self._mean_row
        scores *= self.inverse_std
        if np.count_nonzero(is_far := np.abs(scores) > LIMIT):
            far = scores[is_far]
            scores[is_far] = np.copysign(LIMIT if clip else LIMIT + np.log1p(np.abs(far) - LIMIT), far)
        return scores.astype(np.float32)

    def state(self) -> dict[str, np.ndarray]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]
        self._mean_row = self.mean[None]  # as rows, they need no broadcasting for a lone environment
        std = np.sqrt(self.variance)[None]
        self.inverse_std = 1 / np.where(std > _RESOLUTION * np.abs(self._mean_row), std, np.inf)


def with_steady_constants(rows: np.ndarray) -> np.ndarray:
    """Rounds the constant columns of a float32 space, as an environment may round only some observations.

    A column that varies more finely than float32 can tell is left as it is.
    """
    rounded = rows.astype(np.float32)
    if not (same := (rounded == rounded[0]).all(axis=0)).any():
        return rows
    finer = rows != rounded
    spread = rows.max(axis=0, where=finer, initial=-np.inf) - rows.min(axis=0, where=finer, initial=np.inf)
    return np.where(same & (spread <= _RESOLUTION * np.abs(rows[0])), rounded, rows)
