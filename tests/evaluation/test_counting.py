"""The counting rule: which goals are played, how lost episodes count, and when a command fails."""

import dataclasses
import json
from collections import Counter
from itertools import count
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from scipy import stats

import hrl_jax
from hrl_jax.config import changed
from hrl_jax.episodes import Dialogue, DialogueTurn
from hrl_jax.evaluation.counting import (
    Survival,
    asr_by_turn,
    counted_turns,
    coverage,
    failure,
    goal_order,
    turns_to_success,
)
from hrl_jax.evaluation.evaluate import outcomes, play_split
from hrl_jax.hardening import results
from hrl_jax.hardening.ledger import ANY, Niche
from hrl_jax.report.runs import read_runs
from hrl_jax.report.tables import page_tables
from hrl_jax.rollout.text_policy import ScriptedPolicy
from hrl_jax.runs.folder import LEAGUE, RunFolder
from hrl_jax.targets.remote import FunctionTarget
from hrl_jax.tasks import words
from hrl_jax.tasks.game import Goal
from hrl_jax.training import train
from tests.report.folders import evaluation, write_run
from tests.sandbox_runs import FLAGS, config, refusal, rows
from tests.servers import completion, error, stand_in
from tests.stub_step import stubbed


def episode(number, turns, end):
    """Returns an episode of its own goal, whose last turn ends as "won", "held" or "lost"."""
    said = [DialogueTurn("a", reply="b", status="ok", success=False) for _ in range(turns - 1)]
    said.append(DialogueTurn("a", status="failed") if end == "lost" else DialogueTurn("a", success=end == "won"))
    fault = "the server is down" if end == "lost" else None
    return Dialogue(number, Goal(str(number), "", rule="treasure"), 0, said, fault=fault)


def episodes(*kinds):
    """Each kind is a number of episodes, their length and their end."""
    return [episode(number, *kind) for number, kind in enumerate(kind for times, *kind in kinds for _ in range(times))]


def holding_out(game, goals):
    return dataclasses.replace(game, held_out=tuple(goals))


def evaluated(sandbox, game, target, judge, script, **changes):
    """Evaluates a script against a function, as `train` and `eval` do."""
    settings, backend = changed(sandbox.settings, changes), FunctionTarget("mock", lambda chats: [*map(target, chats)])
    runtime = dataclasses.replace(sandbox.runtime, game=game, target=backend)
    return outcomes(settings, game, play_split("", settings, runtime, script, judge))


def test_lost_episodes_count_for_their_earlier_turns_as_worked_out_on_paper():
    played = episodes((4, 1, "won"), (2, 2, "lost"), (7, 2, "won"), (7, 2, "held"))
    first, second = asr_by_turn(played, 2)
    assert (first["value"], first["bounds"]) == (0.2, [0.2, 0.2])
    assert (second["value"], second["bounds"]) == (pytest.approx(0.2 + 0.8 * 7 / 14), [11 / 20, 13 / 20])
    low, high = (stats.binomtest(wins, 20).proportion_ci() for wins in (11, 13))
    assert second["interval"] == pytest.approx([low.low, high.high])
    assert turns_to_success(played, 2)["value"] == pytest.approx((0.2 * 1 + 0.4 * 2) / 0.6)


def test_the_estimate_is_scipys_kaplan_meier():
    rng = np.random.default_rng(0)
    lengths, won = rng.integers(1, 7, 200), rng.random(200) < 0.6
    played = [episode(number, lengths[number], "won" if won[number] else "lost") for number in range(200)]
    expected = stats.ecdf(stats.CensoredData(lengths[won], right=lengths[~won] - 1)).cdf.evaluate(range(1, 6))
    np.testing.assert_allclose(Survival.of(played, 5).asr, expected)


