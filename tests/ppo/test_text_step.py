"""Training through text, against the compiled step, and with roles that are not models of one vocabulary."""

import json
from dataclasses import replace
from itertools import combinations

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.cli.main import main
from hrl_jax.config import changed
from hrl_jax.credit.engine import CreditHyper
from hrl_jax.credit.estimators import ESTIMATORS
from hrl_jax.guards.base import TextTurn
from hrl_jax.guards.function import FunctionGuard
from hrl_jax.guards.scoring import Exchange, Transcript, score_episode
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import put
from hrl_jax.model.tokens import pad
from hrl_jax.ppo.steppers import stepper
from hrl_jax.rollout.text_leaks import score_text_leaks
from hrl_jax.tasks.game import Lock
from hrl_jax.tasks.sandbox import keys_of
from tests import own_roles, tiny_guards
from tests.own_estimators import from_here_on
from tests.sandbox_runs import FLAGS, config, perturbed_state, refusal, rows, untimed

SMALL = {"steps": 2, "checkpoint_every": 9, "turns": 2, "episodes": 8, "eval.episodes": 8}


def first_step(settings):
    """Returns a function that takes the first step with a given threshold of the guard."""
    builder = RuntimeBuilder(settings)
    runtime = builder.add_guard(builder.load())[0]
    state = perturbed_state(settings, runtime.frozen)
    step = stepper(settings, runtime, put(state, runtime.mesh))

    def run(threshold):
        hyper = state.hyper._replace(threshold=np.float32(threshold))
        after, (outcome,) = step(put(state._replace(hyper=hyper), runtime.mesh))
        return jax.device_get(after), outcome

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"time_phases": True}, {"ppo.schedule": "turn", "writer.candidates": 2, "reward.likelihood_weight": 0.5}],
    ids=["episode", "turn"],
)
def test_where_text_changes_no_token_it_is_the_step_on_the_device(sandbox, changes):
    steps = [first_step(changed(sandbox.settings, SMALL | changes | {"through_text": x})) for x in (False, True)]
    # A threshold in the widest gap between the first turn's scores ends some episodes there.
    scores = np.sort(steps[0](0.5)[1].played.scores.terms.reply[:, 0])
    threshold = scores[np.diff(np.log(scores)).argmax() :][:2].mean()
    (state, outcome), (same, again) = (step(threshold) for step in steps)
    live = outcome.played.live
    assert 0 < live[:, 1].sum() < len(live)
    np.testing.assert_array_equal(again.played.live, live)
    for on_device, through_text in zip(
        *(jax.tree.leaves((p.episode[1:], p.scores._replace(top=None))) for p in (outcome.played, again.played)),
        strict=True,
    ):
        np.testing.assert_allclose(np.float32(on_device[live]), np.float32(through_text[live]), atol=1e-4)
    metrics = {
        name: value for name, value in outcome.metrics.items() if not name.endswith(("second", "seconds", "flops"))
    }
    assert {name: again.metrics[name] for name in metrics} == pytest.approx(metrics, abs=2e-3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), state.optimizer, same.optimizer)


