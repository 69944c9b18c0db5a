"""Int8 weights, against transformers with weights that PyTorch has rounded to the same values."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import torch

import hrl_jax
from hrl_jax.model.loading import find_model, find_weights
from hrl_jax.model.lora import init_adapter
from hrl_jax.model.ragged import forward, forward_batch
from hrl_jax.model.sharding import make_mesh, on_mesh
from hrl_jax.model.spec import SHAPES
from hrl_jax.model.tokens import fixed, line, take
from hrl_jax.model.weights import in_int8
from hrl_jax.settings import MeshSettings
from tests.checkpoints import VOCAB, save_random

TOKENS = np.random.default_rng(0).integers(VOCAB, size=(2, 12))


def rounded(model):
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        scales, zeros = weight.abs().amax(1) / 127, torch.zeros(len(weight), dtype=torch.int32)
        weight.copy_(torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -127, 127))
    return model


@pytest.mark.parametrize("sizes", [MeshSettings(fsdp=2), MeshSettings(tensor=2)])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma3"])
def test_logits_are_those_of_the_rounded_weights(tmp_path, family, sizes):
    model, mesh = rounded(save_random(tmp_path, family)), make_mesh(sizes, 2)
    core = replace(find_model(str(tmp_path)), int8=True).load("float32", mesh=mesh)
    logits = jax.jit(partial(on_mesh, mesh, hrl_jax.logits))(core, TOKENS)
    np.testing.assert_allclose(logits, model(torch.tensor(TOKENS)).logits, atol=1e-4)


def test_sampling_passes_labels_and_gradients_are_those_of_the_rounded_weights(tiny, tmp_path):
    rounded(save_random(tmp_path)).save_pretrained(tmp_path)
    adapter, tokens = init_adapter(jax.random.key(0), tiny.lm.spec, 2, 4.0), line(fixed([3, 1, 4]))

    @jax.jit
    def results(core):
        gradient = jax.grad(lambda lora: core.unembed(forward_batch(core, lora, take(tokens, None)))[..., 5].sum())
        return core.unembed(forward(core, {}, tokens).hidden_states, np.array([7, 2])), gradient(adapter)

    expected = results(hrl_jax.load_model(tmp_path, "float32").skipping("on"))
    for core in hrl_jax.load_model(tiny.folder, "float32", int8=True).skipping("on"), in_int8(tiny.lm):
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), results(core), expected)


@pytest.mark.parametrize("name", SHAPES)
def test_the_weights_take_at_most_55_percent_of_their_bfloat16_memory(name):
    def size(int8):
        outline = replace(find_weights(f"random:{name}"), int8=int8).outline("bfloat16")
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(outline))

    assert size(True) <= 0.55 * size(False)
