"""What the training loop asks for in one update, and what it hears back. This loads no TensorFlow."""

import contextlib
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from acktr.algorithm.buffer import ReplayBuffer
from acktr.common.episodes import Episode
from acktr.common.steering import Request
from acktr.runner import Rollout

BUFFER_ARRAYS = "optimizer/buffer/"  # how their names begin in a checkpoint
Interruptible = Callable[[], contextlib.AbstractContextManager[None]]  # where a signal may end the run


class UpdatePlan(NamedTuple):
    """What the schedules have decided for one update."""

    steps: int  # so far
    updates: int  # so far
    max_kl: float
    learning_rate: float
    gamma: float
    usual_variance: float = 0.0  # of the advantages; 0 while it is unknown
    new_statistics: bool = True  # whether the curvature is estimated from this batch too
    late_outcome: bool = False  # whether the rewards come mostly at the ends of long episodes
    exploring: float = 0.0  # the share of `curiosity` and `barrier_coef` that is in force
    least_kl_share: float = 0.0  # of `max_kl`, for the calmest batch
    budget: int = 1  # the step at which the schedules run out


class Skip(enum.IntEnum):
    """Why a step was not taken, from the mildest cause to the gravest."""

    NONE, KL, GRADIENT, STATISTICS = range(4)


_SKIP_REASONS = {
    Skip.KL: "no step along the natural gradient kept the KL within its bound",
    Skip.GRADIENT: "the gradient was not finite",
    Skip.STATISTICS: "the curvature statistics were not finite",
}


class ActorReport(NamedTuple):
    loss: float  # with the entropy bonus
    entropy: float
    kl: float  # measured
    vFv: float
    scale: float  # what the trust region has left of the step
    skip: Skip


class UpdateReport(NamedTuple):
    actor: ActorReport
    critic_skip: Skip
    advantage_variance: float
    values: np.ndarray  # before the update, one for each transition
    returns: np.ndarray  # the critic's targets
    rewards: np.ndarray  # before any normalising, and without an offset that is no part of the task
    episodes: list[Episode]
    largest_observation: float  # looked for only if a step was skipped
    reward_range: tuple[float, float] = (0, 0)  # the least and the greatest raw reward
    saturated: float = 0  # as in the rollout
    final_squares: float = 0  # the sum of the squared `rewards` at terminations
    is_waiting: bool = False  # no step was tried, as the replay buffer holds too little

    @classmethod
    def of(
        cls,
        rollout: Rollout,
        actor: ActorReport,
        critic_skip: Skip,
        advantage_variance: float,
        returns: np.ndarray,
        rewards: np.ndarray,
    ) -> Self:
        """Leaves out the rows that are no transitions."""
        final_squares = float(np.square(rewards[rollout.terminal & rollout.valid]).sum())
        values, returns, rewards = (rows[rollout.valid] for rows in (rollout.values, returns, rewards))
        largest = float(np.abs(rollout.observations).max()) if actor.skip or critic_skip else math.nan
        raw = rollout.rewards[rollout.valid].tolist()
        seen = rollout.episodes, largest, (min(raw, default=0), max(raw, default=0)), rollout.saturated
        return cls(actor, critic_skip, advantage_variance, values, returns, rewards, *seen, final_squares)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The whole batch's, from those of a team's members. They all take or skip the same steps."""
        shares = [len(part.values) for part in parts]

        def mean(figure: Callable[[Self], float]) -> float:
            return float(np.average([figure(part) for part in parts], weights=shares))

        return cls(
            ActorReport(
                loss=mean(lambda part: part.actor.loss),
                entropy=mean(lambda part: part.actor.entropy),
                kl=mean(lambda part: part.actor.kl),
                vFv=mean(lambda part: part.actor.vFv),
                scale=mean(lambda part: part.actor.scale),
                skip=parts[0].actor.skip,
            ),
            critic_skip=parts[0].critic_skip,
            advantage_variance=mean(lambda part: part.advantage_variance),
            values=np.concatenate([part.values for part in parts]),
            returns=np.concatenate([part.returns for part in parts]),
            rewards=np.concatenate([part.rewards for part in parts]),
            episodes=[episode for part in parts for episode in part.episodes],
            largest_observation=max(part.largest_observation for part in parts),
            reward_range=(min(p.reward_range[0] for p in parts), max(p.reward_range[1] for p in parts)),
            saturated=mean(lambda part: part.saturated),
            final_squares=sum(part.final_squares for part in parts),
        )

    @property
    def explained_variance(self) -> float:
        returns = self.returns.astype(float)
        variance = returns.var()
        return float(1 - (returns - self.values).var() / variance) if variance > 0 else math.nan

    @property
    def skipped(self) -> str:
        """Why the actor or the critic did not move, in words. It is empty if both did."""
        skips = {"actor": self.actor.skip, "critic": self.critic_skip}
        return "; ".join(f"for the {who}, {_SKIP_REASONS[skip]}" for who, skip in skips.items() if skip)


class Learner(Protocol):
    """A learning method: it improves the policy that it was made with, one rollout at a time."""

    @property
    def buffer(self) -> ReplayBuffer | None:
        """A checkpoint keeps it too."""

    def build(self, rollout: Rollout) -> None:
        """Creates its state, for rollouts like this one. It is called once, before the first update."""

    def update(self, rollout: Rollout, plan: UpdatePlan) -> UpdateReport: ...

    def state(self) -> Mapping[str, Any]:
        """The variables that a checkpoint keeps of it, by name. The policy's own are not among them."""


class Trainer(Protocol):
    """Has rollouts collected and learned from, in this process or in others."""

    def start(self, backend: str, steps: int) -> str:
        """Opens the environments unless they are open, and returns their back end."""

    def update(self, plan: UpdatePlan, interruptible: Interruptible) -> UpdateReport: ...

    def reach(self, request: Request, steps: int) -> list[Any]:
        """The answers of the environments, which must be open and be Python objects."""

    def arrays(self) -> Mapping[str, np.ndarray]:
        """The values of the learner's state."""

    def close(self) -> None:
        """Ends the environments and any workers. `start` goes on from here."""
