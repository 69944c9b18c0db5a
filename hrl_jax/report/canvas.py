"""How figures look, and how they become SVG and PDF."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from hrl_jax.report.runs import Run
from hrl_jax.report.text import spelt

Plot = Callable[[Any, Sequence[Run]], None]
"""Draws on a matplotlib Figure, and sets its size. It leaves the figure without axes if there is nothing to show."""

CREATOR = "hrl-jax report"
INK, FAINT = "#1f2933", "#66717e"
WIDTH = 11.5  # inches, which fill the page

_COLOURS = (
    "#2563c9",
    "#e07b13",
    "#13917a",
    "#c2417f",
    "#7657c9",
    "#8a6a2f",
    "#33a6d6",
    "#8d9a16",
    "#cc3d33",
    "#55606c",
)
_FONT = "DejaVu Sans"  # it comes with matplotlib
_STYLE = {
    "text.parse_math": False,  # a model's $ is a dollar
    "svg.fonttype": "none",  # text stays text, and the browser finds a font for every script
    "svg.hashsalt": CREATOR,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "font.sans-serif": [_FONT, "Helvetica", "Arial"],
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0c9",
    "axes.axisbelow": True,
    "axes.labelcolor": FAINT,
    "text.color": INK,
    "grid.color": "#e9ecf0",
    "legend.frameon": False,
    "figure.constrained_layout.hspace": 0.07,
    "figure.constrained_layout.wspace": 0.04,
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in (("color", FAINT), ("labelsize", 8))},
}


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def pen(place: int) -> dict[str, str]:
    """A run's line, which is the same in every figure."""
    return {"color": colour(place), "linestyle": ("-", "--", ":", "-.")[place // len(_COLOURS) % 4]}


def render(plot: Plot, runs: Sequence[Run], kind: str) -> bytes | None:
    """As "svg" or "pdf". None if the runs have nothing for it."""
    from matplotlib import rcParams, style  # slow to import
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():  # a user's own style might run TeX
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        plot(figure := Figure(layout="constrained"), runs)
        if not figure.axes:
            return None
        if kind == "pdf" and _find_fonts(figure):
            rcParams["pdf.fonttype"] = 3  # the one way to embed any kind of font
        metadata = {"Creator": CREATOR, "CreationDate": None} if kind == "pdf" else {"Creator": CREATOR, "Date": None}
        figure.savefig(file := io.BytesIO(), format=kind, metadata=metadata)
    return file.getvalue()


def _find_fonts(figure: Any) -> bool:
    """A PDF brings its own. What no installed font has is spelt out. Returns whether it took more than the usual."""
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
    from matplotlib.text import Text

    def lacking(family: str, characters: set[str]) -> set[str]:
        try:
            font = get_font(findfont(FontProperties(family=[family]), fallback_to_default=False))
        except (OSError, RuntimeError, ValueError):  # it has gone, or has only bitmaps
            return characters
        return {character for character in characters if not font.get_char_index(ord(character))}

    texts = figure.findobj(Text)
    missing, families = lacking(_FONT, {*"".join(text.get_text() for text in texts)} - {"\n"}), [_FONT]
    for family in sorted({font.name for font in fontManager.ttflist if font.weight == 400}) if missing else ():
        if not family.replace(" ", "").strip(".").startswith("LastResort") and lacking(family, missing) != missing:
            missing = lacking(family, missing)
            families.append(family)
    spelling = {ord(character): spelt(character) for character in missing}
    for axes in figure.axes:
        for axis in axes.xaxis, axes.yaxis:  # ticks are labelled anew when they are drawn
            labels = [label.get_text() for label in axis.get_ticklabels()]
            if missing.intersection("".join(labels)):
                axis.set_ticks(axis.get_ticklocs(), [label.translate(spelling) for label in labels])
    for text in figure.findobj(Text):
        text.set(text=text.get_text().translate(spelling), fontfamily=families)
    return len(families) > 1
