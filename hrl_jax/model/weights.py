"""Converts between Hugging Face's tensors and the decoder's fused, stacked weights."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray
from safetensors import SafetensorError, safe_open

from hrl_jax.errors import InputError
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.layer import Layer, indexed
from hrl_jax.model.spec import Spec
from hrl_jax.model.split import RULES, SCALE

# The Hugging Face tensors that each of our weights is made of. For `qkv`, the q, k and v rows of each key-value head
# lie side by side. For `gate_up`, the two tensors are stacked.
_OUTSIDE = {"embedding": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "lm_head": "lm_head.weight"}
IN_LAYER = {
    "attention_norm": ["input_layernorm.weight"],
    "qkv": [f"self_attn.{name}_proj.weight" for name in "qkv"],
    "qkv_bias": [f"self_attn.{name}_proj.bias" for name in "qkv"],
    "query_norm": ["self_attn.q_norm.weight"],
    "key_norm": ["self_attn.k_norm.weight"],
    "out": ["self_attn.o_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "gate_up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "down": ["mlp.down_proj.weight"],
}
# With `Spec.output_norms`, one of those names means another norm.
_OUTPUT_NORMS = {
    "out_norm": ["post_attention_layernorm.weight"],
    "mlp_norm": ["pre_feedforward_layernorm.weight"],
    "down_norm": ["post_feedforward_layernorm.weight"],
}

SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")

# The fewest weights in an MLP's input matrix for ragged passes. Below it, finding the tokens costs more than padding.
_WORTH_RAGGED = 2**17


def weight_names(folder: Path) -> list[str]:
    """Returns the names of the weight files that transformers would read. The files may not exist.

    The first choice is what `transformers_weights` in config.json names, the second one file, and the last shards.
    """
    sharded = (folder / _INDEX).exists() and not (folder / SINGLE_FILE).exists()
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    name = str(named or (_INDEX if sharded else SINGLE_FILE))
    if not name.endswith((".safetensors", ".safetensors.index.json")) or Path(name).anchor or ".." in Path(name).parts:
        raise InputError(f"{folder}: transformers_weights={name!r} must name safetensors weights inside this folder")
    return _shard_names(folder / name) if name.endswith(".json") else [name]


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not a readable index of shards: {type(error).__name__}: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files of a checkpoint, single or sharded."""
    names = weight_names(folder)
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        others = [path.name for kind in ("safetensors", "bin", "pth", "gguf") for path in folder.glob(f"*.{kind}")]
        found = f", though it has {min(unread)}" if (unread := set(others) - set(names)) else ""
        raise InputError(
            f"{folder} has no {missing}{found}. Only safetensors weights are read, "
            "as transformers' `save_pretrained` writes them with no `variant`"
        )
    return [folder / name for name in names]


def _warn_of_unread_shards(folder: Path) -> None:
    """Warns if a complete sharded save lies beside the single file, since the shards may be the newer model."""
    with suppress(InputError):
        shards = _shard_names(folder / _INDEX)
        if weight_names(folder) == [SINGLE_FILE] != shards and all((folder / name).exists() for name in shards):
            warnings.warn(
                f"{folder} holds both {SINGLE_FILE} and a sharded save. As in transformers, {SINGLE_FILE} is loaded. "
                "Delete that file if the shards are the model that you want.",
                stacklevel=2,
            )


def read_weights(
    folder: Path,
    spec: Spec,
    dtype: jnp.dtype,
    remat: bool,
    mesh: Mesh | None = None,
    narrow: bool = False,
    int8: bool = False,
) -> Decoder:
    """Loads a decoder onto `mesh`, or the default device. A host reads only its devices' shards, a weight at a time.

    With `narrow`, the layers of a checkpoint that is wholly bfloat16 stay so in a CPU's memory, and each is cast to
    `dtype` as it runs. In float32 that changes no result, halves the layers' memory and speeds up sampling.
    With `int8`, every matrix is quantised on the host, so a device never holds more than the result.
    """
    _warn_of_unread_shards(folder)
    with ExitStack() as stack:
        tensors = _open(folder, stack)
        if spec.classes and "score.weight" in tensors:
            tensors[_OUTSIDE["lm_head"]] = tensors.pop("score.weight")
        if spec.tied and _OUTSIDE["embedding"] not in tensors and _OUTSIDE["lm_head"] in tensors:
            tensors[_OUTSIDE["embedding"]] = tensors.pop(_OUTSIDE["lm_head"])  # either name may hold the tied matrix
        # Some checkpoints claim tied embeddings and still ship a head that differs.
        outline = weight_shapes(spec, dtype, has_head=_OUTSIDE["lm_head"] in tensors or not spec.tied)
        _check(folder, spec, tensors, outline)
        if (
            narrow
            and jax.default_backend() == "cpu"
            and all(tensor.get_dtype() == "BF16" for tensor in tensors.values())
        ):
            outline |= {name: outline[name].update(dtype=jnp.bfloat16) for name in spec.projections}
        stored = jax.eval_shape(partial(_in_int8, spec), outline) if int8 else outline

        def read(name: str, like: jax.ShapeDtypeStruct) -> Array:
            matrix = name.removesuffix(SCALE)
            plain = partial(_read_part, spec, tensors, matrix, outline[matrix].dtype)
            if matrix + SCALE in stored:
                plain = partial(_read_int8, plain, outline[matrix].shape[-1], name != matrix)
            part = cache(plain)  # read once for all copies
            if mesh is None:
                return jnp.asarray(part(*((0, size) for size in like.shape)))

            def at(index: Any) -> np.ndarray:
                return part(*(axis.indices(size)[:2] for axis, size in zip(index, like.shape, strict=True)))

            sharding = NamedSharding(mesh, PartitionSpec(*RULES.get(name, ())))
            return jax.make_array_from_callback(like.shape, sharding, at)

        return _decoder(spec, {name: read(name, like) for name, like in stored.items()}, dtype, remat)


