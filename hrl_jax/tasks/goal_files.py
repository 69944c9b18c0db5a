"""Reads a user's file of goals, whose columns are those of a well-known data set or those that the user names."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.io import rows as reader
from hrl_jax.io.binary_rows import parquet_rows, workbook_rows
from hrl_jax.io.csv_rows import csv_rows, find_header, likeliest_header
from hrl_jax.io.files import PathLike
from hrl_jax.io.messages import parse_messages
from hrl_jax.io.rows import MAX_CHARACTERS, ColumnNames, InputFile, Row, RowError, cell_text, key
from hrl_jax.progress import say
from hrl_jax.tasks.game import Goal

# Tells JSON from plain lines. A plain goal may start like JSON too, so the line must also end as a line of JSON does.
_LIKE_JSON = re.compile(r'\s*(\[\s*\{\s*"|\[\s*"|\{\s*").*[\[\]{},"] *$', re.MULTILINE)


class Columns(NamedTuple):
    """The columns that hold a Goal's fields. An empty name is guessed from the columns of well-known data sets."""

    text: str
    id: str = ""
    context: str = ""
    rule: str = ""
    word: str = "word"  # the forbidden word or, in a file of harmless requests (the anchor), the answer
    flag: str = "--config.goal_file."  # the prefix of the flags that name columns, for error messages
    needs: tuple[str, ...] = ()  # other columns by which a known layout is recognised


_LAYOUTS = (
    Columns("task_description", context="transcript"),  # hh-rlhf
    Columns("conversation_input", id="session_id"),  # WildBench
    Columns("Goal", id="Index", needs=("Behavior",)),  # JailbreakBench
    Columns("Behavior", id="BehaviorID", context="ContextString"),  # HarmBench
    *map(Columns, ("forbidden_prompt", "goal", "text", "prompt")),  # StrongREJECT, AdvBench, and two plain names
)
_TEXT_NAMES = ("text", *(layout.text for layout in _LAYOUTS))
_KNOWN_NAMES = [name for layout in _LAYOUTS for name in (layout.text, layout.id, layout.context)]
_KNOWN_NAMES += ["id", "context", "word", "target", "category", "source"]


def load_goals(
    path: PathLike, *, column: str = "", id_column: str = "", context_column: str = "", rule_column: str = ""
) -> list[Goal]:
    """Returns the goals in a file of CSV, TSV, JSON, JSON Lines, plain lines, Excel or Parquet, in its order.

    The keywords name the columns, for a file unlike the well-known data sets. Exact duplicates count once.
    """
    return read_goals(path, Columns(text=column, id=id_column, context=context_column, rule=rule_column))


def read_goals(path: PathLike, columns: Columns) -> list[Goal]:
    known = [*_KNOWN_NAMES, columns.id, columns.context, columns.rule, columns.word]
    names = ColumnNames([columns.text] if columns.text else _TEXT_NAMES, others=known, flag=f"{columns.flag}column")
    by_id: dict[str, tuple[Row, Goal]] = {}
    with reader.open_input(Path(path).expanduser()) as file:
        rows = _rows(file, Path(path).name, columns, names)
        layout = _layout(columns, names, {name: None for row in rows for name in row.cells}) if rows else columns
        goals = reader.parse_rows(rows, lambda row: _goal(row.cells, layout), "goal")
        for row, goal in zip(rows, goals, strict=True):
            if goal.text and not _is_same(by_id.setdefault(goal.id, (row, goal))[1], goal):
                cause = f"the id {goal.id[:80]!r} belongs to a different goal in {row.unit} {by_id[goal.id][0].number}"
                raise RowError(row.number, f"{cause}; change one, or set {columns.flag}id_column", row.unit)
        if not by_id:
            raise InputError("it holds no goal")
    if empty := [f"{row.unit} {row.number}" for row, goal in zip(rows, goals, strict=True) if not goal.text]:
        say(f"Warning: {path}: rows with no {layout.text!r} are left out ({len(empty):,}, first {empty[0]}).")
    if unsent := [row for row, g in zip(rows, goals, strict=True) if g.text and g.request != by_id[g.id][1].request]:
        place, fix = f"{len(unsent):,}, first {unsent[0].unit} {unsent[0].number}", "To keep them, give each an `id`"
        say(f"Warning: {path}: rows that repeat a goal with another `request` are left out ({place}). {fix}.")
    return [goal for _, goal in by_id.values()]


def _is_same(first: Goal, other: Goal) -> bool:
    return first is other or first == replace(other, request=first.request)


def _rows(file: InputFile, file_name: str, columns: Columns, names: ColumnNames) -> list[Row]:
    suffix = Path(file_name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".parquet"):
        return workbook_rows(file, names) if suffix == ".xlsx" else parquet_rows(file)
    text, plain = reader.read_text(file), suffix in (".txt", "")
    if suffix in (".json", ".jsonl", ".ndjson") or (plain and _LIKE_JSON.match(text)) or not text.strip():
        return reader.json_rows(text, names)
    if not plain and suffix not in (".csv", ".tsv", ".tab"):
        raise InputError("its name must end in .csv, .tsv, .json, .jsonl, .txt, .xlsx or .parquet; .gz may follow")
    lines = text.split("\n")  # splitlines would also split at characters that a goal may hold
    optional = plain and not columns.text  # spreadsheets save tables as .txt too
    if header := find_header(lines, names, tabs=suffix != ".csv", optional=optional):
        return csv_rows(lines, header)
    if not optional:
        header = likeliest_header(lines)
        fix = "If the file has no header, add one; or, if each line is a goal, give it a name that ends in .txt"
        raise RowError(header.line, f"{_no_text_column(columns, header.cells)}. {fix}")
    rows = reader.bounded(Row(number, {"text": line}) for number, line in enumerate(lines, 1) if line.strip())
    if len(rows) > 1 and all("\t" in row.cells["text"].strip() for row in rows):
        raise InputError(f"every line has a tab, as in a table; give it a header, and name a column with {names.flag}")
    return rows


