"""What the training loop asks of a trainer for one update, and what it hears back."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from acktr.common.episodes import Episode
from acktr.common.stopwatch import Stopwatch

Interruptible = Callable[[], contextlib.AbstractContextManager[None]]  # where a signal may end the run


class UpdatePlan(NamedTuple):
    steps: int  # so far
    updates: int
    max_kl: float
    learning_rate: float
    gamma: float
    usual_variance: float  # of the advantages; 0 while it is unknown


class UpdateReport(NamedTuple):
    policy_loss: float  # with the entropy bonus
    policy_entropy: float
    kl: float  # the policy's, measured
    vFv: float
    scale: float
    advantage_variance: float
    skipped: str | None  # why the actor or the critic did not move


class Update(NamedTuple):
    report: UpdateReport
    episodes: list[Episode]
    values: np.ndarray  # one for each transition
    returns: np.ndarray
    rewards: np.ndarray
    largest_observation: float  # looked for only if the update was skipped

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The whole batch's, from those of its parts."""
        reports, episodes, values, returns, rewards, largest = zip(*parts, strict=True)
        figures = np.average([report[:-1] for report in reports], axis=0, weights=list(map(len, values)))
        return cls(
            UpdateReport._make([*figures.tolist(), reports[0].skipped]),
            [episode for own in episodes for episode in own],
            np.concatenate(values),
            np.concatenate(returns),
            np.concatenate(rewards),
            max(largest),
        )


class Trainer(Protocol):
    """Trains the policy that it was given, in this process or in others."""

    def start(self, backend: str, steps: int) -> str:
        """Opens the environments unless they are open, and returns their back end."""

    def update(self, order: UpdatePlan, stopwatch: Stopwatch, interruptible: Interruptible) -> Update: ...

    def arrays(self) -> Mapping[str, np.ndarray]:
        """The optimizers' state."""

    def close(self) -> None:
        """Ends the environments and any workers. `start` goes on from here."""
