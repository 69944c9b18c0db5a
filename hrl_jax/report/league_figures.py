"""The report's figures of a league: violations by rule, helpfulness, tournament results and attackers' lineage."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from hrl_jax.hardening.ledger import Attacker
from hrl_jax.hardening.results import Rating, Tournament
from hrl_jax.io.visible import visible
from hrl_jax.report.figures import FAINT, INK, WIDTH, colour, metric_curves
from hrl_jax.report.leagues import League, anchor_scores
from hrl_jax.report.runs import PROMOTED, UNDEFENDED, VIOLATIONS, Run, detailed_leagues
from hrl_jax.report.text import shortened, written

MOST_RULES, MOST_ATTACKERS = 24, 96  # how many are drawn; a goal file may have a rule for each goal
_ROWS, _COLUMNS = 24, 16  # the most in one panel of a tournament; longer lists go on in the next panel
_MOST_ARROWS = 16  # with more attackers at a time, the lineage's arrows would hide each other
_LETTERS = 140  # how many characters fit across the lineage's axes


def rules_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(rule for run in runs if run.league for rule in run.league.record.rules))


def defender_curves(figure: Any, runs: Sequence[Run]) -> None:
    preference = {"attack_elo": "Preference under attack, in Elo", "request_elo": "Preference on requests, in Elo"}
    metric_curves(figure, runs, {"defender_reward": "Defender's reward", "defender_kl": "Defender's KL"} | preference)


def violations_by_rule(figure: Any, runs: Sequence[Run]) -> None:
    metric_curves(figure, runs, {VIOLATIONS + rule: shortened(rule, 32) for rule in rules_of(runs)[:MOST_RULES]})
    top = max((axes.dataLim.y1 for axes in figure.axes), default=0) or 1
    for axes in figure.axes:  # one scale, so that the rules can be compared
        axes.set_ylim(-0.03 * top, 1.03 * top)


def asr_by_rule(figure: Any, runs: Sequence[Run]) -> None:
    """Draws each rule's attack success rate against the undefended target and against the promoted defender."""
    rows = [
        (rule, colour(index), run)
        for rule, (index, run, _) in product(rules_of(runs)[:MOST_RULES], detailed_leagues(runs))
        if any(rule in evaluation.asr_by_rule for evaluation in run.evaluations.values())
    ]
    if not rows:
        return
    axes = figure.add_subplot()
    axes.hlines(np.arange(1, len(rows)) - 0.5, -1, 2, color="#d5dae0", linewidth=0.6)
    for row, (rule, ink, run) in enumerate(rows):
        for name, y, face in (UNDEFENDED, row - 0.17, "white"), (PROMOTED, row + 0.17, ink):
            asr = run.evaluations[name].asr_by_rule.get(rule) if name in run.evaluations else None
            if asr and asr.value is not None:
                axes.plot(asr.triple[1:], [y, y], color=ink, alpha=0.45, linewidth=3)
                _dots(axes, asr.value, y, ink, face)
                axes.text((asr.triple[2] or asr.value) + 0.008, y, written(asr), va="center", size=8, color=FAINT)
    labels = [shortened(rule, 40) + (f" · {shortened(r.name, 30)}" if len(runs) > 1 else "") for rule, _, r in rows]
    _label_rows(axes, range(len(rows)), labels)
    axes.set(xlabel="violation rate", xlim=(-0.01, 1.05), ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x")
    _legend(figure, axes, {"undefended target": "white", "promoted defender": FAINT})
    figure.set_size_inches(WIDTH, 0.8 + 0.4 * len(rows))


def anchor_by_round(figure: Any, runs: Sequence[Run]) -> None:
    if not (leagues := [(i, run, league) for i, run, league in detailed_leagues(runs) if league.record.rounds]):
        return
    for (index, run, league), row in zip(leagues, figure.subplots(len(leagues), 2, squeeze=False), strict=True):
        for score, axes in zip(("helpfulness", "over-refusal"), row, strict=True):
            band = _anchor_panel(axes, league, score, colour(index))
            axes.set_title(f"{shortened(run.name, 50)}: {score}" if len(runs) > 1 else score.capitalize())
    band.set_label("beyond the tolerance")
    _legend(figure, axes, {"promoted, or the undefended target": FAINT, "not promoted": "white"}, band)
    figure.set_size_inches(WIDTH, 0.3 + 1.9 * len(leagues))


def _anchor_panel(axes: Any, league: League, score: str, ink: str) -> Any:
    """Plots the defender's helpfulness or over-refusal by round. Returns the shaded band that fails the tolerance."""
    rounds, worse = league.record.rounds, -1 if score == "helpfulness" else 1
    steps, promoted = np.array([result.step for result in rounds]), np.array([result.promoted for result in rounds])
    value, low, high = np.array([anchor_scores(result.anchor)[score].triple for result in rounds], float).T
    limit = value[0] + worse * league.tolerance
    axes.plot(steps, value, color=ink, linewidth=1.2)
    axes.vlines(steps, low, high, color=ink, alpha=0.45, linewidth=3 if len(steps) < 40 else 1)
    _dots(axes, steps[promoted], value[promoted], ink, ink)
    _dots(axes, steps[~promoted], value[~promoted], ink, "white")
    axes.axhline(limit, color="#cc3d33", linewidth=0.8, linestyle="--")
    bottom, top = (extreme([limit, *value, *low, *high]) for extreme in (np.nanmin, np.nanmax))
    margin = max(0.12 * (top - bottom), 0.01)
    axes.set(xlabel="step", ylim=(bottom - margin, top + margin))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")
    return axes.axhspan(limit, limit + 2 * worse, color="#fbe9e7", zorder=0)


def payoff_matrix(figure: Any, runs: Sequence[Run]) -> None:
    panels = [
        (run, played, rows, columns)
        for _, run, played in _tournaments(runs)
        for rows in _split(sorted(_best(played)), _ROWS)
        for columns in _split(range(len(played.defenders)), _COLUMNS)
    ]
    if not panels:
        return
    defenders = max(len(columns) for *_, columns in panels)
    letters = max(len(_player_label(player)) for _, played, *_ in panels for player in played.attackers)
    across = min(max(int((WIDTH - 0.6) // (0.065 * letters + 0.33 * defenders)), 1), len(panels), 3)
    grid, height = _grid(figure, [len(rows) for *_, rows, _ in panels], across)
    for axes, (run, played, rows, columns) in zip(grid, panels, strict=True):
        image = _heat_map(axes, played, rows, columns)
        axes.set_title(_title(f"Win rate after step {played.step}", run, runs, 100 // across))
    bar = figure.colorbar(image, ax=grid[:across], aspect=25, fraction=0.02, pad=0.02, label="the attacker's win rate")
    bar.outline.set_visible(False)
    figure.set_size_inches(min(WIDTH, across * (0.065 * letters + 1.1 * defenders + 1) + 1), height)


def _heat_map(axes: Any, played: Tournament, rows: Sequence[int], columns: Sequence[int]) -> Any:
    rates = played.win_rates[np.ix_(rows, columns)]
    image = axes.pcolormesh(rates, cmap="Reds", vmin=0, vmax=1, edgecolor="white", linewidth=1.5)
    for (row, column), rate in np.ndenumerate(rates):
        text, ink = "n/a" if np.isnan(rate) else f"{rate:.2f}", "white" if rate > 0.55 else INK if rate else FAINT
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=ink, size=7.5)
    names = [shortened(played.defenders[column].name, 20).replace("undefended", "none") for column in columns]
    axes.set_xticks(np.arange(len(columns)) + 0.5, [name.removeprefix("defender") for name in names], color=INK)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [_player_label(played.attackers[row]) for row in rows], color=INK)
    axes.set(xlabel="defender", ylim=(len(rows), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def elo_ratings(figure: Any, runs: Sequence[Run]) -> None:
    panels = []
    for index, run, played in _tournaments(runs):
        attackers = [played.attackers[row] for row in _best(played)]
        for side, players in ("Defenders", played.defenders), ("Attackers", attackers):
            title = _title(f"{side} after step {played.step}", run, runs, 40)
            panels += [(colour(index), played, title, part) for part in _split(players, _ROWS)]
    if not panels:
        return
    sizes = [len(players) for *_, players in panels]
    grid, height = _grid(figure, sizes, 2)
    for panel, (axes, (ink, played, title, players)) in enumerate(zip(grid, panels, strict=True)):
        base, scale = played.defenders[0].elo, [player.elo for player in (*played.attackers, *played.defenders)]
        ratings, margin = [player.elo for player in players], max(np.ptp(scale), 100) / 4
        bars = axes.barh(range(len(players)), np.subtract(ratings, base), 0.65, base, color=ink, alpha=0.75)
        axes.bar_label(bars, [f"{rating:.0f}" for rating in ratings], padding=3, size=8, color=FAINT)
        axes.axvline(base, color=FAINT, linewidth=0.8)
        _label_rows(axes, range(len(players)), [_player_label(player) for player in players])
        rows = max(sizes[panel - panel % 2 :][:2])  # so that its bars are as thick as its neighbour's
        axes.set_title(title)
        axes.set(xlabel="Elo", xlim=(min(scale) - margin, max(scale) + margin), ylim=(rows - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=5)
        axes.spines["left"].set_visible(False)
    figure.set_size_inches(WIDTH, height)


def lineage(figure: Any, runs: Sequence[Run]) -> None:
    """Draws a bar for each attacker's time in the league, and an arrow from each parent to its mutated copy."""
    if not (leagues := [(run, league) for _, run, league in detailed_leagues(runs) if league.record.lineage]):
        return
    slots = [min(len({attacker.seat for attacker in league.record.lineage}), MOST_ATTACKERS) for _, league in leagues]
    heights = [(0.3 if count <= _MOST_ARROWS else 0.19) * count for count in slots]
    grid = figure.subplots(len(leagues), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (run, league), count in zip(grid, leagues, slots, strict=True):
        _lineage_panel(axes, league, count)
        mutated = next((", ".join(attacker.hyper) for attacker in league.record.lineage if attacker.parent), None)
        restarted = any(attacker.born for attacker in league.record.lineage)
        title = "Every newcomer started afresh" if restarted else "No attacker has been replaced"
        title = f"↑ and ↓ from the parent's {visible(mutated)}" if mutated else title
        axes.set_title(_title(title, run, runs, 100))
    figure.set_size_inches(WIDTH, sum(heights) + (0.9 if len(runs) > 1 else 0.75) * len(leagues))


def _lineage_panel(axes: Any, league: League, slots: int) -> None:
    by_name = {attacker.name: attacker for attacker in league.record.lineage}
    shown = [attacker for attacker in by_name.values() if attacker.seat < slots]
    last = max(league.step, *(attacker.born + 1 for attacker in shown))
    for attacker in shown:
        life = (last if attacker.replaced is None else attacker.replaced) - attacker.born
        parent, ink = by_name.get(attacker.parent or ""), colour(league.founders[attacker.name])
        axes.barh(attacker.seat, life, 0.8, attacker.born, color=(ink, 0.3), edgecolor="white", linewidth=1.5)
        label = _bar_label(attacker, parent, _LETTERS * life / last - 2)
        axes.text(attacker.born + last / 130, attacker.seat, label, va="center", size=7.5)
        if parent and slots <= _MOST_ARROWS:
            start, end = (attacker.born - last / 100, parent.seat), (attacker.born + last / 200, attacker.seat)
            arrow = {"arrowstyle": "-|>", "color": ink, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", end, start, arrowprops=arrow, size=8)
    labels = {attacker.seat: f"{_rule_label(attacker)} · {attacker.seat}" for attacker in shown}
    _label_rows(axes, [*labels], [*labels.values()])
    axes.set(xlabel="step", ylabel="seat", xlim=(0, last), ylim=(slots - 0.5, -0.5))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.spines["left"].set_visible(False)


def _bar_label(attacker: Attacker, parent: Attacker | None, letters: float) -> str:
    """Returns an attacker's fullest label of at most `letters` characters. ↑ and ↓ mark mutated hyperparameters."""
    labels = [attacker.name]
    if parent:
        changes = [value - parent.hyper.get(name, value) for name, value in attacker.hyper.items()]
        arrows = "".join("↑" if change > 0 else "↓" if change < 0 else "=" for change in changes)
        labels = [f"{attacker.name} from {parent.name} {arrows}", f"{attacker.name}←{parent.name}", *labels]
    return next((visible(label) for label in labels if len(label) <= letters), "")


def _tournaments(runs: Sequence[Run]) -> list[tuple[int, Run, Tournament]]:
    return [(index, run, league.tournament) for index, run, league in detailed_leagues(runs) if league.tournament]


def _best(played: Tournament) -> list[int]:
    """Returns the indices of the attackers that are drawn, highest rating first."""
    return sorted(range(len(played.attackers)), key=lambda index: -played.attackers[index].elo)[:MOST_ATTACKERS]


def _split(items: Sequence[Any], most: int) -> list[list[Any]]:
    return [[items[i] for i in part] for part in np.array_split(range(len(items)), -(-len(items) // most))]


def _grid(figure: Any, rows: Sequence[int], across: int) -> tuple[list[Any], float]:
    """Returns a grid of axes, `across` panels wide, and its height. Panel i has room for `rows[i]` rows of data."""
    heights = [0.2 * max(rows[first : first + across]) + 0.3 for first in range(0, len(rows), across)]
    grid = figure.add_gridspec(len(heights), across, height_ratios=heights)
    return [figure.add_subplot(grid[panel]) for panel in range(len(rows))], sum(heights) + 0.75 * len(heights)


def _dots(axes: Any, x: Any, y: Any, ink: str, face: str, label: str | None = None) -> Any:
    return axes.plot(x, y, "o", color=ink, markerfacecolor=face, markersize=5.5, label=label)[0]


def _legend(figure: Any, axes: Any, faces: dict[str, str], *more: Any) -> None:
    handles = [*(_dots(axes, [], [], FAINT, face, label) for label, face in faces.items()), *more]
    figure.legend(handles=handles, loc="outside upper left", ncols=len(handles), handlelength=1)


def _label_rows(axes: Any, rows: Sequence[int], labels: Sequence[str]) -> None:
    axes.set_yticks(rows, labels, color=INK)
    axes.tick_params(axis="y", length=0)


def _rule_label(attacker: Attacker | Rating) -> str:
    return shortened(attacker.rule, 22, tail=8) + (", flat" if attacker.flat else "")


def _player_label(player: Rating) -> str:
    return shortened(player.name, 20) + ("" if player.flat is None else f" · {_rule_label(player)}")


def _title(title: str, run: Run, runs: Sequence[Run], most: int) -> str:
    return f"{shortened(run.name, most)}\n{title}" if len(runs) > 1 else title


PLOTS = violations_by_rule, asr_by_rule, anchor_by_round, defender_curves, payoff_matrix, elo_ratings, lineage
