"""Many environments, as most for `gym`, draw from Python's and NumPy's global generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


def seed_global_generators(seed: int) -> None:
    """Call it only within `GlobalRandomness.in_force`, or in a process of our own."""
    random.seed(seed)
    np.random.seed(seed)


class GlobalRandomness:
    """The environments' own state of those generators. It and the user's program never disturb each other."""

    def __init__(self) -> None:
        self._state = _read()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        outside = _read()
        _write(*self._state)
        try:
            yield
        finally:
            self._state = _read()
            _write(*outside)


def _read() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def _write(python: Any, numpy: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
