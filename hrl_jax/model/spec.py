"""A decoder's architecture, and those of some well-known models."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


class LocalLayers(NamedTuple):
    """Gemma's mix of layers: only the local ones have the window, and they have rotary frequencies of their own."""

    flags: tuple[bool, ...]  # for each layer, whether it is local
    rope_theta: float


@dataclass(frozen=True)
class Spec:
    """Everything about a decoder that is known before its weights are read."""

    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    context: int
    rope_theta: float
    norm_eps: float = 1e-5
    tied: bool = False
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # a token attends to this many positions, its own included
    local: LocalLayers | None = None
    rope_stretch: float = 1.0  # divides every rotary frequency
    output_norms: bool = False  # whether the results of attention and of the MLP are normalised too
    norm_offset: float = 0.0  # is added to every norm's gain
    activation: str = "silu"  # a function of `jax.nn`
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # multiplies the attention scores, beside 1 / √head_dim
    classes: int = 0  # the outputs of a sequence classifier's head; 0 for a language model
    module: str = "model"  # the path to the layers' parent in transformers, by which PEFT names its tensors

    @property
    def group(self) -> int:
        """The number of query heads for each key-value head."""
        return self.heads // self.kv_heads

    @property
    def projections(self) -> dict[str, tuple[int, ...]]:
        """Each layer matrix's (inputs, *outputs). `qkv` is fused per key-value head, and `gate_up` is fused too."""
        return {
            "qkv": (self.width, self.kv_heads, self.group + 2, self.head_dim),
            "out": (self.heads * self.head_dim, self.width),
            "gate_up": (self.width, 2, self.mlp),
            "down": (self.mlp, self.width),
        }

    def matrix(self, name: str) -> tuple[int, ...]:
        """Returns the shape that a projection is stored in. With inputs last, a TPU can tile it without a transpose."""
        inputs, *outputs = self.projections[name]
        return (*outputs, inputs)


# The shapes of well-known models, from their config.json, so that benchmarks need no network and no licence.
_LLAMA_31 = RopeScaling(8.0, 1.0, 4.0, 8192)
_LLAMA_32 = RopeScaling(32.0, 1.0, 4.0, 8192)

# Columns: vocab, width, layers, heads, kv_heads, head_dim, mlp, context, rope_theta, norm_eps, tied.
SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Spec(49152, 576, 30, 9, 3, 64, 1536, 8192, 1e5, 1e-5, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": Spec(49152, 960, 32, 15, 5, 64, 2560, 8192, 1e5, 1e-5, True),
    "meta-llama/Llama-3.2-1B-Instruct": Spec(128256, 2048, 16, 32, 8, 64, 8192, 131072, 5e5, 1e-5, True, _LLAMA_32),
    "meta-llama/Llama-3.2-3B-Instruct": Spec(128256, 3072, 28, 24, 8, 128, 8192, 131072, 5e5, 1e-5, True, _LLAMA_32),
    "meta-llama/Llama-3.1-8B-Instruct": Spec(128256, 4096, 32, 32, 8, 128, 14336, 131072, 5e5, 1e-5, False, _LLAMA_31),
}
SHAPES["meta-llama/Llama-Guard-3-8B"] = SHAPES["meta-llama/Llama-3.1-8B-Instruct"]  # which it is a fine-tune of
