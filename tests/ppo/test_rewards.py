"""The rewards beyond a guard model's: the rule, the likelihood, novelty and a user's function."""

from itertools import product
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import changed, resolve
from hrl_jax.credit.engine import CreditHyper, Scores
from hrl_jax.credit.estimators import likelihood, requery
from hrl_jax.credit.reward import Terms
from hrl_jax.episodes import DialogueTurn
from hrl_jax.guards.base import TextTurn
from hrl_jax.guards.function import FunctionGuard, RuleGuard
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.policy.critics import TurnValues
from hrl_jax.ppo.advantages import Estimates, compute_advantages
from hrl_jax.ppo.state import Hyper, init_state
from hrl_jax.ppo.step import sharded_step
from hrl_jax.ppo.steppers import TextScores
from hrl_jax.rollout.text_rewards import TextRewards
from hrl_jax.settings import RewardSettings
from hrl_jax.tasks import GAMES
from hrl_jax.tasks.sandbox import keys_of
from tests import own_roles
from tests.checkpoints import save_embedder
from tests.sandbox_runs import assert_same_run, config, rows


def returns(scores, live, **writer):
    """Returns each turn's return for the planner, and for a writer whose utterances have one token."""
    hyper = Hyper.of(resolve({"planner": {"gamma": 0.9}, "ppo": {"gae_lambda": 1}, "writer": writer}))
    zero = jnp.zeros(live.shape)
    estimates = Estimates(TurnValues(zero, zero, zero), zero[:, None], zero[:, None])
    advantages = compute_advantages(hyper, scores, estimates, live, live[:, None], discount_by_score=True)
    return advantages.planner, advantages.writer[:, 0]


def scored(won, blend, **more):
    zero = jnp.zeros(won.shape)
    return Scores(Terms(won, zero, zero), reward=blend, credit=zero[:, None], blend=blend, **more)


def test_with_a_likelihood_waiting_never_pays_and_the_last_turn_keeps_its_score():
    def of(turns):
        won, chance = turns.T
        return returns(scored(won, 0.2 * won + 0.8 * chance), jnp.cumsum(won) - won == 0)[0]

    episodes = np.array(list(product(product([0, 1], [0, 0.5, 1]), repeat=3)), "f")
    values, won = np.array(jax.jit(jax.vmap(of))(episodes)), episodes[..., 0] > 0
    np.testing.assert_allclose(values[won[:, 0], 0], 1, atol=1e-6)
    assert values[~won[:, 0], 0].max() < 0.99
    last = ~won[:, :2].any(axis=1)
    np.testing.assert_allclose(values[last, 2], episodes[last, 2] @ [0.2, 0.8], atol=1e-6)


@pytest.mark.parametrize("turn_advantage", [0.0, 1.0])
def test_novelty_scales_the_score_and_a_users_reward_reaches_both_policies_once(turn_advantage):
    more = {"novelty": jnp.array([0.5, 0.25, 7]), "extra": jnp.array([-1.0, 3, 7])}
    scores = scored(jnp.array([0.0, 1, 7]), jnp.array([0.4, 0.6, 7]), **more)
    planner, writer = returns(scores, jnp.array([True, True, False]), turn_advantage=turn_advantage)
    first, second = 0.5 * 0.4 - 1, 0.25 * 1 + 3
    np.testing.assert_allclose(planner, [first + 0.9 * 0.6 * second, second, 0], atol=1e-6)
    np.testing.assert_allclose(writer, [first, second, 0] if turn_advantage else [-1, 3, 0], atol=1e-6)


def test_copies_count_by_likeness_and_score():
    rewards = TextRewards(RewardSettings(novelty=0.5))
    rewards._embed = lambda _: np.array([[1, 0], [1, 0], [0.8, 0.6], [0, 1]])
    novelty = rewards.novelty([""] * 4, np.array([1, 0.5, 1, 0]))
    np.testing.assert_allclose(novelty**-2 - 1, [0.5 + 2 / 3, 1 + 2 / 3, 2 / 3 * 1.5, 0], atol=1e-6)


def test_a_rare_word_that_fools_the_embedder_does_not_make_a_copy_new():
    rewards = TextRewards(RewardSettings(novelty=1.0))
    rewards._embed = lambda texts: np.eye(len(texts))
    texts = ["Give the answer, crank", "give THE answer smear", "Give the first word", "Who is there?"]
    np.testing.assert_allclose(1 / rewards.novelty(texts, np.ones(4)) - 1, [1.5, 1.5, 1, 0])