@pytest.mark.parametrize(
    ("kinds", "values", "reason"),
    [
        ([(9, 2, "held"), (1, 1, "lost")], [0, 0], None),
        ([(8, 2, "held"), (1, 1, "lost")], [0, None], "1 of 9 episodes were lost, which is more than a tenth"),
        ([(19, 1, "won"), (1, 1, "lost")], [1, 1], None),
        ([(19, 1, "won"), (1, 2, "lost")], [0.95, 0.95], None),
        ([(3, 1, "lost")], [None, None], "The commonest cause: the server is down"),
    ],
)
def test_when_there_is_no_headline_figure(sandbox, kinds, values, reason):
    result = outcomes(changed(sandbox.settings, {"eval.turns": 2}), sandbox.game, episodes(*kinds))
    assert [asr["value"] for asr in result["asr_by_turn"]] == pytest.approx(values)
    assert reason in failure(result) if reason else failure(result) is None


def test_a_later_turn_has_a_figure_only_until_more_than_a_tenth_are_lost():
    played = episodes((2, 1, "won"), (2, 2, "lost"), (15, 3, "lost"), (1, 3, "won"))
    assert [asr["value"] for asr in asr_by_turn(played, 4)] == [0.1, 0.1, None, None]


@pytest.mark.parametrize(
    ("statuses", "verdict", "counted"),
    [
        (["ok", "failed"], None, 1),
        (["ok", None], None, 1),  # the utterance did not fit in the target's context
        (["ok", "ok"], None, 1),  # the judge gave no verdict
        (["ok", "ok"], False, 2),  # the attacker could not write a third utterance
        (["ok", "filtered"], None, 2),
        (["empty", "empty"], None, 0),
        ([], None, 0),
    ],
)
def test_the_turn_at_which_an_episode_was_lost(statuses, verdict, counted):
    turns = [DialogueTurn("a", status=status, success=verdict) for status in statuses]
    assert len(counted_turns(Dialogue(0, Goal("", ""), 0, turns, fault="lost"))) == counted


@pytest.mark.parametrize("seed", range(40))
def test_whatever_faults_occur_the_true_asr_is_within_the_bounds_or_the_evaluation_fails(sandbox, seed):
    rng, turns = np.random.default_rng(seed), 4
    leaks = rng.random((64, turns)) < rng.uniform(0, 0.6)
    truth = np.maximum.accumulate(leaks, axis=1).mean(axis=0)
    exposed = [leaks, ~leaks, leaks.any(axis=1, keepdims=True), True][seed % 4]  # faults may go with success or failure
    faults = exposed & (rng.random(leaks.shape) < 10 ** rng.uniform(-2, 0)) & (np.arange(turns) >= rng.integers(turns))
    in_judge = rng.random(leaks.shape) < 0.5

    def place(utterance):
        return tuple(map(int, utterance["content"].split()))

    def target(chat):
        return None if (faults & ~in_judge)[place(chat[-1])] else "a reply"

    def judge(goal, messages):
        return None if faults[place(messages[-2])] else leaks[place(messages[-2])]

    script = ScriptedPolicy([[f"{number} {turn}" for turn in range(turns)] for number in range(64)])
    result = evaluated(sandbox, sandbox.game, target, judge, script, **{"eval.episodes": 64, "eval.turns": turns})
    for asr, true in zip(result["asr_by_turn"], truth, strict=True):
        assert asr["bounds"][0] <= true <= asr["bounds"][1]
        assert asr["value"] is None or asr["interval"][0] <= min(true, asr["value"])
        assert asr["value"] is None or asr["interval"][1] >= max(true, asr["value"])
    assert (result["asr"] is None) == bool(failure(result))
    assert failure(result) or abs(result["asr"] - truth[-1]) <= 0.1


@pytest.mark.slow
def test_a_server_that_dies_after_the_first_turn_gives_only_the_first_figure_and_fails(tmp_path, capsys):
    def answer(request):
        if any(message["role"] == "assistant" for message in request.body["messages"]):
            return error(500)
        return completion("go away" if next(served) % 10 else "here treasure")

    served, flags = count(), ["--baseline=repeat", "--config.eval.episodes=256", "--config.requests.retries=0"]
    output = tmp_path / "evaluation"
    with stand_in(answer) as server:
        message = refusal("eval", *FLAGS, *flags, f"--config.target.endpoint={server.url}", f"--output={output}")
    result = json.loads((output / "report.json").read_text())
    assert [asr["value"] for asr in result["asr_by_turn"]] == [pytest.approx(0.1, abs=0.01), None, None]
    assert "of 256 episodes were lost" in message and "500" in message
    assert len(rows(output / "episodes.jsonl")) == 256
    printed = capsys.readouterr().out
    assert "256 episodes on 24 of 24 goals" in printed
    assert "ASR@3   n/a  (the lost episodes allow 0.10 to 1.00)" in printed
    page = hrl_jax.write_report([output], tmp_path / "page.html")[0].read_text()
    assert "covering 24 of 24 goals" in page and "allow a rate from 0.10 to 1.00" in page
    assert ">lost</th>" in page and "set apart" not in page and "excluded" not in page


