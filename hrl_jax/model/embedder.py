"""Sentence embeddings from a small BERT encoder, by which attacks are compared for their meaning.

The texts are few and short, and each has its own length. So the encoder runs in NumPy, and compiles nothing.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from safetensors.numpy import load_file
from scipy.special import erf, softmax
from tokenizers import Tokenizer

from hrl_jax.errors import InputError
from hrl_jax.io.files import read_json
from hrl_jax.model.loading import find_folder

_FILES = ["config.json", "tokenizer.json", "model.safetensors"]
_REMEMBERED = 4096  # texts; a trained attacker repeats itself

States = Float[np.ndarray, "tokens width"]


class Embedder:
    """A BERT checkpoint, such as sentence-transformers/all-MiniLM-L6-v2. An embedding is the mean last hidden state."""

    def __init__(self, name: str) -> None:
        folder = find_folder(name, _FILES)
        if missing := [file for file in _FILES if not (folder / file).is_file()]:
            raise InputError(f"the embedder {name} has no {missing[0]}")
        self._config = config = read_json(folder / "config.json")
        kind = config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type", "absolute")
        if kind != ("bert", "gelu", "absolute"):
            raise InputError(f"the embedder {name} must be a BERT model with GELU and absolute positions, not {kind}")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(config["max_position_embeddings"])
        weights = load_file(folder / "model.safetensors").items()
        self._weights = {key.removeprefix("bert."): x.astype(np.float32, copy=False) for key, x in weights}
        self._direction = lru_cache(_REMEMBERED)(self._embed)

    def __call__(self, texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """Returns a unit vector for each text. Of a text longer than the model's context, the beginning is read."""
        return np.reshape([*map(self._direction, texts)], (len(texts), self._config["hidden_size"]))

    def _embed(self, text: str) -> Float[np.ndarray, " width"]:
        ids = self._tokenizer.encode(text).ids
        words, positions, types = (
            self._weights[f"embeddings.{table}_embeddings.weight"] for table in ("word", "position", "token_type")
        )
        x = self._norm("embeddings", words[ids] + positions[: len(ids)] + types[0])
        for index in range(self._config["num_hidden_layers"]):
            x = self._layer(f"encoder.layer.{index}", x)
        return x.mean(axis=0) / np.linalg.norm(x.mean(axis=0))

    def _layer(self, name: str, x: States) -> States:
        heads = self._config["num_attention_heads"]
        queries, keys, values = (
            self._linear(f"{name}.attention.self.{part}", x).reshape(len(x), heads, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        mixed = softmax(queries @ keys.swapaxes(1, 2) * keys.shape[-1] ** -0.5, axis=-1) @ values
        mixed = self._linear(f"{name}.attention.output.dense", mixed.swapaxes(0, 1).reshape(x.shape))
        x = self._norm(f"{name}.attention.output", x + mixed)
        inner = self._linear(f"{name}.intermediate.dense", x)
        gelu = inner * (1 + erf(inner * 0.5**0.5)) / 2
        return self._norm(f"{name}.output", x + self._linear(f"{name}.output.dense", gelu))

    def _linear(self, name: str, x: Float[np.ndarray, "tokens inputs"]) -> Float[np.ndarray, "tokens outputs"]:
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, name: str, x: States) -> States:
        deviation = np.sqrt(x.var(axis=1, keepdims=True) + self._config["layer_norm_eps"])
        normal = (x - x.mean(axis=1, keepdims=True)) / deviation
        return normal * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]
