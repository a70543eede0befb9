"""Finds and reads the statistics of stable-baselines' VecNormalize.

Their file is a pickle, which is never loaded. `pickletools` lists the constants in it, and runs nothing.
"""

import contextlib
import itertools
import pickletools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acktr.errors import InputError

_CLASSES = (b"VecNormalize", b"RunningMeanStd")  # what `save` and the older `save_running_average` write
_FLAGS = {"NEWTRUE": True, "NEWFALSE": False}


class NormalizerStatistics(NamedTuple):
    rows: float
    mean: np.ndarray
    variance: np.ndarray  # with VecNormalize's epsilon
    limit: float  # in standard deviations


def near(model: Path, size: int) -> list[Path]:
    """The files that could have normalised a model's observations: beside it, or where RL Zoo puts them."""
    patterns = ("*.pkl", "*.pickle", "*/vec*normalize.pkl", "*/obs_rms.pkl")
    found = []
    for path in sorted({path for pattern in patterns for path in model.parent.glob(pattern)}):
        with contextlib.suppress(InputError):
            if path.name != "ret_rms.pkl" and read_statistics(path, size):
                found.append(path)
    return found


def read_statistics(path: Path, size: int) -> NormalizerStatistics | None:
    """Those of observations with `size` elements, or None if VecNormalize left observations alone."""
    try:
        with path.open("rb") as file:
            start = file.read(200)
            if not any(name in start for name in _CLASSES):
                raise ValueError
            file.seek(0)
            # The numbers of PUT and GET are only places in the pickle's memo.
            codes = (code for code in pickletools.genops(file) if not code[0].name.endswith(("PUT", "GET")))
            constants = [_FLAGS.get(code.name, value) for code, value, _ in codes]
        # The observations' moments come before the returns', so they are the first of these names.
        mean, variance = (np.frombuffer(_after(constants, name, bytes), "<f8") for name in ("mean", "var"))
        rows = _after(constants, "count", float)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a whole file of VecNormalize.save.") from None
    if not _option(constants, "norm_obs", True):
        return None
    if mean.size != size:
        raise InputError(f"{path} is for observations of {mean.size} numbers, and the model takes {size}.")
    epsilon, limit = _option(constants, "epsilon", 1e-8), _option(constants, "clip_obs", 10)
    return NormalizerStatistics(rows, mean, variance + epsilon, limit)


def _after(constants: list[Any], name: str, kind: Any) -> Any:
    """The first constant of that kind after an attribute's name. NumPy puts a b"b" before an array's data."""
    rest = itertools.islice(constants, constants.index(name), None)
    return next((value for value in rest if isinstance(value, kind) and value != b"b"), None)


def _option(constants: list[Any], name: str, default: float) -> float:
    return _after(constants, name, int | float) if name in constants else default
