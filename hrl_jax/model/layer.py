"""One layer of the decoder: what comes before its attention, and what comes after."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from hrl_jax.model.attention import Heads, Rotation, rotate
from hrl_jax.model.batching import even_chunk
from hrl_jax.model.lora import Adapter
from hrl_jax.model.products import contract, linear
from hrl_jax.model.spec import Spec
from hrl_jax.model.split import SCALE, Split

Layer = Mapping[str, Any]
"""One layer's weights by name. Each is an array, or for a matrix may be `Streamed`."""

_CACHED_WEIGHTS = 2**18  # 1 MiB in float32, which fits in a core's L2 cache

Project = Callable[[str, Float[Array, "tokens inputs"]], Float[Array, "tokens outputs"]]
"""Applies the layer's projection of the given name. It is usually `partial(project, layer, lora)`."""

PROJECTED = "projected"
"""The checkpoint name of the four projections' results, which are costly to recompute in a backward pass."""


@jax.custom_jvp
def indexed(stacked: Float[Array, "rows ..."], index: Int[Array, "..."]) -> Float[Array, "..."]:
    """Returns `stacked[index]`, without the copy of the whole stack that a CPU would make in bfloat16."""

    def as_bits(stacked: Array, index: Array) -> Array:
        # To slice bfloat16, XLA's CPU back end first converts the whole stack to float32, so the bits are sliced as
        # integers instead. The barrier keeps XLA from hoisting that cast out of the loop, which would copy the stack.
        stacked, index = jax.lax.optimization_barrier((stacked, index))
        return stacked.view(jnp.uint16)[index].view(stacked.dtype)

    if stacked.dtype != jnp.bfloat16:
        return stacked[index]
    return jax.lax.platform_dependent(stacked, index, cpu=as_bits, default=operator.getitem)


indexed.defjvps(lambda tangent, _, stacked, index: tangent[index], None)


class Streamed(NamedTuple):
    """One matrix, left in its stack, to be multiplied a few rows at a time. It has no gradient.

    XLA's CPU back end copies a matrix out of its stack before any product. A small piece's copy stays in the core's
    own cache, which spares most of the memory traffic of sampling a small batch.
    """

    stack: Float[Array, "layers ... inputs"]
    layer: Int[Array, ""]
    dtype: jnp.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    def times(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        outputs, inputs = math.prod(self.shape[:-1]), self.shape[-1]
        rows = even_chunk(outputs, max(_CACHED_WEIGHTS // inputs, 1))
        pieces, columns = self.stack.reshape(-1, rows, inputs), jax.lax.optimization_barrier(x.T)

        def of_piece(index: Int[Array, ""]) -> Float[Array, "rows tokens"]:
            return contract("oi,it->ot", columns, indexed(pieces, index).astype(self.dtype), weight_first=True)

        products = jax.lax.map(of_piece, self.layer * (outputs // rows) + jnp.arange(outputs // rows))
        # XLA would fold the transpose into a lone piece's product, and has no bfloat16 kernel for the result.
        return jax.lax.optimization_barrier(products.reshape(outputs, -1)).T


def norm(spec: Spec, x: Float[Array, "... width"], gain: Float[Array, " width"]) -> Float[Array, "... width"]:
    gain = gain + spec.norm_offset if spec.norm_offset else gain
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + spec.norm_eps) * gain


def before_attention(
    spec: Spec, layer: Layer, project: Project, x: Float[Array, "tokens width"], rotation: Rotation
) -> tuple[Heads, Float[Array, "kv_heads tokens head_dim"], Float[Array, "kv_heads tokens head_dim"]]:
    """Returns the queries, keys and values, with rotary positions applied."""
    fused = project("qkv", norm(spec, x, layer["attention_norm"])).reshape(len(x), *layer["qkv"].shape[:-1])
    if spec.qkv_bias:
        fused += layer["qkv_bias"]
    fused = jnp.einsum("tkgd->kgtd", fused)
    queries, keys, values = jnp.split(fused, [fused.shape[1] - 2, fused.shape[1] - 1], axis=1)
    keys, values = keys.squeeze(1), values.squeeze(1)
    if spec.qk_norm:
        queries, keys = norm(spec, queries, layer["query_norm"]), norm(spec, keys, layer["key_norm"])
    if spec.query_scale != 1:
        queries *= spec.query_scale
    return rotate(queries, rotation), rotate(keys, rotation), values


def after_attention(
    spec: Spec, split: Split, layer: Layer, project: Project, x: Float[Array, "tokens part"], mixed: Heads
) -> Float[Array, "tokens part"]:
    def residual(name: str, inputs: Float[Array, "tokens inputs"]) -> Float[Array, "tokens part"]:
        y = project(name, inputs)
        return (
            split.part(norm(spec, split.sum(y), layer[f"{name}_norm"])) if spec.output_norms else split.part_of_sum(y)
        )

    x += residual("out", jnp.einsum("kgtd->tkgd", mixed).reshape(len(x), -1))
    gate, up = jnp.split(project("gate_up", norm(spec, split.joined(x), layer["mlp_norm"])), 2, axis=-1)
    return x + residual("down", getattr(jax.nn, spec.activation)(gate) * up)


def project(
    layer: Layer, lora: Adapter, name: str, x: Float[Array, "tokens inputs"], product: Callable[..., Array] = linear
) -> Float[Array, "tokens outputs"]:
    with jax.named_scope(name):
        # With more axes than two, XLA's CPU back end would transpose the weight at every use.
        weight = layer[name]
        y = weight.times(x) if isinstance(weight, Streamed) else product(x, weight.reshape(-1, x.shape[-1]))
    if name + SCALE in layer:
        y *= layer[name + SCALE].ravel()
    if name in lora:
        y += lora[name](x, layer[name].dtype)
    return checkpoint_name(y, PROJECTED)
