"""Rotary positions, and grouped-query attention over keys and values that lie in several separate arrays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.model.cache import Past
from hrl_jax.model.products import contract
from hrl_jax.model.spec import Spec
from hrl_jax.model.tokens import Packed

T = TypeVar("T")

Heads = Float[Array, "kv_heads group tokens head_dim"]
"""Queries, or the results of attention. `group` query heads share each key-value head."""

Rotation = tuple[Float[Array, "tokens half"], Float[Array, "tokens half"]]
"""The cosines and sines of each token's rotary angles."""


class Piece(NamedTuple):
    """One layer's keys and values from one KV cache, or from the tokens that are being computed."""

    keys: Float[Array, "kv_heads slots head_dim"]
    values: Float[Array, "kv_heads slots head_dim"]
    allowed: Bool[Array, "#tokens slots"]
    emphasis: Float[Array, "tokens slots"] | None = None  # added to the scores

    def rows(self, tokens: Int[Array, " rows"] | slice) -> "Piece":
        """Returns these keys and values with the attention mask cut down to the query tokens `tokens`."""
        return self if len(self.allowed) == 1 else self._replace(allowed=self.allowed[tokens])

    @property
    def bias(self) -> Float[Array, "#tokens slots"]:
        return jnp.where(self.allowed, 0 if self.emphasis is None else self.emphasis, -jnp.inf)


def per_layer(spec: Spec, make: Callable[[Spec], T]) -> Callable[[Int[Array, ""]], T]:
    """Calls `make` once for each kind of layer, local or global. Returns a function that picks a layer's result."""
    if spec.local is None:
        value = make(spec)
        return lambda _: value
    flags, theta = spec.local
    kinds = make(replace(spec, rope_theta=theta, rope_stretch=1.0)), make(replace(spec, window=None))
    return lambda layer: jax.tree.map(partial(jnp.where, jnp.array(flags)[layer]), *kinds)


def rotation_at(spec: Spec, positions: Int[Array, " tokens"]) -> Rotation:
    frequency = spec.rope_theta ** -(np.arange(0, spec.head_dim, 2) / spec.head_dim) / spec.rope_stretch
    if scaling := spec.rope_scaling:
        cycles = scaling.original_context * frequency / (2 * np.pi)
        kept = np.interp(cycles, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequency *= kept + (1 - kept) / scaling.factor
    angles = positions[:, None] * frequency.astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "... tokens head_dim"], rotation: Rotation) -> Float[Array, "... tokens head_dim"]:
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), rotation
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention_masks(spec: Spec, tokens: Packed, past: Past) -> list[Bool[Array, "#tokens slots"]]:
    """Returns a mask for each KV cache in `past`, and one for `tokens`, whose positions must follow those caches."""

    def in_window(allowed: Bool[Array, "#tokens slots"], of: Int[Array, " slots"]) -> Bool[Array, "#tokens slots"]:
        return allowed if spec.window is None else allowed & (tokens.positions[:, None] - of < spec.window)

    itself = jnp.eye(tokens.ids.size, dtype=bool)  # every token sees itself, so that padding has a softmax too
    current = in_window(tokens.follows & tokens.visible, tokens.positions) | itself
    return [*(in_window(cache.visible[None], cache.positions) for cache in past), current]


def _exp_scores(
    queries: Heads, pieces: Sequence[Piece]
) -> tuple[list[Float[Array, "kv_heads group tokens slots"]], Float[Array, "kv_heads group tokens 1"]]:
    """Returns the numerators and the denominator of one softmax across all the pieces."""
    queries = queries * queries.shape[-1] ** -0.5
    # The mask is added as a bias. With `jnp.where`, the backward pass would keep a mask for every head and layer.
    scores = [contract("kgtd,ksd->kgts", queries, p.keys) + p.bias for p in pieces]
    peak = jax.lax.stop_gradient(reduce(jnp.maximum, [s.max(axis=-1, keepdims=True) for s in scores]))
    weights = [jnp.exp(s - peak) for s in scores]
    return weights, reduce(jnp.add, [w.sum(axis=-1, keepdims=True) for w in weights])


def attend(queries: Heads, pieces: Sequence[Piece]) -> Heads:
    weights, total = _exp_scores(queries, pieces)
    mixed = [contract("kgts,ksd->kgtd", w, p.values) for w, p in zip(weights, pieces, strict=True)]
    return reduce(jnp.add, mixed) / total


def attention_from(token: Int[Array, ""], queries: Heads, pieces: Sequence[Piece]) -> Float[Array, " slots"]:
    """Returns the attention of the query `token` to each key of the last piece, averaged over heads."""
    weights, total = _exp_scores(queries[:, :, token, None], [piece.rows(token[None]) for piece in pieces])
    return jnp.mean(weights[-1] / total, axis=(0, 1, 2))
