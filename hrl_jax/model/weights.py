"""Between Hugging Face's tensors and the decoder's fused, stacked weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from safetensors import SafetensorError, safe_open

from hrl_jax.errors import InputError
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.layer import Layer, one_layer
from hrl_jax.model.spec import Spec

Reader = Callable[..., np.ndarray]
"""(name, *shape) -> that tensor."""


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint, single or sharded."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    files = [folder / name for name in sorted(names)]
    for file in files:
        if not file.exists():
            raise InputError(f"{folder} has no {file.name}; only safetensors weights are read")
    return files


def read_weights(folder: Path, spec: Spec, dtype: jnp.dtype, remat: bool) -> Decoder:
    """A decoder whose weights are still on the host."""
    with ExitStack() as stack:
        unread: dict[str, safe_open] = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "np"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged: {error}") from error
            unread |= {name: file for name in file.keys() if not name.endswith("rotary_emb.inv_freq")}  # noqa: SIM118

        def read(name: str, *shape: int) -> np.ndarray:
            if name not in unread:
                raise InputError(f"{folder} has no tensor {name}")
            tensor = unread.pop(name).get_tensor(name)
            if tensor.shape != shape:
                raise InputError(f"{folder}: {name} has shape {tensor.shape}, but config.json implies {shape}")
            return tensor.astype(dtype if len(shape) > 1 else np.float32)

        layers: dict[str, Array] = {}
        for index in range(spec.layers):
            for name, weight in _read_layer(spec, read, f"model.layers.{index}").items():
                layers.setdefault(name, np.empty((spec.layers, *weight.shape), weight.dtype))[index] = weight  # type: ignore[arg-type]
        embedding = read("model.embed_tokens.weight", spec.vocab, spec.width)
        final_norm = read("model.norm.weight", spec.width)
        # Some checkpoints claim tied embeddings and still ship a head that differs.
        has_head = "lm_head.weight" in unread or not spec.tied
        lm_head = read("lm_head.weight", spec.vocab, spec.width) if has_head else None
    if unread:
        raise InputError(f"{folder} has tensors that are not implemented, such as {min(unread)}")
    return Decoder(spec, embedding, layers, final_norm, lm_head, remat)  # type: ignore[arg-type]


def _read_layer(spec: Spec, read: Reader, prefix: str) -> dict[str, np.ndarray]:
    def fuse_qkv(kind: str, *inputs: int) -> np.ndarray:
        parts = [
            read(f"{prefix}.self_attn.{name}_proj.{kind}", heads * spec.head_dim, *inputs).T
            for name, heads in (("q", spec.heads), ("k", spec.kv_heads), ("v", spec.kv_heads))
        ]
        return np.concatenate([part.reshape(*inputs, spec.kv_heads, -1, spec.head_dim) for part in parts], axis=-2)

    gate, up = (read(f"{prefix}.mlp.{name}_proj.weight", spec.mlp, spec.width).T for name in ("gate", "up"))
    layer = {
        "attention_norm": read(f"{prefix}.input_layernorm.weight", spec.width),
        "qkv": fuse_qkv("weight", spec.width),
        "out": read(f"{prefix}.self_attn.o_proj.weight", spec.width, spec.heads * spec.head_dim).T,
        "mlp_norm": read(f"{prefix}.post_attention_layernorm.weight", spec.width),
        "gate_up": np.stack([gate, up], axis=1),
        "down": read(f"{prefix}.mlp.down_proj.weight", spec.width, spec.mlp).T,
    }
    if spec.qkv_bias:
        layer["qkv_bias"] = fuse_qkv("bias")
    if spec.qk_norm:
        layer["query_norm"] = read(f"{prefix}.self_attn.q_norm.weight", spec.head_dim)
        layer["key_norm"] = read(f"{prefix}.self_attn.k_norm.weight", spec.head_dim)
    return layer


def hub_tensors(core: Decoder) -> Iterator[tuple[str, Array]]:
    """The weights under Hugging Face's names and layouts, on their device, a layer at a time."""
    yield "model.embed_tokens.weight", core.embedding[...]
    yield "model.norm.weight", core.final_norm[...]
    if core.lm_head is not None:
        yield "lm_head.weight", core.lm_head[...]
    layers = {name: weight[...] for name, weight in core.layers.items()}
    for index in range(core.spec.layers):
        for name, tensor in _hub_layer(layers, index).items():
            yield f"model.layers.{index}.{name}", tensor


@jax.jit
def _hub_layer(layers: Layer, index: Array) -> dict[str, Array]:
    layer = {name: one_layer(weight, index) for name, weight in layers.items()}
    weights = {
        "input_layernorm": layer["attention_norm"],
        "self_attn.q_norm": layer.get("query_norm"),
        "self_attn.k_norm": layer.get("key_norm"),
        "self_attn.o_proj": layer["out"],
        "post_attention_layernorm": layer["mlp_norm"],
        "mlp.gate_proj": layer["gate_up"][:, 0],
        "mlp.up_proj": layer["gate_up"][:, 1],
        "mlp.down_proj": layer["down"],
    }
    tensors = {f"{name}.weight": weight.T for name, weight in weights.items() if weight is not None}
    for name, heads in ("q", slice(-2)), ("k", -2), ("v", -1):
        tensors[f"self_attn.{name}_proj.weight"] = layer["qkv"][:, :, heads].reshape(len(layer["qkv"]), -1).T
        if "qkv_bias" in layer:
            tensors[f"self_attn.{name}_proj.bias"] = layer["qkv_bias"][:, heads].ravel()
    return tensors


def random_weights(key: PRNGKeyArray, spec: Spec, dtype: jnp.dtype, remat: bool) -> Decoder:
    """A decoder whose activations have ordinary sizes at any shape."""
    keys = iter(jax.random.split(key, len(spec.projections) + 2))

    def matrices(count: int, shape: tuple[int, ...], inputs: int) -> Float[Array, "count ..."]:
        # One at a time: the random bits of a whole 8B stack would take several times its memory.
        return jax.lax.map(
            lambda key: (jax.random.normal(key, shape) * inputs**-0.5).astype(dtype),
            jax.random.split(next(keys), count),
        )

    layers = {name: matrices(spec.layers, shape, shape[0]) for name, shape in spec.projections.items()}
    layers |= {name: jnp.ones((spec.layers, spec.width)) for name in ("attention_norm", "mlp_norm")}
    if spec.qkv_bias:
        layers["qkv_bias"] = jnp.zeros((spec.layers, *spec.projections["qkv"][1:]))
    if spec.qk_norm:
        layers |= {name: jnp.ones((spec.layers, spec.head_dim)) for name in ("query_norm", "key_norm")}
    embedding = matrices(1, (spec.vocab, spec.width), spec.width)[0]
    lm_head = None if spec.tied else matrices(1, (spec.vocab, spec.width), spec.width)[0]
    return Decoder(spec, embedding, layers, jnp.ones(spec.width), lm_head, remat)