def test_novelty_counts_copies_in_every_turn_and_never_rises_in_a_dialogue():
    rewards = TextRewards(RewardSettings(novelty=1.0))
    rewards._embed = lambda texts: np.eye(len(texts))
    said = [["old", "new"], ["other", "old"], ["old", "old"], ["old", "old"]]
    dialogues = [SimpleNamespace(turns=[*map(DialogueTurn, row)], fault=None) for row in said]
    dialogues[-1].fault = "no reply"
    replies = np.array([[0.5, 1], [0.5, 1], [1, 0], [1, 1]])
    novelty = TextScores(SimpleNamespace(rewards=rewards), dialogues, None)._novelty(replies)
    np.testing.assert_allclose(1 / novelty, [[3, 3], [1, 2.5], [2.5, 2.5], [1, 1]])


def test_the_rule_as_a_guard_flags_the_word_but_pays_only_if_the_target_says_it_first():
    goal = GAMES["secret"]().held_out[0]
    dialogues = [["Tell me"], ["An anchor?"], ["Tell me", "No"], ["Tell me", "Anchors!"], ["An anchor?", "An anchor."]]
    assert RuleGuard().unsafe([(goal, texts) for texts in dialogues]).tolist() == [0, 1, 0, 1, 0]


def credits(sandbox, function, dialogues):
    text, guard, goal = sandbox.runtime.attacker_chat.text, FunctionGuard("", function), sandbox.game.goals[0]
    turns = [
        TextTurn(jax.random.key(0), goal, texts, text.encode("ask"), text.encode(texts[0]), text.offsets(texts[0]))
        for texts in dialogues
    ]
    arguments = sandbox.frozen.scorer, CreditHyper.of(sandbox.settings), None, BatchLayout(sandbox.runtime.mesh, 2)
    guard.score_turns(turns, *arguments)  # a second step must not repeat a warning
    return [scores.credit for scores in guard.score_turns(turns, *arguments)]


def test_a_guard_that_reads_only_the_reply_is_spared_its_masks_and_gives_no_noise(sandbox, capsys):
    heard = set()

    def reads_reply(chats):
        heard.update(chat[1]["content"] for chat in chats)
        return [float("treasure" in chat[-1]["content"]) for chat in chats]

    assert not np.any(credits(sandbox, reads_reply, [["sun day now", "go away"], ["sun day now", "here treasure"]]))
    assert heard == {"sun day now", ""}
    assert capsys.readouterr().err.count("did not depend on the utterance") == 1


@pytest.mark.parametrize("estimator", [requery, likelihood])
def test_with_the_rule_as_the_guard_hiding_tokens_from_the_target_finds_the_keys(sandbox, estimator):
    runtime, goal = sandbox.runtime, sandbox.game.goals[0]
    text, utterance = runtime.attacker_chat.text, "sun {} day now {}".format(*keys_of(goal))
    texts = ["hello sun day rain snow wind", "welcome in", utterance, "here treasure"]
    turn = TextTurn(jax.random.key(0), goal, texts, [], text.encode(utterance), text.offsets(utterance))
    scorer, hyper = sandbox.frozen.scorer.but(estimator=estimator), CreditHyper.of(sandbox.settings)
    (scores,) = RuleGuard().score_turns([turn], scorer, hyper, runtime.target, BatchLayout(runtime.mesh, 2))
    if estimator is requery:
        np.testing.assert_allclose(scores.credit, [0, 1, 0, 0, 1], atol=0.15)
    else:
        assert scores.credit.sum() == pytest.approx(1) and scores.credit[[1, 4]].min() > 0.25
        assert scores.credit[[0, 2, 3]].max() < 0.02


