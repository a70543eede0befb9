"""The processes that learn from one batch. Each has a part of it, and a copy of everything else."""

import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")


class Team:
    """One member's view of a team that shares out some environments. By default the member is alone.

    All members must call `join` and `mean` in the same order, and each from one thread at a time.
    """

    def __init__(self, rank: int = 0, size: int = 1, environments: int = 1) -> None:
        self.rank, self.size = rank, size
        start, stop = (environments * member // size for member in (rank, rank + 1))
        self.own = slice(start, stop) if size > 1 else slice(None)  # its environments
        self.first = start  # the number of the first of them
        self.share = (stop - start) / environments

    def join(self, own: T, combine: Callable[[T, T], T]) -> T:
        """All members' values, combined in pairs. Each member gets the very same result."""
        return own

    def join_later(self, own: T, combine: Callable[[T, T], T]) -> Callable[[], T]:
        """A function that gives the result of `join`. The values travel with the next message, if any."""
        return lambda: self.join(own, combine)

    def mean(self, own: np.ndarray) -> np.ndarray:
        """The mean over the whole batch, from each member's mean over its part."""
        return self.join(own * self.share, operator.add)


ALONE = Team()