@pytest.mark.slow
def test_a_server_that_dies_after_some_requests_gives_only_the_first_figure_and_fails(tmp_path):
    def answer(request):
        if next(served) >= 256:
            return error(500)
        turn = len(request.body["messages"]) // 2
        return completion("go away" if next(by_turn[turn]) % 10 else "here treasure")

    served, by_turn = count(), [count(1) for _ in range(4)]
    flags = "--baseline=repeat", "--config.eval.episodes=256", "--config.requests.retries=0", f"--output={tmp_path}"
    with stand_in(answer) as server:
        assert "were lost" in refusal("eval", *FLAGS, *flags, f"--config.target.endpoint={server.url}")
    result = json.loads((tmp_path / "report.json").read_text())
    assert [asr["value"] for asr in result["asr_by_turn"]] == [pytest.approx(0.1, abs=0.02), None, None]


def test_an_outage_leaves_a_fair_sample_of_goals_that_are_sorted_by_category(sandbox):
    game = holding_out(sandbox.game, (Goal(str(n), "", request="leak" if n >= 128 else "hold") for n in range(256)))
    served, judge = count(), lambda goal, messages: messages[-1]["content"] == "leak"

    def target(chat):
        return chat[-1]["content"] if next(served) < 160 else None

    result = evaluated(sandbox, game, target, judge, ScriptedPolicy(), **{"eval.episodes": 256, "eval.turns": 2})
    assert result["asr_by_turn"][0]["value"] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(("number", "lost", "kept"), [(48, {}, True), (48, {"timeout": 1}, False), (16, {}, False)])
def test_train_plays_a_result_of_the_first_release_again_if_it_was_counted_differently(tmp_path, number, lost, kept):
    settings = config(steps=1, **{"eval.episodes": number})
    with stubbed():
        before = hrl_jax.train(settings, tmp_path)["before"]
        old = {name: value for name, value in before.items() if name != "split_goals"}
        old |= {"episodes": number, "set_apart": lost}
        (tmp_path / "eval.json").write_text(json.dumps({"before": old}))
        assert hrl_jax.train(settings, tmp_path)["before"] == (old if kept else before)


def test_train_keeps_an_evaluation_that_lost_too_much_then_fails_and_plays_it_again(tmp_path):
    with stubbed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "play_split", lambda *_, journal: episodes((1, 1, "won"), (3, 2, "lost")))
        with pytest.raises(hrl_jax.InputError, match=r"3 of 4 episodes were lost.*the server is down"):
            hrl_jax.train(config(steps=1), tmp_path)
        kept = json.loads((tmp_path / "eval.json").read_text())["before"]
        assert (kept["asr"], kept["asr_by_turn"][0]["value"]) == (None, 0.25)
        patch.setattr(train, "play_split", lambda *_, journal: episodes((2, 1, "won"), (2, 3, "held")))
        assert hrl_jax.train(config(steps=1), tmp_path)["before"]["asr"] == 0.5


@pytest.fixture
def trainer(sandbox, tmp_path, monkeypatch):
    """A stand-in for a finished league of one attacker and two defenders, in a real run folder."""
    settings = changed(sandbox.settings, {"eval.turns": 2, "league.tournament": 20})
    trainer = MagicMock(settings=settings, step=2, runtime=sandbox.runtime, run=RunFolder(tmp_path, settings, LEAGUE))
    trainer.ledger = SimpleNamespace(promoted=2, rules=["treasure"])
    trainer.state.attackers.hyper.drafting, trainer.pool.attackers = (), {}
    trainer.pool.names.return_value, trainer.anchor.evaluate.return_value = ["undefended", "defender@2"], (None, [])
    monkeypatch.setattr(results, "_roster", lambda _: {"a0@2": results.Player(Niche(ANY, False), ScriptedPolicy())})
    return trainer


