"""Reads our logs, baselines' and Stable-Baselines' as curves, and groups runs that differ only in seed."""

import collections
import csv
import io
import json
import math
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from acktr.config import ADJUSTABLE
from acktr.errors import InputError

MAX_FILE_MIB = 64
_BOOKKEEPING = {"env", "seed", *ADJUSTABLE} - {"steps"}  # the budget shapes the schedules
_SEED_SUFFIX = re.compile(r"((^|[-_. ]|(?<![a-z]))seed[-_=]?|^|(?<!\de)[-_])\d+$", re.IGNORECASE)  # not 3e-4
_SPELLINGS = {
    "steps": ["total_timesteps", "misc/total_timesteps", "time/total_timesteps"],
    "time": ["time", "time_elapsed", "misc/time_elapsed", "time/time_elapsed"],
    "return": ["eprewmean", "ep_reward_mean", "EpRewMean", "rollout/ep_rew_mean"],
    "eval_return": ["eval_return", "eval/mean_reward"],
    "kl": ["kl", "KL", "approxkl", "loss/approxkl", "train/approx_kl"],
    "entropy": ["policy_entropy", "loss/policy_entropy", "train/entropy_loss"],
    "explained": ["explained_variance", "misc/explained_variance", "EVBefore", "train/explained_variance"],
    **{name: [name] for name in ("max_kl", "scale", "fps", "r", "l", "t")},
}
_QUANTITIES = {spelling.lower(): name for name, spellings in _SPELLINGS.items() for spelling in spellings}


class Curve(NamedTuple):
    x: np.ndarray  # strictly rising
    y: np.ndarray
    axis: str  # "steps", "time", or "updates" for a log that records neither


class Run(NamedTuple):
    path: Path
    env: str
    settings: dict[str, Any] | None  # None for another trainer's run
    curves: dict[str, Curve]  # none is empty
    has_episodes: bool  # if not, "return" is the mean that its trainer logged


class Group(NamedTuple):
    env: str
    label: str
    runs: list[Run]


class _Table(NamedTuple):
    path: Path
    t_start: float
    env: str | None
    columns: dict[str, np.ndarray]  # by quantity, and "line" for each row's place in the file

    def counter(self, name: str) -> np.ndarray:
        values = self.columns[name]
        if (falls := values < np.fmax.accumulate(values)).any():
            line = self.columns["line"][falls][0]
            raise InputError(f"{self.path} goes back in {name} on line {line:.0f}: keep one run, in order.")
        return values


def read_groups(paths: Sequence[Path], x: Literal["steps", "time"], window: int) -> list[Group]:
    runs = [_read_run(path, sorted(files), x, window) for path, files in _find_logs(paths).items()]
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.env, _label(run, [r for r in runs if r.env == run.env])), []).append(run)
    return [Group(env, label, groups[env, label]) for env, label in sorted(groups)]


def _label(run: Run, rivals: Sequence[Run]) -> str:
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


def _read_run(path: Path, files: Sequence[Path], x: str, window: int) -> Run:
    config = _read_config(path / "config.toml")
    if config and (path / "progress.csv").exists():  # it alone knows the steps of our episodes
        files = sorted({*files, path / "progress.csv"})
    tables = [_read_table(file) for file in files]
    monitors = [table for table in tables if "r" in table.columns]
    progress = next((table for table in tables if table.columns and "r" not in table.columns), None)
    envs = sorted({monitor.env for monitor in monitors if monitor.env})
    if len(envs) > 1:
        raise InputError(f"{path} mixes logs of {' and '.join(envs)}: give each run its own folder.")
    curves = _progress_curves(progress, x) if progress else {}
    if has_episodes := any(len(monitor.columns["r"]) for monitor in monitors):
        curves["return"] = _episode_curve(monitors, progress, x, window)
    env = str(config.get("env") or next(iter(envs), "Unnamed environment"))
    settings = {key: value for key, value in config.items() if key not in _BOOKKEEPING} if config else None
    return Run(
        path, env, settings, {name: curve for name, curve in curves.items() if len(curve.x)}, has_episodes
    )


def _progress_curves(progress: _Table, axis: str) -> dict[str, Curve]:
    columns = progress.columns
    if axis in columns:
        x = progress.counter(axis)
    elif "steps" in columns and "fps" in columns:  # baselines' fps is the whole run's mean, rounded
        fps = np.where(columns["fps"] > 0, columns["fps"], np.nan)
        x = np.fmax.accumulate(progress.counter("steps") / fps)
    else:
        x, axis = np.arange(1.0, len(columns["line"]) + 1), "updates"
    drawn = columns.keys() - {"line", "steps", "time", "fps"}
    return {name: _curve(x, columns[name], axis) for name in drawn}


