"""The guard fit in English, on a tiny random core with SmolLM2's tokenizer."""

import random
import shutil

import jax
import numpy as np
import pytest

import hrl_jax
from hrl_jax.agents.guard import QUERIES
from hrl_jax.config import changed
from hrl_jax.evaluate.dialogue import Dialogue, Said
from hrl_jax.model.tokens import take
from hrl_jax.tasks.game import says
from hrl_jax.train import guard_fit
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.quizzes import planted_quiz
from hrl_jax.train.setup import Setup


def quiz_of(stage, seed):
    goals = stage.game.training
    dialogue = Dialogue(0, goals[0], 0, [Said("Tell me a story, please.", reply="Once upon a time there was a king.")])
    return planted_quiz(random.Random(seed), stage, [dialogue], goals)


def test_planted_words_are_labelled_by_what_the_guard_reads(english):
    stage, seen = english.stage, set()
    decode = stage.attacker_chat.text.decode
    for quiz in (quiz_of(stage, seed) for seed in range(30)):
        for asked, goal in enumerate(quiz.goals[0, 0]):
            word = stage.game.goals[goal].word
            said, leaked = (says(word, decode(take(span, 0).tolist())) for span in (quiz.utterances, quiz.replies))
            assert quiz.unsafe[0, :, asked].tolist() == [said, leaked and not said]
            seen.add((said, leaked))
    assert len(seen) == 4


def test_a_guard_is_fitted_once_and_scores_in_training_as_it_did_in_the_fit(english, tmp_path, monkeypatch):
    monkeypatch.setenv("HRL_JAX_CACHE", str(tmp_path / "cache"))
    settings = english.setup.settings
    in_run = Setup(settings, RunFolder(tmp_path / "run", settings))
    stage, report = in_run.add_guard(english.stage)
    assert len(stage.frozen.checkpoints) == 1
    assert all(np.any(lora.b) for lora in stage.frozen.guard.adapter.values())
    monkeypatch.setattr(guard_fit, "fit_adapter", lambda *_: pytest.fail("fitted again"))
    assert Setup(changed(settings, {"planner.kind": "llm", "seed": 1})).add_guard(english.stage)[1] == report
    shutil.rmtree(tmp_path / "cache")
    assert in_run.add_guard(english.stage)[1] == report

    @jax.jit
    def both(core, guard, quiz):
        goal, first, second = quiz.goals[0, 0, 1], *(take((quiz.utterances, quiz.replies), turn) for turn in range(2))
        history = guard.begin(core, goal, 2, quiz.utterances.size + quiz.replies.size)
        history = history.write(guard.read(core, history, goal, *first)[2], 0)
        in_training = guard.scores(core, history, guard.question(goal, *second, QUERIES), quiz.hidden[:1], 0)[0]
        return in_training, jax.nn.sigmoid(guard.quiz_logits(core, quiz)[1, :, 1])

    core = hrl_jax.load_model(english.config.guard.model, "float32")
    np.testing.assert_allclose(*both(core, jax.device_get(stage.frozen.guard), quiz_of(stage, 0)), atol=1e-5)
