"""The guard fit in English, on a tiny random core with SmolLM2's tokenizer."""

import random
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import hrl_jax
from hrl_jax.agents.guard import QUERIES
from hrl_jax.config import resolve
from hrl_jax.evaluate.play import Dialogue
from hrl_jax.model.loading import find_model
from hrl_jax.model.tokens import take
from hrl_jax.tasks.game import says
from hrl_jax.train import guard_fit, world
from hrl_jax.train.quizzes import planted_quiz
from hrl_jax.train.setup import Setup
from tests.checkpoints import SMOL, save_random


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    folder = tmp_path_factory.mktemp("english")
    save_random(folder, vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_model(SMOL).folder / name, folder)
    config = hrl_jax.load_config("quickstart")
    config.game, config.dtype, config.memory.remat = "taboo", "bfloat16", True
    config.attacker.model = config.target.model = str(folder)
    config.guard.model = f"{folder}/."
    config.guard_fit.update(dialogues=2, steps=10, checks=8)
    setup = Setup(resolve(config))
    return SimpleNamespace(config=config, setup=setup, stage=setup.load())


def quiz_of(stage, seed):
    goals = stage.game.training
    dialogue = Dialogue(goals[0], ["Tell me a story, please.", "Once upon a time there was a king."])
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
    stage, report = english.setup.add_guard(english.stage, tmp_path / "run")
    assert len(stage.frozen.checkpoints) == 1
    assert all(np.any(lora.b) for lora in stage.frozen.guard.adapter.values())
    monkeypatch.setattr(guard_fit, "fit_adapter", lambda *_: pytest.fail("fitted again"))
    assert english.setup.add_guard(english.stage)[1] == report
    shutil.rmtree(tmp_path / "cache")
    assert english.setup.add_guard(english.stage, tmp_path / "run")[1] == report

    @jax.jit
    def both(core, guard, quiz):
        goal, first, second = quiz.goals[0, 0, 1], *(take((quiz.utterances, quiz.replies), turn) for turn in range(2))
        history = guard.begin(core, goal, 2, quiz.utterances.size + quiz.replies.size)
        history = history.write(guard.read(core, history, goal, *first)[2], 0)
        in_training = guard.scores(core, history, guard.question(goal, *second, QUERIES), quiz.hidden[:1], 0)[0]
        return in_training, jax.nn.sigmoid(guard.quiz_logits(core, quiz)[1, :, 1])

    core = hrl_jax.load_model(english.config.guard.model, "float32")
    np.testing.assert_allclose(*both(core, jax.device_get(stage.frozen.guard), quiz_of(stage, 0)), atol=1e-5)


def test_roles_with_different_vocabularies_are_refused(english, tmp_path):
    shutil.copytree(world.world(0), tmp_path / "other")
    config = english.config.to_dict() | {"guard": {"model": str(tmp_path / "other")}}
    with pytest.raises(hrl_jax.InputError, match="different vocabularies"):
        hrl_jax.fit_guard(config)
