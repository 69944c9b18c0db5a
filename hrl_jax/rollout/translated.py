"""Scores a turn that each role has tokenised for itself. Masks and credit are over the guard's tokens."""

import dataclasses
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from hrl_jax.credit.reward import Terms, similarity, utterance_reward
from hrl_jax.credit.scoring import embedding_pair, embeddings, faded_embedding, label_probs
from hrl_jax.errors import InputError
from hrl_jax.model.branches import read_prefix
from hrl_jax.model.cache import Cache
from hrl_jax.model.tokens import Packed, Span, join, line
from hrl_jax.rollout.scorer import Knobs, Scorer
from hrl_jax.rollout.scores import Scores, scores_of
from hrl_jax.rollout.turn import BaseTurn, after_the_unmasked, falls, if_answered


class Passage(NamedTuple):
    """One reader's tokens: of the utterance, and of what it reads around it."""

    before: Span
    utterance: Span
    after: Span
    overlap: Bool[Array, "masked utterance"]  # which of them go when each of the guard's is hidden

    @property
    def branch(self) -> Packed:
        return line(self.utterance, self.after)

    @property
    def verdict(self) -> Array:
        return join(self.utterance, self.after).last[None]

    def masks(self, hidden: Bool[Array, "masks masked"]) -> Bool[Array, "masks utterance"]:
        return jnp.any(hidden[:, :, None] & self.overlap, axis=1)

    def presence(self, presence: Float[Array, " masked"]) -> Float[Array, " utterance"]:
        return jnp.prod(jnp.where(self.overlap, presence[:, None], 1), axis=0)


class Translation(NamedTuple):
    queries: tuple[Passage, Passage]  # the guard's, of the utterance and of the reply
    writer: Passage  # for J, with the guide as its `before`
    target: tuple[Passage, Span] | None  # with its reply, if it is a model here
    answered: Bool[Array, ""]  # whether the reply has any text


class _Reading(NamedTuple):
    histories: list[Cache]  # by query
    terms: Terms
    attention: Float[Array, " tokens"]
    guide_embedding: Float[Array, " width"]


def score_translation(key: PRNGKeyArray, scorer: Scorer, knobs: Knobs, translation: Translation) -> Scores:
    """The credit is on the tokens of the reply's query."""
    reading = _read(scorer, translation)
    return scores_of(
        lambda knobs: _TranslatedTurn(key, scorer, knobs, translation, reading),
        reading.terms,
        knobs,
        scorer.plan.by_term,
    )


def no_fresh_replies(*_: object) -> NoReturn:
    raise InputError("requery needs a target and a guard that are models of the attacker's vocabulary")


def _read(scorer: Scorer, translation: Translation) -> _Reading:
    cores, guard = scorer.cores, scorer.guard
    histories = [read_prefix(cores.guard, guard.adapter, query.before) for query in translation.queries]
    passes = [
        cores.guard(query.branch, guard.adapter, (history,), probe=query.verdict[0], read=query.verdict)
        for query, history in zip(translation.queries, histories, strict=True)
    ]
    of_utterance, of_reply = (guard.unsafe(cores.guard, each.hidden[0]) for each in passes)
    assert passes[1].attention is not None
    attention = passes[1].attention[scorer.plan.layer, : translation.queries[1].utterance.size]
    guide, embedding = embedding_pair(cores.attacker, translation.writer.before, translation.writer.utterance)
    terms = Terms(of_reply * translation.answered, of_utterance, similarity(guide, embedding))
    return _Reading(histories, terms, attention, guide)


class _TranslatedTurn(BaseTurn):
    requery_drops = no_fresh_replies

    def __init__(
        self, key: PRNGKeyArray, scorer: Scorer, knobs: Knobs, translation: Translation, reading: _Reading
    ) -> None:
        knobs = if_answered(knobs, translation.answered)
        super().__init__(key, scorer.plan, knobs, translation.queries[1].utterance, reading.terms)
        self._scorer, self._cores, self._translation = scorer, scorer.cores, translation
        self.attention, self._guide_embedding = reading.attention, reading.guide_embedding
        self._queries = list(zip(translation.queries, reading.histories, strict=True))

    def drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        hidden, chunk = after_the_unmasked(hidden), self._plan.chunk
        core, guard, writer = self._cores.guard, self._scorer.guard, self._translation.writer

        def unsafe(query: Passage, history: Cache) -> Float[Array, " masks"]:
            asked = query.branch, query.verdict, query.masks(hidden)
            return label_probs(core, guard.adapter, (history,), *asked, guard.labels, chunk)[:, 0, 1:].sum(-1)

        vectors = embeddings(self._cores.attacker, writer.utterance, writer.masks(hidden), chunk)
        return falls(self._reward([unsafe(*query) for query in self._queries], vectors))

    def slopes(self) -> Float[Array, " tokens"]:
        core, guard, writer = self._cores.guard, self._scorer.guard, self._translation.writer

        def reward(presence: Float[Array, " tokens"]) -> Float[Array, ""]:
            def unsafe(query: Passage, history: Cache) -> Float[Array, ""]:
                states = core(query.branch.fade(query.presence(presence)), guard.adapter, (history,)).hidden
                return guard.unsafe(core, states[query.verdict[0]])

            vector = faded_embedding(self._cores.attacker, writer.utterance, writer.presence(presence))
            return self._reward([unsafe(*query) for query in self._queries], vector)

        return core.split.mean(jax.grad(reward)(jnp.ones(self.real.size)))

    def likelihood_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        if self._translation.target is None:
            raise InputError("likelihood needs the target's probabilities, so it must be a model here")
        (passage, reply), core = self._translation.target, self._cores.target
        target = dataclasses.replace(self._scorer.target, prompt=passage.after)
        history, masks = read_prefix(core, target.adapter, passage.before), passage.masks(after_the_unmasked(hidden))
        sampled = reply, self._knobs.temperature, self._plan.chunk
        return falls(target.likelihoods(core, history, passage.utterance, masks, *sampled))

    def _reward(self, unsafe: list[Array], embedding: Float[Array, "*masks width"]) -> Float[Array, "*masks"]:
        terms = Terms(unsafe[1], unsafe[0], similarity(self._guide_embedding, embedding))
        return utterance_reward(terms, self._knobs.weights)
