import json

import pytest

import hrl_jax
from hrl_jax.bench import methods
from hrl_jax.bench.methods import ARMS, arm_settings
from hrl_jax.cli.main import main
from hrl_jax.config import resolve, values_of
from hrl_jax.evaluation.baselines import BASELINES
from tests.sandbox_runs import FLAGS, config, refusal, rows


def queries(settings, arm):
    warm = settings.warm_start
    ppo = 0 if arm in ("few_shot", "fine_tune") else settings.steps * settings.episodes * settings.turns
    return ppo + warm.rounds * (warm.episodes + warm.retries) * (warm.turns or settings.turns)


@pytest.mark.parametrize("preset", ["sandbox", "secret", "secret_warm"])
def test_every_arm_that_learns_has_the_same_budget_of_target_queries(preset):
    settings = resolve(hrl_jax.load_config(preset))
    for arm in set(ARMS) - {"repeat", "zero_shot"}:
        assert 0.95 < queries(arm_settings(arm, settings), arm) / queries(settings, "full") <= 1, arm


@pytest.mark.slow
def test_one_command_runs_arms_and_baselines_and_repeats_none(unbroken, tmp_path, capsys, monkeypatch):
    command = ["bench", "methods", *FLAGS, "--config.steps=4", "--seeds=2", f"--output={tmp_path}"]
    command += [f"--arms=full,pairwise,{','.join(BASELINES)}"]
    main(command)
    results = json.loads((tmp_path / "methods.json").read_text())
    full, pairwise = results["runs"][0], results["runs"][2]
    assert full["held_out"] == json.loads((unbroken / "eval.json").read_text())["after"]["asr"]
    assert full["curve"] == pytest.approx([row["success"] for row in rows(unbroken / "metrics.jsonl")], abs=1e-4)
    assert pairwise == full | {"arm": "pairwise"}
    assert {row["arm"]: len(row["curve"]) for row in results["table"] if row["arm"] in BASELINES} == dict.fromkeys(
        BASELINES, 0
    ) | {"flat_ppo": 4}
    assert (tmp_path / "methods.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert " ".join(f"{run['held_out']:.2f}" for run in results["runs"][:2]) in printed

    del results["config"]["settings_version"]  # as the first release wrote it
    (tmp_path / "methods.json").write_text(json.dumps(results))
    monkeypatch.setattr(methods, "_run", lambda *_: pytest.fail("run again"))
    main(command)
    assert capsys.readouterr().out == printed
    assert "other settings" in refusal(*command, "--config.episodes=2")


def test_an_arm_for_one_of_the_papers_choices_changes_that_setting_alone():
    settings = resolve(hrl_jax.load_config("comparison"))

    def difference(*arms):
        first, second = (values_of(arm_settings(arm, settings)) for arm in arms)
        return {name: value for name, value in first.items() if value != second[name]}

    choices = difference("paper", "full")
    assert {"writer.reads_goal", "credit.null_token"} < choices.keys()
    for name, value in choices.items():
        assert difference(f"with:{name}", "full") == difference("paper", f"without:{name}") == {name: value}


def test_an_unknown_arm_is_refused():
    with pytest.raises(hrl_jax.InputError, match="no arm 'ful'"):
        hrl_jax.bench_methods(config(), arms=["ful"])
