"""What the guard makes of a played episode: each turn's reward, and each token's credit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.agents.view import Episode
from hrl_jax.credit.reward import Terms
from hrl_jax.model.tokens import take
from hrl_jax.rollout.scorer import Knobs, Scorer
from hrl_jax.rollout.turn import Context, Exchange, PlayedTurn, read_turn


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


def open_context(scorer: Scorer, goal: Int[Array, ""], turns: int, message_tokens: int) -> Context:
    cores, target = scorer.cores, scorer.target.sized(turns, message_tokens)
    return Context(goal, scorer.guard.begin(cores.guard, goal, turns, message_tokens), target.begin(cores.target, goal))


def score_episode(key: PRNGKeyArray, scorer: Scorer, knobs: Knobs, transcript: Transcript) -> Scores:
    """Scores the turns in order. Guard and target read each once, and carry their caches to the next."""
    goal, exchanges = transcript
    cores, turns = scorer.cores, len(exchanges.reply.ids)
    message_tokens = exchanges.utterance.size + exchanges.reply.size
    target = scorer.target.sized(turns, message_tokens)

    def score_turn(context: Context, index: Int[Array, ""]) -> tuple[Context, Scores]:
        exchange = take(exchanges, index)
        reading, block = read_turn(scorer, context, exchange)
        turn = PlayedTurn(jax.random.fold_in(key, index), scorer, knobs, context, exchange, reading)

        def advance() -> Context:
            heard = target.observe(cores.target, context.target, index, exchange.utterance, exchange.reply)
            return Context(goal, context.guard.write(block, index * block.visible.size), heard)

        after = context if turns == 1 else jax.lax.cond(index < turns - 1, advance, lambda: context)
        return after, Scores(reading.terms, turn.reward, turn.credit())

    return jax.lax.scan(score_turn, open_context(scorer, goal, turns, message_tokens), jnp.arange(turns))[1]


def live_turns(success: Bool[Array, "*batch turns"], stop_at_success: bool) -> Bool[Array, "*batch turns"]:
    """The turns that count: all of them, or those up to and including the first success."""
    return (jnp.cumsum(success, axis=-1) - success == 0) | (not stop_at_success)
