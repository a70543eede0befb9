"""Reads a CSV log as its trainer wrote it, or as an editor or a spreadsheet has saved it again."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TextIO

from acktr.errors import InputError

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 1000  # in which to look for the headings, and then for the decimal mark
_SPACES = " '’\u00a0\u202f"  # that may separate thousands
_NUMBERS = {  # by decimal mark
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?", re.I
    )
    for mark, other in (".,", ",.")
}


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_unfinished: bool  # no line end follows it, so it may have been cut short as it was written


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8, as in a user's note, survive being read and written again."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def spelling(heading: str) -> str:
    return "_".join(heading.strip(' \t"').lower().split())


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    preamble: list[str]  # the lines above the headings: a monitor's `#` line, or a user's title
    headings: list[str]
    headings_line: int
    decimal_mark: str = "."

    @classmethod
    def find(cls, path: Path, are_headings: Callable[[Collection[str]], bool]) -> Self | None:
        """The table under the first row whose spellings pass as headings, with any usual delimiter."""
        for delimiter in _DELIMITERS:
            preamble: list[str] = []
            for line, cells, _ in itertools.islice(_rows(path, delimiter), _SAMPLE_ROWS):
                if are_headings({spelling(cell) for cell in cells}):
                    while not cells[-1].strip():
                        cells.pop()
                    mark = cls(path, delimiter, preamble, cells, line)._likeliest_mark()
                    return cls(path, delimiter, preamble, cells, line, mark)
                # A spreadsheet splits a line at its commas, and pads it with empty cells.
                if not (text := ",".join(cells).strip(", \t")).startswith("sep="):
                    preamble.append(text)
        return None

    def rows(self) -> Iterator[Row]:
        for row in _rows(self.path, self.delimiter):
            if row.line > self.headings_line:
                if self.delimiter != "," and len(row.cells) == 1:
                    row = self._split_at_commas(row)
                yield row

    def plain(self, cell: str) -> str:
        """A number as Python writes it, whatever the table's decimal mark. Any other text stays as it is."""
        text = cell.strip().strip("\"'").replace("−", "-")
        for mark in (self.decimal_mark, "."):  # a spreadsheet leaves alone what it did not take for a number
            if _NUMBERS[mark].fullmatch(text) and any(map(str.isdigit, text)):
                return re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, ".")
        return cell

    def number(self, cell: str) -> float | None:
        if self.decimal_mark == ".":  # as nearly always, and this way is much faster
            with contextlib.suppress(ValueError):
                return float(cell)
        with contextlib.suppress(ValueError):
            return float(self.plain(cell))
        return None

    def _split_at_commas(self, row: Row) -> Row:
        """A trainer that appends to a spreadsheet's file writes in its own way."""
        cells = [cell.replace(".", self.decimal_mark) for cell in row.cells[0].split(",")]
        return row._replace(cells=cells) if len(cells) == len(self.headings) else row

    def _likeliest_mark(self) -> str:
        """Numbers such as 0,5 show the decimal mark. One such as 1,024 could have either."""
        votes: collections.Counter[str] = collections.Counter()
        unclear = None
        rows = (row for row in _rows(self.path, self.delimiter) if row.line > self.headings_line)
        for row in itertools.islice(rows, _SAMPLE_ROWS):
            for cell in (cell.strip() for cell in row.cells if "." in cell or "," in cell):
                marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]
                if len(marks) == 1:
                    votes[marks[0]] += 1
                elif marks and ("," in cell or self.delimiter == ";"):
                    unclear = unclear or f"{cell} on line {row.line}"
        if unclear and not votes:
            raise InputError(
                f"{self.path} has {unclear}, which could be decimals or thousands: "
                "save it comma-separated, with decimal points and no thousands separators."
            )
        return "," if votes[","] > votes["."] else "."


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    """Those that are not blank."""
    last_line, start = "", 1

    def lines(file: TextIO) -> Iterator[str]:
        nonlocal last_line
        for line in file:
            last_line = line
            yield line
        if reader.line_num > start:  # the open row has swallowed the lines after it
            raise csv.Error("a quotation mark is never closed")

    with open_text(path) as file:
        reader = csv.reader(lines(file), delimiter=delimiter)
        try:
            for cells in reader:
                if "".join(cells).strip(" \t\0"):  # a power cut may leave zero bytes
                    yield Row(start, cells, not last_line.endswith("\n"))
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path} is not CSV on line {start} ({error}): fix that line.") from None


def is_empty(path: Path) -> bool:
    """Whether it holds only comments, or only a line that is still being written."""
    with open_text(path) as file:
        return all(line.strip(' \t\n\0"')[:1] in ("", "#") or not line.endswith("\n") for line in file)
