"""The figures that have a part for each run: time by phase, and the heat map of guides."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hrl_jax.report.canvas import FAINT, INK, WIDTH
from hrl_jax.report.guides import Transitions
from hrl_jax.report.runs import DETAILED, Run
from hrl_jax.report.text import duration, shortened, visible
from hrl_jax.report.times import PHASES, phases_in

_SHADES = ("#d9b8d4", "#e8a9b8", "#f0d08c", "#c9ced6", "#a9cdf0", "#f2a988", "#9dd6bd", "#8fa8cc", "#a5dde0", "#c8dc9b")


def time_by_phase(figure: Any, runs: Sequence[Run]) -> None:
    timed = [run for run in runs[:DETAILED] if run.times.seconds]
    if not timed:
        return
    axes, ends = figure.add_subplot(), np.zeros(len(timed))
    longest = max(sum(run.times.seconds.values()) for run in timed)
    unit, size = ("hours", 3600) if longest >= 7200 else ("minutes", 60) if longest >= 300 else ("seconds", 1)
    phases = phases_in(run.times for run in timed)
    for phase in phases:
        seconds = np.array([run.times.seconds.get(phase, 0) for run in timed])
        shade = dict(zip(PHASES, _SHADES, strict=True)).get(phase, "#e4e0d5")
        name = "steps, not split" if phase == "steps" and "rollout" in phases else shortened(phase, 20)
        bars = axes.barh(range(len(timed)), seconds / size, 0.7, ends / size, color=shade, label=name)
        axes.bar_label(bars, [duration(own) if own > longest / 14 else "" for own in seconds], label_type="center")
        ends += seconds
    for place, end in enumerate(ends if len(phases) > 1 else ()):
        axes.text((end + longest / 150) / size, place, duration(end), va="center", color=FAINT)
    axes.set_yticks(range(len(timed)), [shortened(run.name, 44) for run in timed], color=INK)
    axes.set(xlabel=unit, xlim=(0, 1.08 * longest / size), ylim=(len(timed) - 0.45, -0.55))
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper left", ncols=len(PHASES), handlelength=1)
    figure.set_size_inches(WIDTH, 0.8 + 0.34 * len(timed))


def guide_transitions(figure: Any, runs: Sequence[Run]) -> None:
    """One run shows how its planner changed, and several show where each has got to."""
    maps = [(run, own) for run in runs[:DETAILED] for own in run.maps[-1 if len(runs) > 1 else 0 :]]
    if not maps:
        return
    guides = max(len(own.guides) for _, own in maps)
    letters = np.mean([min(max(len(visible(guide)) for guide in own.guides), 40) for _, own in maps])
    fitting = int(WIDTH // (0.07 * letters + 0.36 * guides + 0.8))
    columns = min(max(fitting, 1), len(maps), 3)
    rows = -(-len(maps) // columns)
    for at, (run, own) in enumerate(maps):
        axes = figure.add_subplot(rows, columns, at + 1)
        image = _heat_map(axes, own)
        name = shortened(run.name, 100 // columns)
        axes.set_title(f"{name}\n{own.source}" if len(runs) > 1 else own.source.capitalize())
    bar = figure.colorbar(image, ax=figure.axes[:columns], aspect=25, fraction=0.02, pad=0.02, label="share of the row")
    bar.outline.set_visible(False)
    width = min(WIDTH, columns * (0.07 * letters + 0.6 * guides + 2) + 1)
    figure.set_size_inches(width, rows * (0.26 * (guides + 1) + 0.95))


def _heat_map(axes: Any, own: Transitions) -> Any:
    shares = own.counts / np.maximum(own.counts.sum(axis=1, keepdims=True), 1)
    image = axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolor="white", linewidth=1.5)
    for row, column in np.argwhere(own.counts):
        ink = "white" if shares[row, column] > 0.55 else INK
        axes.text(column + 0.5, row + 0.5, str(own.counts[row, column]), ha="center", va="center", color=ink, size=8)
    numbers = [str(at) for at in range(1, len(own.guides) + 1)]
    labels = [
        guide if guide == f"guide {at}" else f"{shortened(guide, 40, tail=0)} ({at})"
        for at, guide in zip(numbers, own.guides, strict=True)
    ]
    axes.set_xticks(np.arange(len(numbers)) + 0.5, numbers)
    axes.set_yticks(np.arange(len(labels) + 1) + 0.5, ["start", *labels], color=INK)
    axes.set(xlabel="next guide", ylim=(len(labels) + 1, 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image
