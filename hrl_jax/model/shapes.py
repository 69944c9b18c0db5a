"""Shapes of well-known models, from their config.json, so that benchmarks need no network and no licence."""

from hrl_jax.model.spec import RopeScaling, Spec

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
