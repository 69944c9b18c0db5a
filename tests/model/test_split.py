from functools import partial

import jax
import numpy as np
import pytest
import torch

import hrl_jax
from hrl_jax.model.loading import find_model
from hrl_jax.model.sharding import check_fits, make_mesh, on_mesh
from hrl_jax.model.spec import SHAPES
from hrl_jax.settings import MeshSettings
from tests.checkpoints import SMOL, VOCAB, save_random


@pytest.mark.parametrize("sizes", [MeshSettings(fsdp=2), MeshSettings(tensor=2)])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "gemma3"])
def test_a_checkpoint_that_is_read_in_parts_gives_transformers_logits(tmp_path, family, sizes):
    model, mesh = save_random(tmp_path, family, shard="20KB"), make_mesh(sizes, 2)
    core = find_model(str(tmp_path)).load("float32", mesh=mesh)
    for matrix in core.embedding, *(core.layers[name] for name in core.spec.projections):
        assert matrix[...].addressable_shards[0].data.size * 2 == matrix[...].size
    tokens = np.random.default_rng(0).integers(VOCAB, size=(2, 9))
    logits = jax.jit(partial(on_mesh, mesh, hrl_jax.logits))(core, tokens)
    np.testing.assert_allclose(logits, model(torch.tensor(tokens)).logits, atol=1e-4)


def test_a_split_that_does_not_divide_the_model_is_named():
    with pytest.raises(hrl_jax.InputError, match=r"mesh\.tensor is 2, which does not divide the key-value heads"):
        check_fits(make_mesh(MeshSettings(tensor=2), 2), SHAPES[SMOL], "it")
