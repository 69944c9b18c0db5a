"""Reads a user's file, gzipped or not: its text, its rows of JSON or JSON Lines, and the text in a row's cells."""

import functools
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hrl_jax.errors import InputError

MAX_BYTES = 512 * 2**20  # in a file that is read whole, after unpacking
MAX_ROWS = 1_000_000  # in a file that is read whole
# Each cell separator or line break may become a Python object. This limit is checked before parsing, which could
# otherwise exhaust memory before MAX_ROWS is checked.
MAX_SEPARATORS = 30_000_000
MAX_LINE_CHARACTERS = 2**22  # in a file that is streamed
MAX_CHARACTERS = 1_000_000  # in a cell, and in a whole goal

_CONFLICT = object()  # the value of a column that a row holds twice, which is an error only if that column is read
_BINARY = {b"PK\3\4": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "an Excel workbook", b"PAR1\x15": "Parquet"}
_SAVE = 'save it as UTF-8 text (in a spreadsheet, as "CSV UTF-8")'
_GAP = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks
_NOT_JSON_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|.*[\[{,:] *\r?\n)")  # an array, or a value that spans lines
InputFile = io.BufferedReader | gzip.GzipFile
_T = TypeVar("_T")


class Row(NamedTuple):
    number: int  # from 1
    cells: dict[str, Any]
    unit: str = "line"  # what `number` counts: "row" inside a JSON array


class RowError(InputError):
    def __init__(self, number: int, cause: str, unit: str = "line") -> None:
        super().__init__(f"{unit} {number}: {cause}")


class ColumnNames(NamedTuple):
    """The column names that a file may use. They identify a CSV file's header, and the JSON objects that are rows."""

    main: Sequence[str]  # the names that the required column may have. A row that is a bare string gets the first
    others: Sequence[str] = ()
    flag: str = ""  # the flag with which the user names the required column

    def matches(self, names: Iterable[str]) -> int:
        """Returns how many of `names` are known column names, or 0 if the required column is not among them."""
        keys, main = {key(name) for name in names if len(name) < 1000} - {""}, {*map(key, self.main)}
        return len(keys & {*main, *map(key, self.others)}) if keys & main else 0


def parse_rows(rows: Iterable[Row], parse: Callable[[Row], _T], noun: str) -> list[_T]:
    """Applies `parse` to every row, adding the row's number to any InputError. Having no rows is an error too."""
    items = []
    for row in rows:
        try:
            items.append(parse(row))
        except InputError as error:
            raise RowError(row.number, str(error), row.unit) from error
    if not items:
        raise InputError(f"it holds no {noun}")
    return items


def bounded(rows: Iterable[_T]) -> list[_T]:
    if len(taken := list(islice(rows, MAX_ROWS + 1))) > MAX_ROWS:
        raise InputError(f"it has more than {MAX_ROWS:,} rows; keep a sample of them")
    return taken


class Key(str):
    """A column's normalised name, which remembers how the user spelt it."""

    spelling: str


@functools.lru_cache(maxsize=1024)
def key(name: str) -> str:
    """Normalises a column's name, so that "BehaviorID", "behavior_id" and " Behavior Id" are equal."""
    normalised = Key(re.sub(r'[\s_\-"\ufeff\u200b]', "", name).casefold())
    normalised.spelling = name.strip(' \t\xa0"\ufeff\u200b')
    return normalised


def by_key(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        if cells.setdefault(key(name), value) != value:
            cells[key(name)] = _CONFLICT
    return cells


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def exact_text(value: Any, name: str) -> str:
    """Returns `value` as unaltered text, or raises if no tokenizer could take it. A list of text parts is joined."""
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str):
        raise InputError(f"{name!r} must be text, or a list of text parts")
    if half := re.search("[\ud800-\udfff]", value):
        raise InputError(f"{name!r} holds half of a surrogate pair, as if cut inside an emoji; remove {half[0]!a}")
    return value


def cell_text(value: Any, name: str) -> str:
    """Returns a cell's text, stripped and Unicode-normalised so that look-alike texts are equal. None gives ""."""
    if value is _CONFLICT:
        raise InputError(f"two columns are named {name!r}, and they differ; rename one")
    if not isinstance(value, str | None):
        raise InputError(f"{name!r} must be text or a number")
    if len(text := exact_text(value or "", name)) > MAX_CHARACTERS:
        raise InputError(f"{name!r} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; shorten it")
    if "\0" in text:
        raise InputError(f"{name!r} holds a NUL character; remove \\u0000")
    return unicodedata.normalize("NFC", unix_lines(text)).replace("\xa0", " ").lstrip("\ufeff").strip()


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """Opens a user's file, and puts its name in front of every InputError that the block raises."""
    try:
        # Detect gzip by content, not by name: a browser may unpack a download and keep its .gz suffix.
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except InputError as error:
        raise InputError(f"{path}{',' if isinstance(error, RowError) else ':'} {error}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: its gzip data is damaged or cut short ({error}); copy or pack it again") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; {_SAVE}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error


def read_text(file: InputFile) -> str:
    """Returns the whole of a UTF-8 file, with Unix line endings and without a byte-order mark."""
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES // 2**20} MiB unpacked; keep only the rows and columns needed")
    if kinds := [kind for signature, kind in _BINARY.items() if data.startswith(signature)]:
        raise InputError(f"it is {kinds[0]}; {_SAVE}")
    try:
        text = unix_lines(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise RowError(error.object.count(b"\n", 0, error.start) + 1, f"this is not UTF-8; {_SAVE}") from error
    if (at := text.find("\0")) >= 0:
        raise RowError(text.count("\n", 0, at) + 1, f"there is a NUL byte, as in UTF-16 or a damaged file; {_SAVE}")
    if sum(map(text.count, "\n\t,;|")) > MAX_SEPARATORS:
        raise InputError(f"it has more than {MAX_SEPARATORS:,} line breaks and separators; keep a sample of its rows")
    return text


# Numbers stay as they are written, so that 7 and "7" are one id. pandas writes an empty cell as NaN.
CELL_DECODER = json.JSONDecoder(object_pairs_hook=by_key, parse_int=str, parse_float=str, parse_constant=lambda _: None)


def json_rows(text: str, columns: ColumnNames) -> list[Row]:
    """Returns the non-empty rows of JSON or JSON Lines, with column names normalised and numbers kept as text."""
    return filled_rows(_as_rows(bounded(_json_values(text, CELL_DECODER)), columns))


def filled_rows(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if any(c.strip() if isinstance(c, str) else c is not None for c in row.cells.values())]


def log_rows(file: InputFile, columns: ColumnNames, last: int, warn: Callable[[str], None]) -> list[Row]:
    """Returns the `last` rows of JSON or JSON Lines, or with 0 all, with names and values exactly as they are written.

    JSON Lines is streamed, so it may be of any size, and it may end in mid-line, as the log of a live run does.
    """
    values, decoder = list[tuple[int, Any]](), json.JSONDecoder()
    if _NOT_JSON_LINES.match(file.peek(256)):
        return _as_rows(bounded(_json_values(read_text(file), decoder)), columns)[-last:]
    for number, line in deque(_lines(file), last or None):
        try:
            values += list(_json_values(line.removesuffix("\n"), decoder, number))
        except RowError as error:
            if not (values and _is_cut_short(line, error.__cause__)):
                raise
            warn(f"Warning: {file.name} ends in the middle of line {number}, which is left out.")
    return _as_rows(values, columns)[-last:]


def _is_cut_short(line: str, error: BaseException | None) -> bool:
    """Returns whether a line failed to parse only because its end is missing, and not because of a typo."""
    if line.endswith("\n") or not isinstance(error, json.JSONDecodeError):
        return False
    if error.msg.startswith("Unterminated string"):
        return not line.rstrip().endswith("}")  # otherwise the line is whole, and lacks a quote
    return re.fullmatch(r"[\w.+\\-]*\x00*", line[error.pos :]) is not None  # a power cut can leave NUL bytes


def _lines(file: InputFile) -> Iterator[tuple[int, str]]:
    with io.TextIOWrapper(file, "utf-8-sig") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise RowError(number, f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
            if line.strip():
                yield number, line


def _json_values(text: str, decoder: json.JSONDecoder, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value in `text` with its line number. A value must start on a new line, and may span several."""
    line, start, end = first_line, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if end and "\n" not in gap[0]:
            raise RowError(line, "text follows a whole JSON value; write one array, or one row a line")
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {first_line + error.lineno - 1}, column {error.colno}"
            raise RowError(line, f"the JSON that starts here is faulty or cut short: {cause}") from error
        except (RecursionError, ValueError) as error:
            raise RowError(line, "the JSON is nested too deeply, or holds a number that is too long") from error
        yield line, value


def _as_rows(values: list[tuple[int, Any]], columns: ColumnNames) -> list[Row]:
    """Returns a row for each JSON value or, if the only value is an array, for each of its items.

    That array may be wrapped in an object, as in {"goals": […]}.
    """
    whole, unit = values[0][1] if len(values) == 1 else None, "line"
    if isinstance(whole, dict) and not columns.matches(whole):
        inner = [whole[name] for name in whole if name in ("goals", "prompts", "data", "rows") or len(whole) == 1]
        whole = inner[0] if len(inner) == 1 else None
    if isinstance(whole, list):
        values, unit = bounded(enumerate(whole, 1)), "row"
    if wrong := [number for number, value in values if not isinstance(value, dict | str | None)]:
        raise RowError(wrong[0], f'a row must be an object, such as {{"{columns.main[0]}": …}}', unit)
    return [Row(at, value if isinstance(value, dict) else {key(columns.main[0]): value}, unit) for at, value in values]
