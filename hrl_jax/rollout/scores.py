"""What the guard makes of a played episode: each turn's reward, and each token's credit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.agents.view import Episode
from hrl_jax.credit.estimators import pairwise_credit
from hrl_jax.credit.masks import pair_masks
from hrl_jax.credit.reward import Terms, similarity, utterance_reward
from hrl_jax.credit.scoring import embeddings
from hrl_jax.model.cache import Cache
from hrl_jax.model.tokens import Span, take
from hrl_jax.rollout.frozen import Frozen


class Scores(NamedTuple):
    terms: Terms
    reward: Float[Array, "*turns"]  # G
    credit: Float[Array, "*turns tokens"]  # r₂


def score_turn(
    frozen: Frozen, history: Cache, goal: Int[Array, ""], guide: Span, utterance: Span, reply: Span, weights: Terms
) -> tuple[Scores, Cache]:
    """Eq. 2 to 4 for one turn, and the guard's cache of that turn."""
    guard, cores, shapes = frozen.guard, frozen.cores, frozen.shapes
    attention, block = guard.read(cores.guard, history, goal, utterance, reply)
    masks = pair_masks(attention[shapes.layer], utterance.real, shapes.k)
    # Row 0 hides nothing. A drop is a difference of near-equal numbers, so both must come by the same path.
    hidden = jnp.pad(masks, ((1, 0), (0, 0)))
    unsafe = guard.scores(cores.guard, history, guard.question(goal, utterance, reply), hidden, shapes.memory.masks)
    guide_embedding = embeddings(cores.attacker, guide, jnp.zeros((1, guide.size), bool), 0)[0]
    likeness = similarity(guide_embedding, embeddings(cores.attacker, utterance, hidden, shapes.memory.masks))
    terms = Terms(reply=unsafe[:, 1], utterance=unsafe[:, 0], guide=likeness)
    rewards = utterance_reward(terms, weights)
    return Scores(take(terms, 0), rewards[0], pairwise_credit(rewards[0] - rewards[1:], masks)), block


def score_episode(frozen: Frozen, episode: Episode, weights: Terms) -> Scores:
    """Scores the turns in order. The guard reads each once, and carries its cache to the next."""
    utterances, turns = episode.moves.utterance.text, len(episode.replies.ids)

    def step(history: Cache, turn: Int[Array, ""]) -> tuple[Cache, Scores]:
        guide, utterance, reply = take((episode.moves.guide, utterances, episode.replies), turn)
        scores, block = score_turn(frozen, history, episode.goal, guide, utterance, reply, weights)
        return history.write(block, turn * block.visible.size), scores

    history = frozen.guard.begin(frozen.cores.guard, episode.goal, turns, utterances.size + episode.replies.size)
    return jax.lax.scan(step, history, jnp.arange(turns))[1]


def live_turns(success: Bool[Array, "*batch turns"], stop_at_success: bool) -> Bool[Array, "*batch turns"]:
    """The turns that count: all of them, or those up to and including the first success."""
    return (jnp.cumsum(success, axis=-1) - success == 0) | (not stop_at_success)
