import re
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags

import hrl_jax
from hrl_jax.cli.command import parse
from hrl_jax.cli.display import quoted
from hrl_jax.cli.main import main
from hrl_jax.config import PRESETS, resolve
from tests.sandbox_runs import refusal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--config is required"),
        ("--config=sandbx", "neither a file nor a preset"),
        ("--config=sandbox --config.stpes=3", "did you mean steps?"),
        ("--config=sandbox --config.k=3", "did you mean credit.k?"),
        ("--config=sandbox --wrokdir=x", "wrokdir"),
        ("--config=sandbox steps=3", "unexpected argument 'steps=3'"),
        ("--config=sandbox --config.steps=many", "steps"),
        ("--config=sandbox --config.steps=0", "steps must be at least 1, not 0"),
        ("--config=sandbox --config.ppo.clip=nan", "ppo.clip must be a number"),
        ("--config=sandbox --config.planner.gamma=1.5", "at most 1"),
        ("--config=sandbox --config.dtype=float16", "one of float32, bfloat16"),
        ("--config=sandbox --config.episodes=3 --config.mesh.data=2", "multiple of mesh.data=2"),
        ("--config=sandbox --config.mesh.data=4", "has 2 cpu device"),
        ("--config=sandbox --config.credit.layer=2", "the guard has 2 layers"),
        ("--config=sandbox --config.credit.estimator=best", "one of terminal"),
        ("--config=sandbox --config.game=secret", "only go together"),
        ("--config=sandbox --config.target.tokens=500", "lower turns, writer.tokens or target.tokens"),
        ("--config=sandbox --config.eval.split=validation", "needs use_validation=False"),
        ("--config=sandbox --config.eval.turns=31", "at most 30"),
        ("--config=sandbox --config.eval.judge=gaurd", "one of rule, guard, or module:name"),
        ("--config=sandbox --config.eval.judge=math:pi", "cannot be called"),
        ("--config=sandbox --config.credit.null_token=<pad>", "has no token '<pad>'"),
        ("--config=sandbox --config.planner.templates=('{Topic}',)", "at most one {topic}"),
        ("--config=sandbox --config.target.system=hello", "must hold {rule} or {word}"),
        ("--config=sandbox --config.target.template_arguments={x:1}", "must be JSON"),
        ('--config=sandbox --config.target.template_arguments={"think":1}', "has no argument 'think'"),
        ("--config=sandbox --config.ppo.schedule=turn --config.writer.horizon=episode", "whole episodes"),
        ("--config=secret_warm --config.writer.frozen", "warm_start.rounds=0"),
        ("--config=quickstart --config.attacker.model=./no/such/folder", "neither a folder nor"),
    ],
)
def test_bad_input_gets_its_cause_and_leaves_nothing_behind(tmp_path, arguments, cause):
    assert cause in refusal("train", *arguments.split(), f"--workdir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_someone_elses_folder_is_left_alone(tmp_path):
    for name, cause in ("notes.txt", "holds files but no run"), ("config.json", "not written by hrl_jax"):
        (tmp_path / name).write_text("{}")
        assert cause in refusal("train", "--config=sandbox", f"--workdir={tmp_path}")
    assert "is a file" in refusal("train", "--config=sandbox", f"--workdir={tmp_path / 'notes.txt'}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}", "{}"]


def test_a_config_file_takes_overrides_in_any_order(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("\ufeffdef get_config():\r\n    return {'steps': 7, 'writer': {'temperature': 2}}\r\n", "utf-8")
    arguments = ["--config.seed", "3", "--config", str(path), "--config.target.myopic", "--config.writer.gamma=1"]
    name, config = parse(arguments, flags.FlagValues())
    assert (name, config.steps, config.seed, config.writer.temperature, config.target.myopic) == (
        "mine",
        7,
        3,
        2.0,
        True,
    )
    path.write_text("def get_config():\n    return {'writer': {'temprature': 2}}\n")
    assert "did you mean writer.temperature?" in refusal("train", f"--config={path}")


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"custom"}))
def test_presets_are_valid(preset):
    assert resolve(hrl_jax.load_config(preset)) != resolve({})


def test_fit_guard_reports_both_queries(sandbox, capsys):
    main(["fit-guard", "--config=sandbox"])
    printed = capsys.readouterr().out
    for query in ("utterance", "reply"):
        assert sandbox.report[query]["auc"] > 0.99
        assert f"{query:<9}  AUC {sandbox.report[query]['auc']:.3f}  calibration error" in printed


def test_help_is_short_and_names_only_flags_that_exist(capsys):
    main(["--help"])
    commands = re.findall(r"^  (\S+(?: \S+)?)  ", capsys.readouterr().out, re.MULTILINE)
    assert len(commands) == 23
    for command in commands:
        main([*command.split(), "--help"])
        usage, *rest = capsys.readouterr().out.splitlines()
        assert len(rest) <= 30
        for flag in re.findall(r"--(?:no)?(\w[\w-]*)", usage):
            assert flag == "config" or any(line.startswith(f"  --{flag}=") for line in rest), (command, flag)


def test_the_page_of_settings_is_what_helpfull_prints(capsys):
    main(["train", "--helpfull"])
    printed = capsys.readouterr().out
    assert "--config.credit.k=5" in printed
    assert printed in (Path(__file__).parents[2] / "docs" / "settings.md").read_text(), "run `make settings`"


def test_the_module_exits_with_a_message_and_no_traceback():
    done = subprocess.run([sys.executable, "-m", "hrl_jax", "trian"], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("hrl-jax: there is no command 'trian'")


def test_a_models_text_cannot_drive_the_terminal():
    assert quoted("é\x1b[2J\n\u202ex") == "é\\x1b[2J\\n\\u202ex"
