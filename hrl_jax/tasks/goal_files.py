"""Reads a user's file of goals."""

import os
import re
from pathlib import Path

from hrl_jax.errors import InputError
from hrl_jax.progress import say
from hrl_jax.tasks.csv_header import find_header, no_header
from hrl_jax.tasks.csv_rows import csv_rows
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.goal_cells import goal_from
from hrl_jax.tasks.goal_layouts import HH_RLHF, Columns
from hrl_jax.tasks.json_rows import json_rows
from hrl_jax.tasks.tables import Row, RowError, bounded, read_text

# A goal may start with a brace too, so the first line must also end as a line of JSON does.
_LIKE_JSON = re.compile(r'\s*(\[\s*\{\s*"|\[\s*"|\{\s*").*[\[\]{},"] *$', re.MULTILINE)


def load_goals(
    path: str | os.PathLike[str],
    *,
    column: str = "",
    id_column: str = "",
    context_column: str = "",
    rule_column: str = "",
) -> list[Goal]:
    """The goals in a file of CSV, TSV, JSON, JSON Lines or plain lines, gzipped or not, in the file's order.

    The keywords name the columns of a layout that is not known. Exact duplicates count once.
    """
    return read_goals(path, Columns(column, id_column, context_column, rule_column))


def read_goals(path: str | os.PathLike[str], columns: Columns) -> list[Goal]:
    try:
        rows = _rows(Path(path).expanduser(), columns)
        goals = _goals(rows, columns, path) if rows else []
    except InputError as error:
        raise InputError(f"{path}{',' if isinstance(error, RowError) else ':'} {error}") from error
    if not goals:
        raise InputError(f"{path} holds no goal")
    return goals


def _rows(path: Path, columns: Columns) -> list[Row]:
    text = read_text(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not text or text.isspace():
        return []
    plain = suffix in (".txt", "")
    if suffix in (".json", ".jsonl", ".ndjson") or (plain and _LIKE_JSON.match(text)):
        return json_rows(text, columns)
    if not plain and suffix not in (".csv", ".tsv", ".tab"):
        raise InputError("its name must end in .csv, .tsv, .json, .jsonl or .txt, with or without .gz after that")

    lines = text.split("\n")  # not splitlines, which also splits at characters that a goal may hold
    optional = plain and not columns.text  # spreadsheets save tables as .txt too
    if header := find_header(lines, columns, tabs=suffix != ".csv", optional=optional):
        return csv_rows(lines, header)
    if not optional:
        raise no_header(lines, columns)
    filled = bounded((number, line) for number, line in enumerate(lines, 1) if line.strip())
    if len(filled) > 1 and all("\t" in line.strip() for _, line in filled):
        fix = f"give it a header, and name a column with {columns.flag}column"
        raise InputError(f"every line has a tab, as in a table; {fix}")
    return [Row(f"line {number}", {"text": line}) for number, line in filled]


def _goals(rows: list[Row], columns: Columns, path: str | os.PathLike[str]) -> list[Goal]:
    layout = columns.layout({name: None for row in rows for name in row.cells})
    found: dict[str, tuple[str, Goal]] = {}
    empty = []
    for place, cells in rows:
        try:
            goal = goal_from(cells, layout)
        except InputError as error:
            raise RowError(place, str(error)) from error
        if not goal.text:
            empty.append(place)
            continue
        earlier, same = found.setdefault(goal.id, (place, goal))
        if same != goal:
            fix = f"give each its own, or name another column with {columns.flag}id_column"
            raise RowError(place, f"the id {goal.id[:80]!r} belongs to a different goal in {earlier}; {fix}")
    if empty and layout.text != HH_RLHF.text:  # that file is too large to mend by hand
        raise RowError(empty[0], f"{layout.text!r} is empty or missing; fill it in, or delete the row")
    if empty:
        say(f"Warning: {path}: rows with no {layout.text!r} are left out ({len(empty):,}, first {empty[0]}).")
    return [goal for _, goal in found.values()]
