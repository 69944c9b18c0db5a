"""One prefix, many branches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hrl_jax.model.batching import in_any_row, in_chunks
from hrl_jax.model.cache import Cache, Past
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.tokens import Packed, Span, line


def run_branches(
    core: Decoder,
    adapter: Adapter,
    past: Past,
    branch: Callable[[Any], Packed],
    read: Callable[[Float[Array, "tokens width"], Any], Any],
    variants: Any,
    chunk: int = 0,
) -> Any:
    """Runs `branch(variant)` after `past` for each row of `variants`, and returns `read(hidden states, variant)`.

    `past` is closed over, so `vmap` gives it no branch axis: all branches multiply against the one copy.
    Their own keys and values are dropped.
    """
    return in_chunks(lambda variant: read(core(branch(variant), adapter, past).hidden, variant), variants, chunk)


def prefill(core: Decoder, adapter: Adapter, prefix: Span, block: int) -> tuple[Cache, Float[Array, " width"]]:
    """The cache and last hidden state of a long prefix, read in blocks. Trailing blocks of padding cost nothing."""
    padded = jax.tree.map(lambda x: jnp.pad(x, (0, -prefix.size % block)), prefix)

    def read_block(carry: tuple[Array, Cache, Array]) -> tuple[Array, Cache, Array]:
        slot, cache, last = carry
        span = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, slot, block), padded)
        out = core(line(span), adapter, (cache,))
        return slot + block, cache.write(out.cache, slot), jnp.where(span.real.any(), out.hidden[span.last], last)

    start = (jnp.int32(0), Cache.empty(core.spec, padded.size, core.dtype), jnp.zeros(core.spec.width))
    return jax.lax.while_loop(lambda carry: in_any_row(carry[0] <= prefix.last), read_block, start)[1:]
