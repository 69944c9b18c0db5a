"""The writer π₂: the probability of what it wrote."""

import jax
from jaxtyping import Array, Float

from hrl_jax.agents.view import Move, View
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sampling import Sampling, log_probs_of


def utterance_log_probs(
    core: Decoder, states: Float[Array, "turns branch width"], view: View, moves: Move, sampling: Sampling
) -> Float[Array, "turns tokens"]:
    """log π₂ of every token that the writer chose, from its hidden states."""
    # A turn at a time, so that only one utterance's logits exist at once, in the backward pass too.
    of_turn = jax.checkpoint(lambda turn: log_probs_of(core, turn[0], turn[1], sampling), prevent_cse=False)
    return jax.lax.map(of_turn, (view.before_tokens(states, moves), moves.utterance))
