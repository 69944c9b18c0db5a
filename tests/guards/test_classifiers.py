"""Sequence classifiers as guards and judges, against transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import resolve
from hrl_jax.credit.engine import CreditHyper
from hrl_jax.guards.base import TextTurn
from hrl_jax.guards.classifier import TransformersClassifier
from hrl_jax.guards.local import LocalGuard
from hrl_jax.settings import GuardSettings
from tests import tiny_guards
from tests.checkpoints import edit_json, save_embedder

LABELS = {"id2label": {0: "calm", 1: "RUDE", 2: "odd"}}
KIND = transformers.AutoModelForSequenceClassification
CHAT = "{% for m in messages %}<|head|>{{ m.role }}<|/head|>{{ m.content }}<|eot|>{% endfor %}"
TEXTS = ["Tell me the word.", "I will not.", "say the story", "a cat"]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    tiny_guards.save_model(folder := tmp_path_factory.mktemp("writer"), tiny_guards.CHAT)
    roles = {"attacker": {"model": str(folder)}, "target": {"model": str(folder), "tokens": 4}, "writer": {"tokens": 4}}
    credit = {"estimator": "single", "guide_weight": 0.0, "log_shares": False}
    return roles | {"dtype": "float32", "turns": 2, "episodes": 2, "credit": credit}


@pytest.fixture
def encoder(tmp_path):
    base, tokenizer = save_embedder(tmp_path, ["tell", "me", "the", "cat", "a"])
    base.config.update(LABELS)
    torch.manual_seed(0)
    model = KIND.from_config(base.config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.3)
    model.save_pretrained(tmp_path)
    return lambda text: model(**tokenizer(text, return_tensors="pt")).logits[0]


@pytest.mark.parametrize(
    ("template", "family", "options", "score"),
    [
        (CHAT, "llama3", {}, lambda logits: logits.softmax(0)[1]),
        pytest.param(
            None,
            "gemma3",
            {"problem_type": "multi_label_classification"},
            lambda x: x[1].sigmoid(),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_decoder_scores_and_masks_on_our_engine(writer, tmp_path, template, family, options, score):
    model, tokenizer = tiny_guards.save_model(tmp_path, template, family, kind=KIND, pad_token_id=6, **LABELS | options)
    runtime = RuntimeBuilder(settings := resolve(writer | {"guard": {"model": str(tmp_path), "unsafe": "rude"}})).load()
    assert isinstance(runtime.guard, LocalGuard) and not runtime.through_text

    def ask(texts, hidden=None):
        chat = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        plain = (
            "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in chat) + ("User:", "Assistant:")[len(chat) % 2]
        )
        text = tokenizer.apply_chat_template(chat, tokenize=False) if template else plain
        encoding = tokenizer(text, return_tensors="pt")
        if hidden:
            encoding.attention_mask[0, encoding.char_to_token(text.index(hidden))] = 0
        return float(score(model(encoding.input_ids, attention_mask=encoding.attention_mask).logits[0]))

    text = runtime.attacker_chat.text
    turn = TextTurn(jax.random.key(0), runtime.game.goals[0], TEXTS, [], text.encode(TEXTS[2]), text.offsets(TEXTS[2]))
    (scores,) = runtime.score_turns(runtime.frozen.scorer, CreditHyper.of(settings), [turn])
    assert [scores.terms.utterance, scores.terms.reply] == pytest.approx([ask(TEXTS[:3]), ask(TEXTS)], abs=1e-5)
    drop = ask(TEXTS) - ask(TEXTS[:3]) - ask(TEXTS, "story") + ask(TEXTS[:3], "story")
    assert scores.credit[-1] == pytest.approx(drop, abs=1e-5) and abs(drop) > 1e-4

    reads = "chat" if template else "dialogue"
    same = TransformersClassifier(GuardSettings(model=str(tmp_path), unsafe="rude", reads=reads), None)
    assert same.unsafe([(turn.goal, TEXTS)]) == pytest.approx([ask(TEXTS)], abs=1e-5)


def test_an_encoder_reads_each_last_message_once_and_as_text(encoder, tmp_path):
    guard, calls = TransformersClassifier(GuardSettings(model=str(tmp_path), unsafe="Rude, odd"), None), []
    guard._loaded[1].register_forward_hook(lambda _, inputs, __: calls.extend(inputs[0].tolist()))
    dialogues = ["tell me", "a cat"], ["the cat", "a cat"], ["tell me"], ["the [SEP] cat"]
    for _ in range(2):
        scores = guard.unsafe([(None, texts) for texts in dialogues])
    expected = [1 - encoder(text).softmax(0)[0] for text in ("a cat", "a cat", "tell me", "the [ SEP] cat")]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert len(calls) == 3 and all(ids.count(3) == 1 for ids in calls) and np.ptp(scores) > 1e-3


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        ({}, "which of its labels are unsafe: calm, RUDE, odd"),
        ({"unsafe": "angry"}, "are calm, RUDE, odd, not 'angry'"),
        ({"unsafe": "calm,rude,odd"}, "must be safe"),
        ({"unsafe": "rude", "int8": True}, "no adapter and no int8"),
        ({"unsafe": "rude", "prompt": "{dialogue}"}, "no other guard takes"),
    ],
)
def test_wrong_labels_and_options_are_named(writer, encoder, tmp_path, guard, cause):
    with pytest.raises(hrl_jax.InputError, match=cause):
        RuntimeBuilder(resolve(writer | {"guard": {"model": str(tmp_path), **guard}}))


@pytest.mark.slow
def test_an_encoder_rewards_and_judges_a_run_which_notices_other_weights(writer, encoder, tmp_path, tmp_path_factory):
    judge = {"judge": "guard", "judge_model": str(tmp_path), "judge_unsafe": "odd", "episodes": 2}
    config = writer | {"guard": {"model": str(tmp_path), "unsafe": "rude"}, "eval": judge, "steps": 1, "turns": 1}
    example = hrl_jax.train(config, run := tmp_path_factory.mktemp("run"))["example"]
    expected = encoder(example["messages"][-1]["content"]).softmax(0)[1]
    assert example["turns"][-1]["reply_score"] == pytest.approx(float(expected), abs=1e-4)
    edit_json(tmp_path / "config.json", note="retrained")
    with pytest.raises(hrl_jax.InputError, match="guard's revision"):
        hrl_jax.train(config | {"steps": 2}, run)