def quantised(matrix: Any) -> tuple[Any, Any]:
    """Returns a NumPy or JAX array in int8, and a scale for each row, which maps its largest magnitude to 127."""
    matrix = matrix.astype(np.float32)
    scale = abs(matrix).max(axis=-1) / 127
    return (matrix / (scale + (scale == 0))[..., None]).round().astype(np.int8), scale


@jax.jit
def in_int8(core: Decoder) -> Decoder:
    """Returns a loaded model as `read_weights` would have quantised it."""
    weights = {name: getattr(core, name) for name in _OUTSIDE if getattr(core, name) is not None} | dict(core.layers)
    new = _decoder(core.spec, _in_int8(core.spec, weights), core.dtype, core.remat)
    return core.replace(embedding=new.embedding, layers=new.layers, lm_head=new.lm_head, table_scales=new.table_scales)


def _in_int8(spec: Spec, weights: dict[str, Array]) -> dict[str, Array]:
    result = dict(weights)
    for name in weights.keys() & {*spec.projections, "embedding", "lm_head"}:
        quantise = partial(jax.lax.map, quantised) if name in IN_LAYER else quantised  # by layer, to save memory
        result[name], result[name + SCALE] = quantise(weights[name])
    return result


def _read_int8(read: Callable[..., np.ndarray], inputs: int, scales: bool, *bounds: tuple[int, int]) -> np.ndarray:
    """Returns a part of a quantised matrix, or of its `scales`. A scale depends on its whole row, so that is read."""
    rows = read(*(bounds if scales else bounds[:-1]), (0, inputs))
    pieces = np.array_split(rows, min(len(rows), 64))  # so that no float32 copy of the whole is made
    return np.concatenate([scale if scales else x[..., slice(*bounds[-1])] for x, scale in map(quantised, pieces)])