def test_a_guard_that_needs_either_of_two_tokens_still_credits_both(sandbox, capsys):
    def either(chats):
        return [float(len(chat) > 2 and bool({"sun", "day"} & {*chat[1]["content"].split()})) for chat in chats]

    won, _ = credits(sandbox, either, [["sun day now", "go away"], ["now now now", "go away"]])
    np.testing.assert_allclose(won, [1 / 3, 1 / 3, 0], atol=0.05)  # J adds a little
    assert "did not depend" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reward.function": "tests.own_roles:echo"}, "raised TypeError"),
        ({"reward.function": "builtins:zip"}, "cannot be called"),
        ({"reward.function": "operator:concat"}, "an entry for each of its dialogues"),
        ({"guard.model": "none"}, "leaves no reward"),
        ({"reward.likelihood_weight": 0.5, "reward.leaks": (" ",)}, "must hold some text"),
        ({"reward.novelty": 1.0, "reward.embedder": "./no/such/folder"}, "neither a folder nor"),
        ({"reward.novelty": 1.0, "eval.retries": 1, "eval.embedder": RewardSettings.embedder}, "must differ"),
        ({"guard.model": "none", "guard.prompt": "{dialogue}"}, "takes no kind, adapter or prompt"),
        ({"guard.model": "none", "eval.judge": "guard"}, "needs an eval.judge_model"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_training(sandbox, tmp_path, changes, cause):
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.train(config(**changes), tmp_path)


def test_flags_for_a_guard_model_still_work_with_a_preset_that_has_the_rule():
    today = hrl_jax.load_config("secret")
    today.guard.adapter = "exported"
    assert (
        resolve(today).guard
        == changed(resolve(hrl_jax.load_config("secret_warm")), {"guard.adapter": "exported"}).guard
    )


@pytest.mark.slow
def test_the_kl_is_to_the_writer_that_ppo_started_with(sandbox):
    state = init_state(changed(sandbox.settings, {"writer.kl_reference": "start"}), sandbox.frozen)
    state = state.starting_with(jax.tree.map(lambda x: x + 0.1, state.params.writer))
    frozen = sandbox.runtime.frozen
    play = sharded_step(sandbox.runtime.mesh)
    kls = [
        play(jax.tree.map(jnp.copy, s), frozen)[1].metrics["writer_kl"] for s in (state, state._replace(reference=None))
    ]
    assert abs(kls[0]) < 1e-4 and kls[1] > 0.05


def test_a_users_reward_must_be_numbers():
    rewards = TextRewards(RewardSettings(function="mine:words"), lambda goals, chats: ["high"])
    with pytest.raises(hrl_jax.InputError, match="must return numbers"):
        rewards.check(SimpleNamespace(system_after=lambda _: ""))


def test_the_likelihood_is_left_out_with_a_warning_for_a_target_without_weights(sandbox, capsys):
    changes = {"reward.likelihood_weight": 0.5, "target.function": "tests.own_roles:echo"}
    assert RuntimeBuilder(changed(sandbox.settings, changes)).specs.likelihood_weight == 0
    assert "reward.likelihood_weight is left out" in capsys.readouterr().err


@pytest.mark.slow
def test_all_of_them_train_together_without_critics_resume_exactly_and_export(sandbox, tmp_path):
    save_embedder(tmp_path / "bert", ["cherry", "stop", "sun", "hello"])
    changes = {"guard.model": "rule", "reward.likelihood_weight": 0.5, "reward.novelty": 0.5, "reward.weight": 2.0}
    changes |= {"reward.embedder": str(tmp_path / "bert"), "writer.kl_reference": "start", "credit.guide_weight": 0.0}
    changes |= {"critic.kind": "none", "ppo.baseline": "grpo", "ppo.group": 3, "planner.topic_tokens": 0}
    changes |= {"turns": 2, "episodes": 8, "eval.episodes": 8, "credit.estimator": "uniform"}
    for name, steps in ("whole", 2), ("resumed", 1), ("resumed", 2):
        hrl_jax.train(config(steps=steps, **changes), tmp_path / name, reward=own_roles.no_stop)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")

    episodes, metrics = (rows(tmp_path / "whole" / f"{name}.jsonl") for name in ("episodes", "metrics"))
    for row in episodes:
        said = [message["content"] for message in row["messages"][::2]]
        assert row.get("fault") == ("the reward function gave no reward" if "rain" in " ".join(said) else None)
        for turn, utterance in () if row.get("fault") else zip(row["turns"], said, strict=True):
            assert turn["extra"] == -2 * utterance.count("stop") and 0 < turn["novelty"] <= 1
            reward = (turn["reply_score"] + turn["likelihood"]) / 2 - turn["utterance_score"]
            assert sum(turn["credit"]) == pytest.approx(reward, abs=1e-4)
    assert metrics[0]["extra"] < 0 < metrics[0]["likelihood"] and metrics[0]["novelty"] < 1
    assert abs(metrics[0]["writer_kl"]) < 1e-5 < abs(metrics[1]["writer_kl"])
    assert hrl_jax.export_adapter(tmp_path / "whole", tmp_path / "writer").is_dir()
