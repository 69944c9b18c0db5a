"""Rows of JSON and JSON Lines. One reader takes both, since published files carry each other's suffix."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hrl_jax.tasks.goal_layouts import Columns
from hrl_jax.tasks.tables import Row, RowError, bounded, by_key, key

# Numbers stay as they are written, so that 7 and "7" are one id. pandas writes an empty cell as NaN.
DECODER = json.JSONDecoder(object_pairs_hook=by_key, parse_int=str, parse_float=str, parse_constant=lambda _: None)

_GAP = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_WRAPPERS = ("goals", "prompts", "data", "rows")


def json_rows(text: str, columns: Columns) -> list[Row]:
    values = bounded(_values(text))
    if len(values) == 1 and (items := _items(values[0][1], columns)) is not None:
        values = [(f"row {number}", item) for number, item in enumerate(bounded(items), 1)]
    rows = []
    for place, value in values:
        cells = {key(columns.text or "text"): value} if isinstance(value, str | None) else value
        if not isinstance(cells, dict):
            raise RowError(place, 'a row must be text, or an object such as {"text": "…"}')
        if any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells.values()):
            rows.append(Row(place, cells))
    return rows


def _items(value: Any, columns: Columns) -> list[Any] | None:
    """Of an array, also of one that is wrapped as in {"goals": […]}."""
    if isinstance(value, dict) and not columns.known(value):
        inner = [item for name, item in value.items() if name in _WRAPPERS or len(value) == 1]
        value = inner[0] if len(inner) == 1 else None
    return value if isinstance(value, list) else None


def _values(text: str) -> Iterator[tuple[str, Any]]:
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if end and "\n" not in gap[0]:
            raise RowError(f"line {line}", "text follows a whole JSON value; write one array, or one row a line")
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise RowError(f"line {line}", f"the JSON that starts here is faulty or cut short: {cause}") from error
        except RecursionError as error:
            raise RowError(f"line {line}", "the JSON is nested too deeply") from error
        yield f"line {line}", value