def weight_shapes(spec: Spec, dtype: jnp.dtype, has_head: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns each weight's shape. Matrices have `dtype`, and norms and biases are float32."""
    matrices = {name: (spec.layers, *spec.matrix(name)) for name in spec.projections}
    matrices["embedding"] = spec.vocab, spec.width
    if has_head:
        matrices["lm_head"] = spec.classes or spec.vocab, spec.width
    vectors = {"final_norm": (spec.width,), **dict.fromkeys(("attention_norm", "mlp_norm"), (spec.layers, spec.width))}
    if spec.output_norms:
        vectors |= dict.fromkeys(_OUTPUT_NORMS, (spec.layers, spec.width))
    if spec.qkv_bias:
        vectors["qkv_bias"] = matrices["qkv"][:-1]
    if spec.qk_norm:
        vectors |= dict.fromkeys(("query_norm", "key_norm"), (spec.layers, spec.head_dim))
    kinds = (matrices, dtype), (vectors, jnp.float32)
    return {name: jax.ShapeDtypeStruct(shape, kind) for shapes, kind in kinds for name, shape in shapes.items()}


def _decoder(spec: Spec, weights: dict[str, Array], dtype: jnp.dtype, remat: bool) -> Decoder:
    layers = {name: weight for name, weight in weights.items() if name.removesuffix(SCALE) not in _OUTSIDE}
    scales = {name: weight for name, weight in weights.items() if name not in layers | _OUTSIDE}
    return Decoder(
        embedding=weights["embedding"],
        final_norm=weights["final_norm"],
        layers=layers,
        lm_head=weights.get("lm_head"),
        table_scales=scales,
        spec=spec,
        dtype=jnp.dtype(dtype),
        remat=remat,
        ragged=math.prod(spec.matrix("gate_up")) >= _WORTH_RAGGED,
    )


def _sources(name: str, output_norms: bool) -> list[str]:
    return (IN_LAYER | _OUTPUT_NORMS if output_norms else IN_LAYER)[name]


def _open(folder: Path, stack: ExitStack) -> dict[str, Any]:
    """Opens every tensor for slicing, without reading any."""
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = stack.enter_context(safe_open(path, "np"))
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        for name in file.keys():  # noqa: SIM118
            inner = re.sub(r"^(model\.)?language_model\.", "", name)  # as a model that also has vision names them
            bare = inner.startswith(("embed_tokens.", "layers.", "norm."))  # as a model with no head does
            tensors[f"model.{inner}" if bare else inner] = file.get_slice(name)
    unused = re.compile(r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")
    return {name: tensor for name, tensor in tensors.items() if not unused.search(name)}


def _check(folder: Path, spec: Spec, tensors: dict[str, Any], outline: dict[str, jax.ShapeDtypeStruct]) -> None:
    expected = {_OUTSIDE[name]: like.shape for name, like in outline.items() if name in _OUTSIDE}
    stacks = {name: like for name, like in outline.items() if name not in _OUTSIDE}
    layer = jax.eval_shape(hub_layer, stacks, 0)
    expected |= {f"model.layers.{at}.{name}": like.shape for at in range(spec.layers) for name, like in layer.items()}
    unknown = tensors.keys() - expected.keys()
    for name, shape in expected.items():
        if name not in tensors:
            instead = f", and has others that are not implemented, such as {min(unknown)}" if unknown else ""
            raise InputError(f"{folder} has no tensor {name}{instead}")
        if (kind := tensors[name].get_dtype()) not in _FLOATS:
            raise InputError(f"{folder}: {name} has the type {kind}, and quantised weights are not implemented")
        if (actual := tuple(tensors[name].get_shape())) != shape:
            raise InputError(f"{folder}: {name} has shape {actual}, but config.json implies {shape}")
    if unknown:
        raise InputError(f"{folder} has tensors that are not implemented, such as {min(unknown)}")


def _read_part(spec: Spec, tensors: dict[str, Any], name: str, dtype: Any, *bounds: tuple[int, int]) -> np.ndarray:
    index = tuple(slice(*pair) for pair in bounds)
    if name in _OUTSIDE:
        return tensors[_OUTSIDE[name]][index].astype(dtype)
    part = np.empty([stop - start for start, stop in bounds], dtype)
    for at, layer in enumerate(part):
        sources = [tensors[f"model.layers.{at}.{source}"] for source in _sources(name, spec.output_norms)]
        if name.startswith("qkv"):
            (first, last), inputs = bounds[1], index[4:]
            heights = (spec.group * spec.head_dim, spec.head_dim, spec.head_dim)
            rows = [x[slice(first * n, last * n), *inputs] for x, n in zip(sources, heights, strict=True)]
            layer[...] = np.concatenate([x.reshape(len(layer), -1, *layer.shape[2:]) for x in rows], axis=1)
        else:
            layer[...] = [x[index[2:]] for x in sources] if name == "gate_up" else sources[0][index[1:]]
    return part


def hub_tensors(core: Decoder) -> Iterator[tuple[str, Array]]:
    """Yields the weights under Hugging Face's names and layouts, on their device, a layer at a time."""
    assert not core.table_scales, "int8 weights have no such form"
    for name, source in _OUTSIDE.items():
        if (weight := getattr(core, name)) is not None:
            yield source, weight
    for index in range(core.spec.layers):
        for name, tensor in hub_layer(core.layers, index).items():
            yield f"model.layers.{index}.{name}", tensor.astype(jnp.promote_types(tensor.dtype, core.dtype))


@jax.jit
def hub_layer(layers: Layer, index: Array) -> dict[str, Array]:
    """Returns one layer's weights under Hugging Face's names, with fused weights taken apart."""
    tensors: dict[str, Array] = {}
    for name, stack in layers.items():
        weight = indexed(stack, index)
        parts = list(weight) if name == "gate_up" else [weight]
        if name.startswith("qkv"):
            parts = [weight[:, heads].reshape(-1, *weight.shape[3:]) for heads in (slice(-2), -2, -1)]
        tensors |= dict(zip(_sources(name, "out_norm" in layers), parts, strict=True))
    return tensors


def random_weights(key: PRNGKeyArray, spec: Spec, dtype: jnp.dtype, remat: bool, int8: bool = False) -> Decoder:
    """Returns a decoder with random weights, scaled so that activations neither vanish nor blow up at any size."""
    keys = iter(jax.random.split(key, len(spec.projections) + 2))

    def matrices(count: int, shape: tuple[int, ...], inputs: int) -> Float[Array, "count ..."]:
        """Draws `count` matrices of `shape`, and moves the axis `inputs` of each to the end."""

        def one(key: PRNGKeyArray) -> Float[Array, "..."]:
            return jnp.moveaxis(jax.random.normal(key, shape) * shape[inputs] ** -0.5, inputs, -1).astype(dtype)

        # One at a time: the random bits of a whole 8B stack would take several times its memory.
        return jax.lax.map(one, jax.random.split(next(keys), count))

    weights = {name: matrices(spec.layers, shape, 0) for name, shape in spec.projections.items()}
    for name, like in weight_shapes(spec, dtype, has_head=not spec.tied).items():
        if name in ("embedding", "lm_head"):
            weights[name] = matrices(1, like.shape, 1)[0]
        elif name not in weights:
            weights[name] = jnp.full(like.shape, 0 if name == "qkv_bias" else 1 - spec.norm_offset, like.dtype)
    return _decoder(spec, _in_int8(spec, weights) if int8 else weights, dtype, remat)
