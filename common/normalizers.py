"""Running standardisation of observations and rewards."""

import numpy as np

LIMIT = 10.0  # standard deviations
_LOWEST, _HIGHEST = np.array(-LIMIT), np.array(LIMIT)  # which NumPy need not convert at each step
_RESOLUTION = 1e-12  # smaller deviations, absolute or relative to the mean, are rounding noise


class RunningMoments:
    """The mean and variance of all rows so far, merged batch by batch (Chan, Golub and LeVeque)."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.set_state({"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)})

    def update(self, rows: np.ndarray) -> None:
        count = self.count + len(rows)
        share, shift = len(rows) / count, rows.mean(axis=0, dtype=np.float64) - self.mean
        within = (1 - share) * self.variance + share * rows.var(axis=0, dtype=np.float64)
        between = share * (1 - share) * shift**2
        self.set_state({"count": count, "mean": self.mean + share * shift, "variance": within + between})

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

    def __init__(self, moments: RunningMoments, gamma: float, count: int) -> None:
        self._moments, self._gamma, self._returns = moments, gamma, np.zeros(count)

    def __call__(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Both are [T, environments]."""
        returns = np.empty(rewards.shape)
        for t, (reward, goes_on) in enumerate(zip(rewards, ~ended, strict=True)):
            returns[t] = self._gamma * self._returns + reward
            self._returns = returns[t] * goes_on
        self._moments.update(returns.ravel())
        return self._moments.rescale(rewards)
