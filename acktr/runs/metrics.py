"""What the training loop counts and reports, and to whom."""

import dataclasses
import functools
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from acktr.algorithm.interface import UpdatePlan, UpdateReport
from acktr.common.episodes import Episode
from acktr.common.infos import SUCCESS, is_number, mean_figures
from acktr.config.schedules import moving_average
from acktr.errors import suggestion
from acktr.runs.tables import spelling
from acktr.runs.vitals import Vitals

RECENT_EPISODES = 100
SUCCESS_RATE, EVALUATED = "success_rate", "eval_"  # a column, and how those of evaluations begin
MONITOR_COLUMNS = ("r", "l", "t")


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
    squares: float = 0.0  # the sum of all squared rewards; these two tell whether outcomes come late
    final_squares: float = 0.0  # its part from terminations
    episodes: deque[Episode] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    reports_success: bool = False  # whether any episode has said if it was one
    vitals: Vitals = field(default_factory=Vitals)

    def copy(self) -> "Progress":
        return dataclasses.replace(self, episodes=self.episodes.copy())

    def record(self, plan: UpdatePlan, report: UpdateReport, rate_change: float) -> None:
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
                self.squares += float(rewards @ rewards)
                self.final_squares += report.final_squares
        self.steps += len(report.values)
        self.updates += 1
        self.vitals = self.vitals.after(plan, report)
        for episode in report.episodes:
            numbers = {key: figure for key, figure in episode.figures.items() if is_number(figure)}
            self.reports_success |= SUCCESS in numbers
            self.episodes.append(episode._replace(figures=numbers))

    def forget_episodes(self) -> None:
        """When the task has changed."""
        self.episodes.clear()
        self.reports_success, self.vitals = False, Vitals()

    def figures(self) -> dict[str, float]:
        """The means of what the recent episodes' `info` gave, by key."""
        means = mean_figures([episode.figures for episode in self.episodes])
        return ({SUCCESS: 0.0} if self.reports_success else {}) | means

    def mean(self, quantity: str) -> float:
        """The mean `score` or `length` of the recent episodes."""
        return statistics.fmean(getattr(e, quantity) for e in self.episodes) if self.episodes else math.nan


class _Columns(NamedTuple):
    """Those that every progress.csv has. The first nine are those of OpenAI baselines."""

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


class Metrics(_Columns):
    """One update: a row of progress.csv. `info` has its further columns, which are attributes too."""

    info: Mapping[str, float] = MappingProxyType({})

    @property
    def success_rate(self) -> float:
        """NaN unless the environment reports `is_success`."""
        return self.info.get(SUCCESS_RATE, math.nan)

    def __getattr__(self, name: str) -> float:
        if name not in self.info:
            raise AttributeError(f"The metrics have no {name}.{suggestion(name, self._asdict())}")
        return self.info[name]

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), **self.info}

    def _replace(self, **changes: Any) -> Self:
        return super()._replace(**changes).with_info(self.info)

    def with_info(self, columns: Mapping[str, float]) -> Self:
        copy = type(self)(*self)
        copy.info = {**self.info, **columns}
        return copy

    def with_evaluation(self, mean_return: float, figures: Mapping[str, float], keys: Sequence[str]) -> Self:
        columns = {EVALUATED + name: mean for name, mean in info_columns(figures, keys).items()}
        return self._replace(eval_return=mean_return).with_info(columns)

    @classmethod
    def of(cls, progress: Progress, plan: UpdatePlan, report: UpdateReport, keys: Sequence[str] = ()) -> Self:
        errors = report.returns.astype(float) - report.values
        return cls(
            eplenmean=progress.mean("length"),
            eprewmean=progress.mean("score"),
            explained_variance=report.explained_variance,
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
        ).with_info(info_columns(progress.figures(), keys))


def column_of(key: str) -> str:
    """A key of `info` keeps its name, unless that is taken, or a spreadsheet might take it for a formula."""
    taken = {*map(spelling, Metrics._fields), SUCCESS_RATE, *MONITOR_COLUMNS}
    is_free = spelling(key) not in taken and not spelling(key).startswith((EVALUATED, "info/"))
    return key if is_free and (key[0].isalnum() or key[0] == "_") else f"info/{key}"


def info_columns(means: Mapping[str, float], keys: Sequence[str]) -> dict[str, float]:
    """Each key that was asked for has one, and the successes do once there are any to count."""
    columns = {column_of(key): means.get(key, math.nan) for key in keys}
    return ({SUCCESS_RATE: means[SUCCESS]} if SUCCESS in means else {}) | columns


class Reporter(Protocol):
    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None: ...
