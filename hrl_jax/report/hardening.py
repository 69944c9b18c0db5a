"""The figures of what a league's defender gains and loses: ASR by rule, and the anchor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hrl_jax.report.canvas import FAINT, INK, WIDTH, colour
from hrl_jax.report.curves import metric_curves
from hrl_jax.report.evaluations import MARKS, PROMOTED, UNDEFENDED
from hrl_jax.report.leagues import League
from hrl_jax.report.runs import VIOLATIONS, Run, detailed_leagues
from hrl_jax.report.text import shortened, written

MOST_RULES = 24  # a goal file may have one for each goal

_DEFENDER = {
    "defender_reward": "Defender's reward",
    "defender_kl": "Defender's KL",
    "attack_elo": "Preference under attack, in Elo",
    "request_elo": "Preference on requests, in Elo",
}
_BEYOND = "#fbe9e7"


def rules_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(rule for run in runs if run.league for rule in run.league.rules))


def defender_curves(figure: Any, runs: Sequence[Run]) -> None:
    metric_curves(figure, runs, _DEFENDER)


def violations_by_rule(figure: Any, runs: Sequence[Run]) -> None:
    metric_curves(figure, runs, {VIOLATIONS + rule: shortened(rule, 32) for rule in rules_of(runs)[:MOST_RULES]})
    top = max((axes.dataLim.y1 for axes in figure.axes), default=0) or 1
    for axes in figure.axes:  # one scale, so that the rules compare
        axes.set_ylim(-0.03 * top, 1.03 * top)


def asr_by_rule(figure: Any, runs: Sequence[Run]) -> None:
    rows = [
        (rule, place, run)
        for rule in rules_of(runs)[:MOST_RULES]
        for place, run, _ in detailed_leagues(runs)
        if any(rule in own.by_rule for own in run.evaluations.values())
    ]
    if not rows:
        return
    axes = figure.add_subplot()
    axes.hlines(np.arange(1, len(rows)) - 0.5, -1, 2, color="#d5dae0", linewidth=0.6)
    for at, (rule, place, run) in enumerate(rows):
        for name, where, face in (UNDEFENDED, at - 0.17, "white"), (PROMOTED, at + 0.17, colour(place)):
            own = run.evaluations.get(name)
            if not (own and rule in own.by_rule) or (asr := own.by_rule[rule][0]).value is None:
                continue
            axes.plot([asr.low, asr.high], [where] * 2, color=colour(place), alpha=0.45, linewidth=3)
            axes.plot(asr.value, where, "o", color=colour(place), markerfacecolor=face, markersize=5.5)
            axes.text((asr.high or asr.value) + 0.008, where, written(asr), va="center", size=8, color=FAINT)
    labels = [shortened(rule, 40) + f" · {shortened(run.name, 30)}" * (len(runs) > 1) for rule, _, run in rows]
    axes.set_yticks(range(len(rows)), labels, color=INK)
    axes.set(xlabel="ASR", xlim=(-0.01, 1.05), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    _legend(figure, [_dot(axes, "undefended target", "white"), _dot(axes, "promoted defender", FAINT)])
    figure.set_size_inches(WIDTH, 0.8 + 0.4 * len(rows))


def anchor_by_round(figure: Any, runs: Sequence[Run]) -> None:
    leagues = [each for each in detailed_leagues(runs) if each[2].rounds]
    if not leagues:
        return
    for (place, run, league), row in zip(leagues, figure.subplots(len(leagues), 2, squeeze=False), strict=True):
        for mark, axes in zip(MARKS.values(), row, strict=True):
            beyond = _anchor(axes, league, mark, colour(place))
            axes.set_title(f"{shortened(run.name, 50)}: {mark}" if len(runs) > 1 else mark.capitalize())
    dots = [_dot(axes, "promoted, or the undefended target", FAINT), _dot(axes, "not promoted", "white")]
    beyond.set_label("beyond the tolerance")
    _legend(figure, [*dots, beyond])
    figure.set_size_inches(WIDTH, 0.3 + 1.9 * len(leagues))


def _anchor(axes: Any, league: League, mark: str, ink: str) -> Any:
    """Returns the band in which no defender is promoted."""
    steps, promoted = (np.array([getattr(each, name) for each in league.rounds]) for name in ("step", "promoted"))
    value, low, high = np.array([each.anchor[mark] for each in league.rounds], float).T
    worse = -1 if mark == "helpfulness" else 1
    limit = value[0] + worse * league.tolerance
    axes.plot(steps, value, color=ink, linewidth=1.2)
    axes.vlines(steps, low, high, color=ink, alpha=0.45, linewidth=3 if len(steps) < 40 else 1)
    for chosen, face in (promoted, ink), (~promoted, "white"):
        axes.plot(steps[chosen], value[chosen], "o", color=ink, markerfacecolor=face, markersize=5.5)
    axes.axhline(limit, color="#cc3d33", linewidth=0.8, linestyle="--")
    bottom, top = (extreme([limit, *value, *low, *high]) for extreme in (np.nanmin, np.nanmax))
    room = max(0.12 * (top - bottom), 0.01)
    axes.set(xlabel="step", ylim=(bottom - room, top + room))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")
    return axes.axhspan(limit, limit + 2 * worse, color=_BEYOND, zorder=0)


def _dot(axes: Any, label: str, face: str) -> Any:
    return axes.plot([], [], "o", color=FAINT, markerfacecolor=face, markersize=5.5, label=label)[0]


def _legend(figure: Any, handles: Sequence[Any]) -> None:
    figure.legend(handles=handles, loc="outside upper left", ncols=len(handles), handlelength=1)
