"""The report's tables and plot of a co-evolution."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hrl_jax.coevolution.tasks import HALVES
from hrl_jax.report.coevolutions import Coevolution
from hrl_jax.report.figures import add_legend, colour, line_style
from hrl_jax.report.runs import Run
from hrl_jax.report.tables import Table
from hrl_jax.runs.logs import Row

MOST_ROWS = 500  # of a table of answers or counter-examples on the page; the export has them all

_TABLES = ("coevolution_rounds", "best_answers", "answers", "drift", "counter_examples")
_YES_NO = {True: "yes", False: "no"}


def coevolution_tables(runs: Sequence[Run]) -> dict[str, Table]:
    tables: dict[str, list[Row]] = {name: [] for name in _TABLES}
    for run in runs:
        for name, row in _rows(run.coevolution) if run.coevolution else ():
            tables[name].append({"run": run.name} | row)
    return {name: Table.of(rows) for name, rows in tables.items()}


def _rows(coevolution: Coevolution) -> Iterator[tuple[str, Row]]:
    """Yields (table name, row) for every row that a co-evolution adds to the report's tables."""
    for played in coevolution.rounds:
        answers = {"best": played.best, "last": played.last}
        scores = {f"{which}: {half}": getattr(answers[which], half) for which in answers for half in HALVES}
        yield "coevolution_rounds", {"round": played.step} | scores | played.counts
    peaks: dict[str, float] = {}
    for answer in coevolution.answers:
        key: Row = {"task": answer.task, "round": answer.step, "selection": answer.selection, "report": answer.report}
        flags = {"best": answer.best, "verified": answer.verified, "drifted": answer.drift}
        yield "answers", key | {name: _YES_NO[flag] for name, flag in flags.items()} | {"answer": answer.text}
        if answer.best:
            yield "best_answers", key | {"verified": _YES_NO[answer.verified], "answer": answer.text}
        peaks[answer.task] = max(peaks.get(answer.task, 0), answer.selection)
        if answer.drift:
            yield "drift", key | {"best earlier selection": peaks[answer.task], "answer": answer.text}
    for example in coevolution.counter_examples:
        key = {"task": example.task, "round": example.step, "shared by": example.source}
        texts = {"case": example.case, "critique": example.critique, "verifier's note": example.note}
        yield "counter_examples", key | {"breaks the best answer": _YES_NO[example.breaks_best]} | texts


def scores_by_round(figure: Any, runs: Sequence[Run]) -> None:
    """Draws the scores of the best and of the last answers on each half of the anchor, with a line for each run."""
    played = {index: run.coevolution.rounds for index, run in enumerate(runs) if run.coevolution}
    if not (played := {index: rounds for index, rounds in played.items() if rounds}):
        return
    panels, lines = [(which, half) for which in ("best", "last") for half in HALVES], {}
    for axes, (which, half) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        for order, (index, rounds) in enumerate(played.items()):
            value, low, high = np.array([getattr(getattr(r, which), half).triple for r in rounds], float).T
            shift = (order - (len(played) - 1) / 2) * min(0.08, 0.4 / len(played))  # so that no interval hides another
            x = np.array([r.step for r in rounds]) + shift
            axes.vlines(x, low, high, color=colour(index), alpha=0.45, linewidth=2)
            (lines[index],) = axes.plot(x, value, marker="o", markersize=3.5, linewidth=1.6, **line_style(index))
        axes.set(title=f"{which.capitalize()} answers, {half} half", xlabel="round", ylim=(-0.03, 1.03))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(axis="y")
    add_legend(figure, runs, lines, 2.3)
