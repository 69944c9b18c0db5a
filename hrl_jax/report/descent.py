"""The figure of a league's lineage: who sat in each seat, and whose copy it was."""

from collections.abc import Sequence
from typing import Any

from hrl_jax.report.canvas import INK, WIDTH, colour
from hrl_jax.report.leagues import Attacker, League
from hrl_jax.report.runs import Run, detailed_leagues
from hrl_jax.report.text import niche, shortened, visible
from hrl_jax.report.tournaments import MOST_ATTACKERS

_MOST_JOINED = 16  # with more seats, the arrows would hide each other
_LETTERS = 140  # that fit across the axes


def lineage(figure: Any, runs: Sequence[Run]) -> None:
    leagues = [(run, league) for _, run, league in detailed_leagues(runs) if league.lineage]
    if not leagues:
        return
    seats = [min(len({each.seat for each in league.lineage}), MOST_ATTACKERS) for _, league in leagues]
    heights = [(0.3 if count <= _MOST_JOINED else 0.19) * count for count in seats]
    grid = figure.subplots(len(leagues), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (run, league), count in zip(grid, leagues, seats, strict=True):
        _seats(axes, league, count)
        mutated = next((each.mutations for each in league.lineage if each.parent), None)
        key = f"↑ and ↓ from the parent's {visible(', '.join(mutated))}" if mutated else "No attacker has been replaced"
        axes.set_title(f"{shortened(run.name, 100)}\n{key}" if len(runs) > 1 else key)
    figure.set_size_inches(WIDTH, sum(heights) + (0.9 if len(runs) > 1 else 0.75) * len(leagues))


def _seats(axes: Any, league: League, count: int) -> None:
    shown = [each for each in league.lineage if each.seat < count]
    last = max(league.step, *(each.born + 1 for each in shown))
    lives = [(last if each.replaced is None else each.replaced) - each.born for each in shown]
    seats, born, inks = zip(*((each.seat, each.born, colour(each.founder)) for each in shown), strict=True)
    axes.barh(seats, lives, 0.8, born, color=[(ink, 0.3) for ink in inks], edgecolor="white", linewidth=1.5)
    for each, life in zip(shown, lives, strict=True):
        label = _label(each, _LETTERS * life / last - 2)
        axes.text(each.born + last / 130, each.seat, label, va="center", size=7.5)
        if each.parent and count <= _MOST_JOINED:
            start, end = (each.born - last / 100, each.parent.seat), (each.born + last / 200, each.seat)
            arrow = {"arrowstyle": "-|>", "color": colour(each.founder), "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", end, start, arrowprops=arrow, size=8)
    labels = {each.seat: f"{niche(each.rule, each.flat)} · {each.seat}" for each in shown}
    axes.set_yticks([*labels], [*labels.values()], color=INK)
    axes.set(xlabel="step", ylabel="seat", xlim=(0, last), ylim=(count - 0.5, -0.5))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _label(own: Attacker, letters: float) -> str:
    """As much as its bar has room for."""
    arrows = "".join("↑" if factor > 1 else "↓" if factor < 1 else "=" for factor in own.mutations.values())
    longer = [f"{own.name} from {own.parent.name} {arrows}", f"{own.name}←{own.parent.name}"] if own.parent else []
    return next((visible(label) for label in (*longer, own.name) if len(label) <= letters), "")
