"""Takes the rewards' scale out of learning, and their offset wherever that is no part of the task.

Arrays are [T, environments].
"""

from typing import NamedTuple, Self

import numpy as np

from acktr.common.normalizers import Moments, RunningMoments
from acktr.runtime.team import ALONE, Team

_LARGEST_VALUE = 10  # the mean return in units of the scale. A critic takes long to get further from zero.
_FAMILIAR_VALUE = -3  # what a state's value tends to, until there is a signal. A new state's is near zero.
# In horizons of 1/(1 − γ) transitions. A shorter one would cancel a reward that comes late.
_PROGRESS_MEMORY = 20


class Lifetimes(NamedTuple):
    """What has been seen of the episodes' ends. Ages are in steps."""

    earliest_termination: float = np.inf
    longest_survival: float = 0

    @property
    def vary(self) -> bool:
        """Whether an episode has outlived another's termination. If not, no action decides a length."""
        return self.longest_survival >= self.earliest_termination

    def after(self, ages: np.ndarray, terminal: np.ndarray, team: Team = ALONE) -> Self:
        """With a further rollout. Once they vary, nothing more needs to be known."""
        if self.vary:
            return self
        own = type(self)(
            min(ages[terminal].tolist(), default=np.inf), float((ages - terminal).max(initial=0))
        )
        return self._merge(team.join(own, type(self)._merge))

    def _merge(self, other: Self) -> Self:
        return type(self)(min(self[0], other[0]), max(self[1], other[1]))


class RewardUnits:
    """What a run has learned of its rewards. It is saved with the critic, whose values are in these units."""

    def __init__(self) -> None:
        self.returns = RunningMoments()  # of the discounted sum of the rewards so far
        self.offset = 0.0  # the first rollout's median reward, which is 0 where rewards are sparse
        self.progress = 0.0  # how far the mean reward has since risen above that, until lifetimes vary
        self.lifetimes = Lifetimes()

    def state(self) -> dict[str, np.ndarray]:
        earliest, longest = self.lifetimes
        lifetimes = np.array([earliest if earliest < np.inf else 0, longest], float)
        levels = {"offset": np.array(self.offset), "progress": np.array(self.progress)}
        return {**self.returns.state(), **levels, "lifetimes": lifetimes}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.returns.set_state(state)
        earliest, longest = state["lifetimes"].tolist()
        self.offset, self.progress = float(state["offset"]), float(state["progress"])
        self.lifetimes = Lifetimes(earliest or np.inf, longest)

    def earned(self, rewards: np.ndarray) -> np.ndarray:
        """The part that tells policies apart. Where lifetimes vary, the offset pays for staying alive."""
        return rewards if self.lifetimes.vary else rewards - self.offset

    def centred(self, rewards: np.ndarray, terminal: np.ndarray, gamma: float) -> np.ndarray:
        """Rewards with the same best policy, under which the values are near zero.

        A critic takes many updates to move all its values, and until it has, they mislead the actor.
        Where lifetimes vary, they lower every value by one constant c, which changes no advantage:
        V − c = r − (1 − γ)c + γ(V′ − c), and at a termination V − c = r − c. For c, the usual reward is paid
        through the shortest episode. So the values hardly move when lifetimes are first seen to vary.
        """
        usual = self.offset + self.progress
        if not self.lifetimes.vary:
            return rewards - usual
        shortest = self.lifetimes.earliest_termination
        c = usual * shortest / max((1 - gamma) * shortest, 1)
        return rewards - np.where(terminal, c, (1 - gamma) * c)

    @property
    def has_signal(self) -> bool:
        """Whether anything has told actions apart yet: a reward that differs, or the length of an episode."""
        return bool(self.returns.variance or self.returns.mean) or self.lifetimes.vary

    @property
    def scale(self) -> float:
        """The deviation of the return. Until a reward differs from the offset, any scale will do."""
        return max(np.sqrt(self.returns.variance), abs(self.returns.mean) / _LARGEST_VALUE) or 1.0


class RewardNormalizer:
    """Updates the `units` from each rollout, and gives its rewards in them. No reward is clipped."""

    def __init__(self, units: RewardUnits) -> None:
        self._units, self._returns = units, np.zeros(1)  # it grows to one for each environment

    def forget(self, which: np.ndarray) -> None:
        """Drops the episodes in progress there."""
        self._returns = np.where(which, 0, self._returns)

    def __call__(
        self,
        rewards: np.ndarray,
        terminal: np.ndarray,
        ended: np.ndarray,
        valid: np.ndarray,
        gamma: float,
        team: Team = ALONE,
    ) -> np.ndarray:
        units = self._units
        if not units.returns.count:
            first = np.sort(team.join(rewards[valid], np.append))
            units.offset = float(first[len(first) // 2])
        returns = np.empty(rewards.shape)
        for t, (reward, goes_on) in enumerate(zip(units.earned(rewards) * valid, ~ended, strict=True)):
            returns[t] = gamma * self._returns + reward
            self._returns = returns[t] * goes_on
        moments = Moments.later(returns.ravel(), team)
        if not units.lifetimes.vary:
            total, count = team.join(np.array([units.earned(rewards[valid]).sum(), valid.sum()]), np.add)
            weight = -np.expm1(-count * (1 - gamma) / _PROGRESS_MEMORY)
            units.progress += float(weight * (total / count - units.progress))
        units.returns.add(moments())
        if not units.has_signal:
            # Any constant is then the same task. A cost lowers the values of the states that are visited,
            # so new states look better, and the policy explores.
            return ((1 - gamma) * _FAMILIAR_VALUE * valid).astype(np.float32)
        return (units.centred(rewards, terminal, gamma) * valid / units.scale).astype(np.float32)
