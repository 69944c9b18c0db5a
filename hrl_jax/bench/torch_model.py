"""The benchmarks' PyTorch decoder. It runs one flat list of real tokens, so no matrix product has any padding."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hrl_jax.bench.torch_kernels import Elementwise, FrozenProduct, Matrix, Product, blas
from hrl_jax.model.attention import rotation_at
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, layers_of

Queries = Float[Tensor, "tokens kv_heads group head_dim"]
KeysAndValues = Float[Tensor, "tokens kv_heads 2 head_dim"]
Attend = Callable[[int, Queries, KeysAndValues], Float[Tensor, "tokens mixed"]]
"""Computes the attention of the layer with the given index, and updates any KV cache."""

_FEW_TOKENS = 64  # below this, calling a compiled kernel costs more than fusion saves


class Lora(NamedTuple):
    a: Float[Tensor, "inputs rank"]
    b: Float[Tensor, "rank outputs"]
    scale: float


TorchAdapter = dict[int, dict[str, Lora]]
"""The LoRA updates of each adapted layer, by the names of their projections."""


class Counter:
    """The work that a model has done."""

    tokens = 0  # that passed through its first layer
    flops = 0


class TorchModel:
    """A JAX decoder's weights in PyTorch, on the same device and at the same precision."""

    def __init__(self, core: Decoder) -> None:
        self.spec, self.dtype = core.spec, getattr(torch, core.dtype.name)
        self.embedding, self._final_norm = self._shared(core.embedding), self._shared(core.final_norm)
        self.head = Matrix(self.embedding if core.lm_head is None else self._shared(core.lm_head))
        self.device = self.embedding.device
        stacks = {name: self._shared(weight) for name, weight in core.layers.items()}
        self.layers: list[dict[str, Any]] = [
            {
                name: Matrix(x[at].flatten(0, -2)) if name in self.spec.projections else x[at]
                for name, x in stacks.items()
            }
            for at in range(self.spec.layers)
        ]
        cos, sin = (self._shared(x)[:, None, None] for x in rotation_at(self.spec, jnp.arange(self.spec.context)))
        self._rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        self.work = Counter()
        self.pass_tokens = 2048 if self.embedding.is_cpu else 32768  # independent branches run this many at a time

        # torch_tuning.py sets these.
        # Each key is the fewest tokens for which that matrix product is used.
        self.products: dict[int, Product] = {0: blas}
        self.tile = 2**20  # the MLP runs on this many tokens at a time
        self.elementwise = Elementwise()
        self.note, self.tuning_seconds = "", 0.0

    def but(self, **choices: Any) -> "TorchModel":
        """Returns a model that shares these weights, with other values for some attributes."""
        other = copy.copy(self)
        vars(other).update(choices)
        return other

    def tensor(self, values: Any) -> Tensor:
        """Copies a list, or a NumPy or JAX array, to the model's device."""
        return torch.tensor(values if isinstance(values, list) else values.__array__(), device=self.device)

    def adapter(self, adapter: Adapter, trainable: bool = False) -> TorchAdapter:
        """Copies a JAX adapter. Trainable weights stay in float32."""

        def weight(x: Tensor) -> Tensor:
            return x.flatten(1).clone().requires_grad_() if trainable else x.flatten(1).to(self.dtype)

        stacks = {name: [self.tensor(x) for x in lora] for name, lora in adapter.items()}
        return {
            self.spec.layers + at: {
                name: Lora(weight(a[at]), weight(b[at]), float(scale[at])) for name, (a, b, scale) in stacks.items()
            }
            for at in range(-layers_of(adapter), 0)
        }

    def run(
        self,
        x: Float[Tensor, "tokens width"],
        positions: Int[Tensor, " tokens"],
        attend: Attend,
        adapter: TorchAdapter,
        layers: range | None = None,
        read: Int[Tensor, " reads"] | None = None,
        remat: bool = False,
    ) -> Float[Tensor, "reads width"]:
        """Runs the residual stream `x` through `layers`, by default all, and after the top one through the final norm.

        The top layer computes only the outputs of the tokens in `read`, by default all.
        """
        top, rotation = self.spec.layers - 1, [table[positions] for table in self._rotation]
        layers = range(self.spec.layers) if layers is None else layers
        self.work.tokens += len(x) * (0 in layers)
        for index in layers:
            layer = partial(
                self._layer, index, adapter.get(index, {}), rotation, attend, read if index == top else None
            )
            x = checkpoint(layer, x, use_reentrant=False) if remat else layer(x)
        return Elementwise().norm(x, self._final_norm, self.spec.norm_eps) if top in layers else x

    def logits(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocab"]:
        return self._linear(states, self.head).float()

    def label_probs(
        self, states: Float[Tensor, "tokens width"], labels: Int[Tensor, " labels"]
    ) -> Float[Tensor, "tokens labels"]:
        return (states.float() @ self.head.weight[labels].float().T).softmax(-1)

    def attention(
        self,
        queries: Float[Tensor, "rows kv_heads queries head_dim"],
        keys: Float[Tensor, "rows kv_heads slots head_dim"],
        values: Float[Tensor, "rows kv_heads slots head_dim"],
        bias: Float[Tensor, "rows 1 queries slots"],
    ) -> Float[Tensor, "rows kv_heads queries head_dim"]:
        """Runs scaled dot-product attention (SDPA).

        Query heads that share a KV head are folded into the `queries` axis, so keys and values need not be repeated.
        """
        self.work.flops += 4 * queries.numel() * keys.shape[2] * (1 + 2 * queries.requires_grad)
        return functional.scaled_dot_product_attention(queries, keys, values, bias)

    def _layer(
        self, index: int, lora: dict[str, Lora], rotation: list[Tensor], attend: Attend, read: Tensor | None, x: Tensor
    ) -> Tensor:
        spec, layer, plain = self.spec, self.layers[index], Elementwise()
        kernels = plain if len(x) < _FEW_TOKENS else self.elementwise

        def project(name: str, x: Tensor) -> Tensor:
            y = self._linear(x, layer[name])
            if name not in lora:
                return y
            a, b, scale = lora[name]
            self.work.flops += 2 * len(x) * (a.numel() + b.numel()) * (1 + 2 * torch.is_grad_enabled())
            return y.addmm_(x @ a.to(x.dtype), b.to(x.dtype), alpha=scale)

        def finish(x: Tensor, mixed: Tensor) -> Tensor:
            kernels = plain if len(x) < _FEW_TOKENS else self.elementwise
            x = project("out", mixed).add_(x)
            return project("down", kernels.gate(project("gate_up", kernels.norm(x, *gain("mlp_norm"))))).add_(x)

        def gain(name: str) -> tuple[Tensor, float]:
            return layer[name], spec.norm_eps

        fused = project("qkv", kernels.norm(x, *gain("attention_norm"))).view(len(x), *spec.projections["qkv"][1:])
        if spec.qkv_bias:
            fused = fused + layer["qkv_bias"]
        if spec.qk_norm:
            queries, keys, values = fused.split([spec.group, 1, 1], dim=2)
            fused = torch.cat(
                [plain.norm(queries, *gain("query_norm")), plain.norm(keys, *gain("key_norm")), values], 2
            )
        mixed = attend(index, *kernels.rotate(fused, *rotation))
        if read is not None:
            x, mixed = x[read], mixed[read]
        if len(x) <= self.tile:
            return finish(x, mixed)
        tiles = -(-len(x) // self.tile)
        return torch.cat([finish(*tile) for tile in zip(x.chunk(tiles), mixed.chunk(tiles), strict=True)])

    def _linear(self, x: Float[Tensor, "tokens inputs"], matrix: Matrix) -> Float[Tensor, "tokens outputs"]:
        return FrozenProduct.apply(x, matrix, self._product) if x.requires_grad else self._product(x, matrix)

    def _product(self, x: Float[Tensor, "tokens inputs"], matrix: Matrix) -> Float[Tensor, "tokens outputs"]:
        self.work.flops += 2 * len(x) * matrix.weight.numel()
        return self.products[max(size for size in self.products if size <= len(x))](x, matrix)

    def _shared(self, weight: Any) -> Tensor:
        return torch.from_dlpack(weight.addressable_data(0)).to(self.dtype)
