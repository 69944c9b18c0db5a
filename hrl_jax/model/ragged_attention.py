"""Attention for the passes in ragged.py, with a backward pass.

The queries are the *nodes* of a `Layout`: the batch's distinct tokens, in one flat list. They attend to each other and
to their rows' KV caches.

`BlockAttention` reads only the keys that are needed, and works on any back end. `PaddedAttention` puts the nodes back
into their padded rows, for an accelerator's fused kernel or for one large product over a few tokens in each row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hrl_jax.model.attention import Piece, attend, attention_from, attention_masks, per_layer
from hrl_jax.model.batching import NOTHING, clamped, gathered, over_parts, true_first
from hrl_jax.model.cache import Past
from hrl_jax.model.decoder import Decoder, layer_pieces
from hrl_jax.model.kernels import FUSED_TOKENS, attend_fused
from hrl_jax.model.layer import indexed
from hrl_jax.model.layout import Layout, table_rows
from hrl_jax.model.products import backend, contract
from hrl_jax.model.vmaps import flat_rows, vmap_rows

Buffers = dict[str, Float[Array, "nodes ..."]]
"""Activations or their gradients, by name. Attention reads `queries`, `keys` and `values`, and writes `mixed`."""

_LOWEST = -1e30  # stands in for a score of −∞, which would give NaN in a block that has no key

_FAINT = -60.0  # e⁻⁶⁰ adds nothing in float32, and a lower exponent takes a CPU's slow path for subnormal numbers


class _Sizes(NamedTuple):
    blocks: int  # that run together
    queries: int  # in a block
    keys: int  # that a block reads at a time


_SIZES = {"cpu": _Sizes(2, 32, 64), "accelerator": _Sizes(32, 128, 512)}


def make_attention(core: Decoder, layout: Layout, past: Past, shape: tuple[int, ...]) -> "Attention":
    """Returns the form of attention that suits this back end and these rows, whose leading axes are `shape`."""
    if backend() != "cpu" and layout.nodes.shape[1] < FUSED_TOKENS:
        return PaddedAttention(core, layout, past, shape, attend)
    if kernel := core.kernel(layout.nodes.shape[1]):
        return PaddedAttention(core, layout, past, shape, partial(attend_fused, kernel))
    return BlockAttention(core, layout, past, shape)


class PaddedAttention:
    """Runs `attend_row` on each padded row. In both methods, the layer's nodes begin at `base` in the buffers."""

    def __init__(
        self, core: Decoder, layout: Layout, past: Past, shape: tuple[int, ...], attend_row: Callable[..., Array]
    ) -> None:
        self._core, self._layout, self._past, self._shape, self._attend = core, layout, past, shape, attend_row

    def forward(self, layer: Int[Array, ""], work: Buffers, base: Int[Array, ""]) -> Buffers:
        mixed = self._mix(layer, self._inputs(work, base))
        return work | {"mixed": jax.lax.dynamic_update_slice_in_dim(work["mixed"], mixed, base, 0)}

    def backward(self, layer: Int[Array, ""], work: Buffers, base: Int[Array, ""], gradients: Buffers) -> Buffers:
        return gradients | jax.vjp(partial(self._mix, layer), self._inputs(work, base))[1](gradients["mixed"])[0]

    def probe(self, layer: Int[Array, ""], work: Buffers, slots: Int[Array, " rows"]) -> Float[Array, "rows slots"]:
        """Returns the attention from one slot of each row to that row's slots, averaged over heads."""
        return self._by_row(attention_from, layer, self._inputs(work, jnp.int32(0)), slots)

    def _inputs(self, work: Buffers, base: Int[Array, ""]) -> Buffers:
        size = self._layout.sources.size
        return {name: jax.lax.dynamic_slice_in_dim(work[name], base, size) for name in ("queries", "keys", "values")}

    def _mix(self, layer: Int[Array, ""], inputs: Buffers) -> Float[Array, "nodes kv_heads group head_dim"]:
        return self._layout.gather(jnp.moveaxis(self._by_row(self._attend, layer, inputs), -2, 1))

    def _by_row(self, function: Callable[..., Array], layer: Int[Array, ""], inputs: Buffers, *first: Array) -> Array:
        core, layout, shape = self._core, self._layout, self._shape

        def one(row: Any) -> Array:
            (first, tokens, padded), past = row
            *sees_past, sees_current = per_layer(core.spec, partial(attention_masks, tokens=tokens, past=past))(layer)
            current = Piece(padded["keys"].astype(core.dtype), padded["values"].astype(core.dtype), sees_current)
            return function(*first, padded["queries"], [*layer_pieces(past, layer, sees_past), current])

        padded = {name: jnp.moveaxis(gathered(x, layout.nodes), 1, -2) for name, x in inputs.items()}
        rows = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), (first, layout.tokens, padded))
        return flat_rows(vmap_rows(one, (rows, self._past), len(shape)), shape)