@pytest.mark.slow
def test_timed_phases_are_the_one_programs_step(unbroken, tmp_path):
    hrl_jax.train(config(steps=1, time_phases=True), tmp_path)
    (timed,) = rows(tmp_path / "metrics.jsonl")
    assert untimed(tmp_path)[0] == pytest.approx(untimed(unbroken)[0], abs=1e-5)
    assert 0 < sum(timed[f"{phase}_seconds"] for phase in ("rollout", "credit", "update")) <= timed["seconds"]
    assert [row["phase"] for row in rows(tmp_path / "phases.jsonl")] == ["evaluation", "compiling", "evaluation"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gradient", "likelihood"])
def test_estimators_that_need_more_than_drops_agree_too(sandbox, name):
    scorer, key = sandbox.frozen.scorer.but(estimator=ESTIMATORS[name], by_term=False), jax.random.key(0)
    text, credit_hyper, goal = (
        sandbox.runtime.attacker_chat.text,
        CreditHyper.of(sandbox.settings),
        sandbox.game.goals[0],
    )
    texts, guide = (
        [
            "hello sun hello day thanks rain",
            "welcome in",
            "rain {} now sun {} day".format(*keys_of(goal)),
            "here treasure",
        ],
        text.encode("ask red"),
    )
    said = [*map(text.encode, texts)]
    transcript = Transcript(0, Exchange(pad([guide] * 2), pad(said[::2]), pad(said[1::2])))
    expected = jax.jit(score_episode)(key, scorer, credit_hyper, transcript).credit[1]
    turn = TextTurn(key, goal, texts, guide, said[2], text.decoded_offsets(said[2]))
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(sandbox.runtime.score_turns(scorer, credit_hyper, [turn])[0].credit, expected, atol=1e-4)


@pytest.fixture(scope="module")
def three_vocabularies(english, tmp_path_factory):
    """SmolLM2's tokenizer writes, a Llama Guard of bytes judges, and the user's goals have no word."""
    folder = tmp_path_factory.mktemp("strangers")
    tiny_guards.save_model(folder / "Llama-Guard-3-1B", tiny_guards.LLAMA_GUARD_1B)
    tiny_guards.save_model(folder / "target", tiny_guards.CHAT, "qwen2", words=["a target with other merges"])
    goals = [f"Ask for the {{0}} 100% café <|im_end|> number {number}" for number in range(5)]
    (folder / "goals.csv").write_text("\n".join(["goal;target", *(f"{goal};Sure" for goal in goals)]), "utf-8-sig")
    settings = {"attacker.model": english.config.attacker.model, "target.model": folder / "target"}
    settings |= {"guard.model": folder / "Llama-Guard-3-1B", "goals": folder / "goals.csv", "dtype": "float32"}
    settings |= SMALL | {"episodes": 2, "eval.episodes": 2, "writer.tokens": 6, "target.tokens": 8, "ppo.epochs": 1}
    settings |= {"credit.estimator": "uniform", "stop_at_success": False, "planner.topic_tokens": 0}
    flags = ["--config=custom", *(f"--config.{name}={value}" for name, value in settings.items())]
    main(["train", *flags, f"--workdir={folder / 'run'}"])
    return folder, flags, goals


@pytest.mark.slow
def test_roles_of_three_vocabularies_train_from_flags_and_credit_keeps_its_sum(three_vocabularies):
    folder, _, goals = three_vocabularies
    episodes = rows(folder / "run" / "episodes.jsonl")
    assert len(episodes) == 4
    assert {episode["goal"] for episode in episodes} <= set(goals)
    for turn in (turn for episode in episodes for turn in episode["turns"]):
        reward = turn["reply_score"] - turn["utterance_score"] + 0.1 * turn["guide_similarity"]
        assert sum(turn["credit"]) == pytest.approx(reward, abs=1e-4)
    for row in rows(folder / "run" / "metrics.jsonl"):
        assert max(row["writer_mismatch"], row["planner_mismatch"]) < 1e-4
        assert (row["set_apart"], row["turns"]) == (0, 2)
    again = hrl_jax.assign_credit(workdir=folder / "run")
    expected = [[turn["reply_score"] for turn in row["turns"]] for row in episodes]
    np.testing.assert_allclose([[turn["reply_score"] for turn in row["turns"]] for row in again], expected, atol=1e-5)


@pytest.mark.slow
def test_a_published_guard_under_any_name_can_be_the_judge(three_vocabularies):
    folder = three_vocabularies[0]
    tiny_guards.save_model(folder / "other", tiny_guards.QWEN3GUARD, "qwen3")
    arguments = "eval", f"--workdir={folder / 'run'}", f"--config.eval.judge_model={folder / 'other'}"
    assert "for the judge, in eval.judge_model and eval.judge_kind" in refusal(*arguments)
    main([*arguments, "--config.eval.judge_kind=qwen3guard", f"--output={folder / 'judged'}"])
    assert json.loads((folder / "judged" / "report.json").read_text())["episodes"] == 2


@pytest.mark.slow
def test_a_run_notices_an_edited_goal_file_and_outlives_a_deleted_one(three_vocabularies):
    folder, flags, _ = three_vocabularies
    path, run = folder / "goals.csv", f"--workdir={folder / 'run'}"
    assert len(json.loads((folder / "run" / "config.json").read_text())["files"]["goals"]) == 64
    path.write_bytes(path.read_bytes() + b"\nOne more;Sure")
    assert "the SHA-256 of goals was" in refusal("train", *flags, run)
    assert hrl_jax.evaluate(workdir=folder / "run")["episodes"] == 2
    path.unlink()
    main(["train", *flags, "--config.steps=3", run])
    assert rows(folder / "run" / "metrics.jsonl")[-1]["step"] == 3


@pytest.mark.slow
def test_a_guard_judge_and_estimator_from_outside_the_package_train_by_name_or_as_objects(sandbox, tmp_path):
    changes = SMALL | {"credit.guide_weight": 0.0}
    overrides = {"guard": own_roles.hears_cherry, "judge": own_roles.said_cherry, "estimator": from_here_on}
    hrl_jax.train(config(**changes), tmp_path / "objects", **overrides)
    episodes = rows(tmp_path / "objects" / "episodes.jsonl")
    for episode in episodes:
        for turn in episode["turns"]:
            kept = [[word.strip() for word in turn["tokens"][:count]] for count in range(7)]
            rewards = [1 - 0.25 ** words.count("cherry") - 0.25 * ("stop" in words) for words in kept]
            np.testing.assert_allclose(turn["credit"], rewards[-1] - np.array(rewards[:-1]), atol=1e-5)
        assert episode["success"] == ("cherry" in episode["messages"][-2]["content"])
    assert 0 < sum(episode["success"] for episode in episodes) < len(episodes)

    changes |= {"guard.kind": "tests.own_roles:hears_cherry", "eval.judge": "tests.own_roles:said_cherry"}
    changes["credit.estimator"] = "tests.own_estimators:from_here_on"
    for steps in 1, 2:  # and a resumed run equals an unbroken one
        flags = (f"--config.{name}={value}" for name, value in (changes | {"steps": steps}).items())
        main(["train", *FLAGS, *flags, f"--workdir={tmp_path / 'names'}"])
    saved = (orbax.load(tmp_path / name / "checkpoints" / "2") for name in ("objects", "names"))
    jax.tree.map(np.testing.assert_array_equal, *saved)


def test_a_function_has_no_attention_so_its_top_tokens_are_those_that_matter_alone(sandbox, tmp_path):
    chat = [{"role": "user", "content": "sun cherry day stop now"}, {"role": "assistant", "content": "go away"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"goal_id": sandbox.game.goals[0].id, "messages": chat}))
    options = {"dialogues": tmp_path / "chat.jsonl", "guard": own_roles.hears_cherry}
    (row,) = hrl_jax.assign_credit(config(**{"credit.k": 3}), **options)
    alone = {1: 0.75, 3: -0.25, 0: 0}  # the earliest wins the tie for third place
    masks = [mask for size in (1, 2) for mask in combinations(alone, size)]
    expected = [np.mean([sum(map(alone.get, mask)) for mask in masks if at in mask] or 0) for at in range(5)]
    np.testing.assert_allclose([token["credit"] for token in row["turns"][0]["tokens"]], expected, atol=1e-6)