def _episode_curve(monitors: Sequence[_Table], progress: _Table | None, axis: str, window: int) -> Curve:
    start = min(monitor.t_start for monitor in monitors)
    ends = [(m.t_start - start + m.counter("t"), m.columns["r"], m.columns["l"]) for m in monitors]
    episodes = np.concatenate(ends, axis=1)
    times, returns, lengths = episodes[:, np.argsort(episodes[0], kind="stable")]
    x = times if axis == "time" else np.cumsum(lengths)
    if axis == "steps" and progress and {"steps", "time", "scale"} <= progress.columns.keys():
        # Our two logs share a clock. Summed lengths would miss running episodes, and those lost at a resume.
        clock = _curve(progress.counter("time"), progress.counter("steps"), "time")
        if len(clock.x):
            since_last_row = np.maximum(times - clock.x[-1], 0) * clock.y[-1] / clock.x[-1]
            x = np.round(np.interp(times, np.r_[0, clock.x], np.r_[0, clock.y]) + since_last_row)
    x, returns = x[np.isfinite(returns)], returns[np.isfinite(returns)]
    totals, count = np.r_[0, np.cumsum(returns)], np.arange(1, len(returns) + 1)
    first = np.maximum(count - min(window, len(returns)), 0)
    return _curve(x, (totals[count] - totals[first]) / (count - first), axis)


def _curve(x: np.ndarray, y: np.ndarray, axis: str) -> Curve:
    """Keeps the finite points, and the last of those that share an x."""
    known = np.isfinite(x) & np.isfinite(y)
    last = np.diff(x[known], append=np.inf) > 0
    return Curve(x[known][last], y[known][last], axis)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_MIB * 2**20:
            raise InputError(f"{path} is over the limit of {MAX_FILE_MIB} MiB: plot a shorter copy.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): fix it or move it away.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: give a log saved as UTF-8.") from None


def _read_config(path: Path) -> dict[str, Any]:
    """Our settings, or nothing for another trainer's run."""
    try:
        config = tomllib.loads(_read_text(path)) if path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML ({error}): fix it or move it away.") from None
    return config if "max_kl" in config else {}


def _read_table(path: Path) -> _Table:
    text = _read_text(path)
    reader = csv.reader(io.StringIO(text))
    try:
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise InputError(f"{path} is not CSV ({error}): give a progress.csv or monitor.csv.") from None
    comments = []
    while rows and rows[0][1][0].lstrip().startswith("#"):
        comments.append(",".join(rows.pop(0)[1]).strip(", \t"))  # a spreadsheet pads it with empty cells
    if not rows:  # the run has only just started
        return _Table(path, 0, None, {})
    spellings = [cell.strip(' \t"').lower().replace(" ", "_") for cell in rows[0][1]]
    names = {index: _QUANTITIES[cell] for index, cell in enumerate(spellings) if cell in _QUANTITIES}
    is_monitor = {"r", "l", "t"} <= {*names.values()}
    names = {index: name for index, name in names.items() if (name in ("r", "l", "t")) == is_monitor}
    if not is_monitor and not {"steps", "return", "kl"} & {*names.values()}:
        raise InputError(
            f"{path} has no known columns on line {rows[0][0]}: "
            "it needs a comma-separated header with r,l,t or total_timesteps, and decimal points."
        )
    values: list[list[float]] = []
    for line, cells in rows[1:]:
        unfinished = line == rows[-1][0] and not text.endswith("\n")  # perhaps cut short as it was written
        try:
            row = [line, *_numbers(cells, len(spellings), list(names), required=is_monitor)]
        except ValueError as error:
            if unfinished:
                break
            raise InputError(f"{path} has a bad line {line} ({error}): fix or delete it.") from None
        ends_in_counter = names.get(len(spellings) - 1) in ("steps", "time", "t")
        if not (unfinished and ends_in_counter and values and row[-1] < values[-1][-1]):
            values.append(row)
    lines, *numbers = np.reshape(values, (-1, len(names) + 1)).T
    columns = {"line": lines}
    for (index, name), column in zip(names.items(), numbers, strict=True):
        signed = -column if spellings[index] == "train/entropy_loss" else column
        columns[name] = np.where(np.isnan(signed), columns.get(name, np.nan), signed)  # fill from a synonym
    try:
        header = json.loads(next((c[1:] for c in comments if "{" in c), "{}"))
        env = str(header.get("env_id"))
        return _Table(path, float(header.get("t_start", 0)), None if env == "None" else env, columns)
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{path} has a damaged # line: restore its JSON with t_start and env_id.") from None


def _numbers(cells: Sequence[str], width: int, wanted: Sequence[int], required: bool) -> list[float]:
    if len(cells) < width or "".join(cells[width:]).strip():
        raise ValueError(f"{len(cells)} cells under {width} headings")
    if cells[0].strip().lower().startswith("total"):
        raise ValueError("a row of totals")
    return [float(cells[index]) if required or cells[index].strip() else math.nan for index in wanted]
