"""Places the rows of a run's records on the x axes, in training steps and in seconds of training."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from acktr.errors import InputError
from acktr.plotting.records import Record

ATARI_FRAMES_PER_STEP = 4


class Episodes(NamedTuple):
    """In the order in which they ended."""

    times: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray


def of_progress(progress: Record) -> dict[str, np.ndarray]:
    """The "steps" and the "time" of each row, as far as the log tells them. Neither ever falls."""
    columns, axes = progress.columns, {}
    if "steps" in columns:
        axes["steps"] = _steps(progress)
    if "time" in columns:
        axes["time"] = _running(columns["time"], progress)
    elif "steps" in columns and "fps" in columns:  # fps is the whole run's mean, rounded
        fps = np.where(columns["fps"] > 0, columns["fps"], np.nan)
        axes["time"] = _running(columns["steps"] / fps, progress)
    if len(axes) == 2:  # Stable-Baselines3 logs no time with an evaluation
        untimed = np.isnan(axes["time"])
        axes["time"][untimed] = _convert(axes["steps"][untimed], axes["steps"], axes["time"])
    return {name: values for name, values in axes.items() if not np.isnan(values).all()}


def episodes_of(monitors: Sequence[Record], are_ours: bool) -> list[Episodes]:
    """Each monitor's episodes on the clock of the whole run, which stands still between its jobs."""
    first_start = min((m.t_start for m in monitors if m.t_start is not None), default=0)
    starts = [0 if monitor.t_start is None else monitor.t_start - first_start for monitor in monitors]
    placed: dict[int, Episodes] = {}
    idle, busy_until = 0.0, None
    for index in np.argsort(starts, kind="stable"):
        columns, start = monitors[index].columns, starts[index]
        times = start + (columns["t"] if are_ours else _running(columns["t"], monitors[index]))
        if len(times):
            idle += 0 if busy_until is None else max(start - busy_until, 0)
            busy_until = max(busy_until or 0, times.max())
        placed[index] = Episodes(times - idle, columns["r"], columns["l"])
    return [placed[index] for index in range(len(monitors))]


def merged(parts: Sequence[Episodes]) -> Episodes:
    joined = np.concatenate(parts, axis=1)
    return Episodes(*joined[:, np.argsort(joined[0], kind="stable")])


def steps_by_clock(times: np.ndarray, progress_axes: dict[str, np.ndarray]) -> np.ndarray:
    """Our two logs share a clock. Summed lengths would miss running episodes, and those lost at a resume."""
    return np.round(_convert(times, progress_axes["time"], progress_axes["steps"]))


def lengths_per_step(episodes: Episodes, monitor: Record, progress: Record | None) -> int:
    """A monitor inside a wrapper that repeats actions counts frames, and not the trainer's steps."""
    if not _may_be_sb3(monitor, progress):
        return 1
    usual = ATARI_FRAMES_PER_STEP if "NoFrameskip" in (monitor.env or "") else 1
    axes = of_progress(progress) if progress else {}
    if "steps" not in axes or not np.nanmax(axes["steps"]):
        return usual
    until = np.nanmax(axes["time"]) if "time" in axes else math.inf
    ratio = episodes.lengths[episodes.times <= until].sum() / np.nanmax(axes["steps"])
    if ratio < 0.75:  # too many episodes are unfinished, or in other files, to tell
        return usual
    # Unfinished episodes make the ratio a little low.
    return 1 if ratio < 1.5 else max(usual, math.ceil(ratio - 0.25))


def _may_be_sb3(monitor: Record, progress: Record | None) -> bool:
    """Only Stable-Baselines3 monitors Atari's frames, and only it may keep no progress.csv beside them."""
    if progress:
        return any(word.startswith("time/") for word in progress.spellings)
    # Ours and baselines' have a space after the #, and baselines' names start with a rank and an index.
    return not (monitor.comment.startswith("# ") or re.match(r"\d+\.\d+\.", monitor.path.name))


def _steps(progress: Record) -> np.ndarray:
    """Each call of Stable-Baselines' `learn` counts from zero again. Any other fall is refused."""
    steps = progress.columns["steps"]
    known = np.flatnonzero(~np.isnan(steps))
    for row in known[1:][np.diff(steps[known]) < 0]:
        if not 0 < steps[row] <= 1.5 * steps[known[0]] or "scale" in progress.columns:
            line = progress.columns["line"][row]
            raise InputError(
                f"{progress.path} goes back in steps on line {line:.0f}: keep one run, in order."
            )
    return _running(steps, progress, restart_below=1)


def _running(counter: np.ndarray, record: Record, restart_below: float = 0.5) -> np.ndarray:
    """A counter that goes on where a restarted job began it anew. A slight fall is a clock being set."""
    known = ~np.isnan(counter)
    values = counter[known]
    falls = np.diff(values) < 0
    if falls.sum() > math.sqrt(len(values)) and record.is_monitor:  # too many to be restarts
        line = record.columns["line"][known][1:][falls][0]
        raise InputError(f"{record.path} goes back in t on line {line:.0f} and after: sort its rows by t.")
    restarts = falls & (values[1:] < restart_below * values[:-1])
    running = counter.copy()
    running[known] = np.maximum.accumulate(
        values + np.r_[0, np.cumsum(restarts * values[:-1])][: len(values)]
    )
    return running


def _convert(values: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """From one axis to the other. Both start at zero, and go on past the last row at their mean rate."""
    known = (source > 0) & np.isfinite(target)
    if not known.any():
        return np.full(len(values), np.nan)
    source, target = np.r_[0, source[known]], np.r_[0, target[known]]
    return np.interp(values, source, target) + np.maximum(values - source[-1], 0) * target[-1] / source[-1]
