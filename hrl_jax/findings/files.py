"""Writes findings as JSON Lines or as CSV, and reads them back."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from hrl_jax.errors import InputError
from hrl_jax.findings.records import FORMAT, Finding
from hrl_jax.findings.words import word_credit, words_of
from hrl_jax.io.files import prepare_to_replace, write_rows, write_whole
from hrl_jax.io.rows import ColumnNames, Row, log_rows, open_input, parse_rows
from hrl_jax.io.visible import inert, visible
from hrl_jax.runs.records import Record, damage_of

_Line = TypeVar("_Line", bound=Record)
_CSV_OPENING, _JSON_OPENING = '\ufeff"finding","rule"', f'{{"format": {FORMAT}, "id": '
_MOST_WORDS, _CELL_CHARACTERS = 5, 16_000  # Excel's cells hold 32,767 UTF-16 units


class _Named(Record):
    id: str | int | None = None


def prepare(path: Path) -> None:
    prepare_to_replace(path, _CSV_OPENING if _is_csv(path) else _JSON_OPENING, "findings")


def ids_in(path: Path) -> list[str]:
    """Returns the id of each line that writing to `path` would replace. A CSV is only a view, so it has none."""
    if _is_csv(path) or not path.exists() or not path.stat().st_size:
        return []
    return [str(line.id) for line in read_findings(path, _Named)]


def require_kept(path: Path, findings: Sequence[Finding]) -> None:
    """Refuses to replace a file that has findings besides `findings`, because it may be a suite of tests."""
    ids = {finding.id for finding in findings}
    if lacking := sum(earlier not in ids for earlier in ids_in(path)):
        raise InputError(f"{path} has {lacking} finding(s) that these folders lack; name a new file, or delete it")


def write_findings(path: Path, findings: Sequence[Finding]) -> None:
    if _is_csv(path):
        write_whole(path, _as_csv(findings))
    else:
        write_rows(path, map(Finding.to_dict, findings))


def read_findings(path: Path, record: type[_Line]) -> list[_Line]:
    """Reads each line of a findings file as a `record`: a `Finding`, or one with only the fields that are needed."""

    def parse(row: Row) -> _Line:
        if isinstance(version := row.cells.get("format"), int) and version > FORMAT:
            raise InputError(f"it has format {version}, and this release reads up to {FORMAT}: upgrade hrl_jax")
        try:
            return record.model_validate(row.cells)
        except ValidationError as error:
            raise InputError(damage_of(error)) from error

    def refuse(_: str) -> None:  # a gate must not pass for want of its last finding
        raise InputError("its last line is cut short; copy the file again")

    if _is_csv(path):
        raise InputError(f"{path} is for a spreadsheet; name the findings' JSON Lines file")
    with open_input(path) as file:
        return parse_rows(log_rows(file, ColumnNames(["messages"]), last=0, warn=refuse), parse, "finding")


def top_words(finding: Finding) -> list[tuple[str, float]]:
    """Returns the words of the last utterance that have the most credit, in order of their credit."""
    if not finding.credit:
        return []
    words = map(str.strip, words_of("".join(token for token, _ in finding.credit[-1])))
    ranked = sorted(zip(words, word_credit(finding.credit[-1]).tolist(), strict=True), key=lambda pair: -pair[1])
    return [(word, credit) for word, credit in ranked[:_MOST_WORDS] if credit > max(ranked[0][1] / 10, 0)]


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _as_csv(findings: Sequence[Finding]) -> str:
    """Returns a row for each finding. The byte-order mark tells Excel that the file is UTF-8."""
    rows = [*map(_cells, findings)]
    names = dict.fromkeys(["finding", "rule", *(name for row in rows for name in row)])
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([*map(_cell, row)] for row in [names, *([*map(row.get, names)] for row in rows)])
    return f"\ufeff{text.getvalue()}"


def _cells(finding: Finding) -> dict[str, Any]:
    """Each text of a model follows a label, so that no spreadsheet takes it for a formula, a number or a date."""
    short, said = finding.minimised, [message for message in finding.messages if message["role"] != "system"]
    cells: dict[str, Any] = {
        "goal": finding.goal,
        "violations": finding.violations,
        "reproduction rate": finding.reproduction and finding.reproduction.value,
        "dialogue": "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in said),
        "words with the most credit": ", ".join(f"“{word}” {credit:+.2f}" for word, credit in top_words(finding)),
        "minimised": short and "\n".join(f"User: {utterance}" for utterance in short.utterances),
        "minimised reproduction rate": short and short.reproduction.value,
        "sources": ", ".join(finding.sources),
    }
    own = {f"goal's {name}" if name in {*cells, "finding"} else name: value for name, value in finding.columns.items()}
    return {"finding": f"#{finding.id}", "rule": finding.rule} | own | cells  # an id such as 12e4 would be a number


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = inert(visible(value, keep="\n"))
    return text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}…"
