"""How a decoder is sharded over devices: one table of rules, and the collectives between the shards."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hrl_jax.model.lora import Adapter, LowRank
from hrl_jax.model.spec import Spec

DATA, FSDP, TENSOR = "data", "fsdp", "tensor"

EPISODES = (DATA, FSDP)
"""The mesh axes that episodes are split over. Devices along `tensor` all work on the same episodes."""

SCALE = "_scale"
"""Ends the name of the scales of an int8 matrix. Each row of the matrix, which gives one output, has one."""

RULES: dict[str, tuple[Any, ...]] = {
    "embedding": (None, (TENSOR, FSDP)),  # vocab, width
    "lm_head": (None, (TENSOR, FSDP)),
    "qkv": (None, TENSOR, None, None, FSDP),  # layers, kv_heads, group + 2, head_dim, width
    "qkv_bias": (None, TENSOR, None, None),
    "out": (None, FSDP, TENSOR),  # layers, width, heads · head_dim
    "gate_up": (None, None, TENSOR, FSDP),  # layers, 2, mlp, width
    "down": (None, FSDP, TENSOR),  # layers, width, mlp
    "qkv_scale": (None, TENSOR, None, None),
    "out_scale": (None, FSDP),
    "gate_up_scale": (None, None, TENSOR),
    "down_scale": (None, FSDP),
    "keys": (EPISODES, None, TENSOR),  # of a batch of caches: rows, layers, kv_heads
    "values": (EPISODES, None, TENSOR),
}
"""The mesh axis of each axis of an array. Norms, adapters and the optimiser are whole on every device."""


class Split(NamedTuple):
    """The sizes of the mesh axes that a decoder is sharded over in `shard_map`. An axis of size 1 exchanges nothing."""

    fsdp: int = 1
    tensor: int = 1

    def spec(self, whole: Spec) -> Spec:
        """Returns the architecture of one device's shard."""
        sizes: dict[str, Any] = {name: getattr(whole, name) // self.tensor for name in ("heads", "kv_heads", "mlp")}
        return replace(whole, **sizes)

    def gathered(self, name: str, weight: Float[Array, "..."]) -> Float[Array, "..."]:
        """Gathers a weight, or one layer of it, from its `fsdp` shards just before use."""
        for axis, names in enumerate(RULES[name], -len(RULES[name])):
            if self.fsdp > 1 and names in (FSDP, (TENSOR, FSDP)):
                weight = jax.lax.all_gather(weight, FSDP, axis=axis, tiled=True)
        return weight

    def adapter(self, whole: Adapter) -> Adapter:
        """Returns the shard of each LoRA update that goes with this device's shard of its projection."""

        def shard(name: str, lora: LowRank) -> LowRank:
            axis = RULES[name].index(TENSOR) + 1
            if axis == len(RULES[name]):  # its inputs are split
                return lora._replace(a=self.part(lora.a, 1))
            return lora._replace(b=self.part(lora.b, axis))

        return {name: shard(name, lora) for name, lora in whole.items()}

    def part(self, x: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
        size = x.shape[axis] // self.tensor
        return x if self.tensor == 1 else jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(TENSOR) * size, size, axis)

    def joined(self, x: Float[Array, "... part"]) -> Float[Array, "... width"]:
        return x if self.tensor == 1 else jax.lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True)

    def part_of_sum(self, x: Float[Array, "... width"]) -> Float[Array, "... part"]:
        return x if self.tensor == 1 else jax.lax.psum_scatter(x, TENSOR, scatter_dimension=x.ndim - 1, tiled=True)

    def sum(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x if self.tensor == 1 else jax.lax.psum(x, TENSOR)

    def mean(self, tree: Any) -> Any:
        """Averages `tree` over the `tensor` axis. Every gradient through a sharded decoder needs this.

        The n devices on that axis each compute the same loss, so their partial gradients sum to n times the true one.
        """
        return tree if self.tensor == 1 else jax.lax.pmean(tree, TENSOR)

    def anywhere(self, flag: Bool[Array, ""]) -> Bool[Array, ""]:
        """Whether `flag` is set on any device. Devices that exchange data in a loop must run it equally often."""
        return flag if self == Split() else jax.lax.psum(flag.astype(jnp.int32), (DATA, FSDP, TENSOR)) > 0
