"""The replay buffer: the latest transitions, each with the return of its next few steps."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from acktr.config.replay_limits import buffer_columns
from acktr.errors import InputError
from acktr.runner import Rollout

# Recent transitions are most like those of the present policy, so this share of a sample is of them.
_RECENT_SHARE, _RECENT_TRANSITIONS = 0.6, 50_000


class Experience(NamedTuple):
    """Transitions for which Q(observation, action) ≈ reward + discount · V(following). A row for each."""

    observations: np.ndarray  # raw, and flat
    actions: np.ndarray  # from −1 to 1
    rewards: np.ndarray  # Σₖ γᵏ rₜ₊ₖ over m steps
    discounts: np.ndarray  # γᵐ, or 0 after a termination
    following: np.ndarray  # the observation m steps on


class Outlook(NamedTuple):
    """Where each of a rollout's N steps leads in m steps. Each is [N]."""

    rewards: np.ndarray
    discounts: np.ndarray
    rows: np.ndarray  # among the rollout's observations, followed by its final ones


def look_ahead(rollout: Rollout, rewards: np.ndarray, gamma: float, steps: int) -> Outlook:
    """m is `steps`, or fewer where the episode or the rollout ends first.

    So a row of the buffer needs no other, whatever is overwritten or restarted later.
    """
    count, size = rollout.environments, len(rewards)
    last = np.arange(size)  # the latest step that each sum includes
    sums, discounts = rewards.astype(float), np.full(size, gamma, float)
    for _ in range(steps - 1):
        goes_on = ~rollout.ended[last] & (last + count < size)
        goes_on[goes_on] = rollout.valid[last[goes_on] + count]
        last[goes_on] += count
        sums[goes_on] += discounts[goes_on] * rewards[last[goes_on]]
        discounts[goes_on] *= gamma
    # A time limit is no part of the task, so the true last observation is bootstrapped from.
    final_of_cut = size + count + np.cumsum(rollout.cut) - 1
    rows = np.where(rollout.cut[last], final_of_cut[last], last + count)
    return Outlook(sums, discounts * ~rollout.terminal[last], rows)


class ReplayBuffer:
    """A ring of float32 rows. Memory is only taken as they are filled."""

    def __init__(self, capacity: int, observation_size: int, action_size: int) -> None:
        widths = buffer_columns(observation_size, action_size)
        self._rows, self._splits = np.zeros((capacity, sum(widths)), np.float32), np.cumsum(widths[:-1])
        # Observations are kept relative to the first, since float32 would lose one with a large offset.
        self._origin = np.zeros(observation_size)
        self.added = 0  # ever

    def __len__(self) -> int:
        return min(self.added, len(self._rows))

    def add(self, new: Experience) -> None:
        count, capacity = len(new.rewards), len(self._rows)
        if count and not self.added:
            self._origin = new.observations[0].astype(float)
        moved = new._replace(
            observations=new.observations - self._origin, following=new.following - self._origin
        )
        places = (self.added + np.arange(count)) % capacity
        self._rows[places[-capacity:]] = np.column_stack(moved)[-capacity:]
        self.added += count

    def sample(self, count: int, rng: np.random.Generator) -> Experience:
        reach = np.where(rng.random(count) < _RECENT_SHARE, min(len(self), _RECENT_TRANSITIONS), len(self))
        rows = self._rows.take(self.added - 1 - rng.integers(reach), axis=0, mode="wrap")
        observations, actions, rewards, discounts, following = np.split(rows, self._splits, axis=1)
        return Experience(
            observations + self._origin, actions, rewards[:, 0], discounts[:, 0], following + self._origin
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Copies, for a checkpoint."""
        return {"rows": self._rows[: len(self)].copy(), "origin": self._origin, "added": np.array(self.added)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        rows, added = arrays["rows"], int(arrays["added"])
        if rows.shape != (min(added, len(self._rows)), self._rows.shape[1]):
            raise InputError(
                "The checkpoint's replay buffer does not fit its settings. Use init_from instead."
            )
        self._rows[: len(rows)], self._origin, self.added = rows, arrays["origin"], added
