"""Reads our logs, baselines' and Stable-Baselines' as curves, and groups runs that differ only in seed."""

import collections
import itertools
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from acktr.config.files import upgraded
from acktr.config.settings import ADJUSTABLE
from acktr.config.values import checked_settings
from acktr.errors import InputError
from acktr.plotting import axes, records
from acktr.plotting.records import Record
from acktr.runs.folder import RunFolder
from acktr.runs.metrics import EVALUATED, column_of

MAX_FILE_MIB = 64  # for a file that is not of one of our runs, and so may be anything
# A preset only names settings that are compared themselves. The budget counts, as it shapes the schedules.
_BOOKKEEPING = {"acktr_format", "preset", "env", "seed", *ADJUSTABLE} - {"steps"}
_SEED_SUFFIX = re.compile(r"((^|[-_. ]|(?<![a-z]))seed[-_=]?|^|(?<!\de)[-_])\d+$", re.IGNORECASE)  # not 3e-4


class Curve(NamedTuple):
    x: np.ndarray  # strictly rising
    y: np.ndarray
    axis: (
        str  # "steps" or "time": the other if the log lacks the one asked for, and "updates" if it lacks both
    )


class LoggedRun(NamedTuple):
    path: Path
    env: str
    settings: dict[str, Any] | None  # None for another trainer's run
    curves: dict[str, Curve]  # none is empty
    has_episodes: bool  # if not, "return" is the mean that its trainer logged
    frames_per_step: int  # what its episodes' lengths were divided by
    resumes: Mapping[str, np.ndarray] = {}  # where it was resumed, on each axis


class Group(NamedTuple):
    env: str
    label: str
    runs: list[LoggedRun]


def read_groups(paths: Sequence[Path], x: Literal["steps", "time"], window: int) -> list[Group]:
    runs = [_read_run(path, sorted(files), x, window) for path, files in _find_logs(paths).items()]
    groups: dict[tuple[str, str], list[LoggedRun]] = {}
    for run in runs:
        groups.setdefault((run.env, _label(run, [r for r in runs if r.env == run.env])), []).append(run)
    if len(runs) == 1 and runs[0].settings is not None:  # there is nothing to tell it from
        return [Group(runs[0].env, runs[0].path.name, runs)]
    return [Group(env, label, groups[env, label]) for env, label in sorted(groups)]


def _label(run: LoggedRun, rivals: Sequence[LoggedRun]) -> str:
    """What sets a run apart from others on its environment, so that equal labels mean seeds."""
    if run.settings is None:
        stem = _without_seed(run.path)
        stems = [_without_seed(rival.path) for rival in rivals if rival.settings is None]
        namesakes = [other.parent for other in stems if other.name == stem.name]
        label = stem.relative_to(os.path.commonpath(namesakes)).as_posix()
        return f"{stem.parent.name}/acktr" if label == "acktr" else label  # baselines' ACKTR is not ours
    ours = [rival.settings for rival in rivals if rival.settings is not None]
    differing = [f"{k}={v}" for k, v in sorted(run.settings.items()) if any(s.get(k) != v for s in ours)]
    return ", ".join(differing if differing and len(ours) == len(rivals) else ["acktr", *differing])


def _without_seed(path: Path) -> Path:
    return path.parent / _SEED_SUFFIX.sub("", path.name)  # `ppo/seed1` becomes `ppo`


def _find_logs(paths: Sequence[Path]) -> dict[Path, set[Path]]:
    """The files of each run, by its folder. A file that has been given a name of its own is a whole run."""
    runs = collections.defaultdict(set)
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist: give a run folder or a CSV log.")
        files = [*path.rglob("progress.csv"), *path.rglob("*monitor.csv")] if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds no progress.csv or monitor.csv: give a run folder or its parent.")
        for file in files:
            folder = file.parent.resolve()
            standard = file.name == "progress.csv" or file.name.endswith("monitor.csv")
            runs[folder if standard else folder / file.stem].add(folder / file.name)
    return runs


