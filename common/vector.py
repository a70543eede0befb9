"""The one interface behind which all back ends step their environments."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from acktr.common.actions import Actions
from acktr.common.infos import Figures
from acktr.common.observations import Observations
from acktr.common.steering import Request
from acktr.errors import InputError, TrainingError, describe

_LARGEST = float(np.finfo(np.float32).max)


class Interface(NamedTuple):
    observations: Observations
    actions: Actions
    masked: bool  # whether to look for action masks
    info_keys: tuple[str, ...] = ()
    agents: tuple[Any, ...] = ()  # of a PettingZoo environment

    @property
    def seats(self) -> int:
        """The rows of a batch that one environment fills."""
        return len(self.agents) or 1


class EnvironmentFault(TrainingError):
    """One environment failed. Whoever counts the steps sets `step` on its way up."""

    def __init__(self, index: int | None, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause
        self.step: int | None = None

    @classmethod
    def caused_by(cls, error: Exception, index: int | None) -> Self:
        if isinstance(error, EnvironmentFault):
            return cls(error.index, error.cause)
        return cls(index, str(error) if isinstance(error, InputError) else f"It raised {describe(error)}")

    def __str__(self) -> str:
        who = "The vector environment" if self.index is None else f"Environment {self.index}"
        return f"{who} failed{'' if self.step is None else f' at step {self.step:,}'}. {self.cause}"


class Step(NamedTuple):
    """One step of all environments. Arrays have one row per environment, and no later step changes them."""

    observations: np.ndarray  # what to act on next: after an episode's end, the start of a new one
    rewards: np.ndarray  # raw
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: np.ndarray  # the true last observation, in the rows where an episode ended
    life_lost: np.ndarray | bool = False  # Atari: a life ended, and the game goes on
    idle: np.ndarray | bool = False  # this step only reset the environment, and is no transition
    reported: Mapping[int, tuple[float, int]] | None = None  # scores and lengths from the user's own monitor
    figures: Mapping[int, Figures] = {}  # from the `info` of those that gave any

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Of all environments, from the steps of consecutive shares of them."""
        counts = [len(part.rewards) for part in parts]
        firsts = np.cumsum([0, *counts]).tolist()
        arrays: list[Any] = [
            np.concatenate(
                [rows if np.ndim(rows) else np.full(n, rows) for rows, n in zip(field, counts, strict=True)]
            )
            for field in zip(*(part[: cls._fields.index("reported")] for part in parts), strict=True)
        ]
        figures = {
            first + i: own
            for part, first in zip(parts, firsts, strict=False)
            for i, own in part.figures.items()
        }
        return cls(*arrays)._replace(figures=figures)

    @property
    def starts(self) -> np.ndarray:
        """Where nothing so far matters to the next action."""
        return self.terminated | self.truncated | self.idle


class Environments(abc.ABC):
    backend: str
    count: int
    seats = 1  # the consecutive rows of one environment's agents, which can only restart together
    idles = False  # whether steps can be idle
    can_restart = True
    masks: np.ndarray | None = None  # [count, logits]: the actions that are legal now, if any gave a mask

    @abc.abstractmethod
    def reset(self) -> np.ndarray:
        """Starts the first episodes. Call it once."""

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> Step: ...

    def restart(self, which: np.ndarray) -> np.ndarray:
        """Abandons the marked environments' episodes, and returns the first observations of new ones."""
        raise NotImplementedError

    def reach(self, request: Request) -> list[Any]:
        """The environments' answers. Those that run in C++ have none."""
        raise NotImplementedError

    @abc.abstractmethod
    def close(self) -> None: ...


def require_finite(name: str, rows: np.ndarray) -> None:
    """Stops a NaN, or what would overflow to one, before the normalisers, which would never recover."""
    quick = rows.dtype.kind != "f" or np.vdot(rows, rows) <= _LARGEST  # one call settles nearly every step
    if not quick and not np.abs(rows).max() <= _LARGEST:
        place = tuple(np.argwhere(~(np.abs(rows) <= _LARGEST))[0])
        raise EnvironmentFault(int(place[0]), f"Its {name} holds {rows[place]}, which is no finite float32.")


def require_in_space(space: Observations, rows: np.ndarray, idle: np.ndarray | bool) -> None:
    """`idle` is [..., environments]. Such a step follows a last observation, which may be anything."""
    if any(part.classes for part in space.parts):
        [acted] = np.nonzero(~np.broadcast_to(np.ravel(idle), len(rows)))
        if stray := space.stray(rows[acted]):
            count = np.shape(idle)[-1] if np.ndim(idle) else len(rows)
            raise EnvironmentFault(int(acted[stray[0]] % count), stray[1])


def checked_step(step: Step) -> Step:
    require_finite("observation", step.observations)
    require_finite("reward", step.rewards)
    if step.final_observations is not step.observations:
        require_finite("last observation", step.final_observations)
    return step


def environment_seeds(seed: np.random.SeedSequence, count: int) -> list[int]:
    """Unrelated seeds below 2³¹. The libraries' own `seed + i` makes neighbouring seeds share streams."""
    return [int(word) >> 1 for word in seed.generate_state(count)]
