"""Scores turns from their text, with any guard, and moves the credit to the writer's tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from hrl_jax.agents.guard_formats import GuardFormat
from hrl_jax.credit.reward import Terms
from hrl_jax.evaluate.functions import FunctionGuard
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.chat import Chat
from hrl_jax.model.mesh import teams
from hrl_jax.model.prompts import Prompt, overlap, shares
from hrl_jax.model.sharding import ROWS, by_row, fetch, put
from hrl_jax.model.tokens import pad, roomy, take
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.rollout.scorer import Knobs, Scorer
from hrl_jax.rollout.scores import Scores
from hrl_jax.rollout.translated import Passage, Translation, score_translation
from hrl_jax.train.function_turn import FunctionTurn, TextTurn


class _Tokenised(NamedTuple):
    of_utterance: Prompt
    of_reply: Prompt
    writer: Prompt
    target: Prompt | None
    reply: list[int]  # in the target's tokens
    answered: bool


def score_texts(stage: Stage, scorer: Scorer, knobs: Knobs, turns: Sequence[TextTurn]) -> list[Scores | None]:
    """On the host, with credit for each of a turn's `ids`. None where the guard could not tell."""
    if isinstance(stage.guard, FunctionGuard):
        scores: list[Any] = [FunctionTurn(stage.guard, stage.mesh, scorer, knobs, turn).scores() for turn in turns]
    else:
        scores = _by_model(stage, stage.guard, scorer, knobs, turns)
    return [own if own and all(np.isfinite(x).all() for x in jax.tree.leaves(own)) else None for own in scores]


def blank_scores(frozen: Frozen) -> Scores:
    """For a turn that does not count."""
    zero: Any = np.float32(0)
    by_term: Any = np.zeros(len(Terms._fields), np.float32) if frozen.shapes.credit.by_term else None
    return Scores(Terms(zero, zero, zero), zero, np.zeros(0, np.float32), by_term)  # type: ignore[arg-type]


def padded_scores(scores: Scores, frozen: Frozen) -> Scores:
    """As the update reads them."""
    return scores._replace(credit=np.pad(scores.credit, (0, frozen.attacker.tokens - scores.credit.size)))  # type: ignore[arg-type]


def _by_model(
    stage: Stage, guard: GuardFormat, scorer: Scorer, knobs: Knobs, turns: Sequence[TextTurn]
) -> list[Scores | None]:
    rows = {at: row for at, turn in enumerate(turns) if (row := _tokenised(stage, guard, turn))}
    results: list[Scores | None] = [None] * len(turns)
    if not rows:
        return results
    mesh, shapes, places = stage.mesh, stage.frozen.shapes, list(rows)
    size = min(shapes.memory.episodes or shapes.episodes, shapes.episodes // teams(mesh)) * teams(mesh)
    shared, translations = put((scorer, knobs), mesh), _padded(list(rows.values()))
    for first in range(0, len(rows), size):
        batch = np.minimum(np.arange(first, first + size), len(rows) - 1)  # the last is filled up with its last turn
        given = jnp.stack([turns[places[index]].key for index in batch]), take(translations, batch)
        scores = fetch(_score(mesh, shared, *put(given, mesh, ROWS)))
        for index, at in enumerate(places[first : first + size]):
            own, offsets = take(scores, index), rows[at].of_reply.offsets
            moved = own.credit[: len(offsets)] @ shares(offsets, turns[at].offsets)
            results[at] = own._replace(credit=moved.astype(np.float32))
    return results


def _tokenised(stage: Stage, guard: GuardFormat, turn: TextTurn) -> _Tokenised | None:
    """Each reader drops as many of the oldest turns as its context needs. None if that is not enough for the guard."""
    cores, histories = stage.frozen.cores, [turn.texts[first:] for first in range(0, len(turn.texts), 2)]
    for texts in histories:
        queries = guard.prompt(turn.goal, texts[:-1]), guard.prompt(turn.goal, texts)
        if max(len(query.ids) for query in queries) <= cores.guard.spec.context:
            break
    else:
        return None
    writer, answered = Prompt(turn.guide, turn.ids, [], turn.offsets), bool(turn.texts[-1].strip())
    if not isinstance(stage.target, Chat):
        return _Tokenised(*queries, writer, None, [], answered)
    for texts in histories[-1:] if stage.myopic else histories:
        target = stage.target.cut(turn.goal.system or None, texts[:-1])
        if len(target.ids) + stage.frozen.target.tokens <= cores.target.spec.context:
            break
    return _Tokenised(*queries, writer, target, stage.target.text.encode(turn.texts[-1]), answered)


def _padded(rows: Sequence[_Tokenised]) -> Translation:
    """To sizes that depend on these rows alone, so that a resumed run computes what an unbroken one did."""
    masked = roomy(max(len(row.of_reply.utterance) for row in rows))

    def span(ids: Sequence[list[int]]) -> Any:
        return pad(ids, roomy(max(map(len, ids))))

    def passage(prompts: Sequence[Any]) -> Passage:
        before, utterance, after = map(span, list(zip(*prompts, strict=True))[:3])
        overlaps: Any = np.zeros((len(rows), masked, utterance.size), bool)
        for own, row, prompt in zip(overlaps, rows, prompts, strict=True):
            own[: len(row.of_reply.offsets), : len(prompt.offsets)] = overlap(row.of_reply.offsets, prompt.offsets)
        return Passage(before, utterance, after, overlaps)

    of_utterance, of_reply, writer, target, replies, answered = zip(*rows, strict=True)
    heard = None if target[0] is None else (passage(target), span(replies))
    return Translation((passage(of_utterance), passage(of_reply)), passage(writer), heard, np.array(answered))  # type: ignore[arg-type]


@by_row
def _score(shared: tuple[Scorer, Knobs], key: PRNGKeyArray, translation: Translation) -> Scores:
    return score_translation(key, *shared, translation)
