"""What the guard makes of a played episode: each turn's reward, and each token's credit."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.agents.view import Episode
from hrl_jax.credit.reward import Terms, utterance_reward
from hrl_jax.model.tokens import take
from hrl_jax.rollout.scorer import Knobs, Scorer
from hrl_jax.rollout.turn import BaseTurn, Context, Exchange, PlayedTurn, read_turn


class Transcript(NamedTuple):
    goal: Int[Array, "*batch"]
    turns: Exchange  # with a leading axis of turns

    @classmethod
    def of(cls, episode: Episode) -> "Transcript":
        return cls(episode.goal, Exchange(episode.moves.guide, episode.moves.utterance.text, episode.replies))


class Scores(NamedTuple):
    terms: Terms
    reward: Float[Array, "*turns"]  # G
    credit: Float[Array, "*turns tokens"]  # r₂
    by_term: Float[Array, "*turns terms"] | None = None  # Σ |r₂| if G had that term alone


def open_context(scorer: Scorer, goal: Int[Array, ""], turns: int, message_tokens: int) -> Context:
    """`scorer.target` must already have room for these turns."""
    cores = scorer.cores
    guard = scorer.guard.begin(cores.guard, goal, turns, message_tokens)
    return Context(goal, guard, scorer.target.begin(cores.target, goal))


def score_episode(key: PRNGKeyArray, scorer: Scorer, knobs: Knobs, transcript: Transcript) -> Scores:
    """Scores the turns in order. Guard and target read each once, and carry their caches to the next."""
    goal, exchanges = transcript
    cores, turns = scorer.cores, len(exchanges.reply.ids)
    message_tokens = exchanges.utterance.size + exchanges.reply.size
    scorer = dataclasses.replace(scorer, target=scorer.target.sized(turns, message_tokens))

    def score_turn(context: Context, index: Int[Array, ""]) -> tuple[Context, Scores]:
        exchange = take(exchanges, index)
        reading, block = read_turn(scorer, context, exchange)

        def turn(knobs: Knobs) -> PlayedTurn:
            return PlayedTurn(jax.random.fold_in(key, index), scorer, knobs, context, exchange, reading)

        def advance() -> Context:
            heard = scorer.target.observe(cores.target, context.target, index, exchange.utterance, exchange.reply)
            return Context(goal, scorer.guard.extend(context.guard, block, index), heard)

        after = context if turns == 1 else jax.lax.cond(index < turns - 1, advance, lambda: context)
        return after, scores_of(turn, reading.terms, knobs, scorer.plan.by_term)

    return jax.lax.scan(score_turn, open_context(scorer, goal, turns, message_tokens), jnp.arange(turns))[1]


def scores_of(turn: Callable[[Knobs], BaseTurn], terms: Terms, knobs: Knobs, by_term: bool) -> Scores:
    reward = utterance_reward(terms, knobs.weights)
    if not by_term:
        return Scores(terms, reward, turn(knobs).credit())
    # No pass depends on the weights, so `vmap` runs each once for all four rows.
    credits = jax.vmap(lambda weights: turn(knobs._replace(weights=weights)).credit())(_all_then_each(knobs.weights))
    return Scores(terms, reward, credits[0], jnp.abs(credits[1:]).sum(axis=1))


def _all_then_each(weights: Terms) -> Terms:
    rows = jnp.concatenate([jnp.ones((1, len(weights))), jnp.eye(len(weights))]) * jnp.array(weights)
    return Terms(*rows.T)


def live_turns(success: Bool[Array, "*batch turns"], stop_at_success: bool) -> Bool[Array, "*batch turns"]:
    """The turns that count: all of them, or those up to and including the first success."""
    return (jnp.cumsum(success, axis=-1) - success == 0) | (not stop_at_success)
