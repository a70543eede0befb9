"""What the training loop counts and reports, and to whom."""

import dataclasses
import functools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np

from acktr.algorithm.interface import UpdatePlan, UpdateReport
from acktr.common.episodes import Episode
from acktr.config.schedules import moving_average

RECENT_EPISODES = 100


@dataclass
class Progress:
    """With the seed, these counters are also a run's whole random state and its place in the schedules."""

    steps: int = 0
    updates: int = 0
    skipped_updates: int = 0
    skips_in_a_row: int = 0
    seconds: float = 0.0
    budget: int = 0  # the step at which the schedules run out; 0 until one is stated or trained for
    rate_factor: float = 1.0  # what `target_kl` has made of the learning rate
    usual_variance: float = 0.0  # of the advantages, for `usual_kl_share`
    reward_mean: float = 0.0  # these two are for `horizon_scale`
    reward_square: float = 0.0
    episodes: deque[Episode] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))

    def copy(self) -> "Progress":
        return dataclasses.replace(self, episodes=self.episodes.copy())

    def record(self, report: UpdateReport, rate_change: float) -> None:
        """Counts an update. One that was skipped changes nothing that the schedules adapt to."""
        if report.skipped:
            self.skipped_updates += 1
            self.skips_in_a_row += 1
        else:
            self.skips_in_a_row = 0
            self.rate_factor *= rate_change
            average = functools.partial(moving_average, updates=self.updates)
            self.usual_variance = average(self.usual_variance, report.advantage_variance)
            if (rewards := report.rewards).size:
                self.reward_mean = average(self.reward_mean, float(rewards.sum()) / rewards.size)
                self.reward_square = average(self.reward_square, float(rewards @ rewards) / rewards.size)
        self.steps += len(report.values)
        self.updates += 1
        self.episodes += report.episodes

    def mean(self, quantity: str) -> float:
        """The mean `score` or `length` of the recent episodes."""
        return statistics.fmean(getattr(e, quantity) for e in self.episodes) if self.episodes else math.nan


class Metrics(NamedTuple):
    """One update: a row of progress.csv. The first nine columns are those of OpenAI baselines."""

    eplenmean: float  # over the last 100 episodes; NaN before the first
    eprewmean: float
    explained_variance: float  # 1 for a perfect critic, and 0 for one no better than a constant
    fps: float  # steps per second
    nupdates: int
    policy_entropy: float
    policy_loss: float
    total_timesteps: int
    value_loss: float
    kl: float
    max_kl: float
    vFv: float
    learning_rate: float
    time: float
    scale: float
    skipped_updates: int  # so far
    eval_return: float  # NaN unless a periodic evaluation followed this update

    @classmethod
    def of(cls, progress: Progress, plan: UpdatePlan, report: UpdateReport) -> Self:
        returns = report.returns.astype(float)
        errors, variance = returns - report.values, returns.var()
        return cls(
            eplenmean=progress.mean("length"),
            eprewmean=progress.mean("score"),
            explained_variance=float(1 - errors.var() / variance) if variance > 0 else math.nan,
            fps=progress.steps / progress.seconds,
            nupdates=progress.updates,
            policy_entropy=report.actor.entropy,
            policy_loss=report.actor.loss,
            total_timesteps=progress.steps,
            value_loss=float(np.mean(np.square(errors))),
            kl=report.actor.kl,
            max_kl=plan.max_kl,
            vFv=report.actor.vFv,
            learning_rate=plan.learning_rate,
            time=progress.seconds,
            scale=report.actor.scale,
            skipped_updates=progress.skipped_updates,
            eval_return=math.nan,
        )


class Reporter(Protocol):
    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None: ...
