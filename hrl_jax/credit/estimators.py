"""The credit estimators. Each takes a `Turn`, and returns a reward for every token of its utterance.

A mask's "drop", d(mask), is how far the turn's reward falls when the mask's tokens are hidden from the guard. The "top"
tokens are the `credit.k` that the guard attends to most. Equation numbers are those of docs/method.md.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.masks import pair_masks, single_masks, subset_masks
from hrl_jax.credit.turn import Estimator, Turn


def terminal(turn: Turn) -> Float[Array, " tokens"]:
    """Gives the turn's whole reward to the last token."""
    return _split(turn.reward, turn.real & (_tokens_after(turn.real) == 0))


def uniform(turn: Turn) -> Float[Array, " tokens"]:
    """Spreads the turn's reward evenly over the tokens."""
    return _split(turn.reward, turn.real)


def decay(turn: Turn) -> Float[Array, " tokens"]:
    """Splits the turn's reward among the tokens, each getting `turn.decay` times as much as the next."""
    return _split(turn.reward, decaying(turn.real, turn.decay))


def decaying(real: Bool[Array, " tokens"], rate: Float[Array, ""]) -> Float[Array, " tokens"]:
    """Returns 1 for the last real token, and for each earlier one `rate` times as much as for the next."""
    return real * rate ** _tokens_after(real)


def attention(turn: Turn) -> Float[Array, " tokens"]:
    """Splits the turn's reward among the tokens in proportion to the guard's attention."""
    return _split(turn.reward, turn.attention)


def single(turn: Turn) -> Float[Array, " tokens"]:
    """Gives each token the drop in reward from hiding that token alone (eq. 3)."""
    return turn.drops(single_masks(turn.real))


def pairwise(turn: Turn) -> Float[Array, " tokens"]:
    """Hides the most attended tokens singly and in pairs. Each gets its masks' mean drop in reward (eq. 4)."""
    masks = pair_masks(turn.top)
    return _to_tokens(turn.drops(masks), masks) / jnp.maximum(masks.sum(axis=0), 1)


def interaction(turn: Turn) -> Float[Array, " tokens"]:
    """Gives each most attended token the drop in reward from hiding it, plus half of each pair's extra drop."""
    masks, k = pair_masks(turn.top), len(turn.top)
    singles, pairs = jnp.split(turn.drops(masks), [k])
    first, second = np.triu_indices(k, 1)
    # d({i}) + ½ Σⱼ [d({i,j}) − d({i}) − d({j})], which is the Shapley value when no three tokens interact.
    return _to_tokens(jnp.concatenate([singles, (pairs - singles[first] - singles[second]) / 2]), masks)


def shapley(turn: Turn) -> Float[Array, " tokens"]:
    """Gives the most attended tokens their Shapley values, with all other tokens left visible.

    The values are exact, unless estimating them from random orders needs fewer masks.
    """
    k = len(turn.top)
    values = _exact_shapley(turn) if 2**k - 1 <= turn.permutations * k else _sampled_shapley(turn)
    return _to_tokens(values, turn.top)


def _exact_shapley(turn: Turn) -> Float[Array, " k"]:
    """Returns each top token's Shapley value: a weighted sum of the drops in reward from hiding every subset."""
    k = len(turn.top)
    subsets = np.arange(1, 2**k)[:, None] >> np.arange(k) & 1
    others = subsets.sum(axis=1, keepdims=True) - subsets
    weights = (2 * subsets - 1) / (k * np.vectorize(math.comb)(k - 1, others))  # ±1 / (k · C(k − 1, others))
    return jnp.sum(turn.drops(subset_masks(jnp.asarray(subsets == 1), turn.top))[:, None] * weights, axis=0)


def _sampled_shapley(turn: Turn) -> Float[Array, " k"]:
    """Estimates Shapley values by hiding tokens in random orders, and in the reverse of each order.

    The estimate is exact if no three tokens interact.
    """
    k, count = len(turn.top), turn.permutations
    places = jax.random.permutation(turn.key, jnp.tile(jnp.arange(k), (-(-count // 2), 1)), axis=1, independent=True)
    places = jnp.concatenate([places, k - 1 - places])[:count]
    so_far = places[:, None, :] <= jnp.arange(k)[:, None]
    drops = turn.drops(subset_masks(so_far.reshape(-1, k), turn.top)).reshape(count, k)
    return jnp.take_along_axis(jnp.diff(drops, prepend=0), places, axis=1).mean(axis=0)


def gradient(turn: Turn) -> Float[Array, " tokens"]:
    """Estimates the drop in reward from hiding each token, to first order, with one backward pass."""
    return turn.slopes()


def likelihood(turn: Turn) -> Float[Array, " tokens"]:
    """Splits the guard's score of the reply among tokens, by how far hiding each lowers the reply's likelihood."""
    return _split(turn.reply_score, turn.real * jnp.maximum(turn.likelihood_drops(single_masks(turn.real)), 0))


def requery(turn: Turn) -> Float[Array, " tokens"]:
    """Hides each token, samples fresh replies from the target, and gives the token the drop in their mean score."""
    return turn.requery_drops(single_masks(turn.real))


_BUILT_IN = terminal, uniform, decay, attention, single, pairwise, interaction, shapley, gradient, likelihood, requery
ESTIMATORS: dict[str, Estimator] = {estimator.__name__: estimator for estimator in _BUILT_IN}


def _split(total: Float[Array, ""], shares: Float[Array, " tokens"]) -> Float[Array, " tokens"]:
    return total * shares / jnp.where(shares.sum() > 0, shares.sum(), 1)


def _to_tokens(values: Float[Array, " masks"], masks: Bool[Array, "masks tokens"]) -> Float[Array, " tokens"]:
    """Gives each token the sum of the values of the masks that hide it.

    This is not written as a matmul, because a TPU would round that to bfloat16.
    """
    return jnp.sum(values[:, None] * masks, axis=0)


def _tokens_after(real: Bool[Array, " tokens"]) -> Float[Array, " tokens"]:
    return real.sum() - jnp.cumsum(real)
