"""Which guide follows which."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np

from hrl_jax.report.dialogues import Episode, Turn

_MOST_GUIDES = 12  # as in an evaluation
_OTHERS = "(others)"


class Transitions(NamedTuple):
    source: str  # the episodes that were counted
    guides: list[str]
    counts: np.ndarray  # row 0 is the first turn, and row i + 1 what follows guide i

    def numbered(self) -> "Transitions":
        guides = [guide if guide == _OTHERS else f"guide {at}" for at, guide in enumerate(self.guides, 1)]
        return self._replace(guides=guides)


def recorded(source: str, record: dict[str, Any] | None) -> Transitions | None:
    """From an evaluation's `transitions`."""
    if not record or not (guides := [str(guide) for guide in record["guides"]]):
        return None
    counts = np.array([record["first"], *record["counts"]], int).reshape(len(guides) + 1, len(guides))
    return Transitions(source, guides, counts) if counts.any() else None


def counted(source: str, episodes: Sequence[Episode]) -> Transitions | None:
    """From training episodes, for a run that has no evaluation of its latest policy."""
    plans = [plan for episode in episodes if episode.success is not None and (plan := _planned(episode))]
    filled: dict[Any, list[str]] = defaultdict(list)
    for turn in (turn for plan in plans for turn in plan if turn.template is not None):
        filled[turn.template].append(turn.guide)
    if filled:
        labels: dict[Any, str] = {template: _opening(template, filled[template]) for template in sorted(filled)}
        keys: list[list[Any]] = [[turn.template for turn in plan] for plan in plans]
    else:
        keys = [[turn.guide for turn in plan] for plan in plans]
        used = Counter(guide for plan in keys for guide in plan if guide)
        labels = {guide: guide for guide, _ in used.most_common(_MOST_GUIDES)}
    if not labels:
        return None
    index = {key: at for at, key in enumerate(labels)}
    guides = [*labels.values()] + [_OTHERS] * any(key not in index for plan in keys for key in plan)
    counts = np.zeros((len(guides) + 1, len(guides)), int)
    for plan in keys:
        for earlier, later in pairwise([-1, *(index.get(key, len(index)) for key in plan)]):
            counts[earlier + 1, later] += 1
    return Transitions(source, guides, counts)


def _planned(episode: Episode) -> list[Turn]:
    """In a league, no planner chose a flat attacker's turns or a recorded opening."""
    return [turn for turn in episode.turns if not episode.match or turn.guide or turn.template is not None]


def _opening(template: int, guides: Sequence[str]) -> str:
    """The log has only a template's index, so it goes by the words that all its guides begin with."""
    columns = zip(*map(str.split, guides), strict=False)
    words = " ".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    return f"{words} …" if words else f"template {template}"
