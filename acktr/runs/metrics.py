"""What the training loop counts and reports, and to whom."""

import dataclasses
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from acktr.common.episodes import Episode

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

    def mean(self, quantity: str) -> float:
        """The mean `score` or `length` of the recent episodes."""
        return statistics.fmean(getattr(e, quantity) for e in self.episodes) if self.episodes else math.nan


class Metrics(NamedTuple):
    """One update: a row of progress.csv. The first nine columns are those of OpenAI baselines."""

    eplenmean: float  # over the last 100 episodes; NaN before the first
    eprewmean: float
    explained_variance: float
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


class Reporter(Protocol):
    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None: ...
