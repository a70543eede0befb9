"""What the training loop reports, and to whom."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from acktr.common.episodes import Episode


class Metrics(NamedTuple):
    """One update: a row of progress.csv. The first nine columns are those of OpenAI baselines."""

    eplenmean: float  # over the last 100 episodes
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


class Reporter(Protocol):
    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None: ...
