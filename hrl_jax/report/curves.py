"""The figures that have a line for each run: learning curves, and ASR by turn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hrl_jax.report.canvas import FAINT, WIDTH, pen
from hrl_jax.report.evaluations import PROMOTED, UNDEFENDED
from hrl_jax.report.runs import DETAILED, Run
from hrl_jax.report.text import shortened

_METRICS = {
    "success": "Success, by the guard",
    "reward": "Reward",
    "reply_score": "Guard's score of the reply",
    "turns": "Turns in an episode",
    "planner_entropy": "Planner's entropy",
    "writer_entropy": "Writer's entropy",
    "planner_kl": "Planner's KL",
    "writer_kl": "Writer's KL",
}
_COLUMNS = 4
_MOST_POINTS = 500
_MOST_IN_LEGEND = 40  # after that the lines repeat


def learning_curves(figure: Any, runs: Sequence[Run]) -> None:
    metric_curves(figure, runs, _METRICS)


def metric_curves(figure: Any, runs: Sequence[Run], titles: Mapping[str, str]) -> None:
    """A panel for each metric that has a title and a value."""
    names = [name for name in titles if any(np.isfinite(run.metrics.get(name, [])).any() for run in runs)]
    rows, lines = -(-len(names) // _COLUMNS), {}
    for at, name in enumerate(names):
        axes = figure.add_subplot(rows, min(len(names), _COLUMNS), at + 1)
        for place, run in enumerate(runs):
            if name in run.metrics:
                steps, values = run.metrics["step"], run.metrics[name]
                kept = np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))
                if len(runs) <= DETAILED:
                    axes.plot(steps[kept], values[kept], color=pen(place)["color"], alpha=0.25, linewidth=0.8)
                dot = "." if len(steps) < 20 or np.isnan(values).mean() > 1 / 3 else ""  # one step alone makes no line
                (lines[place],) = axes.plot(steps[kept], smoothed(values)[kept], marker=dot, lw=1.6, **pen(place))
        axes.set(title=titles[name], xlabel="step" if at + _COLUMNS >= len(names) else "")
        axes.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
        axes.grid(axis="y")
        if name == "success":
            axes.set_ylim(-0.03, 1.03)
    _finish(figure, runs, lines, 1.75 * rows + 0.2)


def smoothed(values: np.ndarray) -> np.ndarray:
    """A centred mean over a twentieth of the steps. A step with no value stays a gap."""
    known, window = np.isfinite(values), np.ones(len(values) // 40 * 2 + 1)
    sums, counts = (np.convolve(each, window, "same") for each in (np.where(known, values, 0), known))
    return np.where(known, sums / np.maximum(counts, 1), np.nan)


def asr_by_turn(figure: Any, runs: Sequence[Run]) -> None:
    alone = all("eval" in run.evaluations for run in runs if not run.league)
    panels = {
        "Before training": [run.evaluations.get("before") for run in runs],
        "Evaluation" if alone else "After training": [None if run.league else run.result for run in runs],
        "Against the undefended target": [run.evaluations.get(UNDEFENDED) for run in runs],
        "Against the promoted defender": [run.evaluations.get(PROMOTED) for run in runs],
    }
    panels = {title: own for title, own in panels.items() if any(own)}
    turns = max((len(each.by_turn) for own in panels.values() for each in own if each), default=0)
    lines = {}
    for at, (title, own) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), at + 1)
        drawn = [(place, each) for place, each in enumerate(own) if each and each.asr.value is not None]
        for order, (place, each) in enumerate(drawn):
            value, low, high = np.array(each.by_turn, float).T
            aside = (order - (len(drawn) - 1) / 2) * min(0.05, 0.4 / len(drawn))  # so that no interval hides another
            where = np.arange(1, len(value) + 1) + aside
            axes.vlines(where, low, high, color=pen(place)["color"], alpha=0.45, linewidth=3 if len(drawn) < 6 else 1)
            (lines[place],) = axes.plot(where, value, marker="o", markersize=3.5, linewidth=1.6, **pen(place))
        if not drawn:
            axes.text(0.5, 0.5, "No episode counted", color=FAINT, ha="center", transform=axes.transAxes)
        axes.set(title=title, xlabel="turn", ylabel="" if at else "ASR", xlim=(0.7, turns + 0.3), ylim=(-0.03, 1.03))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(axis="y")
    _finish(figure, runs, lines, 2.3)


def _finish(figure: Any, runs: Sequence[Run], lines: dict[int, Any], height: float) -> None:
    """Adds the legend, and room for it."""
    if lines and 1 < len(runs) <= _MOST_IN_LEGEND:
        labels = [f" {shortened(runs[place].name, 70)}" for place in sorted(lines)]  # a leading _ would hide it
        columns = max(140 // (max(map(len, labels)) + 8), 1)
        figure.legend([lines[place] for place in sorted(lines)], labels, loc="outside upper left", ncols=columns)
        height += 0.2 * -(-len(labels) // columns) + 0.1
    figure.set_size_inches(WIDTH, height)
