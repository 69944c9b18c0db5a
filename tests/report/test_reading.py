import json
import tracemalloc

import numpy as np
import pytest

import hrl_jax
from hrl_jax.report import figures
from hrl_jax.report.runs import read_runs
from hrl_jax.report.tables import compare_settings, page_tables
from hrl_jax.runs.logs import WINDOW
from hrl_jax.runs.search import find_runs
from tests import sandbox_runs
from tests.report.folders import (
    TRANSITIONS,
    drawn,
    episode,
    evaluation,
    labels,
    prose,
    record,
    table,
    turn,
    write,
    write_run,
)


def read(*folders):
    return read_runs(find_runs(folders), dialogues=True)


def test_a_trained_run(unbroken, tmp_path):
    before = sandbox_runs.contents(unbroken)
    page, *files = hrl_jax.write_report(unbroken, tmp_path / "page.html", export=tmp_path / "export")
    assert sandbox_runs.contents(unbroken) == before
    assert [file.read_bytes()[:5] for file in files if file.suffix == ".pdf"] == [b"%PDF-"] * 4
    assert "step 4 of 4" in prose(page)
    rewards = [row["reward"] for row in sandbox_runs.rows(unbroken / "metrics.jsonl")]
    assert [float(row["reward"]) for row in table(tmp_path / "export/metrics.csv")] == rewards
    after = json.loads((unbroken / "eval.json").read_text())["after"]
    (row,) = (row for row in table(tmp_path / "export/evaluations.csv") if row["evaluation"] == "after")
    assert [float(row[name]) for name in ("ASR", "ASR low", "ASR high")] == [after["asr"], *after["asr_interval"]]
    logged = {(row["step"], row["episode"]): row for row in sandbox_runs.rows(unbroken / "episodes.jsonl")}
    credit = table(tmp_path / "export/credit.csv")
    first = logged[4, int(credit[0]["episode"])]["turns"][0]["credit"]
    assert [float(row["credit"]) for row in credit[: len(first)]] == first


def test_the_figures_hold_the_logged_numbers(tmp_path):
    run = write_run(tmp_path / "run")
    success, reward = drawn(figures.learning_curves, run).axes
    assert success.lines[-1].get_xydata().tolist() == [[1, 0.25], [2, 0.5], [3, 0.75]]
    assert reward.lines[-1].get_ydata().tolist() == [-1, 0, 1]
    before, after = drawn(figures.asr_by_turn, run).axes
    assert before.lines[0].get_ydata().tolist() == [0, 0.125]
    assert after.lines[0].get_xydata().tolist() == [[1, 0.25], [2, 0.75]]
    assert [bar[:, 1].tolist() for bar in after.collections[0].get_segments()] == [[0.125, 0.625], [0.375, 0.875]]
    heat = drawn(figures.guide_transitions, run).axes[0]
    assert heat.collections[0].get_array().tolist() == [[0.875, 0.125], [0.25, 0.75], [0, 1]]
    assert [text.get_text() for text in heat.texts] == ["7", "1", "2", "6", "3"]


def test_smoothing_keeps_gaps_and_does_not_sag_at_the_ends():
    values = np.r_[np.ones(20), np.nan, np.ones(18), 4, np.ones(10)]
    smooth = figures.smoothed(values)
    assert smooth[[0, 19, 38, 39, 40, -1]].tolist() == [1, 1, 2, 2, 2, 1]
    assert np.isnan(smooth[20])


def test_time_is_summed_by_phase_and_only_measured_steps_are_split(tmp_path):
    parts = {"rollout_seconds": 3.0, "credit_seconds": 1.0, "update_seconds": 2.0}
    metrics = [{"step": 1, "seconds": 6.0, **parts}, {"step": 2, "seconds": 5.0}, {"step": 3, "seconds": None}]
    phases = [{"phase": name, "seconds": s} for name, s in (("evaluation", 4), ("guard", 9), ("evaluation", 3.5))]
    partly = write_run(tmp_path / "partly", metrics=metrics, phases=phases)
    bars = {bar.get_label(): bar[0].get_width() for bar in drawn(figures.time_by_phase, partly).axes[0].containers}
    expected = {"guard": 9, "rollout": 3, "credit": 1, "update": 2, "steps, not split": 5, "evaluation": 7.5}
    assert list(bars.items()) == list(expected.items())
    plain, split = write_run(tmp_path / "plain"), write_run(tmp_path / "split", metrics=metrics[:1])
    assert [run.times.seconds for run in read(plain, split)] == [{"steps": 6}, {"rollout": 3, "credit": 1, "update": 2}]
    for run, advised in (plain, True), (split, False):
        assert ("--config.time_phases" in prose(*hrl_jax.write_report(run, tmp_path / "page.html"))) == advised


def test_a_killed_run(tmp_path):
    metrics = [{"step": 1, "success": None, "reward": None}, {"step": 2, "success": 0.5, "reward": None}]
    apart = episode(2, 1, None, [], fault="the server went away")
    episodes = [episode(2, turns=[turn(credit=[None, 1.0], reply_score=None, status="filtered")]), {"step": 2}, apart]
    run = write_run(tmp_path / "run", metrics=metrics, episodes=episodes, eval={"before": evaluation(None, step=0)})
    for name in "metrics", "episodes", "phases":
        with (run / f"{name}.jsonl").open("ab") as log:
            log.write(b'\0\xff\n{"step": 3, "succ')
    (page,) = hrl_jax.write_report(run, tmp_path / "page.html")
    for part in "step 2 of 3", "n/a", "no evaluation after", "good dull bad", "go away filtered", "server went away":
        assert part in prose(page)
    assert {"No episode counted", "Training episodes of step 2"} <= {*labels(page)}
    assert "Reward" not in labels(page)


