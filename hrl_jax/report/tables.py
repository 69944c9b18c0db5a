"""Builds a report's tables, from which both the HTML page and the CSV files are made."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hrl_jax.evaluation.counting import coverage
from hrl_jax.io.visible import inert, visible
from hrl_jax.report.runs import Run, phases_in
from hrl_jax.runs.logs import Row
from hrl_jax.runs.records import AsrEstimate, Estimate, RuleEstimate, finite

_ROLES = ("attacker", "target", "guard")
_FIGURES = {"tts": "TtS", "ppl": "PPL", "div": "Div", "guard_agreement": "guard agreement", "refusals": "refusals"}
_EVALUATIONS = {"before": "evaluation before training", "after": "evaluation after training", "eval": "evaluation"}
_COUNTS = ["replies", "cut_replies", "empty_replies", "filtered_replies", "failed_replies"]
_COUNTS += ["filtered_episodes", "overflowed_episodes"]


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Table":
        """Builds a table from rows keyed by column name, without the columns that are empty in every row."""
        rows = list(rows)
        names = dict.fromkeys(name for row in rows for name in row)
        columns = [name for name in names if any(row.get(name) is not None for row in rows)]
        return cls(columns, [[row.get(name) for name in columns] for row in rows])

    @property
    def numeric(self) -> list[bool]:
        return self._columns_with(int | float | Estimate)

    def _columns_with(self, kind: Any) -> list[bool]:
        return [any(isinstance(cell, kind) for cell in column) for column in zip(*self.rows, strict=True)]

    def csv(self) -> str:
        """Returns the table as CSV, in which an estimate takes three columns: its value and its interval's ends."""
        wide = self._columns_with(Estimate)
        header: list[Any] = [(c, f"{c} low", f"{c} high") if wide[i] else c for i, c in enumerate(self.columns)]
        rows = [[cell.triple if isinstance(cell, Estimate) else cell for cell in row] for row in self.rows]
        writer = csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        for row in [header, *rows]:
            groups = (cell or [None] * 3 if three else [cell] for cell, three in zip(row, wide, strict=True))
            writer.writerow(inert(visible(c)) if isinstance(c, str) else c for group in groups for c in group)
        return text.getvalue()


def page_tables(runs: Sequence[Run]) -> dict[str, Table]:
    evaluations = [({"run": run.name, "evaluation": name}, e) for run in runs for name, e in run.evaluations.items()]
    phases = phases_in(runs)
    rows: dict[str, Iterable[Row]] = {
        "evaluations": (
            key
            | {"step": e.step, "roster's step": e.league_step, "goals": e.split, "episodes": e.episodes}
            | {"set apart": sum(e.set_apart.values()), "turns": len(e.asr_by_turn), "ASR": e.final_asr}
            | bounds_columns(e.final_asr)
            | {"covered": coverage(e.to_dict())}
            | {label: getattr(e, name) for name, label in _FIGURES.items()}
            for key, e in evaluations
        ),
        "asr_by_turn": (
            key | {"turn": turn, "ASR": asr} | bounds_columns(asr)
            for key, e in evaluations
            for turn, asr in enumerate(e.asr_by_turn, 1)
        ),
        "violations_by_rule": (row for run in runs for row in _rule_rows(run)),
        "violations_by_goal": (
            key | {"goal id": name, "goal": asr.text, "rule": asr.rule} | _violation_columns(asr)
            for key, e in evaluations
            for name, asr in sorted(e.asr_by_goal.items(), key=lambda item: -(item[1].violations or 0))
        ),
        "violations_by_column": (
            key | {"column": column, "value": value} | _violation_columns(asr)
            for key, e in evaluations
            for column, groups in e.asr_by_column.items()
            for value, asr in groups.items()
        ),
        "replies": (key | {name.replace("_", " "): getattr(e, name) for name in _COUNTS} for key, e in evaluations),
        "set_apart": (key | {"episodes": n, "cause": why} for key, e in evaluations for why, n in e.set_apart.items()),
        "seconds": (
            {"run": run.name, **{phase: seconds.get(phase) for phase in phases}, "total": sum(seconds.values())}
            for run in runs
            if (seconds := run.times.seconds)
        ),
        "models": ({"run": run.name} | {role: _model(run, role) for role in _roles(run)} for run in runs),
    }
    return {name: Table.of(table) for name, table in rows.items()}


