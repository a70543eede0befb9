"""Observation spaces, as a flat list of parts.

The environment gives one observation, perhaps nested. `pack` makes it a single array, which is all that the
back ends and the runner handle, and `split` gives the networks one array for each part.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from acktr.errors import InputError

SMALLEST_IMAGE = 16  # pixels a side
_DIMMEST = 16  # fractions in an image of whole numbers that is this many times too dark are in other units
_WIDEST_IMAGE = 2**24  # a wider range stands for no bounds


@dataclass(frozen=True)
class Part:
    """A space that holds no other: numbers, an image, or categories."""

    path: tuple[str | int, ...]  # the keys that lead to it
    shape: tuple[int, ...]
    dtype: str
    white: float = 0  # an image's range, from its darkest value to its brightest
    classes: tuple[int, ...] = ()  # for each element of a Discrete or MultiDiscrete space
    starts: tuple[int, ...] = ()
    black: float = 0  # an image's darkest value

    @property
    def name(self) -> str:
        return "/".join(map(str, ("observation", *self.path)))

    @property
    def size(self) -> int:
        """The number of inputs that it gives a network."""
        return sum(self.classes) or math.prod(self.shape)

    @property
    def picture(self) -> tuple[int, int, int, int]:
        """An image's shape as (channels before, height, width, channels after). Frames count as channels."""
        shape = self.shape
        rows = max(range(len(shape) - 1), key=lambda axis: shape[axis] * shape[axis + 1])
        return math.prod(shape[:rows]), shape[rows], shape[rows + 1], math.prod(shape[rows + 2 :])

    @functools.cached_property
    def categories(self) -> tuple[np.ndarray, np.ndarray]:
        """For each one-hot input: the element that it looks at, and the value that turns it on."""
        values = [np.arange(start, start + n) for start, n in zip(self.starts, self.classes, strict=True)]
        return np.repeat(np.arange(len(self.classes)), self.classes), np.concatenate(values)

    def require_visible(self, image: np.ndarray) -> None:
        """Refuses pixels that break the space so far that the picture would be lost."""
        low, high, brightest = image.min(), image.max(), self.black + self.white
        is_whole = not self.dtype.startswith("float")
        slack = 0 if self.dtype == "uint8" else self.white  # bytes wrap around
        beyond = low < self.black - slack or high >= (brightest + slack if slack else 256)
        if beyond or (is_whole and high < self.white / _DIMMEST and np.any(image % 1)):
            raise InputError(
                f"{self.name} is declared as {self.dtype} from {self.black:g} to {brightest:g}, but holds "
                f"{image.dtype} from {low:g} to {high:g}. Return what the space says, or correct the space."
            )

    def __str__(self) -> str:
        kind = f"{sum(self.classes)} categories" if self.classes else "images" if self.white else "numbers"
        pixels = f" from {self.black:g} to {self.black + self.white:g}" if self.white else ""
        return f"{self.name}: {kind} of shape {self.shape}{pixels}"


