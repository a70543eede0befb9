"""The numbers that a run logs from its environments' `info`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from acktr.errors import suggestion

SUCCESS = "is_success"
# By key. In place of a number, a text completes the sentence "The key …" with why there is none.
Figures = dict[str, float | str]
_MOST_KEYS_NAMED = 10


class InfoReader:
    def __init__(self, keys: Sequence[str]) -> None:
        self._asked, self._keys = keys, (*keys, SUCCESS)

    def read(self, info: Mapping[str, Any], ended: bool) -> Figures:
        """Of one environment's step. A key is only missed when its episode has `ended`."""
        figures = {}
        for key in self._keys:  # this runs at every step, where a comprehension would take twice as long
            if key in info:
                figures[key] = _figure(info[key])
        for key in self._asked if ended else ():
            if key not in figures:
                figures[key] = f"has not appeared in info so far.{_hint(key, info)}"
        return figures

    def read_each(self, infos: Iterable[Mapping[str, Any]], ended: np.ndarray) -> dict[int, Figures]:
        """By the index of the environment, leaving out those with nothing."""
        each = (self.read(info, over) for info, over in zip(infos, ended, strict=False))
        return {index: figures for index, figures in enumerate(each) if figures}

    def read_batch(self, info: Mapping[str, Any], ended: np.ndarray) -> dict[int, Figures]:
        """Of a vector environment's step, whose `info` has an array for each key."""
        if not ((self._asked and ended.any()) or any(key in info for key in self._keys)):
            return {}
        keys = info if ended.any() else [key for key in self._keys if key in info]
        return self.read_each((info_of(index, info, keys) for index in range(len(ended))), ended)


def info_of(index: int, batch: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """One environment's part. Gymnasium marks those that gave a key under the same key after a `_`."""
    own = {}
    for key in keys:
        is_marks = str(key).startswith("_") and key[1:] in batch
        if not is_marks and (f"_{key}" not in batch or batch[f"_{key}"][index]):
            value = batch[key]
            has_rows = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
            own[key] = value[index] if has_rows and index < len(value) else value
    return own


def is_number(figure: float | str | None) -> bool:
    return isinstance(figure, float)


def mean_figures(each: Sequence[Mapping[str, float | str]]) -> dict[str, float]:
    """Each over those that have it. Many tasks say nothing of a failure, so that counts as one."""
    numbers: dict[str, list[float]] = {}
    for figures in each:
        for key, figure in figures.items():
            if isinstance(figure, float):
                numbers.setdefault(key, []).append(figure)
    return {key: sum(found) / len(each if key == SUCCESS else found) for key, found in numbers.items()}


def _figure(value: Any) -> float | str:
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1:
            return f"holds an array of shape {value.shape}, not one number."
        value = value.item()
    if not isinstance(value, int | float):
        return f"holds a {type(value).__name__}, not a number."
    return float(value) if math.isfinite(value) else f"holds {value}, not a finite number."


def _hint(key: str, info: Mapping[str, Any]) -> str:
    known = [str(other) for other in info]
    listed = f" An episode's last info has: {', '.join(known[:_MOST_KEYS_NAMED])}." if known else ""
    return suggestion(key, known) or listed
