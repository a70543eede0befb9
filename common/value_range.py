"""The range that a task's action values lie in, found from its rewards. A replay critic's bins span it."""

import numpy as np

_ROOM_BELOW, _ROOM_ABOVE = 0.1, 0.25  # as shares of what was seen. The policy is better than its past.
_RECENT_DECAY = 0.9  # of the average reward just before a time limit
_LEAST_WIDTH = 1e-4  # relative to the values; float32 could not tell the bins of a narrower range apart


class ValueRange:
    """It is saved with the critics, which give a value as a place in it, from 0 to 1.

    Rewards that go on for ever may have an offset, which puts all values far from zero. If episodes can
    terminate, a value may be the sum of any stretch of rewards. So it keeps extremes for both cases.
    """

    def __init__(self) -> None:
        self.transitions, self.has_termination = 0, False  # of all that it has been found from
        self.endless, self.ending = np.zeros(2), np.zeros(2)  # each is the least and the greatest

    def include(self, endless: np.ndarray, ending: np.ndarray, transitions: int, terminated: bool) -> None:
        def extremes(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            seen = np.append(new, old) if self.transitions else new
            return np.array([seen.min(), seen.max()])

        self.endless, self.ending = extremes(self.endless, endless), extremes(self.ending, ending)
        self.transitions += transitions
        self.has_termination |= terminated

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
        counts = {
            "transitions": np.array(self.transitions),
            "has_termination": np.array(self.has_termination),
        }
        return {**counts, "endless": self.endless, "ending": self.ending}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.transitions, self.has_termination = int(state["transitions"]), bool(state["has_termination"])
        self.endless, self.ending = state["endless"], state["ending"]

    @property
    def _extremes(self) -> np.ndarray:
        return self.ending if self.has_termination else self.endless

    @property
    def _seen_width(self) -> float:
        """While all rewards have been zero, any width will do."""
        return float(max(np.ptp(self._extremes), _LEAST_WIDTH * np.abs(self._extremes).max())) or 1.0


class RangeFinder:
    """Widens a range by each environment's discounted sums of past rewards, as coming ones are as large."""

    def __init__(self, found: ValueRange, gamma: float) -> None:
        self._found, self._gamma = found, gamma
        self._recent = np.zeros(0)  # each environment's average reward
        self._sums = np.zeros((3, 0))  # of all its rewards, of its worst last stretch, and of its best

    def add(self, rewards: np.ndarray, terminal: np.ndarray, cut: np.ndarray, valid: np.ndarray) -> None:
        """Takes a rollout as [T, environments]."""
        if not valid.any():
            return
        if not self._recent.size:
            self._begin(float(np.median(rewards[valid])), rewards.shape[1])
        sums, cut_off = [], []
        for t, acted in enumerate(valid):
            whole, worst, best = self._sums
            carried = np.array([whole, np.minimum(worst, 0), np.maximum(best, 0)])
            now = np.where(acted, self._gamma * carried + rewards[t], self._sums)
            self._sums = np.where(terminal[t], 0, now)
            self._recent = self._recent + (1 - _RECENT_DECAY) * acted * (rewards[t] - self._recent)
            sums.append(now[:, acted])
            cut_off.append(self._recent[cut[t] & acted])
        # A short episode may be cut off in a state that would have paid its rewards for ever.
        for_ever, seen = 1 / (1 - self._gamma) * np.concatenate(cut_off), np.hstack(sums)
        endless, ending = np.append(seen[0], for_ever), np.append(seen[1:], for_ever)
        self._found.include(endless, ending, int(valid.sum()), bool((terminal & valid).any()))

    def _begin(self, usual_reward: float, count: int) -> None:
        """The whole sums start as if the usual reward had always been paid. A resume must widen nothing."""
        whole = 1 / (1 - self._gamma) * usual_reward
        if self._found.transitions:
            whole = float(np.clip(whole, *self._found.endless))
        self._recent, self._sums = np.full(count, usual_reward), np.outer([whole, 0, 0], np.ones(count))
