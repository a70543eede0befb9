"""The range that a task's action values lie in, found from its rewards. A replay critic's bins span it."""

import numpy as np

_ROOM_BELOW, _ROOM_ABOVE = 0.1, 0.25  # as shares of what was seen. The policy is better than its past.
_RECENT_DECAY = 0.9  # of the average reward just before a time limit
_LEAST_WIDTH = 1e-4  # relative to the values; float32 could not tell the bins of a narrower range apart


class ValueRange:
    """It is saved with the critics, which give a value as a place in it, from 0 to 1."""

    def __init__(self) -> None:
        self.transitions = 0  # that it has been found from
        self._extremes = np.zeros(2)  # the least and the greatest discounted sum of rewards

    def include(self, sums: np.ndarray, transitions: int) -> None:
        if transitions:
            seen = np.append(sums, self._extremes) if self.transitions else sums
            self._extremes = np.array([seen.min(), seen.max()])
            self.transitions += transitions

    @property
    def lowest(self) -> float:
        return float(self._extremes[0] - _ROOM_BELOW * self._seen_width)

    @property
    def width(self) -> float:
        return (1 + _ROOM_BELOW + _ROOM_ABOVE) * self._seen_width

    def values(self, places: np.ndarray) -> np.ndarray:
        return self.lowest + self.width * places.astype(float)

    def placed_rewards(self, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        """The r′ for which Q = r + γ Q₊ reads q = r′ + γ q₊, where q is the place of Q."""
        return ((rewards - (1 - discounts.astype(float)) * self.lowest) / self.width).astype(np.float32)

    def state(self) -> dict[str, np.ndarray]:
        return {"transitions": np.array(self.transitions), "extremes": self._extremes}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.transitions, self._extremes = int(state["transitions"]), state["extremes"]

    @property
    def _seen_width(self) -> float:
        """While all rewards have been zero, any width will do."""
        return float(max(np.ptp(self._extremes), _LEAST_WIDTH * np.abs(self._extremes).max())) or 1.0


class RewardSums:
    """Each environment's discounted sum of its past rewards, which is as large as that of coming ones."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._sums = self._recent = np.zeros(0)

    def after(
        self, rewards: np.ndarray, terminal: np.ndarray, cut: np.ndarray, valid: np.ndarray
    ) -> np.ndarray:
        """Takes a rollout as [T, environments], and gives values that the range should include."""
        for_ever, seen = 1 / (1 - self._gamma), [np.zeros(0)]
        if not self._sums.size and valid.any():
            # Not zero, which may be far from all values if the rewards have an offset.
            self._recent = np.full(rewards.shape[1], np.median(rewards[valid]))
            self._sums = for_ever * self._recent
        for t in np.flatnonzero(valid.any(axis=1)).tolist():
            sums = np.where(valid[t], self._gamma * self._sums + rewards[t], self._sums)
            self._recent = self._recent + (1 - _RECENT_DECAY) * valid[t] * (rewards[t] - self._recent)
            # A short episode may be cut off in a state that would have paid its rewards for ever.
            seen += [sums[valid[t]], for_ever * self._recent[cut[t] & valid[t]]]
            self._sums = np.where(terminal[t], 0, sums)
        return np.concatenate(seen)
