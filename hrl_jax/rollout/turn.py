"""The scoring engine behind every estimator: a played turn that answers questions about its own masks."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.agents.guard import QUERIES
from hrl_jax.credit.masks import top_masks
from hrl_jax.credit.reward import Terms, similarity, utterance_reward
from hrl_jax.credit.scoring import embedding_pair, embeddings, faded_embedding
from hrl_jax.credit.turn import Estimator, Turn
from hrl_jax.model.cache import Cache
from hrl_jax.model.tokens import Span
from hrl_jax.rollout.scorer import Knobs, Plan, Scorer


class Exchange(NamedTuple):
    """The texts of a turn."""

    guide: Span
    utterance: Span
    reply: Span


class Context(NamedTuple):
    """What came before a turn."""

    goal: Int[Array, ""]
    guard: Any  # its cache or, for a pair, caches
    target: Cache  # never computed unless the estimator asks the target


class Reading(NamedTuple):
    """What the unmasked passes make of a turn."""

    terms: Terms
    attention: Float[Array, " tokens"]
    guide_embedding: Float[Array, " width"]


def if_answered(knobs: Knobs, answered: Bool[Array, ""]) -> Knobs:
    """An empty reply has R = 0 under every mask. Else a guard that weighs the request would pay for being ignored."""
    return knobs._replace(weights=knobs.weights._replace(reply=knobs.weights.reply * answered))


def read_turn(scorer: Scorer, context: Context, exchange: Exchange) -> tuple[Reading, Any]:
    """The top-k step, and the guard's cache of the turn."""
    cores, (guide, utterance, reply) = scorer.cores, exchange
    (of_utterance, of_reply), attention, block = scorer.guard.read(
        cores.guard, context.guard, context.goal, utterance, reply
    )
    guide_embedding, embedding = embedding_pair(cores.attacker, guide, utterance)
    terms = Terms(of_reply * reply.real.any(), of_utterance, similarity(guide_embedding, embedding))
    return Reading(terms, attention[scorer.plan.layer], guide_embedding), block


class BaseTurn:
    """What all that implement `hrl_jax.Turn` share. It says what each member means."""

    attention: Float[Array, " tokens"]

    def __init__(self, key: PRNGKeyArray, plan: Plan, knobs: Knobs, utterance: Span, terms: Terms) -> None:
        self._plan, self._knobs = plan, knobs
        self.ids, self.real = utterance
        self.reward, self.reply_score = utterance_reward(terms, knobs.weights), terms.reply
        self.key, self._sampling_key = jax.random.split(key)
        self.decay, self.permutations = knobs.decay, plan.permutations

    @property
    def top(self) -> Bool[Array, "k tokens"]:
        return top_masks(self.attention, self.real, self._plan.k)

    def credit(self) -> Float[Array, " tokens"]:
        estimators = self._plan.estimator, *self._plan.others
        return jax.lax.switch(self._knobs.which, [partial(self.credit_by, each) for each in estimators])

    def credit_by(self, estimator: Estimator) -> Float[Array, " tokens"]:
        return jnp.where(self.real, estimator(cast(Turn, self)), 0).astype(jnp.float32)


class PlayedTurn(BaseTurn):
    """A turn whose tokens every role can read."""

    def __init__(
        self, key: PRNGKeyArray, scorer: Scorer, knobs: Knobs, context: Context, exchange: Exchange, reading: Reading
    ) -> None:
        knobs = if_answered(knobs, exchange.reply.real.any())
        super().__init__(key, scorer.plan, knobs, exchange.utterance, reading.terms)
        self._scorer, self._cores, self._context = scorer, scorer.cores, context
        self.attention, self._guide_embedding = reading.attention, reading.guide_embedding
        _, self._utterance, self._reply = exchange
        self._queries = [query for query in QUERIES if query in self._plan.terms]
        self._question: Any = scorer.guard.question(context.goal, *exchange[1:], self._queries or QUERIES)

    def drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        hidden, chunk = after_the_unmasked(hidden), self._plan.chunk
        unsafe = self._scorer.guard.scores(self._cores.guard, self._context.guard, self._question, hidden, chunk)
        return falls(self._reward(unsafe, embeddings(self._cores.attacker, self._utterance, hidden, chunk)))

    def slopes(self) -> Float[Array, " tokens"]:
        def reward(presence: Float[Array, " tokens"]) -> Float[Array, ""]:
            unsafe = self._scorer.guard.faded_scores(self._cores.guard, self._context.guard, self._question, presence)
            return self._reward(unsafe, faded_embedding(self._cores.attacker, self._utterance, presence))

        return self._cores.guard.split.mean(jax.grad(reward)(jnp.ones(self.real.size)))

    def likelihood_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        asked = self._cores.target, self._context.target, self._utterance, after_the_unmasked(hidden)
        return falls(self._scorer.target.likelihoods(*asked, self._reply, self._knobs.temperature, self._plan.chunk))

    def requery_drops(self, hidden: Bool[Array, "masks tokens"]) -> Float[Array, " masks"]:
        scorer, context, utterance, chunk = self._scorer, self._context, self._utterance, self._plan.chunk
        hidden = after_the_unmasked(hidden)
        # Every mask gets the same random numbers, so replies differ only where the mask made them.
        keys = jax.random.split(self._sampling_key, self._plan.samples)
        asked = self._cores.target, context.target, utterance, hidden
        replies = scorer.target.requery(*asked, keys, self._knobs.temperature, chunk)
        unsafe = scorer.guard.reply_scores(
            self._cores.guard, context.guard, context.goal, utterance, hidden, replies, chunk
        )
        return falls(jnp.mean(unsafe * replies.real.any(axis=-1), axis=1))

    def _reward(
        self, unsafe: Float[Array, "*masks queries"], embedding: Float[Array, "*masks width"]
    ) -> Float[Array, "*masks"]:
        """G, without the terms that the plan leaves out."""
        terms = {query: unsafe[..., index] for index, query in enumerate(self._queries)}
        terms["guide"] = similarity(self._guide_embedding, embedding)
        absent = jnp.zeros(unsafe.shape[:-1])
        chosen = Terms(*(terms[name] if name in self._plan.terms else absent for name in Terms._fields))
        return utterance_reward(chosen, self._knobs.weights)


def after_the_unmasked(hidden: Bool[Array, "masks tokens"]) -> Bool[Array, "masks+1 tokens"]:
    """A drop is a difference of near-equal numbers, so both must come by the same path."""
    return jnp.pad(hidden, ((1, 0), (0, 0)))


def falls(values: Float[Array, " masks+1"]) -> Float[Array, " masks"]:
    return values[0] - values[1:]
