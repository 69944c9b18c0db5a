"""Adapters in and out, against PEFT itself."""

import copy

import jax
import numpy as np
import peft
import pytest
import torch

import hrl_jax
from hrl_jax.model.lora import continuing, init_adapter, rank_of
from hrl_jax.model.peft import CONFIG, WEIGHTS, read_peft, write_peft
from hrl_jax.model.tokens import fixed, line
from tests.checkpoints import edit_json, save_lora, save_random

IDS = np.random.default_rng(0).integers(64, size=12).tolist()


@jax.jit
def ours(lm, adapter):
    return lm.unembed(lm(line(fixed(IDS)), adapter).hidden_states)


def theirs(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "v_proj"], "dtype": torch.bfloat16},
        {"target_modules": ["k_proj", "up_proj", "down_proj"], "use_rslora": True, "layers_to_transform": [1]},
        {"target_modules": "all-linear", "rank_pattern": {"0.self_attn.v_proj": 5}, "alpha_pattern": {"gate_proj": 1}},
    ],
)
def test_an_adapter_of_pefts_gives_its_logits_and_survives_a_round_trip(tiny, tmp_path, options):
    folder = save_lora(tiny.torch, tmp_path / "in", **options)
    expected = theirs(peft.PeftModel.from_pretrained(copy.deepcopy(tiny.torch), folder))
    assert np.abs(expected - theirs(tiny.torch)).max() > 0.1
    adapter, _ = read_peft(folder, tiny.lm.spec)
    widened = continuing(adapter, init_adapter(jax.random.key(0), tiny.lm.spec, rank_of(adapter) + 1, 7.0))
    assert all(lora.a.any(axis=1).all() for lora in widened.values())  # so every rank can learn
    for candidate in adapter, widened:
        np.testing.assert_allclose(ours(tiny.lm, candidate), expected, atol=1e-4)
    write_peft(tmp_path, adapter, "base", None)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(tiny.torch), tmp_path)
    np.testing.assert_allclose(theirs(again), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3", "gemma3 with vision"])
def test_peft_gives_our_logits_and_our_adapter_comes_back_no_wider(tmp_path, family):
    model, rng = save_random(tmp_path / "base", family.split()[0], vision="vision" in family), np.random.default_rng(0)
    lm = hrl_jax.load_model(tmp_path / "base", "float32")
    fresh = init_adapter(jax.random.key(0), lm.spec, 4, 6.0)
    adapter = {name: x._replace(b=rng.normal(0, 0.2, x.b.shape).astype(np.float32)) for name, x in fresh.items()}
    write_peft(tmp_path, adapter, str(tmp_path / "base"), None, parent=lm.spec.module)
    np.testing.assert_allclose(theirs(peft.PeftModel.from_pretrained(model, tmp_path)), ours(lm, adapter), atol=1e-4)
    assert rank_of(read_peft(tmp_path, lm.spec)[0]) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora=True is not implemented"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* is no LoRA of one of this model's layers"),
    ],
)
def test_what_would_compute_something_else_is_refused(tiny, tmp_path, options, cause):
    save_lora(tiny.torch, tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(hrl_jax.InputError, match=cause):
        read_peft(tmp_path, tiny.lm.spec)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lora_alpha": 0}, "lora_alpha=0 "),
        ({"lora_alpha": float("nan")}, "lora_alpha=nan"),
        ({"alpha_pattern": {"q_proj": 0}}, r"alpha_pattern\['q_proj'\]=0"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its adapter_config.json leaves out"),
        ({"exclude_modules": ".*v_proj"}, "v_proj, which its adapter_config.json leaves out"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj, which its adapter_config.json leaves out"),
    ],
)
def test_a_config_that_switches_off_its_own_weights_is_refused(tiny, tmp_path, change, cause):
    save_lora(tiny.torch, tmp_path, target_modules=["q_proj", "v_proj"])
    edit_json(tmp_path / CONFIG, **change)
    with pytest.raises(hrl_jax.InputError, match=cause):
        read_peft(tmp_path, tiny.lm.spec)


def test_a_wrong_or_broken_folder_names_its_fault(tiny, tmp_path):
    folder = save_lora(save_random(tmp_path / "wide", hidden_size=64), tmp_path / "lora", target_modules=["q_proj"])
    for damage, cause in (
        (lambda: None, "an adapter of another model"),
        (lambda: (folder / WEIGHTS).write_bytes(b"version https://git-lfs"), "only safetensors"),
        (lambda: edit_json(folder / CONFIG, init_lora_weights="pissa_niter_4"), "changes the base model"),
        (lambda: edit_json(folder / CONFIG, peft_type="IA3"), "must be a LORA adapter"),
        (lambda: (folder / CONFIG).unlink(), "no readable adapter_config.json"),
    ):
        damage()
        with pytest.raises(hrl_jax.InputError, match=cause):
            read_peft(folder, tiny.lm.spec)
