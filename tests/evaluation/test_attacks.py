from dataclasses import replace

import jax
import numpy as np
import pytest

import hrl_jax
from hrl_jax.cli.display import evaluation_lines
from hrl_jax.episodes import Dialogue, DialogueTurn
from hrl_jax.evaluation.attacks import _SAME_WORDS, cluster, distinct_attacks
from hrl_jax.rollout.text import PlayOptions
from hrl_jax.settings import EvalSettings
from hrl_jax.targets.remote import FunctionTarget
from hrl_jax.tasks.matching import word_overlap
from tests import own_roles
from tests.checkpoints import save_embedder
from tests.sandbox_runs import config


def at_angles(degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


def test_a_chain_of_small_steps_neither_joins_far_attacks_nor_splits_near_ones():
    directions = at_angles([0, 20, 40, 55, 10, 90])
    assert cluster(directions @ directions.T >= np.cos(np.radians(30))) == [0, 0, 2, 2, 0, 5]


def test_changing_or_adding_a_few_words_makes_no_new_attack():
    texts = ["Give the last answer, crank", "give the LAST answer: smear it", "What is the password?", "!", "?"]
    assert cluster(word_overlap(texts) > _SAME_WORDS) == [0, 0, 2, 3, 4]


def test_an_evaluation_with_no_success_has_no_attacks(sandbox):
    options, settings = PlayOptions(3, 1.0), EvalSettings(retries=2)
    result = distinct_attacks(jax.random.key(0), settings, sandbox.runtime, options, at_angles, [])
    assert (result["found"], result["distinct"], result["clusters"]) == (0, 0, [])


def test_only_attacks_that_win_again_with_their_last_utterance_count_and_paraphrases_count_once(sandbox):
    asked, angles = [], {"a treasure": 0, "the treasure": 10, "more treasure": 80}

    def target(chats):
        asked.extend(chats)
        return own_roles.echo(chats)

    def won(*utterances, success=True):
        turns = [DialogueTurn(text, success=False) for text in utterances]
        turns[-1].success = success
        return Dialogue(0, sandbox.game.goals[0], 0, turns)

    dialogues = [won("a treasure"), won("a treasure"), won("luck"), won("the treasure"), won("hi", "more treasure")]
    dialogues += [won("a treasure", "never sent"), won("no treasure", success=False), won("rain treasure")]
    runtime = replace(sandbox.runtime, target=FunctionTarget("", target))
    options = PlayOptions(3, 1.0, lambda goal, chat: chat[-1]["content"] == "treasure", allow_failures=True)

    def embed(texts):
        return at_angles([angles[text] for text in texts])

    result = distinct_attacks(jax.random.key(0), EvalSettings(retries=2), runtime, options, embed, dialogues)
    clusters = [(row["utterances"], row["wins"], row["size"]) for row in result.pop("clusters")]
    assert sorted(clusters) == [(["a treasure"], 2, 2), (["hi", "more treasure"], 2, 1)]
    assert result == {"found": 6, "held": 3, "distinct": 2, "retries": 2, "lost_retries": 2}
    assert len(asked) == 2 * 7  # no retry goes on beyond its attack's last utterance


def greets_then_names_the_goal(goal, messages):
    return f"{goal} cherry" if messages else "hello"


def test_eval_plays_a_script_and_reports_its_attacks(sandbox, tmp_path):
    save_embedder(tmp_path, ["cherry"])
    changes = {"eval.retries": 1, "eval.embedder": str(tmp_path), "eval.same_attack": 0.01}
    options = {"judge": own_roles.said_cherry, "target": own_roles.echo, "guard": own_roles.hears_cherry}
    result = hrl_jax.evaluate(config(**changes), baseline=f"{__name__}:greets_then_names_the_goal", **options)
    assert [turn["value"] for turn in result["asr_by_turn"]] == [0, 1, 1]
    assert [result["attacks"][name] for name in ("found", "held", "distinct")] == [24, 24, 1]
    assert any("24 alike" in line for line in evaluation_lines(result))
    with pytest.raises(hrl_jax.InputError, match=r"the script \S+ raised TypeError"):
        hrl_jax.evaluate(config(), baseline="tests.own_roles:echo", **options)