@dataclass(frozen=True)
class Observations:
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, space: Space[Any]) -> Self:
        parts = tuple(part for part in _parts(space, ()) if part.size)
        if not parts:
            raise InputError(f"The observation space {space} holds nothing to observe.")
        return cls(parts)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(tuple(Part(**as_tuples(part)) for part in fields["parts"]))

    @property
    def has_image(self) -> bool:
        return any(part.white for part in self.parts)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Of a packed observation: a lone part's own, or else a row with all the parts' elements."""
        return self.parts[0].shape if len(self.parts) == 1 else (sum(math.prod(p.shape) for p in self.parts),)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if all(part.dtype == "uint8" and part.white for part in self.parts):
            return np.dtype(np.uint8)
        numbers = (part.dtype for part in self.parts if not (part.white or part.classes))
        is_narrow = self.has_image and all(np.can_cast(dtype, np.float32) for dtype in numbers)
        return np.dtype(np.float32 if is_narrow else np.float64)

    def pack(self, observation: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """One observation, or a batch as Gymnasium's vector environments give it → [*batch, *shape]."""
        arrays = []
        for part in self.parts:
            arrays.append(array := self._take(observation, part))
            if array.shape != batch + part.shape:
                raise InputError(f"{part.name} should have shape {batch + part.shape}, not {array.shape}.")
        return arrays[0] if len(arrays) == 1 else np.concatenate([a.reshape(*batch, -1) for a in arrays], -1)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """() for one observation, and (B,) for a batch."""
        shape = self._take(observation, self.parts[0]).shape
        return shape[:1] if len(shape) > len(self.parts[0].shape) else ()

    def split(self, packed: np.ndarray) -> list[np.ndarray]:
        """[B, *shape] → [B, *part.shape] for each part."""
        if len(self.parts) == 1:
            return [packed]
        ends = list(itertools.accumulate(math.prod(part.shape) for part in self.parts))
        pieces = zip(self.parts, np.split(packed, ends[:-1], axis=1), strict=True)
        return [piece.reshape(len(packed), *part.shape) for part, piece in pieces]

    def stray(self, packed: np.ndarray) -> tuple[int, str] | None:
        """The first row with a category that its space lacks, and what is wrong. No network would see it."""
        for part, batch in zip(self.parts, self.split(packed), strict=True):
            if part.classes:
                index = batch.reshape(len(batch), len(part.classes)) - part.starts
                for row, element in np.argwhere((index < 0) | (index >= part.classes) | (index % 1 != 0))[:1]:
                    start, value = part.starts[element], batch[row].ravel()[element]
                    return int(row), (
                        f"{part.name} holds {value:g}, but its space has only the whole numbers "
                        f"from {start} to {start + part.classes[element] - 1}."
                    )
        return None

    def as_trained(self, trained: Self) -> Self | None:
        """These observations in the order, and of the kinds, that a trained agent takes. None if they differ.

        Types may differ, as between the back ends. An image may be taken as plain numbers.
        """
        own = {part.path: part for part in self.parts}
        parts = [dataclasses.replace(p, dtype=own[p.path].dtype) for p in trained.parts if p.path in own]
        same = all(
            part in (own[part.path], dataclasses.replace(own[part.path], white=0, black=0)) for part in parts
        )
        return type(self)(tuple(parts)) if same and len(own) == len(parts) == len(trained.parts) else None

    def _take(self, observation: Any, part: Part) -> np.ndarray:
        try:
            given = functools.reduce(operator.getitem, part.path, observation)
            if part.white and not part.dtype == getattr(given, "dtype", None) == "uint8":
                part.require_visible(np.asarray(given))
            return np.asarray(given, self.dtype)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{part.name} is missing, or is not an array of numbers ({error}).") from None

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))


def row_of(batch: Any, index: int) -> Any:
    """Of an array of observations, or of a dict of arrays."""
    if isinstance(batch, dict):
        return {key: row_of(inner, index) for key, inner in batch.items()}
    return batch[index]


def as_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON's lists as the tuples that they were."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def categories_of(space: Any) -> dict[str, Any]:
    """Of a Discrete or MultiDiscrete space."""
    classes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {"classes": tuple(np.ravel(classes).tolist()), "starts": tuple(np.ravel(space.start).tolist())}


def _parts(space: Any, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(inner, (*path, key))
        return
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete):
        place = f" (at {'/'.join(map(str, path))})" if path else ""
        raise InputError(
            f"{type(space).__name__} observations{place} are not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, nested in Dict or Tuple as you like."
        )
    common = path, tuple(map(int, space.shape or ())), str(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield Part(*common, **categories_of(space))
    elif isinstance(space, spaces.Box) and _is_image(space, Part(*common)):
        black = 0 if space.dtype == np.uint8 else float(space.low.min())
        yield Part(*common, white=float(space.high.max()) - black, black=black)
    else:
        yield Part(*common)


def _is_image(box: spaces.Box, part: Part) -> bool:
    """Two long axes, and one range for all pixels. A table could look so, unless the range is a usual one."""
    if len(part.shape) < 2 or min(part.picture[1:3]) < SMALLEST_IMAGE or not np.any(box.high > box.low):
        return False
    if box.dtype == np.uint8 or (np.all(box.low == 0) and np.isin(box.high, (1, 255)).all()):
        return True
    low, high = float(box.low.min()), float(box.high.max())
    is_uniform = np.all(box.low == low) and np.all(box.high == high)
    return len(part.shape) > 2 and bool(is_uniform) and high - low < _WIDEST_IMAGE
