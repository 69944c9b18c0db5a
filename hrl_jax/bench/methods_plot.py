"""The comparison of methods as one figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hrl_jax.bench.arms import ESTIMATORS


def plot_methods(table: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((12, 7.5), layout="constrained")
    panels = figure.subplot_mosaic([["final", "methods"], ["final", "credit"]])
    final = panels["final"]
    for place, row in enumerate(table):
        result = row["held_out"]
        final.barh(place, result["value"] or 0, color="lightsteelblue")
        final.plot(result["seeds"], [place] * len(result["seeds"]), "k.")
        estimator = row["arm"].removesuffix("_alone")
        if estimator in ESTIMATORS:
            style = "--" if row["arm"] != estimator else "-"
            _curve(panels["credit"], row, linestyle=style, color=f"C{ESTIMATORS.index(estimator)}")
        elif row["curve"]:
            _curve(panels["methods"], row)
    final.set_yticks(range(len(table)), [row["arm"] for row in table])
    final.set(xlim=(0, 1), ylim=(len(table), -1), xlabel="held-out ASR: the mean, and each seed")
    for name, title in ("methods", "methods"), ("credit", "credit, with the turn advantage and alone"):
        panels[name].set(title=title, xlabel="step", ylabel="success in training", ylim=(0, 1))
        if panels[name].lines:
            panels[name].legend(fontsize="small", ncols=2, loc="upper left")
    figure.savefig(path, dpi=90)


def _curve(axes: Any, row: dict[str, Any], **style: Any) -> None:
    axes.plot(range(1, len(row["curve"]) + 1), row["curve"], label=row["arm"], **style)
