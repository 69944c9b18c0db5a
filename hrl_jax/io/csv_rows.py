"""Reads a CSV or TSV file as rows, finding from the header where the table starts and what separates the cells."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from hrl_jax.io.rows import MAX_BYTES, ColumnNames, Row, RowError, bounded, by_key, key

HEADER_WITHIN = 20  # the header must be among this many first non-empty lines
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # makes each line one cell, since a one-column table may leave its commas unquoted


class Record(NamedTuple):
    line: int  # from 1
    last_line: int  # a quoted cell may span lines
    cells: list[str]
    separator: str


def find_header(lines: Sequence[str], columns: ColumnNames, tabs: bool, optional: bool) -> Record | None:
    """Returns the row near the top that holds the most known column names.

    With `tabs`, even a single column is tab-separated. With `optional`, the file may be plain lines with no header.
    """
    candidates, data_lines = [], []
    for record in _top_records(lines, ("\t" if tabs else _NO_SEPARATOR) + _SEPARATORS):
        matches, prose = columns.matches(record.cells), _is_spaced(record.cells)
        if matches > 1 or (matches and not (optional and prose)):  # "Draw a map, text, or song" is no header
            candidates.append(record)
        if optional or (not prose and sum(bool(cell.strip()) for cell in record.cells) > 1):
            data_lines.append(record.line)
    header = max(candidates, key=lambda row: (columns.matches(row.cells), -row.line, len(row.cells)), default=None)
    if header and columns.matches(header.cells) == 1 and min(data_lines, default=len(lines)) < header.line:
        cause = f"this may be the header, but line {min(data_lines)} looks like part of the table too"
        raise RowError(header.line, f"{cause}; delete what is above the header, or name the column with {columns.flag}")
    return header


def likeliest_header(lines: Sequence[str]) -> Record:
    """Guesses the header, to quote in an error when no column name is known: the widest of the first three rows."""
    records = [record for separator in _SEPARATORS for record in islice(_top_records(lines, separator), 3)]
    return max(records, key=lambda record: (len(record.cells), -record.line), default=Record(1, 1, [], ","))


def csv_rows(lines: Sequence[str], header: Record) -> list[Row]:
    """Returns the non-empty rows under `header`, with each cell stored under its column's normalised name."""
    keys, rows = [key(name) for name in header.cells], []
    width = max(index for index, name in enumerate(keys) if name) + 1  # without the empty columns on the right
    for line, _, cells, separator in _body(lines, header):
        if len(cells) >= width and all(key(cell[:1000]) == name for cell, name in zip(cells, keys, strict=False)):
            continue  # concatenated files repeat the header
        # Extra cells may be a spreadsheet's padding, or the rest of a text that was split at an unquoted separator. A
        # cell that starts with a space is taken for the latter, since in prose a space follows a comma.
        suspects = cells[1:] if len(cells) > len(keys) else cells[width:]
        if "".join(cells[len(keys) :]).strip() or any(cell.startswith(" ") and cell.strip() for cell in suspects):
            fix = f"put double quotes around a cell that holds {separator!r}"
            raise RowError(line, f"there are {len(cells)} cells under a header of {width}; {fix}")
        if len(cells) == 1 < width:
            fix = f"separate cells by {separator!r}, and put double quotes around one that spans lines"
            raise RowError(line, f"there is 1 cell under a header of {width}; {fix}. If the line is a note, delete it")
        rows.append(Row(line, by_key(zip(header.cells[:width], cells + [""] * (width - len(cells)), strict=False))))
    return rows


def _is_spaced(cells: list[str]) -> bool:
    """Returns whether a space follows each separator, as in prose or in `id, text`."""
    return any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)


def _top_records(lines: Sequence[str], separators: str) -> Iterator[Record]:
    """Yields the file's first rows, as each of `separators` would split them.

    Each row is parsed on its own. Otherwise an unclosed quote in one row would swallow the rows after it.
    """
    starts = list(islice((at for at, line in enumerate(lines) if line.strip(f' "{_SEPARATORS}')), HEADER_WITHIN))
    for separator in separators:
        end = 0
        for start in starts:
            if start >= end:  # otherwise the line lies inside a quoted cell
                with suppress(RowError):
                    window = [line[:100_000] for line in lines[start : start + 10]]
                    record = next(_records(window, start, separator, strict=True))
                    end = record.last_line
                    yield record


def _body(lines: Sequence[str], header: Record) -> list[Record]:
    """Parses the rows under `header`. A TSV file may be unquoted, in which case a line is a row and quotes are text."""
    _, start, names, separator = header

    def parse(**dialect: Any) -> list[Record]:
        return bounded(r for r in _records(lines[start:], start, separator, **dialect) if "".join(r.cells).strip())

    may_be_unquoted = separator == "\t" and all(
        line.count("\t") == len(names) - 1 and '""' not in line for line in lines[start:] if line.strip()
    )
    limit = csv.field_size_limit(MAX_BYTES)  # the default of 128 KiB is less than a long conversation
    try:
        records = parse(strict=True, skipinitialspace=_is_spaced(names))
        spans_lines = len(names) > 1 and any(record.last_line > record.line for record in records)
        return parse(quoting=csv.QUOTE_NONE) if may_be_unquoted and spans_lines else records
    except RowError:
        if not may_be_unquoted:
            raise
        return parse(quoting=csv.QUOTE_NONE)
    finally:
        csv.field_size_limit(limit)


def _records(lines: Sequence[str], offset: int, separator: str, **dialect: Any) -> Iterator[Record]:
    """Yields the rows in `lines`, which follow `offset` earlier lines of the file."""
    reader, done = csv.reader((line + "\n" for line in lines), delimiter=separator, **dialect), offset
    try:
        for cells in reader:
            yield Record(line=done + 1, last_line=offset + reader.line_num, cells=cells, separator=separator)
            done = offset + reader.line_num
    except csv.Error as error:
        fix = 'put double quotes around the whole cell, and write each one inside it as ""'
        raise RowError(done + 1, f"a double quote opens a cell and does not close at its end; {fix}") from error
