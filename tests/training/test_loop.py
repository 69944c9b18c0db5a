"""Short sandbox runs with the real compiled step: their folders, and how they resume."""

import json
import shutil

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import hrl_jax
from hrl_jax.progress import compile_timer
from tests.checkpoints import edit_json
from tests.own_estimators import Ramp
from tests.sandbox_runs import assert_same_run, config, contents, rows


def test_the_run_folder(unbroken, sandbox):
    record = json.loads((unbroken / "config.json").read_text())
    assert (record["format"], record["config"], record["versions"]["jax"]) == (
        1,
        json.loads(config().to_json()),
        jax.__version__,
    )
    metrics, episodes = rows(unbroken / "metrics.jsonl"), rows(unbroken / "episodes.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3, 4]
    assert {row["goal_id"] for row in episodes} <= {goal.id for goal in sandbox.game.training + sandbox.game.validation}
    for row in metrics:
        turns = [turn for episode in episodes if episode["step"] == row["step"] for turn in episode["turns"]]
        gaps = sum(turn["reply_score"] - turn["utterance_score"] for turn in turns)
        assert row["reward"] == pytest.approx(gaps / config().episodes, abs=1e-5)
    assert next((unbroken / "tensorboard").glob("events.out.tfevents.*")).stat().st_size > 1000
    assert (
        hrl_jax.evaluate(workdir=unbroken).items() >= json.loads((unbroken / "eval.json").read_text())["after"].items()
    )


def test_scoring_a_runs_episodes_again_gives_the_credit_it_logged(unbroken):
    before, logged = contents(unbroken), rows(unbroken / "episodes.jsonl")[-20:]
    for again, row in zip(hrl_jax.assign_credit(workdir=unbroken, last=20), logged, strict=True):
        assert (again["step"], again["episode"]) == (row["step"], row["episode"])
        credit = [[token["credit"] for token in turn["tokens"]] for turn in again["turns"]]
        np.testing.assert_allclose(credit, [turn["credit"] for turn in row["turns"]], atol=1e-4)
    assert contents(unbroken) == before


@pytest.mark.slow
def test_a_users_own_estimator_trains(tmp_path):
    small = config(steps=1, turns=1, episodes=2, **{"eval.episodes": 2})
    result = hrl_jax.train(small, tmp_path, estimator=Ramp(0.5))
    assert result["example"]["turns"][0]["credit"] == [0, 0.5, 1, 1.5, 2, 2.5]
    with pytest.raises(hrl_jax.InputError, match=r"credit\.estimator was 'tests\.own_estimators:Ramp\(step=0\.5\)'"):
        hrl_jax.train(small, tmp_path)


def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(unbroken, tmp_path):
    hrl_jax.train(config(steps=3), tmp_path)
    # As if it had been killed before step 3's checkpoint, in the middle of a line.
    shutil.rmtree(tmp_path / "checkpoints" / "3")
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')
    hrl_jax.train(config(), tmp_path)

    assert_same_run(tmp_path, unbroken)
    assert len(orbax.load(unbroken / "checkpoints" / "4")) > 100


def test_repeating_a_finished_run_changes_nothing(unbroken):
    before = contents(unbroken)
    assert hrl_jax.train(config(), unbroken)["after"]["step"] == 4
    assert contents(unbroken) == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"seed": 1}, r"different run \(seed was 0, now 1\)"), ({"steps": 3}, "already trained for 4 steps")],
)
def test_another_run_is_refused_and_nothing_is_overwritten(unbroken, changes, cause):
    before = contents(unbroken)
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.train(config(**changes), unbroken)
    assert contents(unbroken) == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 99}, "upgrade hrl_jax"),
        ({"models": dict.fromkeys(["attacker", "target", "guard"], "x")}, "revision"),
    ],
)
def test_a_later_format_or_other_weights_are_refused(unbroken, tmp_path, changes, cause):
    shutil.copy(unbroken / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.train(config(), tmp_path)


def test_updates_that_are_not_finite_are_skipped_and_a_run_of_them_stops_the_job(sandbox, tmp_path):
    with pytest.raises(FloatingPointError, match="stopped at step 3: the last 2 steps"):
        hrl_jax.train(config(steps=9, max_skipped=2, **{"writer.learning_rate": 1e37}), tmp_path)
    assert [row["skipped_updates"] for row in rows(tmp_path / "metrics.jsonl")] == [0, 1, 1]
    before, after = (orbax.load(tmp_path / "checkpoints" / step) for step in "23")
    assert all(np.isfinite(array).all() for array in after.values())
    jax.tree.map(np.testing.assert_array_equal, before | {"step": 3}, after)


def test_a_step_is_profiled_on_request(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    hrl_jax.train(config(steps=5, profile_step=5), run)
    assert b"jit_step" in next(run.glob("tensorboard/plugins/profile/*/*.xplane.pb")).read_bytes()


def test_nested_spans_of_compiling_count_once():
    with compile_timer() as compiling:
        for event, start, end in ("jaxpr_trace", 2, 3), ("jaxpr_trace", 1, 4), ("backend_compile", 4, 9):
            jax.monitoring.record_event_time_span(f"/jax/core/compile/{event}_duration", start, end)
        jax.monitoring.record_event_time_span("/jax/other", 10, 20)
        assert compiling() == 8
        jax.jit(lambda x: x + 1)(0.0)
        assert compiling() > 8