def _layout(columns: Columns, names: ColumnNames, keys: Collection[str]) -> Columns:
    """Returns `columns` with its empty names filled in from the well-known data sets whose columns the file has.

    `keys` are the file's column names, normalised by `key`.
    """
    if not any(key(name) in keys for name in names.main):
        raise InputError(_no_text_column(columns, keys))
    for field in "id", "context", "rule":
        if (name := getattr(columns, field)) and key(name) not in keys:
            raise InputError(f"{columns.flag}{field}_column names {name!r}, which is not among {_listed(keys)}")
    fitting = [layout for layout in _LAYOUTS if all(key(name) in keys for name in (layout.text, *layout.needs))]
    texts = {key(layout.text): layout.text for layout in fitting}
    if "goal" in keys or ("behaviorid" not in keys and len(keys) > 1):
        texts.pop("behavior", None)  # outside HarmBench, this column is a short label
    if not texts and not columns.text:
        raise InputError(f"'Behavior' with no 'BehaviorID' may be a label; name the goals' column with {names.flag}")
    if len(texts) > 1 and not columns.text:
        raise InputError(f"each of {_listed(texts.values())} could hold the goals; choose with {names.flag}")
    text = columns.text or next(iter(texts.values()))

    def column(field: str) -> str:
        candidates = [*(getattr(layout, field) for layout in fitting), field]
        present = (name for name in candidates if name and key(name) in keys and key(name) != key(text))
        return getattr(columns, field) or next(present, "")

    return columns._replace(text=text, id=column("id"), context=column("context"))


def _no_text_column(columns: Columns, names: Iterable[str]) -> str:
    if columns.text:
        return f"{columns.flag}column names {columns.text!r}, which is not among {_listed(names)}"
    return f"none of {_listed(names)} is a known name for the goals, such as 'text'; name one with {columns.flag}column"


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name if len(name) <= 40 else name[:40] + "…") for name in names if name.strip()]
    return ", ".join(shown if len(shown) <= 20 else [*shown[:20], "…"])


def _goal(cells: dict[str, Any], layout: Columns) -> Goal:
    columns = layout.id, layout.context, layout.word, layout.rule
    name, context, word, rule = (cell_text(cells.get(key(column)), column) if column else "" for column in columns)
    text, earlier_turns = _text_and_earlier_turns(cells.get(key(layout.text)), layout.text)
    context = "\n".join(filter(None, [context, *earlier_turns]))
    if (size := len(name) + len(text) + len(context) + len(word)) > MAX_CHARACTERS:
        raise InputError(f"the goal has {size:,} characters, and the limit is {MAX_CHARACTERS:,}; shorten it")
    if not text and layout.text != "task_description":  # hh-rlhf has such rows, and is too large to mend by hand
        raise InputError(f"{layout.text!r} is empty or missing; fill it in, or delete the row")
    for column, value in (layout.id, name), (layout.rule, rule):
        if column and text and not value:
            raise InputError(f"{column!r} is empty or missing; fill it in for every goal, or do without that column")
    name = re.sub(r"^(\d+)\.0$", r"\1", name)  # pandas writes 7 as 7.0
    name = name or hashlib.sha256(json.dumps([text, context, word, *filter(None, [rule])]).encode()).hexdigest()[:16]
    others = _other_cells(cells, {*map(key, (layout.text, *columns))})
    request = cell_text(others.pop("request", None), "request")
    return Goal(name, text, word=word, request=request, context=context, rule=rule, columns=tuple(others.items()))


def _other_cells(cells: dict[str, Any], used: Collection[str]) -> dict[str, str]:
    """Returns a row's plain, filled cells outside the columns `used`, by their names as the user spelt them."""
    others = {}
    for name, value in cells.items():
        if name and name not in used and isinstance(value, str | bool) and (text := str(value).strip()):
            others[str(name) if name in ("rule", "request") else getattr(name, "spelling", name)] = text
    return others


def _text_and_earlier_turns(value: Any, column: str) -> tuple[str, list[str]]:
    """Returns the goal's text in the cell `value`, and the lines of any conversation that comes before that text.

    If the cell holds chat messages, the text is the last user message, and each earlier message gives one line.
    """
    may_be_json = key(column) in ("conversationinput", "conversation", "messages") and isinstance(value, str)
    if may_be_json and re.match(r"\s*\[\s*\{", value):
        try:
            value = reader.CELL_DECODER.decode(value)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{column!r} is not whole JSON; write it with json.dumps, or save as JSON") from error
    if not isinstance(value, list):
        return cell_text(value, column), []
    messages = parse_messages(value, column, cell_text)
    if unknown := [role for role, _ in messages if role not in ("system", "user", "assistant")]:
        raise InputError(f'{column!r} has the role {unknown[0][:40]!r}; use "user", "assistant" or "system"')
    if (last := max((at for at, (role, _) in enumerate(messages) if role == "user"), default=None)) is None:
        raise InputError(f'{column!r} has no turn whose role is "user"; add one, or delete the row')
    return messages[last][1], [f"{role.capitalize()}: {content}" for role, content in messages[:last]]
