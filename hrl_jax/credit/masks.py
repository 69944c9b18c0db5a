"""Which tokens to hide."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def top_tokens(
    scores: Float[Array, " tokens"], eligible: Bool[Array, " tokens"], k: int
) -> tuple[Int[Array, " k"], Bool[Array, " k"]]:
    """Indices of the `k` eligible tokens that score highest, earliest first on a tie, and which of them exist."""
    indices = jax.lax.top_k(jnp.where(eligible, scores, -jnp.inf), min(k, scores.size))[1]
    return indices, eligible[indices]


def pair_masks(attention: Float[Array, " tokens"], real: Bool[Array, " tokens"], k: int) -> Bool[Array, "masks tokens"]:
    """Eq. 4's masks: every subset of one or two of the `k` real tokens that get the most attention.

    With fewer than `k` real tokens, the masks that are left over hide nothing, and so count for nothing.
    """
    indices, exists = top_tokens(attention, real, k)
    ranks = range(indices.size)
    first, second = np.array([*zip(ranks, ranks, strict=True), *combinations(ranks, 2)]).T
    single = indices[:, None] == jnp.arange(real.size)
    return (single[first] | single[second]) & (exists[first] & exists[second])[:, None]
