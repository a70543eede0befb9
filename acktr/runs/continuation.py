"""Reopens a run's CSV log to add rows to it, whatever the user has done to the file meanwhile."""

import csv
import decimal
import io
import itertools
import math
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

from acktr.errors import InputError, RunWarning
from acktr.runs.tables import Row, Table, is_empty, open_text, spelling
from acktr.runtime.files import replacing

_NUMBERS_SO_FAR = re.compile(r"[-+.,\d\0naife]*")  # what a row is made of, nan and inf included


def prepare(path: Path, columns: Sequence[str], counter: str, last: float, comment: str = "") -> list[str]:
    """Leaves the log in the form that acktr writes, without the rows whose `counter` is past `last`.

    Returns the headings that follow `columns`.
    """
    known = {spelling(name) for name in columns}
    table = Table.find(path, lambda found: len(known & {*found}) > 1) if path.exists() else None
    if table:
        preamble, headings, lines = table.preamble, *_tidied(table, columns, counter, last)
    elif path.exists() and not is_empty(path):
        raise InputError(
            f"{path} has lost its headings, or is not UTF-8 text. Save it as UTF-8 with the headings "
            f"{','.join(columns)}, or move it away to start a new log."
        )
    else:
        preamble, headings, lines = [], list(columns), []
    if comment:  # other programs look for it on the first line
        comment = next((line for line in preamble if re.match(r"#\s*{", line)), comment)
        preamble = [comment, *(line for line in preamble if line != comment)]
    text = "".join([*(f"{line}\n" for line in preamble), _line(headings), *lines])
    if path.exists() and path.stat().st_size:
        _keep_users_version(path, text)
    content = text.encode(errors="surrogateescape")
    if not path.exists() or path.read_bytes() != content:
        with replacing(path) as file:
            file.write(content)
    return headings[len(columns) :]


def add_columns(path: Path, names: Sequence[str]) -> None:
    """To a log that `prepare` has left in acktr's form. The rows so far get NaN there."""
    table = Table.find(path, lambda found: "total_timesteps" in found or {"r", "l", "t"} <= {*found})
    assert table
    width, blanks = len(table.headings), ["nan"] * len(names)
    rows = (row.cells for row in table.rows())
    lines = (
        _line([*cells[:width], *blanks, *cells[width:]] if len(cells) >= width else cells) for cells in rows
    )
    text = "".join([*(f"{line}\n" for line in table.preamble), _line([*table.headings, *names]), *lines])
    with replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def _tidied(table: Table, columns: Sequence[str], counter: str, last: float) -> tuple[list[str], list[str]]:
    """The headings, with `columns` first, and the lines to keep, in the order of their counters."""
    spellings = [spelling(heading) for heading in table.headings]
    ours = [spellings.index(name) if name in spellings else None for name in map(spelling, columns)]
    theirs = [index for index in range(len(spellings)) if index not in ours]
    order, width = [*ours, *theirs], len(spellings)
    is_reordered, at = order != list(range(width)), ours[columns.index(counter)]

    kept: list[tuple[float, str]] = []
    previous, is_rising = -math.inf, True
    for row in table.rows():
        cells = row.cells + [""] * (width - len(row.cells))
        count = None if at is None else table.number(cells[at])
        if at is not None and _may_be_torn(row, at):
            lacks_cells = len(row.cells) < len(columns) - ours.count(None)
            if lacks_cells or count is None or (is_rising and count < previous):
                continue
        if at is not None and count is not None and math.isfinite(count):
            previous, is_rising = count, is_rising and count >= previous
            if count > last and count - _rounding(table.plain(cells[at])) > last:
                continue
        if table.decimal_mark != "." or table.delimiter != "," or "," in "".join(cells):
            cells = [table.plain(cell) for cell in cells]
        if count is None and len(row.cells) == 1:  # a note
            cells = row.cells
        elif is_reordered:
            cells = [*("nan" if index is None else cells[index] for index in order), *cells[width:]]
        kept.append((previous, _line(cells)))  # a row without a counter stays behind the one above it
    kept.sort(key=lambda entry: entry[0])
    return [*columns, *(table.headings[index] for index in theirs)], [line for _, line in kept]


def _may_be_torn(row: Row, counter_index: int) -> bool:
    """Whether acktr could have been killed while it wrote this row, before its counter was whole."""
    ends_early = row.is_unfinished and len(row.cells) <= counter_index + 1
    return ends_early and bool(_NUMBERS_SO_FAR.fullmatch(",".join(row.cells)))


def _rounding(number: str) -> float:
    """How much a spreadsheet may have added to a number, by saving only the digits that it showed."""
    return 0.5 * 10.0 ** int(decimal.Decimal(number).as_tuple().exponent)


def _line(cells: Sequence[str]) -> str:
    if not re.search('[,"\n]', "".join(cells)):  # as nearly always, and this way is much faster
        return ",".join(cells) + "\n"
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _keep_users_version(path: Path, tidied: str) -> None:
    """Copies a log of which more will change than its line ends and its last rows."""
    with open_text(path) as file:
        if f"{file.read()}\n".startswith(tidied):
            return
    names = (path.with_stem(f"{path.stem}-edited-{number}") for number in itertools.count(1))
    copy = next(name for name in names if not name.exists())
    with path.open("rb") as source, replacing(copy) as target:
        shutil.copyfileobj(source, target)
    warnings.warn(
        f"{path} goes on in acktr's own form. It is kept as it was in {copy}.", RunWarning, stacklevel=2
    )