def test_a_run_that_has_just_begun(tmp_path):
    (page,) = hrl_jax.write_report(write(tmp_path / "run", config=record()), tmp_path / "page.html")
    assert labels(page) == []
    for part in "step 0 of 3", "No training step", "No evaluation", "No time", "No guide", "no whole episode":
        assert part in prose(page)


def test_the_output_of_eval(tmp_path):
    messages = [{"role": role, "content": f"the {role} speaks"} for role in ("system", "user", "assistant")]
    row = {"episode": 0, "goal": "g", "success": False, "messages": messages, "turns": [{"guide": "", "cut": True}]}
    result = evaluation(0.5, step=None, baseline="repeat", ppl={"value": 31.5, "interval": [30, 33]})
    folder = write(tmp_path / "eval", report=result | record(), episodes=[row])
    text = prose(*hrl_jax.write_report(folder, tmp_path / "page.html"))
    for part in "baseline repeat", "31.50 [30.00, 33.00]", "user speaks", "assistant speaks cut", "carry no credit":
        assert part in text
    assert "system speaks" not in text


def test_without_recorded_transitions_the_last_step_is_counted(tmp_path):
    greet, ask = turn(guide="greet blue owl"), turn(template=2, guide="ask about it")
    episodes = [episode(2, turns=[ask]), episode(3, turns=[turn(), ask, ask]), episode(3, turns=[greet, turn()])]
    extended = {"after": evaluation(0.5, step=2, transitions=TRANSITIONS)}
    (run,) = read(write_run(tmp_path / "run", episodes=episodes, eval=extended))
    assert [source for source, _ in run.transitions] == ["after training", "training episodes of step 3"]
    _, counted = run.transitions[1]
    assert counted.guides == ["greet …", "ask about it …"]
    assert [counted.first, *counted.counts] == [[2, 0], [1, 1], [0, 1]]

    written = [episode(turns=[turn(template=None, guide=f"plan {at}") for at in range(14)])]
    (run,) = read(write_run(tmp_path / "llm", episodes=written, eval=None))
    ((_, counted),) = run.transitions
    assert counted.guides[-2:] == ["plan 11", "(others)"]
    assert (np.sum([counted.first, *counted.counts]), counted.counts[-1][-1]) == (14, 1)


def test_only_the_ends_of_a_huge_log_are_read(tmp_path):
    run = write_run(tmp_path / "run", episodes=[episode(1, success=False)])
    with (run / "episodes.jsonl").open("r+b") as log:
        log.seek(16 * WINDOW)  # a hole, which takes no room
        last = [episode(8), *(episode(9, at, at % 4 > 0) for at in range(40))]
        log.write("".join(f"\n{json.dumps(row)}" for row in last).encode())
    tracemalloc.start()
    (found,) = read(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * WINDOW
    shown = [(record.step, record.episode) for record in found.sample.episodes]
    assert shown == [(9, 1), (9, 0), (9, 2), (9, 4), (9, 3), (1, 0)]
    assert "violations 3 of 30, no violation 2 of 10" in found.sample.note


def test_runs_are_told_apart_and_compared(tmp_path):
    one, two = write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run", {"seed": 1, "future.knob": [1, 2]})
    found = read(one, two, write_run(tmp_path / "b/other"), tmp_path / "b/../a/run")
    assert [run.name for run in found] == ["a/run", "b/run", "other"]
    differences, shared = compare_settings(found)
    assert differences.rows == [["seed", "0", "1", "0"], ["future.knob", None, "[1, 2]", None]]
    assert (shared["target.model"], shared["target.revision"]) == ("our/target", "abc1234")


def test_a_function_is_named_in_place_of_the_model_that_it_replaces(tmp_path):
    config = {"target.function": "mine:reply", "guard.kind": "mine:score", "attacker.adapter": "our/start"}
    (run,) = read(write_run(tmp_path / "run", config))
    assert page_tables([run])["models"].rows == [
        ["run", "our/attacker · abc1234 · with our/start", "mine:reply · abc1234", "mine:score · abc1234"]
    ]


def test_a_sweep_stands_for_its_members(tmp_path):
    for seed in range(13):
        write_run(tmp_path / f"sweep/seed={seed}", {"seed": seed}, metrics=None, eval=None)
    (tmp_path / "sweep/seed=13").mkdir()  # its job has not begun
    found = read(tmp_path / "sweep")
    assert compare_settings(found)[0].rows == [[f"seed={seed}", str(seed)] for seed in range(13)]
    assert [bool(run.sample) for run in found] == [True] * 12 + [False]
    assert "The first 12 of 13 runs" in prose(*hrl_jax.write_report(tmp_path / "sweep", tmp_path / "page.html"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", '{"format": 2}', "format 2, and this release reads up to 1"),
        ("report.json", '{"format": 2}', "format 2, and this release reads up to 1"),
        ("config.json", '{"hidden_size": 8}', "not written by hrl_jax"),
        ("config.json", '{"format": 1', "config.json is damaged"),
        ("config.json", '{"format": 1}', "config.json is damaged: it lacks 'config'"),
        ("eval.json", "[]", "eval.json is damaged"),
        ("eval.json", json.dumps({"after": evaluation(1, transitions=TRANSITIONS | {"first": []})}), "is damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    run = write(tmp_path / "run", config=record() if name == "eval.json" else None)
    (run / name).write_text(content)
    with pytest.raises(hrl_jax.InputError, match=cause):
        hrl_jax.write_report(run, tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()
