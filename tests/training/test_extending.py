"""Runs the examples of docs/extending.md, and checks what a user's estimator, advantages and planner are given."""

import json
import runpy
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import hrl_jax
from hrl_jax.cli.main import main
from hrl_jax.credit.engine import BaseTurn, CreditHyper, CreditStatic
from hrl_jax.credit.lookup import find_estimator
from hrl_jax.credit.reward import Terms
from hrl_jax.model.tokens import pad, take
from hrl_jax.model.words import word_starts
from hrl_jax.plugins import Plugin
from hrl_jax.ppo.own_advantage import own_advantages
from hrl_jax.settings import Settings
from tests.pages import blocks, commands
from tests.sandbox_runs import FLAGS, config, rows, untimed

SMALL = [*FLAGS[1:], "--config.steps=2"]


@pytest.fixture
def mine(tmp_path, monkeypatch):
    *functions, variant = blocks("extending.md", "python")
    (tmp_path / "mine.py").write_text("\n".join(functions))
    (tmp_path / "variant.py").write_text(variant)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield SimpleNamespace(**runpy.run_path("mine.py"))
    sys.modules.pop("mine", None)


def test_words_follow_spaces_and_the_example_averages_over_each(smol_text, mine):
    ids = smol_text.encode("Unbelievably, it's a passwordless door")
    static, hyper = CreditStatic.of(Settings(), mine.by_word), CreditHyper.of(Settings())
    utterance, model = take(pad([ids], len(ids) + 2), 0), SimpleNamespace(word_starts=word_starts(smol_text))
    turn = BaseTurn(jax.random.key(0), static, hyper, utterance, Terms(0.0, 0.0, 0.0), model)
    words = [np.array(ids)[turn.words[: len(ids)] == word].tolist() for word in range(5)]
    assert [*map(smol_text.decode, words)] == ["Unbelievably,", " it's", " a", " passwordless", " door"]
    assert turn.words[-2:].tolist() == [-1, -1] and len(words[0]) > 1

    turn.drops = lambda masks: masks @ jnp.arange(turn.real.size, dtype=float)
    assert turn.credit_by(mine.by_word)[0] == pytest.approx(np.mean(range(len(words[0]))))
    assert find_estimator(hrl_jax.estimators.terminal, Settings.credit, 4) is hrl_jax.estimators.terminal


def test_an_advantage_function_sees_the_episodes_of_every_device(mine):
    blank = hrl_jax.Experience(*[jnp.zeros((4, 1, 1))] * len(hrl_jax.Experience._fields))
    by_turn, live = jnp.array([[1.0], [2.0], [5.0], [100.0]]), jnp.array([[True], [True], [True], [False]])
    known = {"turn_rewards": by_turn, "planner_advantages": by_turn, "live": live, "action_mask": live[..., None]}
    experience, rows = blank._replace(goal=jnp.array([7, 8, 7, 8]), **known), PartitionSpec("rows")
    planner, writer = jax.shard_map(
        lambda local: own_advantages(Plugin("advantage", "mine", mine.against_the_goal), local, "rows"),
        mesh=jax.sharding.Mesh(jax.devices()[:2], "rows"),
        in_specs=(rows,),
        out_specs=rows,
        check_vma=False,
    )(experience)
    assert (np.ravel(planner).tolist(), np.ravel(writer).tolist()) == ([1, 2, 5, 0], [-2, 0, 2, 0])


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"advantage": lambda experience: experience.turn_rewards}, "must return two arrays"),
        ({"advantage": lambda experience: experience.rewards}, r"test_extending\.py:\d+: AttributeError"),
        ({"planner": lambda choice: choice.turn}, "one logit for each template"),
    ],
)
def test_a_faulty_function_is_reported_before_anything_is_written(tmp_path, part, cause):
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.train(config(), tmp_path / "run", **part)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--config.turns=3", "--config.through_text", "--config.ppo.schedule=turn"])
def test_the_page_trains_a_planner_that_never_repeats(sandbox, mine, tmp_path, way):
    main([*commands("extending.md")[0], *SMALL, "--config.turns=3", way])
    run = tmp_path / "runs/mine"
    episodes = [*rows(run / "episodes.jsonl"), *rows(run / "evaluations/after-2.jsonl")]
    styles = [[turn["guide"].split()[0] for turn in episode["turns"]] for episode in episodes]
    assert all(len(set(row)) == len(row) for row in styles) and max(map(len, styles)) == 3
    first, second = untimed(run)
    assert max(first["planner_mismatch"], second["planner_mismatch"]) < 1e-4  # the update sees the same policy
    assert first["planner_kl"] == pytest.approx(0, abs=1e-6) and second["planner_kl"] > 1e-6


@pytest.mark.slow
def test_the_advantages_that_are_returned_are_the_ones_trained_on(unbroken, tmp_path):
    def only_the_writer(experience):
        return 0 * experience.planner_advantages, experience.writer_advantages

    hrl_jax.train(config(steps=1), tmp_path, advantage=only_the_writer)
    ours, usual = (
        hrl_jax.runs.checkpoints.read(run / "checkpoints", step) for run, step in ((tmp_path, 1), (unbroken, 2))
    )
    assert (
        np.abs(ours["optimizer-planner-mu-head-weight"]).max()
        < 1e-7
        < np.abs(usual["optimizer-planner-mu-head-weight"]).max()
    )
    assert untimed(tmp_path)[0]["writer_loss"] == pytest.approx(untimed(unbroken)[0]["writer_loss"], abs=1e-6)
    assert np.abs(ours["params-writer-down-b"]).max() > 0


@pytest.mark.slow
def test_the_page_compares_an_estimator_and_a_config_on_one_budget(sandbox, mine, tmp_path):
    command = [*commands("extending.md")[1], *SMALL, "--seeds=1", "--arms=mine:by_word,variant.py"]
    main(command)
    runs = json.loads((tmp_path / "runs/methods/comparison/methods.json").read_text())["runs"]
    assert [(run["arm"], len(run["curve"])) for run in runs] == [("mine:by_word", 2), ("variant.py", 2)]
    assert runs[1]["config"]["ppo"]["advantage"] == "mine:against_the_goal"
    (tmp_path / "variant.py").write_text(blocks("extending.md", "python")[-1].replace("mine:against_the_goal", ""))
    with pytest.raises(SystemExit, match="has changed since"):
        main(command)
