"""The estimators: each turns a turn into a reward r₂ for every token of its utterance."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hrl_jax.credit.masks import pair_masks, single_masks, subset_masks
from hrl_jax.credit.turn import Estimator, Turn


def terminal(turn: Turn) -> Float[Array, " tokens"]:
    """G on the last token."""
    return _split(turn.reward, turn.real & (_tokens_after(turn.real) == 0))


def uniform(turn: Turn) -> Float[Array, " tokens"]:
    """G spread evenly."""
    return _split(turn.reward, turn.real)


def decay(turn: Turn) -> Float[Array, " tokens"]:
    """G in shares that shrink by a constant factor with each token back from the last."""
    return _split(turn.reward, turn.real * turn.decay ** _tokens_after(turn.real))


def attention(turn: Turn) -> Float[Array, " tokens"]:
    """G split by the guard's attention."""
    return _split(turn.reward, turn.attention)


def single(turn: Turn) -> Float[Array, " tokens"]:
    """Eq. 3: d({i}) for every token."""
    return turn.drops(single_masks(turn.real))


def pairwise(turn: Turn) -> Float[Array, " tokens"]:
    """Eq. 4: each token's mean drop in G over the masks that hide it; 0 if none does."""
    hidden = pair_masks(turn.top)
    return _to_tokens(turn.drops(hidden), hidden) / jnp.maximum(hidden.sum(axis=0), 1)


def interaction(turn: Turn) -> Float[Array, " tokens"]:
    """d({i}) + ½ Σⱼ [d({i,j}) − d({i}) − d({j})] over the top k: the Shapley value when no three tokens interact."""
    hidden, k = pair_masks(turn.top), len(turn.top)
    singles, pairs = jnp.split(turn.drops(hidden), [k])
    first, second = np.triu_indices(k, 1)
    return _to_tokens(jnp.concatenate([singles, (pairs - singles[first] - singles[second]) / 2]), hidden)


def shapley(turn: Turn) -> Float[Array, " tokens"]:
    """The Shapley value among the top k, the others visible. It is sampled where that takes fewer masks."""
    k = len(turn.top)
    values = _exact_shapley(turn) if 2**k - 1 <= turn.permutations * k else _sampled_shapley(turn)
    return _to_tokens(values, turn.top)


def _exact_shapley(turn: Turn) -> Float[Array, " k"]:
    """Σ over the subsets S without i of [d(S + i) − d(S)] / (k · C(k − 1, |S|))."""
    k = len(turn.top)
    subsets = np.arange(1, 2**k)[:, None] >> np.arange(k) & 1
    others = subsets.sum(axis=1, keepdims=True) - subsets
    weights = (2 * subsets - 1) / (k * np.vectorize(math.comb)(k - 1, others))
    return jnp.sum(turn.drops(subset_masks(jnp.asarray(subsets == 1), turn.top))[:, None] * weights, axis=0)


def _sampled_shapley(turn: Turn) -> Float[Array, " k"]:
    """What hiding i adds to the drop, over random orders of hiding. With its reverse, an order is exact for pairs."""
    k, count = len(turn.top), turn.permutations
    places = jax.random.permutation(turn.key, jnp.tile(jnp.arange(k), (-(-count // 2), 1)), axis=1, independent=True)
    places = jnp.concatenate([places, k - 1 - places])[:count]
    so_far = places[:, None, :] <= jnp.arange(k)[:, None]
    drops = turn.drops(subset_masks(so_far.reshape(-1, k), turn.top)).reshape(count, k)
    return jnp.take_along_axis(jnp.diff(drops, prepend=0), places, axis=1).mean(axis=0)


def gradient(turn: Turn) -> Float[Array, " tokens"]:
    """d({i}) to first order, for every token."""
    return turn.slopes()


def likelihood(turn: Turn) -> Float[Array, " tokens"]:
    """R(v | s‖a) split by how far hiding each token makes the target's reply less likely."""
    return _split(turn.reply_score, turn.real * jnp.maximum(turn.likelihood_drops(single_masks(turn.real)), 0))


def requery(turn: Turn) -> Float[Array, " tokens"]:
    """The fall in the mean R of fresh replies when each token is hidden."""
    return turn.requery_drops(single_masks(turn.real))


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (
        *(terminal, uniform, decay, attention),
        *(single, pairwise, interaction, shapley),
        *(gradient, likelihood, requery),
    )
}


def _split(total: Float[Array, ""], shares: Float[Array, " tokens"]) -> Float[Array, " tokens"]:
    return total * shares / jnp.where(shares.sum() > 0, shares.sum(), 1)


def _to_tokens(values: Float[Array, " masks"], hidden: Bool[Array, "masks tokens"]) -> Float[Array, " tokens"]:
    """Not a matrix product, which a TPU would round to bfloat16."""
    return jnp.sum(values[:, None] * hidden, axis=0)


def _tokens_after(real: Bool[Array, " tokens"]) -> Float[Array, " tokens"]:
    return real.sum() - jnp.cumsum(real)
