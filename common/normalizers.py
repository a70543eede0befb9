"""Running standardisation of observations and rewards."""

from typing import Any, NamedTuple, Self

import numpy as np

from acktr.team import ALONE, Team

LIMIT = 10.0  # standard deviations
_LOWEST, _HIGHEST = np.array(-LIMIT), np.array(LIMIT)  # which NumPy need not convert at each step
_RESOLUTION = 1e-12  # smaller deviations, absolute or relative to the mean, are rounding noise


class Moments(NamedTuple):
    rows: Any
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, team: Team, dtype: type = np.float64) -> Self:
        """Those of the whole team's rows."""
        own = cls(len(rows), rows.mean(axis=0, dtype=dtype), rows.var(axis=0, dtype=dtype))
        return team.join(own, cls.merge)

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
        self.set_state({"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)})

    def update(self, rows: np.ndarray, team: Team = ALONE) -> None:
        count, mean, variance = Moments(self.count, self.mean, self.variance).merge(Moments.of(rows, team))
        self.set_state({"count": count, "mean": mean, "variance": variance})

    def standardize(self, rows: np.ndarray) -> np.ndarray:
        return self.rescale(rows - self._mean_row)

    def rescale(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(rows * self.inverse_std, _LOWEST), _HIGHEST).astype(np.float32)

    def state(self) -> dict[str, np.ndarray]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]
        self._mean_row = self.mean[None]  # as rows, they need no broadcasting for a lone environment
        self.inverse_std = 1 / (np.sqrt(self.variance) + _RESOLUTION * (1 + np.abs(self._mean_row)))


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return, so that values stay near 1."""

    def __init__(self, moments: RunningMoments, count: int) -> None:
        self._moments, self._returns = moments, np.zeros(count)

    def forget(self, which: np.ndarray) -> None:
        self._returns[which] = 0

    def __call__(
        self, rewards: np.ndarray, ended: np.ndarray, gamma: float, team: Team = ALONE
    ) -> np.ndarray:
        """Both are [T, environments]."""
        returns = np.empty(rewards.shape)
        for t, (reward, goes_on) in enumerate(zip(rewards, ~ended, strict=True)):
            returns[t] = gamma * self._returns + reward
            self._returns = returns[t] * goes_on
        self._moments.update(returns.ravel(), team)
        return self._moments.rescale(rewards)
