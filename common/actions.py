"""Action spaces: from a policy's actions to the environment's, and action masks."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from acktr.common.observations import as_tuples, categories_of
from acktr.errors import InputError


@dataclass(frozen=True)
class Actions:
    """One choice for each element, or a Box whose bounded elements the policy sees as [−1, 1].

    It sees the others in `units` that training finds: see `widening`.
    """

    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, space: Space[Any]) -> Self:
        shape, dtype = tuple(map(int, space.shape or ())), str(space.dtype)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return cls(shape, dtype, **categories_of(space))
        if isinstance(space, spaces.MultiBinary) or (isinstance(space, spaces.Box) and dtype == "bool"):
            return cls(shape, dtype, (2,) * math.prod(shape), (0,) * math.prod(shape))
        if isinstance(space, spaces.Box):
            low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
            return cls(shape, dtype, low=low, high=high)
        raise InputError(
            f"{type(space).__name__} actions are not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary."
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**as_tuples(fields))

    @property
    def size(self) -> int:
        """The number of logits, or of means."""
        return sum(self.classes) or math.prod(self.shape)

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """Each element's logits, as [elements, most classes]. A shorter row repeats its last."""
        classes = np.array(self.classes)[:, None]
        return np.cumsum(classes, axis=0) - classes + np.minimum(np.arange(classes.max()), classes - 1)

    @functools.cached_property
    def geometry(self) -> tuple[np.ndarray, ...]:
        """A Box's centre and radius, and the bounds that an action is clipped to: each [1, elements]."""
        largest, bounded = self._largest, self.bounded
        low, high = (np.clip(np.array([bound], float), -largest, largest) for bound in (self.low, self.high))
        # Unbounded on either side, it starts at its point nearest to 0.
        centre, radius = np.where(bounded, (high + low) / 2, np.clip(0, low, high)), (high - low) / 2
        return centre, np.where(bounded, radius, 1), low, high

    @property
    def bounded(self) -> np.ndarray:
        """Which of a Box's elements have both bounds."""
        return (np.array(self.low) > -self._largest) & (np.array(self.high) < self._largest)

    @property
    def has_units(self) -> bool:
        return not (self.classes or self.bounded.all())

    @property
    def reach(self) -> tuple[np.ndarray, np.ndarray]:
        """The policy's least and greatest actions that are not clipped, in units of 1: each [1, elements]."""
        centre, _, low, high = self.geometry
        lowest, highest = np.where(self.bounded, -1, low - centre), np.where(self.bounded, 1, high - centre)
        return lowest.astype(np.float32), highest.astype(np.float32)

    @property
    def _largest(self) -> float:
        """A type's largest number often stands for infinity."""
        whole = np.issubdtype(self.dtype, np.integer)
        return 2.0**52 if whole else min(1e30, float(np.finfo(self.dtype).max))

    def best(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """The legal classes with the highest scores. Continuous actions are the scores themselves."""
        if not self.classes:
            return scores
        if masks is not None:  # a broken network's NaN must not outrank, nor its −∞ equal, an illegal action
            scores = np.where(masks, np.nan_to_num(scores), -np.inf)
        return np.argmax(scores[:, self.slots], axis=-1)

    def probabilities(self, logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """[B, logits]. Those of each element add up to 1."""
        scores = logits.astype(float) if masks is None else np.where(masks, logits, -np.inf).astype(float)
        elements = np.split(scores, np.cumsum(self.classes)[:-1], axis=1)
        weights = [np.exp(own - own.max(axis=1, keepdims=True)) for own in elements]
        return np.hstack([own / own.sum(axis=1, keepdims=True) for own in weights])

    def decode(self, actions: np.ndarray, units: np.ndarray | float = 1) -> np.ndarray:
        """The policy's actions [B, elements] → [B, *shape], inside the space."""
        if self.classes:
            inside = actions + self.starts
        else:
            centre, radius, low, high = self.geometry
            inside = np.fmin(np.fmax(centre + radius * units * actions.astype(float), low), high)
            inside = inside if self.dtype.startswith("float") else np.rint(inside)
        return inside.astype(self.dtype).reshape(len(actions), *self.shape)

    def checked_mask(self, mask: Any) -> np.ndarray:
        """One flag per logit, from the elements' masks: joined, or nested in any way."""
        if not self.classes:
            raise InputError(f"An action mask needs discrete actions, not {self}.")
        legal = _flatten(mask)
        if legal.size != self.size:
            raise InputError(f"The action mask should have {self.size} entries, not {legal.size}.")
        if not (allowed := legal[self.slots].any(axis=1)).all():
            element = f" for element {np.argmin(allowed)}" if self.shape else ""
            raise InputError(f"The action mask allows no action{element}.")
        return legal

    def checked_masks(self, masks: Any, count: int) -> np.ndarray:
        """[count, size], from one mask for all or one each."""
        rows = np.reshape(flat := _flatten(masks), (count if flat.size == count * self.size else 1, -1))
        return np.broadcast_to([self.checked_mask(row) for row in rows], (count, self.size))

    def __str__(self) -> str:
        if self.classes:
            ranges = [f"{s} to {s + n - 1}" for s, n in zip(self.starts, self.classes, strict=True)]
            return f"discrete actions of shape {self.shape} ({', '.join(dict.fromkeys(ranges))})"
        return f"{self.dtype} actions of shape {self.shape} in [{min(self.low):g}, {max(self.high):g}]"


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(inner) for inner in mask])
    return np.asarray(mask, bool).ravel()