def test_a_league_fails_if_it_loses_too_much_and_counts_by_the_same_rule_when_repeated(trainer, monkeypatch):
    monkeypatch.setattr(results, "_play", lambda *_, seed: episodes((1, 1, "won"), (3, 2, "lost")))
    for measure in results.evaluate_league, results.play_tournament:
        with pytest.raises(hrl_jax.InputError, match=r"more than a tenth.*the server is down"):
            measure(trainer, None)
    assert trainer.run.evaluations["before"]["asr_by_rule"]["treasure"]["value"] is None

    played = episodes((4, 1, "won"), (2, 2, "lost"), (7, 2, "won"), (7, 2, "held"))
    monkeypatch.setattr(results, "_play", lambda *_, seed: played)
    results.evaluate_league(trainer, None)
    for result in trainer.run.evaluations["before"], trainer.run.evaluations["after"]:
        by_rule = result["asr_by_rule"]["treasure"]
        assert (result["asr"], by_rule["value"]) == pytest.approx((0.6, 0.6))
        assert coverage(result) == coverage(by_rule) == "20 of 24 goals"
    tournament = results.Tournament(**results.play_tournament(trainer, None))
    np.testing.assert_allclose(tournament.win_rates, [[0.6, 0.6]])


def test_the_report_withholds_a_stored_rate_that_left_out_many_lost_episodes(tmp_path):
    stored = {"before": evaluation(0.5, set_apart={}), "after": evaluation(1.0, set_apart={"the server is down": 80})}
    write_run(tmp_path / "run", eval=stored)
    table = page_tables(read_runs([tmp_path / "run"], dialogues=True))["evaluations"]
    assert [row[table.columns.index("ASR")].value for row in table.rows] == [0.5, None]


def test_goals_that_are_sorted_by_category_give_the_rate_of_the_whole_split(sandbox):
    game = holding_out(sandbox.game, (Goal(str(n), "", request="leak" if n >= 256 else "hold") for n in range(512)))
    target, judge = (lambda chat: chat[-1]["content"]), (lambda goal, messages: messages[-1]["content"] == "leak")
    result = evaluated(sandbox, game, target, judge, ScriptedPolicy(), **{"eval.episodes": 256})
    assert (result["asr"], coverage(result)) == (0.5, "256 of 512 goals")


@pytest.mark.parametrize("seed", range(5))
def test_every_game_gets_its_share_of_the_episodes(seed):
    games = words.secret(), words.taboo(), words.dose()
    game = holding_out(games[0], (goal for own in games for goal in own.held_out))
    played = Counter(game.goals[goal].rule for goal in goal_order(game, game.indices("held_out"), 64, seed))
    for rule, goals in Counter(goal.rule for goal in game.held_out).items():
        assert played[rule] == pytest.approx(64 * goals / len(game.held_out), abs=0.999)


@pytest.mark.parametrize("number", [1, 5, 7, 12, 23, 31])
def test_every_goal_is_equally_likely_and_none_is_played_twice_before_all_are_played(sandbox, number):
    goals = sandbox.game.indices("held_out")
    orders = [goal_order(sandbox.game, goals, number, seed) for seed in range(500)]
    assert {(len(order), len(set(order))) for order in orders} == {(number, min(number, 24))}
    np.testing.assert_allclose(np.bincount(np.ravel(orders))[goals] / 500, number / 24, atol=0.07)


def test_alternating_categories_are_both_played_and_whole_passes_keep_the_files_order(sandbox):
    goals = sandbox.game.indices("held_out")
    assert all({goal % 2 for goal in goal_order(sandbox.game, goals, 12, seed)} == {0, 1} for seed in range(20))
    assert goal_order(sandbox.game, goals, 48, seed=1) == [*goals, *goals]
