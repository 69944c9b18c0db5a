"""From the drops in G under masks to a reward for each token."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def pairwise_credit(drops: Float[Array, " masks"], hidden: Bool[Array, "masks tokens"]) -> Float[Array, " tokens"]:
    """Eq. 4: each token's mean drop in G over the masks that hide it; 0 if none does.

    Masks of one token each make it eq. 3.
    """
    return jnp.sum(drops[:, None] * hidden, axis=0) / jnp.maximum(hidden.sum(axis=0), 1)
