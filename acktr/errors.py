"""The errors and warnings that acktr raises on purpose."""

import difflib
import operator
import traceback
from collections.abc import Iterable

__all__ = ["CurvatureWarning", "InputError", "RunWarning", "TrainingError"]


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """Training cannot go on. The message names the cause."""


class CurvatureWarning(UserWarning):
    """A variable gets a cruder curvature block than the user may expect."""


class RunWarning(UserWarning):
    """The work goes on, but not quite as it was asked for."""


EXPECTED = (InputError, TrainingError, OSError)  # their messages need no traceback


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def describe(error: BaseException) -> str:
    """Someone else's exception on one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {one_line(error)}{place}"


def missing_extra(needed_by: str, extra: str) -> InputError:
    return InputError(
        f'{needed_by} needs the {extra} extra. In the acktr checkout, run: pip install ".[{extra}]"'
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def require_range(
    name: str,
    value: float | None,
    least: float | None = None,
    most: float | None = None,
    *,
    above: float | None = None,
    below: float | None = None,
) -> None:
    """Refuses a value outside the given limits, and NaN. None passes."""
    limits = [
        ("at least", least, operator.ge),
        ("above", above, operator.gt),
        ("at most", most, operator.le),
        ("below", below, operator.lt),
    ]
    stated = [(words, limit, holds) for words, limit, holds in limits if limit is not None]
    if value is not None and not all(holds(value, limit) for _, limit, holds in stated):
        rule = " and ".join(f"{words} {limit:,}" for words, limit, _ in stated)
        raise InputError(f"{name} must be {rule}, not {value}.")