def _read_run(path: Path, files: Sequence[Path], x: str, window: int) -> LoggedRun:
    config = _read_config(path / "config.toml")
    if (path / "progress.csv").exists():  # it alone knows the trainer's steps
        files = sorted({*files, path / "progress.csv"})
    for file in files:
        if not config and file.exists() and file.stat().st_size > MAX_FILE_MIB * 2**20:
            raise InputError(f"{file} is over the limit of {MAX_FILE_MIB} MiB: plot a shorter copy.")
    own = [prefix + column_of(key) for key in _info_keys(config) for prefix in ("", EVALUATED)]
    logs = [records.read_record(file, own) for file in files]
    monitors = [log for log in logs if log.is_monitor]
    progress = next((log for log in logs if log.columns and not log.is_monitor), None)
    envs = sorted({monitor.env for monitor in monitors if monitor.env and not _is_evaluation(monitor)})
    if len(envs) > 1:
        raise InputError(f"{path} mixes logs of {' and '.join(envs)}: give each run its own folder.")
    curves, frames = _progress_curves(progress, x) if progress else {}, 1
    monitors = [monitor for monitor in monitors if len(monitor.columns["r"])]
    if monitors:
        episode_curves, frames = _episode_curves(monitors, progress, bool(config), x, window)
        curves = {**episode_curves, **curves, "return": episode_curves["return"]}
    envs += [log.env for log in logs if log.env]
    env = str(config.get("env") or next(iter(envs), "Unnamed environment"))
    settings = {key: value for key, value in config.items() if key not in _BOOKKEEPING} if config else None
    drawn = {name: curve for name, curve in curves.items() if len(curve.x)}
    return LoggedRun(path, env, settings, drawn, bool(monitors), frames, _resumes(path, progress))


def _info_keys(config: Mapping[str, Any]) -> list[str]:
    return list(checked_settings({"info_keys": config.get("info_keys", [])})["info_keys"])


def _resumes(path: Path, progress: Record | None) -> dict[str, np.ndarray]:
    steps, known = np.array(RunFolder(path).resumes(), float), axes.of_progress(progress) if progress else {}
    if known.keys() != {"steps", "time"}:
        return {}
    return {"steps": steps, "time": np.interp(steps, known["steps"], known["time"])}


def _progress_curves(progress: Record, axis: str) -> dict[str, Curve]:
    known = axes.of_progress(progress) | {"updates": np.arange(1.0, len(progress.columns["line"]) + 1)}
    axis = axis if axis in known else next(iter(known))
    drawn = progress.columns.keys() - {"line", "steps", "time", "fps"}
    return {name: _curve(known[axis], progress.columns[name], axis) for name in drawn}


def _is_evaluation(monitor: Record) -> bool:
    return monitor.path.name.lower().startswith("eval")


def _episode_curves(
    monitors: Sequence[Record], progress: Record | None, has_config: bool, axis: str, window: int
) -> tuple[dict[str, Curve], int]:
    """The mean return, and any evaluations that had a monitor of their own. Also `Run.frames_per_step`."""
    are_ours = has_config or (progress is not None and "scale" in progress.columns)
    training = [not _is_evaluation(monitor) or all(map(_is_evaluation, monitors)) for monitor in monitors]
    parts = axes.episodes_of(monitors, are_ours)
    episodes = axes.merged(list(itertools.compress(parts, training)))
    clock, frames = axes.of_progress(progress) if progress and are_ours else {}, 1
    if axis == "time":
        x = episodes.times
    elif clock.keys() == {"steps", "time"}:
        x = axes.steps_by_clock(episodes.times, clock)
    else:
        if not are_ours:
            frames = axes.lengths_per_step(episodes, monitors[training.index(True)], progress)
        x = np.nancumsum(episodes.lengths) / frames
    scored = np.isfinite(episodes.returns)
    curves = {"return": _curve(x[scored], _moving_mean(episodes.returns[scored], window), axis)}
    if not all(training):
        tests = axes.merged([part for part, trains in zip(parts, training, strict=True) if not trains])
        # Training waits for an evaluation, so the episodes between two training episodes make one.
        before = np.searchsorted(episodes.times, tests.times)
        places, which = np.unique(before, return_inverse=True)
        means = np.bincount(which, tests.returns) / np.bincount(which)
        curves["eval_return"] = _curve(np.r_[0, x][places], means, axis)
    return curves, frames


def _moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    totals, count = np.r_[0, np.cumsum(values)], np.arange(1, len(values) + 1)
    first = np.maximum(count - min(window, len(values)), 0)
    return (totals[count] - totals[first]) / (count - first)


def _curve(x: np.ndarray, y: np.ndarray, axis: str) -> Curve:
    """Keeps the finite points, and the last of those that share an x."""
    known = np.isfinite(x) & np.isfinite(y)
    last = np.diff(x[known], append=np.inf) > 0
    return Curve(x[known][last], y[known][last], axis)


def _read_config(path: Path) -> dict[str, Any]:
    """Our settings, with those that came after the run's release. Nothing for another trainer's run."""
    try:
        written = tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): fix it or move it away.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML ({error}): fix it or move it away.") from None
    if "max_kl" not in written:
        return {}
    return {key: list(v) if isinstance(v, tuple) else v for key, v in upgraded(written, 1).items()}
