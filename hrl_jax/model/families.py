"""The model families that the decoder implements, and the reading of their config.json.

To add a family, give it a row in `FAMILIES`. What the decoder cannot do yet also needs an option in `Spec`.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from hrl_jax.errors import InputError
from hrl_jax.model.spec import LocalLayers, RopeScaling, Spec


class Family(NamedTuple):
    """How a family differs from Llama."""

    classes: tuple[str, ...]  # the starts of the names of its classes in transformers
    options: Callable[[Any], dict[str, Any]] = lambda config: {}  # fields of `Spec`, given transformers' config
    layer_types: tuple[str, ...] = ("full_attention",)
    rope_types: tuple[str, ...] = ("default", "llama3")


def _gemma3(config: Any) -> dict[str, Any]:
    local = tuple(kind == "sliding_attention" for kind in config.layer_types)
    return {
        "qk_norm": True,
        "output_norms": True,
        "norm_offset": 1.0,
        "activation": "gelu",
        "embedding_scale": config.hidden_size**0.5,
        "query_scale": (config.head_dim / config.query_pre_attn_scalar) ** 0.5,
        "window": config.sliding_window,
        "local": LocalLayers(local, float(config.rope_parameters["sliding_attention"]["rope_theta"])),
    }


def _mistral(config: Any) -> dict[str, Any]:
    # transformers lets `layer_types`, which are all full attention here, overrule the window.
    return {"window": None if getattr(config, "layer_types", None) else config.sliding_window}


FAMILIES = {
    "llama": Family(("Llama",)),
    "mistral": Family(("Mistral",), _mistral),
    "qwen2": Family(("Qwen2",), lambda config: {"qkv_bias": True}),
    "qwen3": Family(("Qwen3",), lambda config: {"qk_norm": True}),
    "gemma3_text": Family(
        ("Gemma3", "Gemma3Text"), _gemma3, ("full_attention", "sliding_attention"), ("default", "linear")
    ),
}
"""The families by their `model_type`."""

_WITH_VISION = {"gemma3": "gemma3_text"}  # of these, only the language model is read
CLASSIFIER = "ForSequenceClassification"

# Options that would change the arithmetic, each with the only value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "use_sliding_window": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
    "auto_map": None,
    "per_layer_config": None,
    "configuration_files": None,  # these would replace config.json
}


def family_of(raw: Mapping[str, Any]) -> Family | None:
    kind = str(raw.get("model_type"))
    return FAMILIES.get(_WITH_VISION.get(kind, kind))


def parse_spec(raw: Mapping[str, Any], name: str, classifier: bool = False) -> Spec:
    """Reads the config of a language model, or of a sequence `classifier`. Refuses what is not implemented by name."""
    from transformers import AutoConfig  # slow to import

    def refuse(option: str, value: Any) -> InputError:
        return InputError(f"{name}: {option}={value!r} is not implemented")

    kind, architectures = str(raw.get("model_type")), raw.get("architectures")
    if not classifier and CLASSIFIER in str(architectures):
        labels = ", ".join(map(str, (raw.get("id2label") or {0: "LABEL_0, LABEL_1"}).values()))
        raise InputError(
            f"{name} is a sequence classifier, so it can only be a guard or a judge. "
            f"Say in guard.unsafe or eval.judge_unsafe which of its labels are unsafe: {labels:.300}"
        )
    if (family := family_of(raw)) is None:
        known = ", ".join([*FAMILIES, *_WITH_VISION])
        raise InputError(f"{name}: model_type={raw.get('model_type')!r} is not implemented; use one of {known}")
    # A model with no head is complete if its embeddings are tied.
    heads = [CLASSIFIER] if classifier else ["ForCausalLM", "ForConditionalGeneration", "Model"]
    if architectures not in (None, *([start + head] for start in family.classes for head in heads)):
        raise refuse("architectures", architectures)
    text = {**raw, **(raw.get("text_config") or {})} if kind in _WITH_VISION else raw
    for option, only in _FIXED.items():
        if text.get(option) not in (None, only):
            raise refuse(option, text[option])
    if set(text.get("layer_types") or ()) - set(family.layer_types):
        raise refuse("layer_types", sorted(set(text["layer_types"])))

    try:
        whole = AutoConfig.for_model(**raw)  # fills in each family's defaults and the older RoPE spellings
    except Exception as error:  # its validators share no base class
        raise InputError(f"{name}: config.json is not valid: {error}") from error
    config = whole.get_text_config()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    for parameters, types in (rope, family.rope_types), (config.rope_parameters.get("sliding_attention"), ["default"]):
        if parameters and parameters["rope_type"] not in types:
            raise refuse("rope_type", parameters["rope_type"])
        if parameters and parameters.get("partial_rotary_factor", 1.0) != 1.0:
            raise refuse("partial_rotary_factor", parameters["partial_rotary_factor"])
    scaling = None
    if rope["rope_type"] == "llama3":
        scaling = RopeScaling(
            rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], rope["original_max_position_embeddings"]
        )
    return Spec(
        vocab=config.vocab_size,
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        mlp=config.intermediate_size,
        context=config.max_position_embeddings,
        rope_theta=float(rope["rope_theta"]),
        norm_eps=config.rms_norm_eps,
        tied=whole.tie_word_embeddings and not classifier,
        rope_scaling=scaling,
        rope_stretch=float(rope["factor"]) if rope["rope_type"] == "linear" else 1.0,
        classes=whole.num_labels if classifier else 0,
        module="model.language_model" if kind in _WITH_VISION else "model",
        **family.options(config),
    )


def hub_config(spec: Spec) -> dict[str, Any]:
    """Returns the Hugging Face config that `parse_spec` reads as `spec`, which must have no local layers."""
    assert spec.local is None
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": spec.rope_theta}
    if spec.rope_scaling:
        rope |= {"rope_type": "llama3", **asdict(spec.rope_scaling)}
        rope["original_max_position_embeddings"] = rope.pop("original_context")
    return {
        "model_type": "qwen2" if spec.qkv_bias else "qwen3" if spec.qk_norm else "mistral" if spec.window else "llama",
        "vocab_size": spec.vocab,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "intermediate_size": spec.mlp,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.norm_eps,
        "tie_word_embeddings": spec.tied,
        "rope_parameters": rope,
        "sliding_window": spec.window,
    }
