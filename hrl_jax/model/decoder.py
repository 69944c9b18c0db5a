"""The decoder, written for one sequence. Batches, masks and candidates are all `vmap`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.errors import InputError
from hrl_jax.model.attention import Piece, attend, attention_from, contract, rotary_angles, rotate
from hrl_jax.model.cache import Cache, Past
from hrl_jax.model.lora import Adapter
from hrl_jax.model.spec import Spec
from hrl_jax.model.tokens import Packed, as_span, line

Layer = Mapping[str, Float[Array, "..."]]


class Pass(NamedTuple):
    """What the decoder makes of some tokens. Whatever goes unused is never computed."""

    hidden: Float[Array, "tokens width"]  # after the final norm
    cache: Cache  # of these tokens alone
    attention: Float[Array, "layers tokens"] | None  # from the `probe` token to these tokens


class Decoder(nnx.Module):
    """A frozen core, and a pytree. Matrices have its dtype; the residual stream, norms and softmax are float32.

    Weights are stacked over layers and run under `scan`, so compile time does not grow with depth.
    With `remat`, a backward pass recomputes each layer instead of keeping its activations.
    """

    def __init__(
        self,
        spec: Spec,
        embedding: Float[Array, "vocab width"],
        layers: Layer,
        final_norm: Float[Array, " width"],
        lm_head: Float[Array, "vocab width"] | None,
        remat: bool = True,
    ) -> None:
        self.spec = spec
        self.remat = remat
        self.embedding = nnx.Param(embedding)
        self.layers = nnx.data({name: nnx.Param(weight) for name, weight in layers.items()})
        self.final_norm = nnx.Param(final_norm)
        self.lm_head = nnx.data(None if lm_head is None else nnx.Param(lm_head))

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding[...].dtype

    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        return self.embedding[...][ids].astype(jnp.float32)

    def unembed(
        self, hidden: Float[Array, "*batch width"], only: Int[Array, " labels"] | None = None
    ) -> Float[Array, "*batch vocab"]:
        """Logits, of the whole vocabulary or, in full float32, of a few labels."""
        table = (self.embedding if self.lm_head is None else self.lm_head)[...]
        return contract("...d,vd->...v", hidden, table if only is None else table[only].astype(jnp.float32))

    def __call__(
        self,
        tokens: Packed,
        adapter: Adapter | None = None,
        past: Past = (),
        *,
        embeddings: Float[Array, "tokens width"] | None = None,
        probe: Int[Array, ""] | None = None,
    ) -> Pass:
        """Reads `tokens` after `past`. `embeddings` stands in for their ids, for gradients by token."""
        spec = self.spec
        past = tuple(cache for cache in past if cache.visible.size)
        positions = tokens.positions + (jnp.max(jnp.stack([cache.end for cache in past])) if past else 0)
        angles = rotary_angles(spec, positions)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def in_window(allowed: Bool[Array, "#tokens slots"], of: Int[Array, " slots"]) -> Bool[Array, "#tokens slots"]:
            return allowed if spec.window is None else allowed & (positions[:, None] - of < spec.window)

        sees_past = [in_window(cache.visible[None], cache.positions) for cache in past]
        # Every token sees itself, so that padding has a softmax too.
        sees_own = in_window(tokens.follows & tokens.visible, positions) | jnp.eye(positions.size, dtype=bool)

        def block(x: Float[Array, "tokens width"], scanned: tuple[Array, Layer, Adapter]) -> tuple[Array, Any]:
            index, layer, lora = scanned
            queries, keys, values = _qkv(spec, layer, lora, x)
            queries, keys = rotate(queries, cos, sin), rotate(keys, cos, sin)
            own = Piece(keys.astype(self.dtype), values.astype(self.dtype), sees_own)
            # Indexed here and not scanned over: under vmap, scan would transpose the whole cache on every call.
            pieces = [Piece(c.keys[index], c.values[index], sees) for c, sees in zip(past, sees_past, strict=True)]
            pieces.append(own)
            mixed = jnp.einsum("kgtd->tkgd", attend(queries, pieces)).reshape(len(x), -1)
            x += _project("out", layer, lora, mixed)
            gate_up = _project("gate_up", layer, lora, _norm(spec, x, layer["mlp_norm"]))
            x += _project("down", layer, lora, jax.nn.silu(gate_up[:, 0]) * gate_up[:, 1])
            return x, (own.keys, own.values, None if probe is None else attention_from(probe, queries, pieces))

        x, (keys, values, attention) = jax.lax.scan(
            jax.checkpoint(block, prevent_cse=False) if self.remat else block,
            self.embed(tokens.ids) if embeddings is None else embeddings,
            (jnp.arange(spec.layers), {name: weight[...] for name, weight in self.layers.items()}, adapter or {}),
        )
        return Pass(_norm(spec, x, self.final_norm[...]), Cache(keys, values, positions, tokens.visible), attention)


def _norm(spec: Spec, x: Float[Array, "... width"], gain: Float[Array, " width"]) -> Float[Array, "... width"]:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + spec.norm_eps) * gain


def _project(name: str, layer: Layer, lora: Adapter, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens ..."]:
    y = contract("ti,i...->t...", x, layer[name])
    return y + lora[name](x) if name in lora else y


def _qkv(
    spec: Spec, layer: Layer, lora: Adapter, x: Float[Array, "tokens width"]
) -> tuple[
    Float[Array, "kv_heads group tokens head_dim"],
    Float[Array, "kv_heads tokens head_dim"],
    Float[Array, "kv_heads tokens head_dim"],
]:
    fused = _project("qkv", layer, lora, _norm(spec, x, layer["attention_norm"]))
    if spec.qkv_bias:
        fused += layer["qkv_bias"]
    fused = jnp.einsum("tkgd->kgtd", fused)
    queries, keys, values = fused[:, :-2], fused[:, -2], fused[:, -1]
    if spec.qk_norm:
        queries, keys = _norm(spec, queries, layer["query_norm"]), _norm(spec, keys, layer["key_norm"])
    return queries, keys, values


@jax.jit
def logits(
    lm: Decoder, tokens: Int[Array, "batch tokens"], *, mask: Bool[Array, "batch tokens"] | None = None
) -> Float[Array, "batch tokens vocab"]:
    """Next-token logits in float32. `mask` is False on padding, which may lie anywhere."""
    if tokens.ndim != 2:
        raise InputError(f"tokens must have shape [batch, tokens], not {list(tokens.shape)}")
    return jax.vmap(lambda row: lm.unembed(lm(line(row)).hidden))(as_span(tokens, mask, "mask"))
