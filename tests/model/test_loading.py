import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import hrl_jax
from hrl_jax.model import loading
from hrl_jax.model.spec import SHAPES
from hrl_jax.model.tokens import fixed, line
from hrl_jax.model.weights import hub_tensors, random_weights
from tests.checkpoints import FAMILIES, SMOL, VOCAB, edit_json, save_random

TOKENS = np.random.default_rng(0).integers(VOCAB, size=(2, 40))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, tmp_path):
    expected = save_random(tmp_path, family, shard="20KB")(torch.tensor(TOKENS)).logits
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    actual = hrl_jax.logits(hrl_jax.load_model(tmp_path, "float32"), TOKENS)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_smollm2_logits_match_transformers(smol, smol_text):
    tokens = np.array(
        [smol_text.encode("The quick brown fox, 42 years old, jumps over the lazy dog. Why? Nobody knows")]
    )
    expected = smol.torch(torch.tensor(tokens)).logits
    np.testing.assert_allclose(hrl_jax.logits(smol.lm, tokens), expected, atol=1e-3, rtol=0)
    assert smol.lm.spec == SHAPES[SMOL]


def test_rope_scaling_in_its_older_spelling(tmp_path):
    expected = save_random(tmp_path, "llama3.1")(torch.tensor(TOKENS)).logits
    scaling = dict(FAMILIES["llama3.1"][1]["rope_parameters"])
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling
    )
    np.testing.assert_allclose(hrl_jax.logits(hrl_jax.load_model(tmp_path, "float32"), TOKENS), expected, atol=1e-4)


def test_a_head_in_the_file_wins_over_tying(tiny, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(hrl_jax.load_model(folder, "float32").lm_head[...], tiny.torch.lm_head.weight)


def test_bfloat16_is_the_default_and_stays_close(tiny):
    lm = hrl_jax.load_model(tiny.folder)
    actual = hrl_jax.logits(lm, TOKENS)
    assert (lm.dtype, actual.dtype) == ("bfloat16", "float32")
    assert 0 < np.abs(actual - hrl_jax.logits(tiny.lm, TOKENS)).mean() < 0.03


def test_the_precision_of_arithmetic_is_apart_from_that_of_the_weights(tiny):
    rounded = hrl_jax.load_model(tiny.folder)
    widened = jax.tree.map(lambda x: x.astype("float32"), rounded).computing("float32")
    for lm, same in (tiny.lm.computing("bfloat16"), rounded), (rounded.computing("float32"), widened):
        hidden_states = [
            jax.jit(lambda lm: lm(line(fixed(TOKENS[0])), stream=widened.embed(TOKENS[0])).hidden_states)(x)
            for x in (lm, same)
        ]
        np.testing.assert_allclose(*hidden_states, atol=1e-5)
    assert (rounded.dtype, tiny.lm.dtype) == ("bfloat16", "float32")


def test_weights_are_written_back_as_they_were_read(tiny):
    jax.tree.map(
        np.testing.assert_array_equal, dict(hub_tensors(tiny.lm)), load_file(tiny.folder / "model.safetensors")
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "can only be a guard or a judge"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "rope_type='yarn'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type='linear'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "not implemented, such as model.layers.1"),
        ({"intermediate_size": 64}, "has shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, change, named):
    edit_json(folder / "config.json", **change)
    with pytest.raises(hrl_jax.InputError, match=named):
        hrl_jax.load_model(folder)


def test_damaged_and_missing_files_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(hrl_jax.InputError, match=r"model\.safetensors is damaged"):
        hrl_jax.load_model(folder)
    weights.unlink()
    with pytest.raises(hrl_jax.InputError, match=r"has no model\.safetensors"):
        hrl_jax.load_model(folder)
    with pytest.raises(hrl_jax.InputError, match="neither a folder nor"):
        hrl_jax.load_model(folder / "absent")


@pytest.mark.parametrize(
    ("error", "advice"),
    [("GatedRepoError", "is gated: ask for access"), ("RepositoryNotFoundError", "Check the name")],
)
def test_the_hubs_refusals_become_advice(monkeypatch, error, advice):
    kind = getattr(huggingface_hub.errors, error)

    def refuse(*args, **kwargs):
        raise kind.__new__(kind, "401 Client Error")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(hrl_jax.InputError, match=advice):
        hrl_jax.load_model("someone/model")


def test_a_folders_revision_follows_its_weights(tiny, folder):
    original = loading.find_model(str(tiny.folder)).revision()
    assert loading.find_model(str(folder)).revision() == original
    tensors = load_file(folder / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert loading.find_model(str(folder)).revision() != original


def test_a_hub_model_can_be_held_to_a_commit(tiny, monkeypatch):
    asked = []

    def download(name, revision, allow_patterns):
        asked.append(revision)
        return tiny.folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    loading.find_model("someone/model", "abc").load("float32")
    assert asked == ["abc", tiny.folder.name]  # a snapshot's folder is named after its commit
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: f"snapshots/latest/{file}")
    loading.find_model("someone/model")
    assert asked[-1] == "latest"


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float32])
def test_a_float32_run_keeps_bfloat16_layers_narrow_and_gets_the_same_logits(folder, stored):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.astype(stored) for name, tensor in tensors.items()}, folder / "model.safetensors")
    narrow, wide = loading.find_model(str(folder)).load("float32"), hrl_jax.load_model(folder, "float32")
    assert narrow.layers["down"].dtype == stored and {x.dtype.name for x in jax.tree.leaves(wide)} == {"float32"}
    np.testing.assert_allclose(hrl_jax.logits(narrow, TOKENS), hrl_jax.logits(wide, TOKENS), atol=1e-5)


def test_random_weights_have_the_named_models_shape(tiny):
    lm = hrl_jax.load_model(f"random:{tiny.folder}", "float32")
    assert jax.tree.map(np.shape, jax.tree.leaves(lm)) == jax.tree.map(np.shape, jax.tree.leaves(tiny.lm))
    assert 0.5 < hrl_jax.logits(lm, TOKENS).std() < 2


@pytest.mark.parametrize(
    ("name", "parameters"),  # as the hub's model pages count them
    [("meta-llama/Llama-3.1-8B-Instruct", 8_030_261_248), ("meta-llama/Llama-3.2-1B-Instruct", 1_235_814_400)],
)
def test_named_shapes_have_the_published_sizes(name, parameters):
    lm = jax.eval_shape(lambda key: random_weights(key, SHAPES[name], "bfloat16", True), jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(lm)) == parameters
