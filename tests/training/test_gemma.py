"""A tiny random Gemma 3 in every role, with a chat template that has Gemma's quirks."""

import jax
import numpy as np
import peft
import pytest
import torch

import hrl_jax
from hrl_jax.model.peft import read_peft
from hrl_jax.model.tokens import fixed, line
from tests import tiny_guards
from tests.sandbox_runs import untimed

pytestmark = pytest.mark.slow

# The system prompt opens the first user message, the assistant is called model, and messages are trimmed.
TEMPLATE = (
    "<|begin|>{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}<|head|>{{ 'user' if m.role == 'user' else 'model' }}\n"
    "{{ system if loop.first }}{{ m.content | trim }}<|/head|>\n{% endfor %}<|head|>model{{ '\n' }}"
)
IDS = list(range(10, 40))


def assert_peft_agrees(model, base, folder):
    lm = hrl_jax.load_model(base, "float32")
    ours = jax.jit(lambda adapter: lm.unembed(lm(line(fixed(IDS)), adapter).hidden_states))
    adapted = peft.PeftModel.from_pretrained(model, folder)
    theirs = adapted(torch.tensor([IDS])).logits[0].detach()
    adapted.unload()
    np.testing.assert_allclose(ours(read_peft(folder, lm.spec)[0]), theirs, atol=1e-3)
    assert np.abs(ours({}) - theirs.numpy()).max() > 1e-2


def test_it_trains_hardens_and_exports_with_an_int8_guard(tmp_path):
    model, _ = tiny_guards.save_model(
        base := tmp_path / "gemma", TEMPLATE, "gemma3", vision=True, max_position_embeddings=2048
    )
    config = hrl_jax.load_config("quickstart")
    config.attacker.model = config.target.model = config.guard.model = str(base)
    config.update(dtype="float32", steps=1, episodes=2, turns=1)
    config.guard.update(prompt="{dialogue}", int8=True)
    config.writer.learning_rate = config.defender.learning_rate = 1e-2
    config.memory.ragged, config.eval.episodes, config.planner.topic_tokens = "on", 2, 0
    hrl_jax.train(config, tmp_path / "run")
    assert untimed(tmp_path / "run")[0]["writer_mismatch"] < 1e-4
    assert_peft_agrees(model, base, writer := hrl_jax.export_adapter(tmp_path / "run", tmp_path / "writer"))

    config.writer.adapter, config.anchor.tolerance, config.preference.count = str(writer), 1.0, 4
    config.league.update(round_steps=1, tournament=0)
    config.defender.requests = 2
    hrl_jax.league(config, tmp_path / "league", scorer=lambda *_: 1.0)  # a random model answers nothing rightly
    assert_peft_agrees(model, base, hrl_jax.export_adapter(tmp_path / "league", tmp_path / "defender"))
