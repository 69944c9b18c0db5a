"""Finds the header of a CSV or TSV file, which shows where the table starts and what separates its cells."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from hrl_jax.tasks.goal_layouts import Columns
from hrl_jax.tasks.tables import RowError

_HEADER_WITHIN = 20
"""Rows that are not empty."""

# No text has a NUL, so with this separator a line is one cell. A spreadsheet that separates by semicolons leaves
# the commas of a one-column table unquoted.
_NONE = "\0"
_SEPARATORS = ",;\t|"


class Record(NamedTuple):
    line: int  # the first, from 1
    last_line: int
    cells: list[str]


class Header(NamedTuple):
    record: Record
    separator: str
    known: int  # of its names


def find_header(lines: Sequence[str], columns: Columns, tabs: bool, optional: bool) -> Header | None:
    """The early row that has the most known names.

    With `tabs`, even a single column is tab-separated. With `optional`, the lines may each be a goal instead.
    """
    found, filled = [], []
    for separator in ("\t" if tabs else _NONE) + _SEPARATORS:
        for record in _head(lines, separator):
            known, prose = columns.known(record.cells), is_spaced(record.cells)
            if known > 1 or (known and not (optional and prose)):  # "Draw a map, text, or song" is no header
                found.append(Header(record, separator, known))
            if optional or (not prose and sum(bool(cell.strip()) for cell in record.cells) > 1):
                filled.append(record.line)
    header = max(found, key=lambda h: (h.known, -h.record.line, len(h.record.cells)), default=None)
    if header and header.known == 1 and min(filled, default=len(lines)) < header.record.line:
        cause = f"this may be the header, but line {min(filled)} looks like part of the table too"
        fix = f"delete what is above the header, or name the goals' column with {columns.flag}column"
        raise RowError(f"line {header.record.line}", f"{cause}; {fix}")
    return header


def no_header(lines: Sequence[str], columns: Columns) -> RowError:
    records = [record for separator in _SEPARATORS for record in _head(lines, separator)[:3]]
    widest = max(records, key=lambda record: (len(record.cells), -record.line), default=Record(1, 1, []))
    other = "If the file has no header, add one; or, if each line is a goal, give it a name that ends in .txt"
    return RowError(f"line {widest.line}", f"{columns.missing(widest.cells)}. {other}")


def is_spaced(cells: list[str]) -> bool:
    """Whether a space follows each separator, as in prose or in `id, text`."""
    return any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)


def _head(lines: Sequence[str], separator: str) -> list[Record]:
    """The row that starts at each early line, so that a stray quote in a title cannot hide the header."""
    records: list[Record] = []
    filled = (number for number, line in enumerate(lines) if line.strip(f' "{_SEPARATORS}'))
    for number in islice(filled, _HEADER_WITHIN):
        if records and number < records[-1].last_line:  # inside a quoted cell
            continue
        reader = csv.reader(
            (line[:100_000] + "\n" for line in lines[number : number + 10]), delimiter=separator, strict=True
        )
        with suppress(csv.Error):
            cells = next(reader)
            records.append(Record(number + 1, number + reader.line_num, cells))
    return records
