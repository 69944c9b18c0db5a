"""The results as one figure."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hrl_jax.bench.options import COST, Shape
from hrl_jax.bench.quality import CEILING
from hrl_jax.bench.timing import Row

_COLUMNS = 3
_AXES = {"k": "k", "history": "history tokens", "utterance": "utterance tokens", "batch": "batch"}


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    panels: list[Callable[[Any], None]] = []
    for section in COST:
        if rows := results.get(section):
            panels.append(partial(_bars, section, _varying(rows, "")))
            swept = [axis for axis in _AXES if len({row[axis] for row in rows}) > 1]
            panels += [partial(_lines, section, axis, _varying(rows, axis)) for axis in swept]
    if rows := results.get("fidelity"):
        panels += [partial(_fidelity, reference, rows) for reference in ("shapley", "requery", "requery_without_j")]
    if rows := results.get("precision"):
        panels.append(partial(_precision, rows))

    columns, lines = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    figure = Figure((5.5 * columns, 4.5 * lines), layout="constrained")
    for index, panel in enumerate(panels):
        panel(figure.add_subplot(lines, columns, index + 1))
    figure.savefig(path, dpi=110)


def _varying(rows: Sequence[Row], axis: str) -> list[Row]:
    """The rows that are at the base sizes but for `axis`."""
    return [row for row in rows if all(row[name] == rows[0][name] for name in Shape._fields if name != axis)]


def _bars(section: str, rows: Sequence[Row], axes: Any) -> None:
    axes.bar_label(axes.barh([row["name"] for row in rows], [row["seconds"] for row in rows], log=True), fmt="%.3g")
    axes.set(title=section, xlabel="seconds")
    axes.tick_params(axis="y", labelsize="small")
    axes.margins(x=0.15)
    axes.invert_yaxis()


def _lines(section: str, axis: str, rows: Sequence[Row], axes: Any) -> None:
    for name in dict.fromkeys(row["name"] for row in rows):
        points = sorted((row[axis], row["seconds"]) for row in rows if row["name"] == name)
        if len(points) > 1:
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(title=section, xlabel=_AXES[axis], ylabel="seconds", yscale="log", xticks=sorted({r[axis] for r in rows}))
    axes.legend(fontsize="small")


def _fidelity(reference: str, rows: Sequence[Row], axes: Any) -> None:
    axes.set(xscale="log", xlabel="seconds a turn, with its history and padding", ylabel="mean rank correlation")
    axes.set_title("against " + reference.replace("_without_j", ", without J"))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_xlim(min(row["seconds"] for row in rows) / 2, max(row["seconds"] for row in rows) * 30)  # legend's room
    for index, row in enumerate(rows):
        mean, error = row[reference]["mean"], row[reference]["standard_error"]
        if mean is None or reference.startswith(row["name"]):  # a reference agrees with itself
            continue
        if row["name"] == CEILING and reference != "shapley":
            axes.axhline(mean, color="grey", linestyle="--")
        axes.errorbar(row["seconds"], mean, error, fmt="os^"[index % 3], color=f"C{index}", label=row["name"])
    axes.legend(loc="right", fontsize="small")


def _precision(rows: Sequence[Row], axes: Any) -> None:
    labels = [f"{row['name']}: {what}" for row in rows for what in ("credit", "bfloat16 noise")]
    axes.bar_label(axes.barh(labels, [row[what] for row in rows for what in ("credit", "noise")]), fmt="%.2g")
    axes.set_xscale("symlog", linthresh=1e-8)
    axes.set(title="precision", xlabel="median size")
    axes.margins(x=0.2)
    axes.invert_yaxis()
