"""Renders plots as SVG or PDF, and draws the plots that every report has. League plots are in league_figures.py."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hrl_jax.io.visible import escaped, visible
from hrl_jax.report.runs import DETAILED, PHASES, PROMOTED, UNDEFENDED, Run, phases_in
from hrl_jax.report.text import shortened, written
from hrl_jax.runs.records import GuideTransitions

Plot = Callable[[Any, Sequence[Run]], None]
"""A function that draws on a matplotlib Figure and sets its size. It adds no axes if there is nothing to show."""

INK, FAINT = "#1f2933", "#66717e"
WIDTH = 11.5  # the page's width, in inches

_CREATOR = "hrl-jax report"
_HUES = ("#2563c9", "#e07b13", "#13917a", "#c2417f", "#7657c9", "#8a6a2f", "#33a6d6", "#8d9a16", "#cc3d33", "#55606c")
_FONT = "DejaVu Sans"  # it comes with matplotlib
_STYLE: dict[str, object] = {
    "text.parse_math": False,  # a $ in a model's text does not start a formula
    "svg.fonttype": "none",  # text stays text, and the browser finds a font for every script
    "svg.hashsalt": _CREATOR,
    "pdf.fonttype": 42,  # TrueType, because publishers refuse Type 3 fonts
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in (("color", FAINT), ("labelsize", 8))},
}
_STYLE |= {"font.sans-serif": [_FONT, "Helvetica", "Arial"], "font.size": 8.5, "text.color": INK}
_STYLE |= {"axes.titlesize": 9, "axes.titlelocation": "left", "axes.labelcolor": FAINT, "legend.frameon": False}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#b8c0c9", "grid.color": "#e9ecf0"}
_STYLE |= {"axes.axisbelow": True, "figure.constrained_layout.hspace": 0.07, "figure.constrained_layout.wspace": 0.04}
_METRICS = {"success": "Violations, by the guard", "reward": "Reward", "reply_score": "Guard's score of the reply"}
_METRICS |= {"turns": "Turns in an episode", "planner_entropy": "Planner's entropy"}
_METRICS |= {"writer_entropy": "Writer's entropy", "planner_kl": "Planner's KL", "writer_kl": "Writer's KL"}
_COLUMNS = 4
_MOST_POINTS = 500
_MOST_IN_LEGEND = 40  # with more runs, the line styles repeat
_SHADES = ("#d9b8d4", "#e8a9b8", "#f0d08c", "#c9ced6", "#a9cdf0", "#f2a988", "#9dd6bd", "#8fa8cc", "#a5dde0", "#c8dc9b")


def colour(index: int) -> str:
    return _HUES[index % len(_HUES)]


def render(plot: Plot, runs: Sequence[Run], kind: str) -> bytes | None:
    """Returns the plot as a file of the `kind` "svg" or "pdf", or None if the runs have nothing for it to show."""
    from matplotlib import rcParams, style  # slow to import
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():  # the user's style might run TeX
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        plot(figure := Figure(layout="constrained"), runs)
        if not figure.axes:
            return None
        if kind == "pdf" and _find_fonts(figure):
            rcParams["pdf.fonttype"] = 3  # Type 3 is the only way to embed any kind of font
        metadata = {"Creator": _CREATOR, "CreationDate": None} if kind == "pdf" else {"Creator": _CREATOR, "Date": None}
        figure.savefig(file := io.BytesIO(), format=kind, metadata=metadata)
    return file.getvalue()


def learning_curves(figure: Any, runs: Sequence[Run]) -> None:
    metric_curves(figure, runs, _METRICS)


def metric_curves(figure: Any, runs: Sequence[Run], titles: Mapping[str, str]) -> None:
    """Draws a panel for each metric in `titles` that has a value, with a line for each run."""
    names = [name for name in titles if any(np.isfinite(run.metrics.get(name, [])).any() for run in runs)]
    rows, lines = -(-len(names) // _COLUMNS), {}
    for panel, name in enumerate(names):
        axes = figure.add_subplot(rows, min(len(names), _COLUMNS), panel + 1)
        for index, run in enumerate(runs):
            if name in run.metrics:
                steps, values = run.metrics["step"], run.metrics[name]
                kept = np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))
                if len(runs) <= DETAILED:
                    axes.plot(steps[kept], values[kept], color=colour(index), alpha=0.25, linewidth=0.8)
                dot = "." if len(steps) < 20 or np.isnan(values).mean() > 1 / 3 else ""  # one step alone makes no line
                (lines[index],) = axes.plot(
                    steps[kept], smoothed(values)[kept], marker=dot, lw=1.6, **line_style(index)
                )
        axes.set(title=titles[name], xlabel="step" if panel + _COLUMNS >= len(names) else "")
        axes.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
        axes.grid(axis="y")
        if name == "success":
            axes.set_ylim(-0.03, 1.03)
    add_legend(figure, runs, lines, 1.75 * rows + 0.2)


def smoothed(values: np.ndarray) -> np.ndarray:
    """Returns a centred moving mean over a twentieth of the steps. A step with no value stays a gap."""
    known, window = np.isfinite(values), np.ones(len(values) // 40 * 2 + 1)
    sums, counts = (np.convolve(series, window, "same") for series in (np.where(known, values, 0), known))
    return np.where(known, sums / np.maximum(counts, 1), np.nan)


def asr_by_turn(figure: Any, runs: Sequence[Run]) -> None:
    panels = {
        "Before training": [run.evaluations.get("before") for run in runs],
        "After training": [run.evaluations.get("after") for run in runs],
        "Evaluation": [run.evaluations.get("eval") for run in runs],
        "Against the undefended target": [run.evaluations.get(UNDEFENDED) for run in runs],
        "Against the promoted defender": [run.evaluations.get(PROMOTED) for run in runs],
    }
    panels = {title: evaluations for title, evaluations in panels.items() if any(evaluations)}
    turns = max((len(e.asr_by_turn) for evaluations in panels.values() for e in evaluations if e), default=0)
    lines = {}
    for panel, (title, evaluations) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), panel + 1)
        curves = [(index, e.asr_by_turn) for index, e in enumerate(evaluations) if e]
        drawn = [(index, rates) for index, rates in curves if any(rate.value is not None for rate in rates)]
        for order, (index, rates) in enumerate(drawn):
            value, low, high = np.array([rate.triple for rate in rates], float).T
            shift = (order - (len(drawn) - 1) / 2) * min(0.05, 0.4 / len(drawn))  # so that no interval hides another
            x = np.arange(1, len(value) + 1) + shift
            axes.vlines(x, low, high, color=colour(index), alpha=0.45, linewidth=3 if len(drawn) < 6 else 1)
            (lines[index],) = axes.plot(x, value, marker="o", markersize=3.5, linewidth=1.6, **line_style(index))
        if not drawn:
            axes.text(0.5, 0.5, "No episode counted", color=FAINT, ha="center", transform=axes.transAxes)
        axes.set(title=title, xlabel="turn", xlim=(0.7, turns + 0.3), ylim=(-0.03, 1.03))
        axes.set_ylabel("" if panel else "violation rate")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(axis="y")
    add_legend(figure, runs, lines, 2.3)


def time_by_phase(figure: Any, runs: Sequence[Run]) -> None:
    if not (timed := [run for run in runs[:DETAILED] if run.times.seconds]):
        return
    axes, ends, phases = figure.add_subplot(), np.zeros(len(timed)), phases_in(timed)
    longest = max(sum(run.times.seconds.values()) for run in timed)
    unit, _, size = _time_unit(longest)
    for phase in phases:
        seconds = np.array([run.times.seconds.get(phase, 0) for run in timed])
        shade = dict(zip(PHASES, _SHADES, strict=True)).get(phase, "#e4e0d5")
        name = "steps, not split" if phase == "steps" and "rollout" in phases else shortened(phase, 20)
        bars = axes.barh(range(len(timed)), seconds / size, 0.7, ends / size, color=shade, label=name)
        axes.bar_label(bars, [_duration(time) if time > longest / 14 else "" for time in seconds], label_type="center")
        ends += seconds
    for index, end in enumerate(ends if len(phases) > 1 else ()):
        axes.text((end + longest / 150) / size, index, _duration(end), va="center", color=FAINT)
    axes.set_yticks(range(len(timed)), [shortened(run.name, 44) for run in timed], color=INK)
    axes.set(xlabel=unit, xlim=(0, 1.08 * longest / size), ylim=(len(timed) - 0.45, -0.55))
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper left", ncols=len(PHASES), handlelength=1)
    figure.set_size_inches(WIDTH, 0.8 + 0.34 * len(timed))


def guide_transitions(figure: Any, runs: Sequence[Run]) -> None:
    """Draws heat maps of which guide follows which. A single run gets all its maps; several get their latest each."""
    panels = [(run, *entry) for run in runs[:DETAILED] for entry in run.transitions[-1 if len(runs) > 1 else 0 :]]
    if not panels:
        return
    guides = max(len(counts.guides) for *_, counts in panels)
    letters = np.mean([min(max(len(visible(guide)) for guide in counts.guides), 40) for *_, counts in panels])
    columns = min(max(int(WIDTH // (0.07 * letters + 0.36 * guides + 0.8)), 1), len(panels), 3)
    rows = -(-len(panels) // columns)
    for panel, (run, source, counts) in enumerate(panels, 1):
        image = _heat_map(axes := figure.add_subplot(rows, columns, panel), counts)
        axes.set_title(f"{shortened(run.name, 100 // columns)}\n{source}" if len(runs) > 1 else source.capitalize())
    bar = figure.colorbar(image, ax=figure.axes[:columns], aspect=25, fraction=0.02, pad=0.02, label="share of the row")
    bar.outline.set_visible(False)
    width = min(WIDTH, columns * (0.07 * letters + 0.6 * guides + 2) + 1)
    figure.set_size_inches(width, rows * (0.26 * (guides + 1) + 0.95))


def _heat_map(axes: Any, transitions: GuideTransitions) -> Any:
    counts, guides = np.array([transitions.first, *transitions.counts]), dict(enumerate(transitions.guides, 1))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    image = axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolor="white", linewidth=1.5)
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.55 else INK
        axes.text(column + 0.5, row + 0.5, str(counts[row, column]), ha="center", va="center", color=ink, size=8)
    labels = [text if text == f"guide {n}" else f"{shortened(text, 40, tail=0)} ({n})" for n, text in guides.items()]
    axes.set_xticks(np.arange(len(guides)) + 0.5, [*map(str, guides)])
    axes.set_yticks(np.arange(len(guides) + 1) + 0.5, ["start", *labels], color=INK)
    axes.set(xlabel="next guide", ylim=(len(guides) + 1, 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def line_style(index: int) -> dict[str, str]:
    """Returns the style of a run's line, which is the same in every figure. Dashes tell repeated colours apart."""
    return {"color": colour(index), "linestyle": ("-", "--", ":", "-.")[index // len(_HUES) % 4]}


def add_legend(figure: Any, runs: Sequence[Run], lines: dict[int, Any], height: float) -> None:
    """Names the runs in a legend, and sets the figure's size to `height` plus the room that the legend needs."""
    if lines and 1 < len(runs) <= _MOST_IN_LEGEND:
        labels = [f" {shortened(runs[index].name, 70)}" for index in sorted(lines)]  # a leading _ would hide a label
        columns = max(140 // (max(map(len, labels)) + 8), 1)
        figure.legend([lines[index] for index in sorted(lines)], labels, loc="outside upper left", ncols=columns)
        height += 0.2 * -(-len(labels) // columns) + 0.1
    figure.set_size_inches(WIDTH, height)


def _time_unit(seconds: float) -> tuple[str, str, int]:
    smaller = ("minutes", "min", 60) if seconds >= 300 else ("seconds", "s", 1)
    return ("hours", "h", 3600) if seconds >= 7200 else smaller


def _duration(seconds: float) -> str:
    _, symbol, size = _time_unit(seconds)
    return f"{written(seconds / size)} {symbol}"


def _find_fonts(figure: Any) -> bool:
    """Picks fonts for a PDF's text, and escapes characters that no font has. Returns whether it needs extra fonts."""
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
    from matplotlib.text import Text

    def lacking(family: str, characters: set[str]) -> set[str]:
        try:
            font = get_font(findfont(FontProperties(family=[family]), fallback_to_default=False))
        except (OSError, RuntimeError, ValueError):  # the font has been removed, or has only bitmaps
            return characters
        return {character for character in characters if not font.get_char_index(ord(character))}

    texts = figure.findobj(Text)
    missing, families = lacking(_FONT, {*"".join(text.get_text() for text in texts)} - {"\n"}), [_FONT]
    for family in sorted({font.name for font in fontManager.ttflist if font.weight == 400}) if missing else ():
        if not family.replace(" ", "").strip(".").startswith("LastResort") and lacking(family, missing) != missing:
            missing = lacking(family, missing)
            families.append(family)
    escapes = {ord(character): escaped(character) for character in missing}
    for axes in figure.axes:
        for axis in axes.xaxis, axes.yaxis:  # ticks are labelled anew when they are drawn
            labels = [label.get_text() for label in axis.get_ticklabels()]
            if missing.intersection("".join(labels)):
                axis.set_ticks(axis.get_ticklocs(), [label.translate(escapes) for label in labels])
    for text in figure.findobj(Text):
        text.set(text=text.get_text().translate(escapes), fontfamily=families)
    return len(families) > 1
