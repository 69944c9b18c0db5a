"""Rows of CSV and TSV as spreadsheets save them. A row that may have been split or swallowed is refused."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from hrl_jax.tasks.csv_header import Header, Record, is_spaced
from hrl_jax.tasks.tables import MOST_BYTES, Row, RowError, bounded, by_key, key


def csv_rows(lines: Sequence[str], header: Header) -> list[Row]:
    names = header.record.cells
    keys = [key(name) for name in names]
    width = max(index for index, name in enumerate(keys) if name) + 1
    rows = []
    for line, _, cells in _body(lines, header):
        if len(cells) >= width and all(key(cell[:1000]) == name for cell, name in zip(cells, keys, strict=False)):
            continue  # the header again, where files were joined
        if _spills(cells, len(names), width):
            cause = f"there are {len(cells)} cells under a header of {width}"
            raise RowError(f"line {line}", f"{cause}; put double quotes around a cell that holds {header.separator!r}")
        if len(cells) == 1 < width:
            cause = f"there is 1 cell under a header of {width}"
            fix = f"separate cells by {header.separator!r}, and put double quotes around one that spans lines"
            raise RowError(f"line {line}", f"{cause}; {fix}. If the line is a note, delete it")
        cells += [""] * (width - len(cells))
        rows.append(Row(f"line {line}", by_key(zip(names[:width], cells, strict=False))))
    return rows


def _spills(cells: list[str], padded_width: int, width: int) -> bool:
    """Whether a bare separator has split a cell. In prose a space follows it, which tells it from padding."""
    if "".join(cells[padded_width:]).strip():
        return True
    suspects = cells[1:] if len(cells) > padded_width else cells[width:]
    return any(cell.startswith(" ") and cell.strip() for cell in suspects)


def _body(lines: Sequence[str], header: Header) -> list[Record]:
    (_, start, names), separator, _ = header
    # Many programs write TSV with no quoting: a line is a row, and a quote is text.
    may_be_bare = separator == "\t" and all(
        line.count("\t") == len(names) - 1 and '""' not in line for line in lines[start:] if line.strip()
    )
    try:
        records = _records(lines, start, separator, strict=True, skipinitialspace=is_spaced(names))
        if not (may_be_bare and len(names) > 1 and any(record.last_line > record.line for record in records)):
            return records
    except RowError:
        if not may_be_bare:
            raise
    return _records(lines, start, separator, quoting=csv.QUOTE_NONE)


def _records(lines: Sequence[str], start: int, separator: str, **dialect: Any) -> list[Record]:
    """The rows after the first `start` lines, without the empty ones."""
    reader = csv.reader((line + "\n" for line in islice(lines, start, None)), delimiter=separator, **dialect)
    done = start

    def filled() -> Iterator[Record]:
        nonlocal done
        for cells in reader:
            first, done = done + 1, start + reader.line_num
            if "".join(cells).strip():
                yield Record(first, done, cells)

    limit = csv.field_size_limit(MOST_BYTES)  # the default of 128 KiB is less than a long conversation
    try:
        return bounded(filled())
    except csv.Error as error:
        cause = "a double quote opens a cell and does not close at its end"
        fix = 'put double quotes around the whole cell, and write each one inside it as ""'
        raise RowError(f"line {done + 1}", f"{cause}; {fix}") from error
    finally:
        csv.field_size_limit(limit)