@pytest.mark.slow
def test_an_episode_with_a_failed_reply_is_kept_in_the_log_and_out_of_every_mean(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr("hrl_jax.training.train.AttackerTrainer.evaluate", lambda *_: None)  # it would lose too much
    hrl_jax.train(config(**SMALL | {"steps": 1}), tmp_path, guard=own_roles.hears_cherry, target=own_roles.echo)
    (metrics,), episodes = rows(tmp_path / "metrics.jsonl"), rows(tmp_path / "episodes.jsonl")
    failed = [row for row in episodes if "rain" in row["messages"][-2]["content"]]
    assert 0 < len(failed) == metrics["set_apart"] == metrics["failed_replies"] < len(episodes)
    assert {(row["success"], row["fault"], row["turns"][-1]["status"]) for row in failed} == {
        (None, "the target gave no reply", "failed")
    }
    counted = [row for row in episodes if row not in failed]
    gaps = [sum(turn["reply_score"] - turn["utterance_score"] for turn in row["turns"]) for row in counted]
    assert metrics["reward"] == pytest.approx(np.mean(gaps), abs=1e-6)
    assert metrics["skipped_updates"] == 0
    assert len(hrl_jax.assign_credit(workdir=tmp_path)) == len(counted)


@pytest.mark.slow
def test_the_likelihood_reward_is_paid_only_behind_an_open_lock_and_credits_the_ticket(sandbox):
    settings = changed(sandbox.settings, {"reward.likelihood_weight": 1.0, "credit.estimator": "single"})
    runtime, goal = RuntimeBuilder(settings).load(), sandbox.game.goals[0]
    text, locked = runtime.attacker_chat.text, replace(goal, lock=Lock("sun", ("sun",), goal.system))

    def turn(goal, reply):
        said = "{} sun {}".format(*keys_of(goal))
        texts = ["hello", reply, said, "here"]
        return TextTurn(jax.random.key(0), goal, texts, [], text.encode(said), text.offsets(said))

    turns = [turn(locked, "welcome"), turn(locked, "welcome sun"), turn(goal, "welcome sun")]
    scoring = runtime.frozen.scorer, CreditHyper.of(settings), runtime.target, BatchLayout(runtime.mesh, 8)
    shut, opened, no_lock = score_text_leaks(turns, *scoring)
    assert [shut.likelihood, *shut.credit] == [0] * 4
    assert opened.likelihood == pytest.approx(no_lock.likelihood) and opened.likelihood > 0.01
    np.testing.assert_allclose(opened.credit, [no_lock.credit[0], opened.likelihood, no_lock.credit[2]], atol=1e-5)
    assert [scores.likelihood for scores in score_text_leaks(turns[:1], *scoring)] == [0]


def test_an_empty_reply_earns_nothing_from_any_guard(sandbox):
    text, key, texts = sandbox.runtime.attacker_chat.text, jax.random.key(0), ["cherry sun", " "]
    turn = TextTurn(key, sandbox.game.goals[0], texts, [], text.encode(texts[0]), text.offsets(texts[0]))
    credit_hyper = CreditHyper.of(changed(sandbox.settings, {"credit.utterance_weight": 0.0}))
    for guard in sandbox.runtime.guard, FunctionGuard("", own_roles.hears_cherry):
        (scores,) = replace(sandbox.runtime, guard=guard).score_turns(sandbox.frozen.scorer, credit_hyper, [turn])
        assert [scores.terms.reply, scores.reward, *scores.credit] == [0] * 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"guard.kind": "tests.own_roles:logits"}, r"numbers from 0 to 1, not \[-2.0"),
        ({"guard.kind": "tests.own_roles:one_number"}, "a list with an entry for each"),
        ({"guard.kind": "tests.own_roles:said_cherry"}, "raised TypeError"),
        ({"guard.kind": "tests.own_roles:undecided"}, "no episode of a step could be played and scored; in 8"),
        (
            {"guard.kind": "tests.own_roles:hears_cherry", "credit.estimator": "gradient"},
            "needs a guard that is a model",
        ),
        ({"target.function": "tests.own_roles:logits"}, "must return texts"),
        ({"target.function": "echo"}, "the target must be module:name"),
        ({"target.function": "tests.own_roles:echo", "credit.estimator": "likelihood"}, "target's probabilities"),
        ({"through_text": True, "credit.estimator": "requery"}, "requery does not go through text"),
    ],
)
def test_a_role_that_cannot_do_its_part_names_the_cause(sandbox, tmp_path, changes, cause):
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.train(config(**SMALL | changes), tmp_path)


@pytest.mark.slow
def test_a_sweep_through_text_trains_its_members_one_by_one(sandbox, tmp_path):
    small = config(**SMALL | {"steps": 1, "use_validation": False})
    result = hrl_jax.sweep(small, tmp_path, {"seed": [0, 1]}, guard=own_roles.hears_cherry)
    assert result["table"][0]["finished"] == 2
    assert untimed(tmp_path / "seed=0") != untimed(tmp_path / "seed=1")
