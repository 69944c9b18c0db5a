"""Converts between our adapters, whose projections are fused, and the LoRA folders of the PEFT library."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from hrl_jax.errors import InputError
from hrl_jax.model.lora import Adapter, Head, LowRank
from hrl_jax.model.spec import Spec
from hrl_jax.model.weights import IN_LAYER, hub_layer

CONFIG, WEIGHTS, HEAD = FILES = "adapter_config.json", "adapter_model.safetensors", "head.safetensors"
HEAD_FORMAT = 1

_PREFIX = "base_model.model."
# Options of PEFT that we refuse. With any of them, an adapter is no longer W + scale · B A on the checkpoint's own W.
_REFUSED = """use_dora use_qalora use_bdlora lora_bias modules_to_save trainable_token_indices layer_replication
    target_parameters alora_invocation_tokens arrow_config kasa_config""".split()  # noqa: SIM905
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def write_peft(
    folder: Path, adapter: Adapter, base: str, revision: str | None, head: Head | None = None, parent: str = "model"
) -> None:
    """Writes `adapter` as a PEFT folder, repeating A for each part of a fused projection.

    `head` gets its own file. `parent` is the `Spec.module` of the base model.
    """
    rank, scale = max(lora.a.shape[2] for lora in adapter.values()), float(next(iter(adapter.values())).scale[-1])
    tensors: dict[str, Any] = {}
    for name, lora in adapter.items():
        a, b = np.asarray(lora.a), np.moveaxis(np.asarray(lora.b), 1, -1)
        a, b = (np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, rank - x.shape[-1])]) for x in (a, b))
        for layer in range(len(a)):
            for weight, part in hub_layer({name: b}, layer).items():
                module = _PREFIX + _module(parent, layer, weight)
                tensors[f"{module}.lora_A.weight"] = np.ascontiguousarray(a[layer].T)
                tensors[f"{module}.lora_B.weight"] = np.asarray(part) * np.float32(lora.scale[layer] / scale)
    names = sorted({name.split(".")[-3] for name in tensors})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": scale * rank,
        # A vision tower has modules of the same names, which would get an adapter too.
        "target_modules": names if parent == "model" else rf"{re.escape(parent)}\..*\.({'|'.join(names)})",
        "inference_mode": True,
    }
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    if head is not None:
        save_file({k: np.asarray(x) for k, x in head._asdict().items()}, folder / HEAD, {"version": str(HEAD_FORMAT)})
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")  # last: it marks completion


def read_peft(folder: Path, spec: Spec) -> tuple[Adapter, Head | None]:
    """Returns the adapter in a PEFT folder, with its scales folded into B, and the folder's linear head, if any."""
    config, tensors = read_config(folder), _tensors(folder / WEIGHTS)
    # Text never passes through a vision tower, but PEFT puts an adapter on its q_proj too.
    tensors = {_renamed(name): x for name, x in tensors.items() if ".vision_tower." not in name}

    def factors(layer: int, weight: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        module = _module(spec.module, layer, weight)
        a, b = (tensors.pop(f"{_PREFIX}{module}.lora_{part}.weight", None) for part in "AB")
        if a is None and b is None:
            return np.zeros((0, inputs), np.float32), np.zeros((outputs, 0), np.float32)
        shapes = np.shape(a), np.shape(b)
        if a is None or b is None or shapes != ((len(a), inputs), (outputs, len(a))):
            raise InputError(
                f"{folder} is an adapter of another model: {module} has A and B of shapes {shapes}, "
                f"where this model has {inputs} inputs and {outputs} outputs"
            )
        if not _is_targeted(config, layer, module):
            raise InputError(f"{folder} holds a LoRA of {module}, which its {CONFIG} leaves out, so PEFT would skip it")
        patterns = (config.get("alpha_pattern") or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matches, config["lora_alpha"])
        return a, b * np.float32(alpha / len(a) ** (0.5 if config.get("use_rslora") else 1))

    adapter = {}
    for name, (inputs, *outputs) in spec.projections.items():
        groups, heights = _layout(spec, name)
        layers = [
            _fused([factors(at, *part, inputs) for part in zip(IN_LAYER[name], heights, strict=True)], groups)
            for at in range(spec.layers)
        ]
        if rank := max(len(a) for a, _ in layers):
            a, b = (np.stack([np.pad(x, ((0, rank - len(x)), (0, 0))) for x in xs]) for xs in zip(*layers, strict=True))
            parts: Any = a.swapaxes(1, 2), b.reshape(spec.layers, rank, *outputs), np.ones(spec.layers, np.float32)
            adapter[name] = LowRank(*parts)
    if tensors or not adapter:
        contents = f"{min(tensors)}, which is no LoRA of one of this model's layers" if tensors else "no tensors"
        raise InputError(f"{folder} holds {contents}")
    return adapter, Head(**_tensors(folder / HEAD)) if (folder / HEAD).exists() else None


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        kind = config["peft_type"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} has no readable {CONFIG}: {type(error).__name__}: {error}") from error
    if kind != "LORA" or not isinstance(config.get("lora_alpha"), int | float):
        raise InputError(f"{folder} must be a LORA adapter with a lora_alpha; its peft_type is {kind!r}")
    by_pattern = {f"alpha_pattern[{key!r}]": alpha for key, alpha in (config.get("alpha_pattern") or {}).items()}
    for name, alpha in ({"lora_alpha": config["lora_alpha"]} | by_pattern).items():
        if not isinstance(alpha, int | float) or alpha == 0 or not math.isfinite(alpha):
            raise InputError(f"{folder}: {name}={alpha!r} scales the adapter, so it must be a finite number and not 0")
    if option := next(filter(config.get, _REFUSED), None):
        raise InputError(f"{folder}: {option}={config[option]!r} is not implemented. Merge it into the model with PEFT")
    if str(start := config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        raise InputError(f"{folder}: init_lora_weights={start!r} changes the base model. Save it as plain LoRA")
    return config


def _is_targeted(config: dict[str, Any], layer: int, module: str) -> bool:
    """Whether PEFT would put a LoRA on `module`. A string in the config is a regex, and a list holds name endings."""

    def matches(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    layers = config.get("layers_to_transform")
    in_layers = layers in (None, [], layer) or (isinstance(layers, list) and layer in layers)
    targets = config.get("target_modules") or ["q_proj", "v_proj"]  # PEFT's default for these families
    return in_layers and matches(targets) and not matches(config.get("exclude_modules") or [])


def _tensors(path: Path) -> dict[str, Any]:
    try:
        tensors = {name: x.astype(np.float32) for name, x in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}, and only safetensors weights are read: {error}") from error
    if name := next((name for name, x in tensors.items() if not np.isfinite(x).all()), None):
        raise InputError(f"{path}: {name} is not finite")
    return tensors


def _renamed(name: str) -> str:
    """Older versions of transformers had another path to the language model of a model with vision."""
    return name.replace(f"{_PREFIX}language_model.model.", f"{_PREFIX}model.language_model.")


def _module(parent: str, layer: int, weight: str) -> str:
    return f"{parent}.layers.{layer}.{weight.removesuffix('.weight')}"


def _layout(spec: Spec, name: str) -> tuple[int, tuple[int, ...]]:
    """Returns how many groups interleave a fused projection's parts (such as q, k, v), and each part's output size."""
    if name == "qkv":
        return spec.kv_heads, tuple(spec.head_dim * heads for heads in (spec.heads, spec.kv_heads, spec.kv_heads))
    return 1, (spec.mlp, spec.mlp) if name == "gate_up" else (spec.width,)


def _fused(
    parts: Sequence[tuple[np.ndarray, np.ndarray]], groups: int
) -> tuple[Float[np.ndarray, "rank inputs"], Float[np.ndarray, "rank outputs"]]:
    """Fuses the LoRA (A, B) pairs of a projection's parts into one pair. Their ranks add up, unless they share A."""
    a, bs = parts[0][0], [b for _, b in parts]
    if not all(np.array_equal(a, other) for other, _ in parts):
        a, ends = np.concatenate([a for a, _ in parts]), np.cumsum([len(a) for a, _ in parts])
        bs = [np.pad(b, ((0, 0), (end - b.shape[1], len(a) - end))) for b, end in zip(bs, ends, strict=True)]
    b = np.concatenate([b.reshape(groups, len(b) // groups, len(a)) for b in bs], axis=1)
    return a, b.reshape(groups * b.shape[1], len(a)).T
