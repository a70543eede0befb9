"""Reads the columns of one log, ours or another trainer's, under the names of the quantities in them."""

import array
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from acktr.errors import InputError
from acktr.runs.tables import Row, Table, is_empty, open_text, spelling

_EPISODE = ("r", "l", "t")  # a monitor file's return, length and time
# Those of acktr, baselines and Stable-Baselines 2 and 3. Where a row has several, the last one counts.
_SPELLINGS = {
    "steps": "steps total_timesteps misc/total_timesteps TimestepsSoFar total/steps time/total_timesteps",
    "time": "time time_elapsed misc/time_elapsed TimeElapsed total/duration time/time_elapsed",
    "fps": "fps time/fps",
    "return": "eprewmean rollout/return_history mean_episode_reward mean_100_episode_reward ep_reward_mean "
    "ep_rewmean rollout/ep_rew_mean",
    "eval_return": "eval_return eval/mean_reward",
    "success_rate": "success_rate rollout/success_rate",
    "eval_success_rate": "eval_success_rate eval/success_rate",
    "kl": "kl approxkl loss/approxkl meankl loss_kl train/approx_kl train/kl_divergence_loss",
    "entropy": "policy_entropy loss/policy_entropy loss_ent entropy train/entropy_loss",
    "explained": "explained_variance misc/explained_variance EVBefore ev_tdlam_before "
    "explained_variance_tdlam_before train/explained_variance",
    **{name: name for name in ("max_kl", "scale", *_EPISODE)},
}
_QUANTITIES = {spelling(word): name for name, words in _SPELLINGS.items() for word in words.split()}
OWN = "own:"
_MISSING = {"", "-", "na", "n/a", "none", "null"}
_SUMMARIES = ("total", "sum", "mean", "average")


class Record(NamedTuple):
    path: Path
    columns: dict[str, np.ndarray]  # by quantity, and "line" for each row's place in the file
    spellings: Collection[str] = ()
    comment: str = ""  # a monitor's line of JSON
    t_start: float | None = None
    env: str | None = None

    @property
    def is_monitor(self) -> bool:
        return "r" in self.columns


def read_record(path: Path, own: Collection[str] = ()) -> Record:
    """The `own` columns are the user's. They become `OWN` and their heading, whatever that might spell."""
    try:
        table = Table.find(path, _are_headings) or _headless_monitor(path)
        if table:
            return _described(table, _columns(table, own))
        if is_empty(path):  # the run has only just started
            return Record(path, {})
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): fix it or move it away.") from None
    raise InputError(
        f"{path} has no known columns, or is not UTF-8 text: "
        "give a CSV log in UTF-8, with the headings r,l,t or total_timesteps."
    )


def _are_headings(spellings: Collection[str]) -> bool:
    names = {_QUANTITIES[word] for word in spellings if word in _QUANTITIES}
    has_curve = "return" in names or (len(names - {*_EPISODE}) > 1 and bool(names & {"steps", "kl"}))
    return has_curve or names >= {*_EPISODE}


def _headless_monitor(path: Path) -> Table | None:
    """Stable-Baselines3 writes no headings when it is told to append, even to a new file."""
    table = Table(path, ",", [], list(_EPISODE), 0)
    with open_text(path) as file:
        cells = file.readline().split(",")
    if path.name.endswith("monitor.csv") and None not in map(table.number, [*cells, "", ""][:3]):
        return Table(path, ",", [], [*_EPISODE, *["other"] * (len(cells) - 3)], 0)
    return None


def _columns(table: Table, own: Collection[str]) -> dict[str, np.ndarray]:
    spellings = [spelling(heading) for heading in table.headings]
    is_monitor = {*_EPISODE} <= {*spellings}
    names = {
        spellings.index(word): name
        for word, name in _QUANTITIES.items()
        if word in spellings and (name in _EPISODE) == is_monitor
    }
    if not is_monitor:
        names |= {spellings.index(spelling(name)): OWN + name for name in own if spelling(name) in spellings}
    last = len(spellings) - 1
    final_counter = [*names].index(last) if names.get(last) in ("steps", "time", "t") else None
    values, previous = array.array("d"), None
    for row in table.rows():
        try:
            numbers = _numbers(table, row, names, is_monitor)
        except ValueError as error:
            if row.is_unfinished:
                break
            raise InputError(f"{table.path} has a bad line {row.line} ({error}): fix or delete it.") from None
        if numbers is None:
            continue
        if row.is_unfinished and previous and final_counter is not None:  # noqa: SIM102
            if numbers[final_counter] < previous[final_counter]:  # it lacks some of its digits
                break
        values.extend([row.line, *numbers])
        previous = numbers
    lines, *found = np.reshape(values, (-1, len(names) + 1)).T
    columns = {"line": lines}
    for (index, name), column in zip(names.items(), found, strict=True):
        signed = -column if spellings[index] == "train/entropy_loss" else column
        columns[name] = np.where(np.isnan(signed), columns.get(name, np.nan), signed)  # fill from a synonym
    return columns


def _numbers(table: Table, row: Row, wanted: Mapping[int, str], required: bool) -> list[float] | None:
    """The numbers in the wanted cells, or None for a note, a sum, or headings that come again."""
    width, first = len(table.headings), next(cell.strip() for cell in row.cells if cell.strip("\0 \t"))
    cells = row.cells + [""] * (width - len(row.cells))
    numbers = [table.number(cells[index]) for index in wanted]
    is_note = not first[:1].isdigit() and not first.startswith("-") and numbers.count(None) == len(numbers)
    if is_note or first.lower().strip(":s") in _SUMMARIES:
        return None
    # A spreadsheet may leave out the empty cells at the end of a row.
    is_cut_short = len(row.cells) <= max(wanted) and (required or row.is_unfinished)
    if is_cut_short or "".join(cells[width:]).strip():
        raise ValueError(f"{len(row.cells)} cells under {width} headings")
    for index, number in zip(wanted, numbers, strict=True):
        if number is None and (required or cells[index].strip().lower() not in _MISSING):
            raise ValueError(f"{table.headings[index].strip()} is {cells[index]!r}, not a number")
    return [math.nan if number is None else number for number in numbers]


def _described(table: Table, columns: dict[str, np.ndarray]) -> Record:
    comment = next((line for line in table.preamble if line.startswith("#") and "{" in line), "#{}")
    try:
        about = json.loads(comment[1:])
        t_start, env = about.get("t_start"), str(about.get("env_id"))
        t_start = None if t_start is None else float(t_start)
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            f"{table.path} has a damaged # line: restore its JSON with t_start and env_id."
        ) from None
    spellings = {spelling(heading) for heading in table.headings}
    return Record(table.path, columns, spellings, comment, t_start, None if env == "None" else env)
