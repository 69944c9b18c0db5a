"""Reads an Excel workbook or a Parquet file as rows, with the cells that the same table would have as text."""

import datetime
import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from hrl_jax.errors import InputError
from hrl_jax.io.csv_rows import HEADER_WITHIN
from hrl_jax.io.rows import MAX_BYTES, MAX_ROWS, ColumnNames, InputFile, Row, RowError, bounded, by_key, filled_rows

_TOO_LARGE = f"it is larger than {MAX_BYTES // 2**20} MiB unpacked; keep only the rows and columns needed"
_SHEET_ROWS, _SHEET_COLUMNS = 2**20, 256  # the most that Excel allows, and the most that are read

Line = tuple[int, list[Any]]  # a row of a sheet, after its number


def workbook_rows(file: InputFile, columns: ColumnNames) -> list[Row]:
    """Returns the rows of the one visible sheet whose header has the required column. A formula gives its value."""
    import openpyxl  # slow to import

    with _reading("an Excel workbook"), warnings.catch_warnings(action="ignore"):  # of styles that it does not know
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
            raise InputError(_TOO_LARGE)
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            headers = {sheet: header for sheet in sheets if (header := _header(sheet, columns))}
            if not headers:
                fix = f"Add a header, or name the column with {columns.flag}"
                raise InputError(f"no sheet has a column such as {columns.main[0]!r}. {fix}")
            if len(headers) > 1:
                titles = ", ".join(repr(sheet.title) for sheet in headers)
                raise InputError(f"each of the sheets {titles} could be meant; hide or delete all but one")
            ((sheet, (first, names)),) = headers.items()
            lines = bounded(line for line in _lines(sheet) if line[0] > first and line[1] != names)
    named = [(at, name) for at, name in enumerate(names) if name]
    return filled_rows(Row(number, by_key((name, cells[at]) for at, name in named), "row") for number, cells in lines)


def _header(sheet: Any, columns: ColumnNames) -> Line | None:
    top = [(columns.matches(filter(None, line[1])), line) for line in islice(_lines(sheet), HEADER_WITHIN)]
    matches, header = max(top, key=lambda entry: entry[0], default=(0, None))
    return header if matches else None


def _lines(sheet: Any) -> Iterator[Line]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record a wrong size
    for number, cells in enumerate(sheet.iter_rows(max_col=_SHEET_COLUMNS, values_only=True), 1):
        if number > _SHEET_ROWS:
            raise RowError(number, "no sheet has so many rows, so the file is damaged", "row")
        if cells.count(None) < len(cells):
            yield number, [None if cell is None else unescape(_as_text(cell)) for cell in cells]


def parquet_rows(file: InputFile) -> list[Row]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError("reading Parquet needs pyarrow: pip install 'hrl-jax[parquet]'") from None

    rows, size = list[dict[str, Any]](), 0
    with _reading("Parquet"), ParquetFile(file) as table:
        if table.metadata.num_rows > MAX_ROWS:
            raise InputError(f"it has more than {MAX_ROWS:,} rows; keep a sample of them")
        if sum(table.metadata.row_group(at).total_byte_size for at in range(table.num_row_groups)) > MAX_BYTES:
            raise InputError(_TOO_LARGE)
        for batch in table.iter_batches(256):
            if (size := size + batch.nbytes) > MAX_BYTES:  # a value that repeats is stored only once
                raise InputError(_TOO_LARGE)
            rows += batch.to_pylist()
    return filled_rows(Row(number, _as_text(row), "row") for number, row in enumerate(rows, 1))


def _as_text(value: Any) -> Any:
    """Returns `value` with its numbers and dates as text, and its keys normalised."""
    match value:
        case dict():
            return by_key((name, _as_text(cell)) for name, cell in value.items())
        case list():
            return [*map(_as_text, value)]
        case float():  # pandas stores whole numbers as floats, and an empty cell as NaN
            return None if math.isnan(value) else str(value).removesuffix(".0")
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    return value if isinstance(value, bytes | None) else str(value)


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each part of a damaged file fails in a different way
        raise InputError(f"it is damaged, has a password or is not {kind} ({error!r:.200}); save it again") from error
