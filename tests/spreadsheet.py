"""Saves a CSV file again, as a spreadsheet does."""

import csv
import io
import re


def resaved(text, delimiter, decimal_mark):
    rows = list(csv.reader(io.StringIO(text)))
    width, saved = max(map(len, rows)), io.StringIO()
    for row in rows:
        cells = [cell.replace(".", decimal_mark) if re.fullmatch(r"[-.\de]+", cell) else cell for cell in row]
        csv.writer(saved, delimiter=delimiter).writerow(cells + [""] * (width - len(cells)))
    return saved.getvalue()
