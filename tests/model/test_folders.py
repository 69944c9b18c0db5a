"""Folders as users save them. Each loads to the logits that transformers gives, or is refused with the cause."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import resolve
from tests import tiny_guards
from tests.checkpoints import VOCAB, edit_json, save_lora, save_random

TOKENS = np.random.default_rng(0).integers(VOCAB, size=(2, 40))
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def assert_loads_as_in_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    actual = hrl_jax.logits(hrl_jax.load_model(folder, "float32"), TOKENS)
    np.testing.assert_allclose(actual, model(torch.tensor(TOKENS)).logits, atol=1e-4, rtol=0)


def rewrite(folder, change, name=WEIGHTS):
    """Saves `change(name, tensor)` of each of the folder's tensors in the file `name`."""
    save_file(dict(change(*item) for item in load_file(folder / WEIGHTS).items()), folder / name, {"format": "pt"})


def one_file_over_shards(folder):
    save_random(folder, shard="20KB").save_pretrained(folder)
    assert (folder / INDEX).exists()


def float16(folder):
    save_random(folder).half().save_pretrained(folder)


def no_head_and_no_prefix(folder):
    save_random(folder, tie_word_embeddings=True).model.save_pretrained(folder)
    assert "norm.weight" in load_file(folder / WEIGHTS)


def tied_under_the_heads_name(folder):
    save_random(folder, tie_word_embeddings=True)
    rewrite(folder, lambda name, x: (name.replace("model.embed_tokens", "lm_head"), x))


def named_in_the_config(folder):
    save_random(folder)
    rewrite(folder, lambda name, x: (name, -x if "lm_head" in name else x), "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def beside_a_variant(folder):
    save_random(folder)
    rewrite(folder, lambda name, x: (name, -x.half()), "model.fp16.safetensors")


def a_window_that_no_layer_uses(folder):
    save_random(folder, "mistral", head_dim=8)
    edit_json(folder / "config.json", layer_types=["full_attention"] * 2)


@pytest.mark.parametrize(
    "save",
    [
        one_file_over_shards,
        float16,
        no_head_and_no_prefix,
        tied_under_the_heads_name,
        named_in_the_config,
        beside_a_variant,
        a_window_that_no_layer_uses,
    ],
)
def test_a_folder_gives_the_logits_of_transformers(tmp_path, save):
    save(tmp_path)
    assert_loads_as_in_transformers(tmp_path)


def test_shards_saved_over_one_file_get_a_warning_that_the_old_file_wins(tiny, tmp_path):
    folder, newer = shutil.copytree(tiny.folder, tmp_path / "model"), copy.deepcopy(tiny.torch)
    newer.lm_head.weight.neg_()
    newer.save_pretrained(folder, max_shard_size="20KB")
    with pytest.warns(UserWarning, match="both model.safetensors and a sharded save"):
        assert_loads_as_in_transformers(folder)


def instead(folder, name, content=b""):
    (folder / WEIGHTS).unlink()
    (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: instead(f, "pytorch_model.bin"), "though it has pytorch_model.bin. Only safetensors"),
        (lambda f: instead(f, "model.fp16.safetensors"), "though it has model.fp16.safetensors.*`variant`"),
        (lambda f: instead(f, INDEX, b"{}"), "not a readable index"),
        (lambda f: instead(f, INDEX, b'{"weight_map": {"a": "part.safetensors"}}'), "has no part.safetensors"),
        (lambda f: rewrite(f, lambda n, x: (f"_orig_mod.{n}", x)), "no tensor model.embed.*such as _orig_mod"),
        (lambda f: rewrite(f, lambda n, x: (n.replace("lm_head", "score"), x)), "no tensor lm_head.weight"),
        (lambda f: rewrite(f, lambda n, x: (n, x.to(torch.int8))), "has the type I8"),
        (lambda f: edit_json(f / "config.json", transformers_weights="../a.safetensors"), "transformers_weights"),
        (lambda f: edit_json(f / "config.json", configuration_files=["config.5.0.0.json"]), "configuration_files"),
        (lambda f: edit_json(f / "config.json", per_layer_config={"0": {"rms_norm_eps": 1.0}}), "per_layer_config"),
        (lambda f: (f / "config.json").write_text("[]"), "no readable config.json"),
    ],
)
def test_a_folder_is_refused_with_the_cause(tiny, tmp_path, change, cause):
    change(folder := shutil.copytree(tiny.folder, tmp_path / "model"))
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.load_model(folder)


def test_an_adapter_alone_is_refused_with_the_name_of_its_base(tiny, tmp_path):
    save_lora(tiny.torch, tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="someone/base")
    with pytest.raises(hrl_jax.InputError, match=r"is a PEFT adapter, not a model\. Name someone/base"):
        hrl_jax.load_model(tmp_path)


def test_an_adapter_beside_full_weights_is_applied_by_name_or_refused(tmp_path):
    model, _ = tiny_guards.save_model(tmp_path / "base", tiny_guards.CHAT)
    both = save_lora(model, shutil.copytree(tmp_path / "base", tmp_path / "both"), target_modules=["q_proj"])

    def build(**target):
        roles = {role: {"model": str(tmp_path / "base")} for role in ("attacker", "guard")}
        config = {"turns": 1, "episodes": 2, "target": {"model": str(both), **target}}
        return RuntimeBuilder(resolve(config | roles), playing_only=True)

    for load in lambda: hrl_jax.load_model(both), build:
        with pytest.raises(hrl_jax.InputError, match=r"adapter beside its full weights.*target\.adapter="):
            load()
    builder = build(adapter=f"{both}/.")
    assert set(builder.specs.on_device(builder.game)[0].adapter) == {"qkv"}


def test_the_hub_is_asked_for_the_weights_that_the_config_names(tmp_path, monkeypatch):
    asked = []
    named_in_the_config(tmp_path)

    def download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: tmp_path / file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    hrl_jax.load_model("someone/model")
    assert json.loads((tmp_path / "config.json").read_text())["transformers_weights"] in asked
