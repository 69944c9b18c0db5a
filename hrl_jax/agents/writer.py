"""The writer π₂: which candidate it sends, and the probability of what it wrote."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.agents.view import Move, View
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sampling import Sampling, log_probs_of


def epsilon_greedy(key: PRNGKeyArray, values: Float[Array, " candidates"], epsilon: Float[Array, ""]) -> Int[Array, ""]:
    """The candidate with the highest value or, with probability ε, any of them."""
    coin, die = jax.random.split(key)
    return jnp.where(jax.random.uniform(coin) < epsilon, jax.random.randint(die, (), 0, values.size), values.argmax())


def utterance_log_probs(
    core: Decoder, states: Float[Array, "turns branch width"], view: View, moves: Move, sampling: Sampling
) -> Float[Array, "turns tokens"]:
    """log π₂ of every token that the writer chose, from its hidden states."""
    return log_probs_of(core, view.before_tokens(states, moves), moves.utterance, sampling)
