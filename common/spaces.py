"""Translates between an environment's spaces and the networks' arrays. Both classes store as plain JSON."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from acktr.errors import InputError

_SMALLEST_IMAGE = 36  # what the three convolutions need


class _Stored:
    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            **{key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
        )


@dataclass(frozen=True)
class Observations(_Stored):
    shape: tuple[int, ...]
    is_image: bool = False  # bytes, with the channels first or last
    classes: int = 0  # of a Discrete space, which is encoded one-hot
    start: int = 0

    @classmethod
    def of(cls, space: Space[Any]) -> Self:
        if isinstance(space, spaces.Discrete):
            return cls((), classes=int(space.n), start=int(space.start))
        if not isinstance(space, spaces.Box):
            raise InputError(
                f"{type(space).__name__} observations are not supported. Use Box or Discrete, "
                "for example through gymnasium.wrappers.FlattenObservation."
            )
        image_like = space.dtype == np.uint8 and len(space.shape) == 3
        return cls(space.shape, image_like and sorted(space.shape)[1] >= _SMALLEST_IMAGE)

    @property
    def size(self) -> int:
        return self.classes or math.prod(self.shape)

    @property
    def channels_first(self) -> bool:
        return self.shape[0] < self.shape[-1]

    def __str__(self) -> str:
        return (
            f"{self.classes} discrete observations" if self.classes else f"observations of shape {self.shape}"
        )

    def encode(self, batch: np.ndarray, as_image: bool) -> np.ndarray:
        """[B, *shape] → bytes of the same shape, or vectors [B, size]."""
        if as_image:
            return batch.astype(np.uint8, copy=False)
        if self.classes:
            return (batch[:, None] - self.start == np.arange(self.classes)).astype(np.float32)
        return batch.reshape(len(batch), -1).astype(np.float32, copy=False)


@dataclass(frozen=True)
class Actions(_Stored):
    """A Discrete space, or a Box whose bounded components the policy sees as [−1, 1]."""

    shape: tuple[int, ...]
    dtype: str
    classes: int = 0
    start: int = 0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, space: Space[Any]) -> Self:
        if isinstance(space, spaces.Discrete):
            return cls((), str(space.dtype), int(space.n), int(space.start))
        if not (isinstance(space, spaces.Box) and np.issubdtype(str(space.dtype), np.floating)):
            raise InputError(f"The action space {space} is not supported. Use Discrete, or a Box of floats.")
        low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
        return cls(space.shape, str(space.dtype), low=low, high=high)

    @property
    def size(self) -> int:
        """The number of logits, or of means."""
        return self.classes or math.prod(self.shape)

    def __str__(self) -> str:
        if self.classes:
            return f"{self.classes} discrete actions from {self.start}"
        return f"{self.dtype} actions of shape {self.shape} in [{min(self.low):g}, {max(self.high):g}]"

    def checked_mask(self, mask: Any, count: int) -> np.ndarray:
        """Which actions are legal, for each of `count` observations or for all."""
        legal = np.asarray(mask, bool)
        if not self.classes or legal.shape not in ((self.classes,), (count, self.classes)):
            raise InputError(f"An action mask of shape {legal.shape} does not fit {self}.")
        if not legal.any(axis=-1).all():
            raise InputError("The action mask allows no action.")
        return legal

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """The policy's actions as [B, *shape], inside the space."""
        if self.classes:
            return (actions + self.start).astype(self.dtype)
        centre, radius, low, high = self._geometry
        inside = np.minimum(np.maximum(centre + radius * actions, low), high)
        return inside.astype(self.dtype).reshape(len(actions), *self.shape)

    @functools.cached_property
    def _geometry(self) -> tuple[np.ndarray, ...]:
        low, high = np.array(self.low), np.array(self.high)
        bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)  # the largest float often stands for infinity
        lower, upper = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return (upper + lower) / 2, (upper - lower) / 2, low, high
