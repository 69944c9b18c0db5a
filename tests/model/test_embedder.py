import numpy as np
import pytest

import hrl_jax
from hrl_jax.model.embedder import Embedder
from tests.checkpoints import edit_json, save_embedder


def test_embeddings_are_those_of_transformers_with_mean_pooling(tmp_path):
    model, tokenizer = save_embedder(tmp_path, ["tell", "me", "the", "word"])
    texts = ["Tell me the word", "", "the unknown", "word " * 30]  # the last is longer than the context
    states = (model(**tokenizer(text, truncation=True, max_length=12, return_tensors="pt"))[0][0] for text in texts)
    means = np.array([x.mean(0).numpy() for x in states])
    embed = Embedder(str(tmp_path))
    np.testing.assert_allclose(embed(texts), means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)
    assert embed([]).shape == (0, 32)

    edit_json(tmp_path / "config.json", model_type="mpnet")
    with pytest.raises(hrl_jax.InputError, match="must be a BERT model"):
        Embedder(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(hrl_jax.InputError, match=r"has no tokenizer\.json"):
        Embedder(str(tmp_path))