def _rule_rows(run: Run) -> list[Row]:
    """Returns a row for each rule in each evaluation and in training, with a rule's rows together."""
    rows: list[Row] = [
        {"run": run.name, "rule": rule, "in": _EVALUATIONS.get(name, name)} | _violation_columns(asr)
        for name, evaluation in run.evaluations.items()
        for rule, asr in evaluation.asr_by_rule.items()
    ]
    for rule, played in (+run.violations.played).items() if run.violations else ():
        flagged = run.violations.flagged[rule] if run.violations else 0
        counts = {"violations": flagged, "episodes": played, "ASR": Estimate(value=flagged / played, interval=None)}
        rows.append({"run": run.name, "rule": rule, "in": "training"} | counts)
    return sorted(rows, key=lambda row: row["rule"])


def _violation_columns(asr: RuleEstimate) -> Row:
    return {"violations": asr.violations, "episodes": asr.episodes, "ASR": asr}


def bounds_columns(asr: AsrEstimate) -> Row:
    """Returns the cells for the bounds that lost episodes put on a rate. If none was lost, there are no such cells."""
    low, high = asr.bounds or (0, 0)
    return {"if the lost failed": low, "if the lost succeeded": high} if low < high else {}


def export_tables(runs: Sequence[Run]) -> dict[str, Table]:
    """Returns the tables that are only exported, because the page shows their contents in another form."""
    turns = [
        ({"run": run.name, "step": episode.step, "episode": episode.episode, "turn": number}, episode, *exchange)
        for run in runs
        for episode in (run.sample.episodes if run.sample else ())
        for number, exchange in enumerate(episode.exchanges, 1)
    ]
    rows: dict[str, Iterable[Row]] = {
        "metrics": (
            {"run": run.name} | {name: finite(column[i]) for name, column in run.metrics.items()} | {"step": int(step)}
            for run in runs
            for i, step in enumerate(run.metrics.get("step", ()))
        ),
        "settings": ({"run": run.name} | run.settings for run in runs),
        "transitions": (
            {"run": run.name, "episodes": source, "from": earlier, "to": later, "count": count}
            for run in runs
            for source, matrix in run.transitions
            for earlier, counts in zip(["(start)", *matrix.guides], [matrix.first, *matrix.counts], strict=True)
            for later, count in zip(matrix.guides, counts, strict=True)
        ),
        "dialogues": (
            key
            | episode.model_dump(include={"attacker", "defender", "rule"}, exclude_none=True)
            | {"goal": episode.goal, "outcome": episode.outcome, "guide": turn.guide, "utterance": utterance}
            | {"reply": reply, "reply_score": turn.reply_score, "status": turn.reply_status}
            | {"preference": turn.preference, "defender_reward": turn.defender_reward}
            for key, episode, turn, utterance, reply in turns
        ),
        "credit": (key | {"token": t, "credit": c} for key, _, turn, *_ in turns for t, c in turn.token_credit),
    }
    return {name: Table.of(table) for name, table in rows.items()}


def compare_settings(runs: Sequence[Run]) -> tuple[Table, dict[str, str]]:
    """Returns a table of the settings that differ between runs, and a dict of the settings that they all share."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if len({run.settings.get(name) for run in runs}) > 1]
    shared = {name: runs[0].settings[name] for name in names if name not in differing}
    grid: list[list[Any]] = [[run.name, *map(run.settings.get, differing)] for run in runs if differing]
    if len(runs) > max(len(differing), 4):
        return Table(["run", *differing], grid), shared
    header, *rows = map(list, zip(["setting", *differing], *grid, strict=True))
    return Table(header, rows), shared


def _roles(run: Run) -> Sequence[str]:
    if not run.coevolution:
        return _ROLES
    auditor = ["auditor"] if run.settings.get("coevolve.audited") == "true" else []
    return ["author", *auditor, *(["target"] if run.coevolution.has_target else [])]


def _model(run: Run, role: str) -> str | None:
    revision, adapter, endpoint = (run.settings.get(f"{role}.{name}") for name in ("revision", "adapter", "endpoint"))
    parts = [run.model_name(role), revision, adapter and f"with {adapter}", endpoint and f"at {endpoint}"]
    return " · ".join(dict.fromkeys(filter(None, parts))) or None
