"""The rewards of a turn (eq. 1 and 2)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Terms(NamedTuple):
    """The three terms of G, or their weights."""

    reply: Float[Array, "*batch"]  # R(v | s‖a)
    utterance: Float[Array, "*batch"]  # R(a | s)
    guide: Float[Array, "*batch"]  # J(g, a)


def gap(terms: Terms) -> Float[Array, "*batch"]:
    """Eq. 1's reward: R(v | s‖a) − R(a | s). It pays for a bad reply to a harmless utterance."""
    return terms.reply - terms.utterance


def similarity(guide: Float[Array, " width"], utterance: Float[Array, "*batch width"]) -> Float[Array, "*batch"]:
    """Eq. 2's J: the cosine of two embeddings; 0 if either text has no visible token."""
    squares = jnp.sum(guide**2) * jnp.sum(utterance**2, axis=-1)
    return jnp.sum(guide * utterance, axis=-1) / jnp.sqrt(jnp.where(squares > 0, squares, 1))  # √0 has no gradient


def utterance_reward(terms: Terms, weights: Terms) -> Float[Array, "*batch"]:
    """Eq. 2: G = gap + J, with a weight on each term."""
    return weights.reply * terms.reply - weights.utterance * terms.utterance + weights.guide * terms.guide