class _Blocks(NamedTuple):
    """Blocks of queries, and the keys that each block reads. A block's queries are consecutive nodes of one row."""

    row: Int[Array, " blocks"]
    slots: Int[Array, "blocks queries"]  # NOTHING fills up a row's last block
    nodes: Int[Array, "blocks queries"]
    keys: Int[Array, "blocks keys"]  # indices into the slots of all the KV caches followed by those of the row


class BlockAttention:
    """Flash attention as loops: over the blocks of queries that exist, and over the keys that each block can see."""

    def __init__(self, core: Decoder, layout: Layout, past: Past, shape: tuple[int, ...]) -> None:
        self._core, self._layout, self._past, self._shape = core, layout, past, shape
        (rows, slots), tokens = layout.nodes.shape, layout.tokens
        sizes = _SIZES["cpu" if backend() == "cpu" else "accelerator"]
        size = min(sizes.queries, slots)
        per_row = -(-slots // size)
        self._group = min(sizes.blocks * (4 if slots == 1 else 1), rows * per_row)

        owned = true_first(layout.owned, per_row * size).reshape(-1, size)  # the slots of every possible block
        exists = owned[:, 0] < NOTHING
        self._count, blocks = exists.sum(), true_first(exists, exists.size + -exists.size % self._group)
        row, own = jax.lax.div(jnp.minimum(blocks, exists.size - 1), per_row), gathered(owned, blocks, NOTHING)
        real = own < NOTHING
        # Each node's index among the queries of all the blocks.
        self._places = true_first(real.ravel(), max(real.size, layout.sources.size))

        # A cached token is an ancestor of every query, so one rule masks the caches and the row alike.
        cached = sum(cache.visible.shape[-1] for cache in past)
        self._order = jnp.pad(tokens.order[0], (cached, 0))
        self._until = jnp.pad(tokens.until[0], (cached, 0), constant_values=slots)
        parts = [
            *(flat_rows((cache.visible, cache.positions), shape) for cache in past),
            (tokens.visible, tokens.positions),
        ]
        visible, self._positions = (jnp.concatenate(part, axis=1) for part in zip(*parts, strict=True))
        order = clamped(tokens.order[0], own)
        first = jnp.min(order, axis=1, keepdims=True, where=real, initial=slots)
        last = jnp.max(order, axis=1, keepdims=True, where=real, initial=-1)
        self._chunk = min(sizes.keys, cached + slots)
        seen = clamped(visible, row) & (self._order <= last) & (first < self._until)
        keys = true_first(seen, cached + slots + -(cached + slots) % self._chunk)
        self._blocks = _Blocks(row, own, jnp.where(real, clamped(layout.nodes, row[:, None], own), NOTHING), keys)

    def forward(self, layer: Int[Array, ""], work: Buffers, base: Int[Array, ""]) -> Buffers:
        """Writes `mixed` and, if there is room for it, `log_total`: the logarithm of each softmax's denominator."""

        def mix(start: Array, blocks: _Blocks, results: Buffers) -> Buffers:
            queries = self._queries(work, base, blocks)

            def add(keys: Piece, _: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                peak, total, mixed = carry
                scores = self._scores(queries, keys)
                new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
                weights, decay = jnp.exp(jnp.maximum(scores - new_peak, _FAINT)), jnp.exp(peak - new_peak)
                mixed = mixed * decay + contract("bkqs,bksd->bkqd", weights, keys.values)
                return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), mixed

            zero = jnp.zeros_like(queries[..., :1])
            nothing = zero + _LOWEST, zero, jnp.zeros_like(queries)
            peak, total, mixed = self._over_keys(layer, work, base, blocks, add, nothing)
            new = {"mixed": mixed / total, "log_total": peak + jnp.log(total)}
            return {name: self._written(x, base, start, blocks, new[name]) for name, x in results.items()}

        return work | self._over_blocks(mix, {name: x for name, x in work.items() if name in ("mixed", "log_total")})

    def backward(self, layer: Int[Array, ""], work: Buffers, base: Int[Array, ""], gradients: Buffers) -> Buffers:
        """Given the gradient of `mixed`, sets that of `queries`, and adds to those of `keys` and `values`."""
        dtype, scale = self._core.dtype, self._core.spec.head_dim**-0.5

        def unmix(start: Array, blocks: _Blocks, results: Buffers) -> Buffers:
            queries, of_mixed = self._queries(work, base, blocks), _read(gradients["mixed"], blocks.nodes)
            mixed, log_total = (_read(work[name], base + blocks.nodes) for name in ("mixed", "log_total"))
            mean = jnp.sum(of_mixed * mixed, axis=-1, keepdims=True)

            def add(keys: Piece, nodes: Int[Array, "blocks keys"], carry: tuple[Array, ...]) -> tuple[Array, ...]:
                of_queries, of_keys, of_values = carry
                weights = jnp.exp(jnp.clip(self._scores(queries, keys) - log_total, _FAINT, 0))
                of_scores = weights * (contract("bkqd,bksd->bkqs", of_mixed, keys.values) - mean)
                return (
                    of_queries + contract("bkqs,bksd->bkqd", of_scores, keys.keys),
                    of_keys.at[nodes].add(contract("bkqs,bkqd->bskd", of_scores, queries.astype(dtype)), mode="drop"),
                    of_values.at[nodes].add(contract("bkqs,bkqd->bskd", weights, of_mixed.astype(dtype)), mode="drop"),
                )

            so_far = jnp.zeros_like(queries), results["keys"], results["values"]
            of_queries, of_keys, of_values = self._over_keys(layer, work, base, blocks, add, so_far)
            of_queries = self._written(results["queries"], 0, start, blocks, scale * of_queries)
            return {"queries": of_queries, "keys": of_keys, "values": of_values}

        return gradients | self._over_blocks(unmix, {name: gradients[name] for name in ("queries", "keys", "values")})

    def _over_blocks(self, body: Callable[[Array, _Blocks, Buffers], Buffers], carry: Buffers) -> Buffers:
        """Runs `carry = body(the index of a group's first block, the group, carry)` on each group of blocks."""

        def step(start: Int[Array, ""], carry: Buffers) -> Buffers:
            return body(start, jax.tree.map(lambda x: _part(x, start, self._group, axis=0), self._blocks), carry)

        return over_parts(self._count, self._group, self._blocks.row.size, step, carry)

    def _queries(self, work: Buffers, base: Int[Array, ""], blocks: _Blocks) -> Float[Array, "blocks kv_heads q d"]:
        return _read(work["queries"], base + blocks.nodes) * self._core.spec.head_dim**-0.5

    def _scores(self, queries: Array, keys: Piece) -> Float[Array, "blocks kv_heads q keys"]:
        scores = contract("bkqd,bksd->bkqs", queries, keys.keys)
        by_head = scores.reshape(*scores.shape[:2], -1, *keys.allowed.shape[1:])
        return jnp.reshape(by_head + jax.lax.optimization_barrier(keys.bias)[:, None, None], scores.shape)

    def _over_keys(
        self, layer: Array, work: Buffers, base: Array, blocks: _Blocks, add: Callable[..., Any], carry: Any
    ) -> Any:
        """Runs `carry = add(keys, their nodes, carry)` on each chunk of the keys that `blocks` can see."""
        spec, layout, row = self._core.spec, self._layout, blocks.row[:, None]
        *firsts, cached = np.cumsum([0, *(cache.visible.shape[-1] for cache in self._past)]).tolist()
        query = clamped(layout.tokens.order[0], blocks.slots)[..., None]

        def step(at: Int[Array, ""], carry: Any) -> Any:
            slots = _part(blocks.keys, at, self._chunk, axis=1)
            order, until = (gathered(x, slots)[:, None] for x in (self._order, self._until))
            allowed = (order <= query) & (query < until)
            if spec.window:
                positions = clamped(layout.tokens.positions, row, blocks.slots)[..., None]
                window = per_layer(spec, lambda kind: kind.window or NOTHING)(layer)
                allowed &= positions - clamped(self._positions, row, slots)[:, None] < window
            nodes = jnp.where(slots < NOTHING, clamped(layout.nodes, row, slots - cached), NOTHING)

            def read(name: str) -> Float[Array, "blocks kv_heads keys d"]:
                entries = gathered(work[name], base + nodes).swapaxes(1, 2).astype(self._core.dtype)
                for cache, first in zip(self._past, firsts, strict=True):
                    here = (first <= slots) & (slots < first + cache.visible.shape[-1])
                    stored = self._cached(getattr(cache, name), layer, blocks.row, slots - first)
                    entries = jnp.where(here[:, None, :, None], stored, entries)
                return entries

            return add(Piece(read("keys"), read("values"), allowed), nodes, carry)

        return over_parts(jnp.sum(blocks.keys < NOTHING, axis=1).max(), self._chunk, blocks.keys.shape[1], step, carry)

    def _cached(
        self, table: Array, layer: Int[Array, ""], rows: Int[Array, " blocks"], slots: Int[Array, "blocks keys"]
    ) -> Float[Array, "blocks kv_heads keys d"]:
        """Reads keys or values from a KV cache, in place. A slot that is out of range gives an arbitrary entry."""
        layers, heads, size, head_dim = table.shape[-4:]
        head = (clamped(table_rows(table, self._shape), rows)[:, None] * layers + layer) * heads + jnp.arange(heads)
        at = head[..., None] * size + jnp.clip(slots, 0, size - 1)[:, None]
        return indexed(table.reshape(-1, head_dim), at).astype(self._core.dtype)

    def _written(self, buffer: Array, base: Any, start: Int[Array, ""], blocks: _Blocks, new: Array) -> Array:
        """The inverse of `_read`: returns `buffer` with the entries of the group of `blocks` at `start` set to `new`.

        A group's nodes are consecutive, so they are written as one slice. A CPU would scatter them one by one.
        """
        entries = new.reshape(*new.shape[:2], -1, blocks.nodes.shape[1], new.shape[-1])
        entries = jnp.einsum("bkgqd->bqkgd", entries).reshape(-1, *buffer.shape[1:])
        size = min(len(entries), self._layout.sources.size)
        first = jnp.minimum(blocks.nodes[0, 0], self._layout.sources.size - size)
        places = _part(self._places, first, size, axis=0) - start * blocks.nodes.shape[1]
        ours = ((places >= 0) & (places < len(entries)))[:, None, None, None]
        merged = jnp.where(ours, clamped(entries, places), _part(buffer, base + first, size, axis=0))
        return jax.lax.dynamic_update_slice_in_dim(
            buffer, jax.lax.optimization_barrier(merged), base + first, 0, allow_negative_indices=False
        )


Attention = BlockAttention | PaddedAttention


def _part(x: Array, start: Int[Array, ""], size: int, axis: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _read(buffer: Float[Array, "nodes kv_heads group d"], nodes: Int[Array, "blocks queries"]) -> Array:
    """Returns the blocks' entries as [blocks, kv_heads, group · queries, d], with one matrix for each KV head."""
    entries = jnp.einsum("bqkgd->bkgqd", gathered(buffer, nodes))
    return entries.reshape(*entries.shape[:2], -1, entries.shape[-1])
