"""Episodes that all run to a time limit would stay in step, and a batch would see only one phase of them."""

import numpy as np


class Stagger:
    """Cuts one episode of each environment short, at that environment's own share of the limit.

    That is the first episode if the limit is known, and else the second, as the first shows the limit.
    """

    def __init__(self, shares: np.ndarray, time_limit: int | None) -> None:
        self._shares = shares
        self._cut_ages = shares * (time_limit or np.inf)
        self._is_measuring = np.full(len(shares), not time_limit)

    def due(self, ages: np.ndarray) -> np.ndarray:
        """The environments to restart now, between two rollouts. None is named twice."""
        due = ages >= self._cut_ages
        self._cut_ages[due] = np.inf
        return due

    def record(self, ages: np.ndarray, ended: np.ndarray, at_limit: np.ndarray) -> None:
        """Adds a rollout, as [T, environments]. An episode that ends by itself is not cut."""
        for t, index in np.argwhere(ended) if self._is_measuring.any() or self._is_cutting() else ():
            shows_limit = self._is_measuring[index] and at_limit[t, index] and self._shares[index] < 1
            self._cut_ages[index] = self._shares[index] * ages[t, index] if shows_limit else np.inf
            self._is_measuring[index] = False

    def _is_cutting(self) -> bool:
        return bool(np.isfinite(self._cut_ages).any())
