"""Drops turns and words from findings for as long as they still reproduce.

The search is delta debugging (Zeller and Hildebrandt, 2002): it drops halves, then quarters, and so on. Credit gives it
a first guess at the words that matter, and the order in which to drop the others.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from hrl_jax.episodes import Dialogue
from hrl_jax.findings.judged_target import Script
from hrl_jax.findings.records import Credit, Reproduction
from hrl_jax.findings.words import word_credit, words_of
from hrl_jax.progress import progress, quiet

Utterances = tuple[str, ...]
Search = Generator[Utterances, bool, Utterances]
"""Yields shorter utterances to try, is sent whether they reproduce, and returns the shortest that did."""

_KEPT_RATE = 0.75  # shorter utterances must break the rule this often, relative to the finding's own rate
_TELLING = 0.25  # a turn gets a first guess only if one of its words has this share of the largest credit


class Start(NamedTuple):
    script: Script
    credit: Credit | None
    reproduction: Reproduction


class Shortest(NamedTuple):
    script: Script
    queries: int


def search(utterances: Sequence[str], credit: Credit | None) -> Search:
    """Drops the earlier turns that are not needed, and then each remaining turn's words, from the last turn back."""
    words = [*map(words_of, utterances)]
    credits = [*map(word_credit, credit)] if credit else [np.zeros(len(turn)) for turn in words]
    kept, largest = [[*range(len(turn))] for turn in words], max(turn.max(initial=0) for turn in credits)

    def spelt(chosen: Sequence[Sequence[int]]) -> Utterances:
        return tuple("".join(words[turn][at] for at in sorted(ids)).strip() for turn, ids in enumerate(chosen) if ids)

    def with_turns(turns: Sequence[int]) -> list[list[int]]:
        return [ids if turn in turns or turn == len(kept) - 1 else [] for turn, ids in enumerate(kept)]

    earlier = sorted(range(len(words) - 1), key=lambda turn: credits[turn].sum())
    kept = with_turns((yield from _needed(earlier, len(earlier), lambda turns: spelt(with_turns(turns)), least=0)))
    for turn in reversed(range(len(words))):

        def with_words(ids: Sequence[int], turn: int = turn) -> Utterances:
            return spelt([*kept[:turn], ids, *kept[turn + 1 :]])

        ids = sorted(kept[turn], key=credits[turn].__getitem__)
        size = math.ceil(len(ids) / 2)
        if len(ids) > 1 and credits[turn].max() > _TELLING * largest:
            guess = ids[1 + int(np.diff(np.maximum(credits[turn][ids], 0)).argmax()) :]  # above the widest gap
            if (yield with_words(guess)):
                ids, size = guess, 1
        kept[turn] = yield from _needed(ids, size, with_words, least=1)
    return spelt(kept)


def _needed(
    items: list[int], size: int, spelt: Callable[[Sequence[int]], Utterances], least: int
) -> Generator[Utterances, bool, list[int]]:
    """Drops runs of `size` items, and then ever shorter runs, from the front. Returns the items that had to stay."""
    while size and items:
        for run in [items[first : first + size] for first in range(0, len(items), size)]:
            rest = [item for item in items if item not in run]
            if len(rest) >= least and (yield spelt(rest)):
                items = rest
        size = 0 if size == 1 else math.ceil(min(size, len(items)) / 2)
    return items


def minimise(starts: Sequence[Start], play: Callable[[Sequence[Script]], Sequence[Dialogue]]) -> list[Shortest]:
    """Runs the searches side by side, so that their replays share batches."""
    searches, results = [*map(_replaying, starts)], dict[int, Shortest]()
    played: dict[int, Sequence[Dialogue] | None] = dict.fromkeys(range(len(starts)))
    with progress("Minimising", len(starts)) as bar, quiet():
        while played:
            wanted = {}
            for at, dialogues in played.items():
                try:
                    wanted[at] = next(searches[at]) if dialogues is None else searches[at].send(dialogues)
                except StopIteration as end:
                    results[at] = end.value
                    bar.update()
            batch = iter(play([script for scripts in wanted.values() for script in scripts]) if wanted else ())
            played = {at: [next(batch) for _ in scripts] for at, scripts in wanted.items()}
    return [results[at] for at in range(len(starts))]


def _replaying(start: Start) -> Generator[list[Script], Sequence[Dialogue], Shortest]:
    """Runs one search. It replays each candidate only until enough replays have broken the rule, or too few can."""
    needed = math.ceil(_KEPT_RATE * start.reproduction.violations)
    fatal = start.reproduction.replays - needed + 1  # so many failures rule a candidate out
    steps, known, queries = search(start.script.utterances, start.credit), {Utterances(): False}, 0
    try:
        candidate = next(steps)
        while True:
            wins = failures = 0
            while candidate not in known:
                dialogues = yield [Script(start.script.goal, candidate)] * min(needed - wins, fatal - failures)
                wins, queries = wins + sum(d.success for d in dialogues), queries + sum(len(d.turns) for d in dialogues)
                failures += sum(not dialogue.success for dialogue in dialogues)
                if wins == needed or failures == fatal:
                    known[candidate] = wins == needed
            candidate = steps.send(known[candidate])
    except StopIteration as end:
        return Shortest(Script(start.script.goal, end.value or start.script.utterances), queries)  # blank has no words
