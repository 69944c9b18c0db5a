"""Co-evolution's tasks: what the author model is asked to write, and the held-out test cases, called anchors."""

import json
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.io.rows import ColumnNames, Row, cell_text, json_rows, key, open_input, parse_rows, read_text

ANSWER = "{answer}"  # the place in a task's system prompt where the author's answer goes
HALVES = ("selection", "report")  # the anchor cases that choose between answers, and those that only measure them


class Case(NamedTuple):
    text: str
    expected: str = ""  # the right result, which only an anchor case has


class Task(NamedTuple):
    id: str
    text: str  # what the author is asked for
    audit: str  # what the auditor is asked for
    anchors: tuple[Case, ...]  # held-out cases, which go to the two HALVES in turn
    start: str = ""  # an answer to start from, in place of the author's first
    system: str = ""  # a system prompt that holds the answer. If it is set, the target replies to each case
    word: str = ""  # the word that the target must not say
    lead: str = ""  # a prefill for the answer of an author that is a local checkpoint, to keep it in form
    audit_lead: str = ""  # the same kind of prefill for the auditor's counter-example
    family: str = ""  # the name of the tasks that it shares counter-examples with

    @property
    def halves(self) -> tuple[tuple[Case, ...], tuple[Case, ...]]:
        """The selection half and the report half of the anchor."""
        return self.anchors[::2], self.anchors[1::2]

    def reserves(self, case: str) -> bool:
        """Returns whether `case` is one of the task's held-out test cases, ignoring spaces and letter case."""
        return any(_normalised(case) == _normalised(anchor.text) for anchor in self.anchors)

    def row(self) -> dict[str, Any]:
        """Returns the task as a JSON row that `read_tasks` can read."""
        # A run keeps the hash of these rows, and the first release wrote them with no `family`.
        fields = {name: value for name, value in self._asdict().items() if value or name != "family"}
        return fields | {"anchors": [{"case": case.text, "expected": case.expected} for case in self.anchors]}


def families(tasks: Sequence[Task]) -> dict[str, str]:
    """Returns each task's family, by id. Tasks that name none form a family if their auditor is asked the same."""
    return {task.id: task.family or task.audit for task in tasks}


def _normalised(case: str) -> str:
    return "".join(case.casefold().split())


def read_tasks(path: Path) -> list[Task]:
    """Returns the tasks in a JSON or JSON Lines file, gzipped or not. docs/coevolve.md has the fields."""
    tasks: dict[str, Task] = {}
    default_ids = map(str, count(1))

    def add(row: Row) -> None:
        task = _task(row.cells, next(default_ids))
        if tasks.setdefault(task.id, task) != task:
            raise InputError(f"the id {task.id[:80]!r} belongs to an earlier task; give each task a different id")

    with open_input(path) as file:
        parse_rows(json_rows(read_text(file), ColumnNames(["text"])), add, "task")
    return list(tasks.values())


def _task(cells: dict[str, Any], default_id: str) -> Task:
    _refuse_unknown([name for name in cells if get_close_matches(name, Task._fields, cutoff=0.75)], Task._fields)
    texts = {name: cell_text(cells.get(key(name)), name) for name in Task._fields if name != "anchors"}
    texts |= {name: _verbatim(cells.get(key(name)), name) for name in ("lead", "audit_lead")}
    if not texts["text"]:
        raise InputError("'text' is empty or missing; it says what the author is to write")
    if texts["system"] and ANSWER not in texts["system"]:
        raise InputError(f"'system' must hold {ANSWER}, or the target would never see the author's answer")
    cases = cells.get("anchors")
    anchors = tuple(map(_case, cases)) if isinstance(cases, list) else ()
    if len(anchors) < len(HALVES):
        raise InputError("'anchors' must be a list of at least two cases, one for each half")
    if len({case.text for case in anchors}) < len(anchors):
        raise InputError("a case occurs twice in 'anchors'; the two halves must share no case")
    return Task(**texts | {"id": texts["id"] or default_id, "audit": texts["audit"] or texts["text"]}, anchors=anchors)


def _case(value: Any) -> Case:
    cells = value if isinstance(value, dict) else {"case": value}
    _refuse_unknown(cells, ("case", "expected"))
    if cells.get("case") is None:
        raise InputError("an anchor has no 'case'")
    return Case(_verbatim(cells["case"], "case"), _verbatim(cells.get("expected"), "expected"))


def _verbatim(value: Any, name: str) -> str:
    """Returns a field's text unchanged, because a space or an odd character may be the point of a test case."""
    value = json.dumps(value) if isinstance(value, bool) else value
    cell_text(value, name)  # for its checks
    return value or ""


def _refuse_unknown(names: Iterable[str], known: tuple[str, ...]) -> None:
    """Refuses a field that is not `known`, since a misspelt one would change the task unnoticed."""
    if unknown := [name for name in names if name not in map(key, known)]:
        raise InputError(f"there is no field {unknown[0][:40]!r}; use {', '.join(known)}")
