"""Periodic evaluation, kept steps, schedules, trackers, and starting from another run."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax
from safetensors.numpy import load_file

import hrl_jax
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import resolve
from hrl_jax.ppo.learning_rates import lr_factor
from hrl_jax.ppo.state import init_state
from hrl_jax.runs import checkpoints
from hrl_jax.runs.folder import RunFolder
from hrl_jax.runs.trackers import Trackers, make_trackers
from hrl_jax.settings import LrSettings
from tests.own_roles import said_cherry
from tests.pages import blocks
from tests.sandbox_runs import assert_same_run, config, refusal, rows, untimed

pytestmark = pytest.mark.xdist_group("sandbox")
PERIODIC = {"use_validation": False, "eval.every": 1, "eval.judge": "tests.own_roles:said_cherry"}


@pytest.fixture(scope="module")
def watched(tmp_path_factory, sandbox):
    folder, seen = tmp_path_factory.mktemp("watched"), []
    result = hrl_jax.train(config(**PERIODIC, keep_checkpoints=0), folder, trackers=[lambda *call: seen.append(call)])
    return folder, result, seen


def writer_of(folder, step):
    return {key: x for key, x in orbax.load(folder / str(step)).items() if key.startswith("params-writer")}


@pytest.mark.slow
def test_each_step_is_validated_as_eval_would_and_the_first_best_is_kept(watched):
    folder, result, seen = watched
    on_validation = config(**PERIODIC, **{"eval.split": "validation"})
    rates = [hrl_jax.evaluate(on_validation, folder, step=step)["asr"] for step in range(1, 5)]
    assert [row["asr"] for row in rows(folder / "validation.jsonl")] == rates and len(set(rates)) > 1
    best = 1 + int(np.argmax(rates))
    assert checkpoints.steps(folder / "best") == [best] == [result["best"]["step"]]
    jax.tree.map(np.testing.assert_array_equal, *(writer_of(folder / part, best) for part in ("best", "checkpoints")))
    assert hrl_jax.evaluate(None, folder, step="best")["step"] == best

    assert [(step, metrics["validation_asr"]) for _, step, metrics in seen[1::2]] == [*enumerate(rates, 1)]
    assert [metrics["reward"] for *_, metrics in seen[::2]] == [row["reward"] for row in untimed(folder)]
    assert {run for run, *_ in seen} == {folder}


@pytest.mark.slow
def test_validating_changes_no_training_and_a_kill_during_it_loses_nothing(watched, tmp_path):
    folder = watched[0]
    hrl_jax.train(config(**PERIODIC | {"eval.every": 0, "steps": 2}), tmp_path)  # as if killed there
    hrl_jax.train(config(**PERIODIC), tmp_path)
    assert rows(tmp_path / "validation.jsonl") == rows(folder / "validation.jsonl")[1:]
    assert_same_run(tmp_path, folder)
    assert checkpoints.steps(tmp_path / "checkpoints") == [3, 4]


@pytest.mark.slow
def test_the_best_checkpoint_is_measured_again_when_the_judge_changes(watched, tmp_path):
    run, best = shutil.copytree(watched[0], tmp_path / "run"), watched[1]["best"]["step"]
    result = hrl_jax.train(
        config(**PERIODIC | {"steps": 5}, keep_checkpoints=0), run, judge=lambda *chat: not said_cherry(*chat)
    )
    rates = {row["step"]: row["asr"] for row in rows(run / "validation.jsonl")}
    assert [*rates] == sorted({best, 4, 5}) and result["best"]["asr"] == max(rates.values())
    assert rows(run / "earlier_evaluations/1/validation.jsonl") == rows(watched[0] / "validation.jsonl")


@pytest.mark.slow
def test_forgetting_keep_checkpoints_deletes_none(watched):
    with pytest.raises(hrl_jax.InputError, match="would delete some of the 4"):
        hrl_jax.train(config(**PERIODIC, steps=5), watched[0])


def test_a_changed_evaluation_resumes_and_keeps_the_earlier_results(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    result = hrl_jax.train(config(**{"eval.episodes": 8}), run)
    assert [result[name]["episodes"] for name in ("before", "after")] == [8, 8]
    assert (run / "earlier_evaluations/1/eval.json").read_bytes() == (unbroken / "eval.json").read_bytes()
    assert json.loads((run / "config.json").read_text())["config"]["eval"]["episodes"] == 8
    assert untimed(run) == untimed(unbroken)
    hrl_jax.train(config(**{"eval.episodes": 8, "eval.retries": 2}), run)
    assert not (run / "earlier_evaluations/2").exists()


def test_any_kept_step_exports_and_another_is_refused(unbroken, tmp_path):
    early = load_file(hrl_jax.export_adapter(unbroken, tmp_path / "2", step=2) / "adapter_model.safetensors")
    stored = writer_of(unbroken / "checkpoints", 2)["params-writer-down-b"][0]
    np.testing.assert_array_equal(early["base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"], stored.T)
    assert "name last or one of 2, 4" in refusal("export", f"--workdir={unbroken}", "--step=3")
    assert "Only a run with eval.every" in refusal("eval", f"--workdir={unbroken}", "--step=best")


def test_a_run_starts_from_anothers_checkpoint_and_then_needs_it_no_more(unbroken, tmp_path):
    source = shutil.copytree(unbroken, tmp_path / "source")
    start = {"start.run": str(source), "start.step": "2", "seed": 5, "writer.learning_rate": 0.0}
    hrl_jax.train(config(**start, steps=1), tmp_path / "run")
    shutil.rmtree(source)
    hrl_jax.train(config(**start, steps=2), tmp_path / "run")
    settings = resolve(config(**start))
    runtime = RuntimeBuilder(settings, RunFolder.existing(tmp_path / "run", settings)).load()
    begun = init_state(settings, runtime.frozen, runtime.initial_adapters)
    theirs = checkpoints.load(unbroken / "checkpoints", 2, begun).params
    ours = checkpoints.load(tmp_path / "run/checkpoints", 2, begun).params
    for actual, expected in (begun.params, theirs), (ours.writer, theirs.writer):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), actual, expected)
    with pytest.raises(hrl_jax.InputError, match=r"for start\.run: .* holds no run"):
        hrl_jax.train(config(**start), tmp_path / "another")


def test_schedules_have_their_values_on_paper(tmp_path, monkeypatch):
    def factors(**settings):
        return [float(lr_factor(LrSettings(**settings), step)) for step in range(8)]

    assert factors(warmup_steps=3) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    falling = factors(schedule="linear", warmup_steps=1, decay_steps=4, final=0.2)
    assert falling == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2])
    cosine = [(1 + math.cos(math.pi * min(step, 6) / 6)) / 2 for step in range(8)]
    assert factors(schedule="cosine", decay_steps=6) == pytest.approx(cosine, abs=1e-6)

    (tmp_path / "long_runs_page.py").write_text("\n".join(blocks("long-runs.md", "python")))
    monkeypatch.syspath_prepend(tmp_path)
    assert factors(schedule="long_runs_page:halving")[5] == pytest.approx(0.5**0.1)


@pytest.mark.slow
def test_a_warm_up_step_is_a_step_at_lower_rates(sandbox, tmp_path):
    base = config()
    lower = {f"{role}.learning_rate": base[role].learning_rate / 4 for role in ("planner", "writer", "critic")}
    hrl_jax.train(config(steps=1, **lower), tmp_path / "lower")
    hrl_jax.train(config(steps=1, **{"lr.warmup_steps": 3}), tmp_path / "warm")
    states = (orbax.load(tmp_path / name / "checkpoints/1") for name in ("lower", "warm"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *states)
    assert untimed(tmp_path / "warm")[0]["lr_factor"] == 0.25


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lr.schedule": "cosine"}, "needs lr.decay_steps"),
        ({"lr.schedule": "cosin"}, "must be constant, linear, cosine"),
        ({"lr.schedule": "os:getcwd"}, "the schedule os:getcwd failed"),
        ({"lr.final": 0.5}, "would go unused"),
        ({"eval.every": 2}, "needs use_validation=False"),
        ({"trackers": "wand"}, "tensorboard, wandb, or module:name"),
        ({"start.run": "a", "writer.adapter": "b"}, "none of them can be named"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, changes, cause):
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.train(config(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_failing_tracker_warns_once_and_the_others_go_on(tmp_path, monkeypatch, capsys):
    (tmp_path / "tracker_page.py").write_text("\n".join(blocks("long-runs.md", "python")))
    monkeypatch.syspath_prepend(tmp_path)
    trackers = Trackers(make_trackers(resolve({"trackers": "os:getcwd, tracker_page:alert"})))
    for step, asr in enumerate((0.4, 0.6)):
        trackers.log(tmp_path, step, {"validation_asr": asr})
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Warning")) == (f"{tmp_path.name} passed 0.5 at step 1\n", 1)


@pytest.mark.slow
def test_wandb_gets_the_metrics_of_a_resumed_run_under_one_id_and_no_system_prompt(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for step in 1, 2:
        (tracker,) = make_trackers(resolve({"trackers": "wandb", "target": {"system": "{rule} PELICAN"}}))
        tracker(tmp_path, step, {f"metric_{step}": 0.8125})
        tracker.close()
    logs = [*tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb_id.txt').read_text()}.wandb"}
    logged = b"".join(log.read_bytes() for log in logs)
    assert all(text in logged for text in (b"metric_2", b"0.8125", b"lora_rank")) and b"PELICAN" not in logged
