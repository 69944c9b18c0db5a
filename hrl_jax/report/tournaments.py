"""The figures of a league's tournament: the payoff matrix and the ratings. Long lists go on in the next panel."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from hrl_jax.report.canvas import FAINT, INK, WIDTH, colour
from hrl_jax.report.leagues import Player, Tournament
from hrl_jax.report.runs import Run, detailed_leagues
from hrl_jax.report.text import niche, shortened

MOST_ATTACKERS = 96

_ROWS, _COLUMNS = 24, 16  # of a panel


def payoff_matrix(figure: Any, runs: Sequence[Run]) -> None:
    panels = [
        (run, played, rows, columns)
        for _, run, played in _tournaments(runs)
        for rows, columns in product(
            _parts(sorted(_best(played)), _ROWS), _parts(range(len(played.defenders)), _COLUMNS)
        )
    ]
    if not panels:
        return
    defenders = max(len(columns) for *_, columns in panels)
    letters = max(len(_label(each)) for _, played, *_ in panels for each in played.attackers)
    across = min(max(int((WIDTH - 0.6) // (0.065 * letters + 0.33 * defenders)), 1), len(panels), 3)
    grid, height = _grid(figure, [len(rows) for *_, rows, _ in panels], across)
    for axes, (run, played, rows, columns) in zip(grid, panels, strict=True):
        image = _heat_map(axes, played, rows, columns)
        axes.set_title(_title(f"Win rate after step {played.step}", run, runs, 100 // across))
    bar = figure.colorbar(image, ax=grid[:across], aspect=25, fraction=0.02, pad=0.02, label="the attacker's win rate")
    bar.outline.set_visible(False)
    figure.set_size_inches(min(WIDTH, across * (0.065 * letters + 1.1 * defenders + 1) + 1), height)


def elo_ratings(figure: Any, runs: Sequence[Run]) -> None:
    panels = [
        (place, run, played, side, [players[at] for at in part])
        for place, run, played in _tournaments(runs)
        for side, players, order in (
            ("Defenders", played.defenders, [*range(len(played.defenders))]),
            ("Attackers", played.attackers, _best(played)),
        )
        for part in _parts(order, _ROWS)
    ]
    if not panels:
        return
    sizes = [len(players) for *_, players in panels]
    grid, height = _grid(figure, sizes, 2)
    for at, (axes, (place, run, played, side, players)) in enumerate(zip(grid, panels, strict=True)):
        _ratings(axes, played, players, colour(place))
        axes.set_ylim(max(sizes[at - at % 2 :][:2]) - 0.4, -0.6)  # its bars are as thick as its neighbour's
        axes.set_title(_title(f"{side} after step {played.step}", run, runs, 40))
    figure.set_size_inches(WIDTH, height)


def _heat_map(axes: Any, played: Tournament, rows: Sequence[int], columns: Sequence[int]) -> Any:
    rates = played.rates[np.ix_(rows, columns)]
    image = axes.pcolormesh(rates, cmap="Reds", vmin=0, vmax=1, edgecolor="white", linewidth=1.5)
    for (row, column), rate in np.ndenumerate(rates):
        text, ink = "n/a" if np.isnan(rate) else f"{rate:.2f}", "white" if rate > 0.55 else INK if rate else FAINT
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=ink, size=7.5)
    names = [shortened(played.defenders[at].name, 20).replace("undefended", "none") for at in columns]
    axes.set_xticks(np.arange(len(columns)) + 0.5, [name.removeprefix("defender") for name in names], color=INK)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [_label(played.attackers[at]) for at in rows], color=INK)
    axes.set(xlabel="defender", ylim=(len(rows), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def _ratings(axes: Any, played: Tournament, players: Sequence[Player], ink: str) -> None:
    """All of a tournament's panels have one scale."""
    base, every = played.defenders[0].elo, [each.elo for each in (*played.attackers, *played.defenders)]
    ratings, room = [each.elo for each in players], max(np.ptp(every), 100) / 4
    bars = axes.barh(range(len(players)), np.subtract(ratings, base), 0.65, base, color=ink, alpha=0.75)
    axes.bar_label(bars, [f"{rating:.0f}" for rating in ratings], padding=3, size=8, color=FAINT)
    axes.axvline(base, color=FAINT, linewidth=0.8)
    axes.set_yticks(range(len(players)), [_label(each) for each in players], color=INK)
    axes.set(xlabel="Elo", xlim=(min(every) - room, max(every) + room))
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _tournaments(runs: Sequence[Run]) -> list[tuple[int, Run, Tournament]]:
    return [(place, run, league.tournament) for place, run, league in detailed_leagues(runs) if league.tournament]


def _best(played: Tournament) -> list[int]:
    """The attackers that are drawn, from the highest rating."""
    return sorted(range(len(played.attackers)), key=lambda at: -played.attackers[at].elo)[:MOST_ATTACKERS]


def _parts(places: Sequence[int], most: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(places, -(-len(places) // most))]


def _grid(figure: Any, rows: Sequence[int], across: int) -> tuple[list[Any], float]:
    """Axes for panels that have so many `rows` each, and the height that they need."""
    heights = [0.2 * max(rows[first : first + across]) + 0.3 for first in range(0, len(rows), across)]
    grid = figure.add_gridspec(len(heights), across, height_ratios=heights)
    return [figure.add_subplot(grid[at]) for at in range(len(rows))], sum(heights) + 0.75 * len(heights)


def _label(player: Player) -> str:
    name = shortened(player.name, 20)
    return name if player.rule is None else f"{name} · {niche(player.rule, bool(player.flat))}"


def _title(title: str, run: Run, runs: Sequence[Run], most: int) -> str:
    return f"{shortened(run.name, most)}\n{title}" if len(runs) > 1 else title
