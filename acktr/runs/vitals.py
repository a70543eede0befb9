"""A few running figures of a run's health. Checkpoints keep them, and `diagnosis` reads them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from acktr.algorithm.interface import UpdatePlan, UpdateReport

_MEMORY = 10  # updates, of the averages
_EARLY_EPISODES, _LATE_EPISODES = 32, 100  # at least


class Returns(NamedTuple):
    """Of some episodes, of which older ones may count for less."""

    weight: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    def plus(self, scores: np.ndarray, kept: float = 1) -> Self:
        weight = kept * self.weight + len(scores)
        share, shift = len(scores) / weight, float(scores.mean()) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * float(scores.var())
        return type(self)(weight, self.mean + share * shift, variance)

    def lead_over(self, other: Self) -> float:
        """How far the mean is above the other's, in standard errors."""
        error = math.sqrt(self.variance / self.weight + other.variance / other.weight)
        return (self.mean - other.mean) / max(error, 1e-9 * abs(self.mean), 1e-300)

    @property
    def is_enough(self) -> bool:
        return self.weight >= _EARLY_EPISODES


@dataclass(frozen=True)
class Vitals:
    updates: int = 0  # those that these figures cover
    solved_at: float | None = None  # the return that the task's registration asks for
    last_skip: str = ""  # its cause
    is_waiting: bool = False  # for the replay buffer to fill

    least_reward: float = 0.0  # these are raw
    greatest_reward: float = 0.0
    early: Returns = Returns()  # noqa: RUF009 (it is immutable)
    late: Returns = Returns()  # noqa: RUF009
    peak: Returns = Returns()  # noqa: RUF009

    # Averages over the recent updates that were not skipped.
    entropy: float = 0.0
    explained_variance: float = 0.0
    kl: float = 0.0
    max_kl: float = 0.0  # 0 for an optimizer that has no bound
    unshortened: float = 0.0  # the share of steps that the bound has not had to shorten
    saturated: float = 0.0  # the share of continuous actions whose mean lies at a bound

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        returns: dict[str, Any] = {
            name: Returns(*value) for name, value in fields.items() if isinstance(value, list)
        }
        return cls(**fields | returns)

    def after(self, plan: UpdatePlan, report: UpdateReport) -> Self:
        least, greatest = report.reward_range
        if self.updates:
            least, greatest = min(least, self.least_reward), max(greatest, self.greatest_reward)
        return dataclasses.replace(
            self,
            updates=self.updates + 1,
            last_skip=report.skipped or self.last_skip,
            is_waiting=report.is_waiting,
            least_reward=least,
            greatest_reward=greatest,
            **self._returns_after(np.array([episode.score for episode in report.episodes])),
            **({} if report.skipped else self._averages_after(plan, report)),
        )

    def without_returns(self) -> Self:
        """For when the task may have changed, so that earlier returns are no measure of later ones."""
        return dataclasses.replace(self, early=Returns(), late=Returns(), peak=Returns(), solved_at=None)

    def _returns_after(self, scores: np.ndarray) -> dict[str, Any]:
        if not scores.size:
            return {}
        if not self.early.is_enough:
            return {"early": self.early.plus(scores)}
        late = self.late.plus(scores, kept=1 - min(len(scores) / _LATE_EPISODES, 1 / _MEMORY))
        is_peak = late.is_enough and (not self.peak.weight or late.mean > self.peak.mean)
        return {"late": late, "peak": late if is_peak else self.peak}

    def _averages_after(self, plan: UpdatePlan, report: UpdateReport) -> dict[str, Any]:
        now = {
            "entropy": report.actor.entropy,
            "explained_variance": max(report.explained_variance, -1),  # one wild batch must not decide it
            "kl": report.actor.kl,
            "max_kl": plan.max_kl,
            "unshortened": float(report.actor.scale >= 1),
            "saturated": report.saturated,
        }
        share, before = 1 / min(self.updates + 1, _MEMORY), vars(self)
        return {
            name: before[name] + share * (x - before[name]) for name, x in now.items() if math.isfinite(x)
        }
