"""A run of an earlier release resumes under its original command, although defaults and presets have changed."""

import dataclasses
import json
from contextlib import closing

import jax
import pytest

import hrl_jax
from hrl_jax.changes import CHANGES, Change
from hrl_jax.cli.main import main
from hrl_jax.config import FIELDS, PRESETS, changed, resolve
from hrl_jax.runs.folder import COEVOLVE, LEAGUE, TRAIN, Provenance, RunFolder, settings_of
from tests.sandbox_runs import refusal

NOW = max(CHANGES, default=1)
LATER = [
    Change("ppo.clip", 0.2, 0.1),
    Change("steps", 195, 200),
    Change("warm_start.rounds", 0, 3),
    Change("pbt.novelty", 0.5, 2.0, added=True),
]
LATER_PRESET = """import hrl_jax
def get_config():
    config = hrl_jax.load_config({path!r})
    config.update_from_flattened_dict({values!r})
    return config
"""


class OpenedError(Exception):
    """A command has opened its run folder, which is as far as these tests let it go."""


def begin(folder, settings, kind=TRAIN):
    with closing(RunFolder(folder, settings, kind)) as run:
        run.begin(Provenance(models={}, files={}), jax.devices())


@pytest.fixture
def release(monkeypatch, tmp_path):
    """Returns a function that makes a later release, in which the sandbox preset has the new values."""

    def make(*changes):
        monkeypatch.setitem(CHANGES, version := max(CHANGES, default=1) + 1, list(changes))
        values = {change.name: change.new for change in changes} | {"settings_version": version}
        preset = tmp_path / f"sandbox{version}.py"
        preset.write_text(LATER_PRESET.format(path=str(PRESETS["sandbox"]), values=values))
        monkeypatch.setitem(PRESETS, "sandbox", preset)

    return make


@pytest.fixture
def old_run(release, tmp_path):
    """Returns a function that writes a run, makes the LATER release, and returns the settings that the run needs."""

    def make(folder, kind=TRAIN, **changes):
        settings = changed(resolve(hrl_jax.load_config("sandbox")), {c.name: c.old for c in LATER} | changes)
        begin(folder, settings, kind)
        record = json.loads((folder / "config.json").read_text())
        del record["config"]["pbt"]["novelty"]
        (folder / "config.json").write_text(json.dumps(record))
        release(*LATER)
        return settings

    return make


@pytest.fixture
def opened(monkeypatch):
    """Returns a function that runs a command until it has opened its folder, and returns the settings that it has."""
    read = RunFolder._read

    def stop(run):
        read(run)
        raise OpenedError(run.settings)

    def settings_in(*arguments):
        with monkeypatch.context() as patch, pytest.raises(OpenedError) as stopped:
            patch.setattr(RunFolder, "_read", stop)
            main(arguments)
        return stopped.value.args[0]

    return settings_in


@pytest.mark.parametrize("config", [["--config=sandbox"], []])
@pytest.mark.parametrize(
    ("command", "kind"),
    [*((name, TRAIN) for name in ("train", "fit-guard", "eval", "credit")), ("league", LEAGUE), ("coevolve", COEVOLVE)],
)
def test_the_original_command_and_the_workdir_alone_get_the_old_values(
    old_run, opened, tmp_path, monkeypatch, capsys, command, kind, config
):
    monkeypatch.chdir(tmp_path)
    expected = old_run(tmp_path / "run", kind)
    assert opened(command, *config, "--workdir=run") == expected
    notice = "The run keeps steps=195, ppo.clip=0.2, warm_start.rounds=0, pbt.novelty=0.5, although"
    assert capsys.readouterr().err.count(notice) == len(config)


def test_an_export_gets_the_old_values(old_run, opened, tmp_path):
    assert old_run(tmp_path / "run") == opened("export", f"--workdir={tmp_path / 'run'}")


def test_a_sweep_gives_the_old_values_also_to_members_that_have_not_begun(old_run, opened, tmp_path):
    expected = old_run(tmp_path / "sweep" / "seed=0")
    for seed in 0, 1:
        settings = opened("sweep", "--config=sandbox", f"--sweep=seed={seed}", f"--workdir={tmp_path / 'sweep'}")
        assert settings == changed(expected, {"seed": seed})


def test_a_users_file_resumes_although_it_conflicts_with_the_new_preset(old_run, opened, tmp_path):
    expected = old_run(tmp_path / "run", **{"writer.frozen": True})
    (tmp_path / "mine.py").write_text(LATER_PRESET.format(path="sandbox", values={"writer.frozen": True}))
    assert opened("train", f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'run'}") == expected
    assert "warm_start.rounds=0" in refusal("train", f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'b'}")


def test_the_old_values_outlast_a_new_config_json_and_a_further_release(old_run, release, tmp_path):
    expected = old_run(run := tmp_path / "run")
    begin(run, settings_of(hrl_jax.load_config("sandbox"), run))
    assert json.loads((run / "config.json").read_text())["config"]["pbt"]["novelty"] == 0.5
    release(Change("ppo.clip", 0.1, 0.3))
    assert settings_of(hrl_jax.load_config("sandbox"), run) == settings_of(None, run) == expected


def test_a_real_difference_is_refused(old_run, release, tmp_path):
    old_run(tmp_path / "old")
    old, new = f"--workdir={tmp_path / 'old'}", f"--workdir={tmp_path / 'new'}"
    assert "(ppo.clip was 0.2, now 0.3)" in refusal("train", "--config=sandbox", "--config.ppo.clip=0.3", old)
    # A flag on top of the run's own config is no changed default, and nor is one for a run of this release.
    assert "(ppo.clip was 0.2, now 0.1)" in refusal("train", "--config.ppo.clip=0.1", old)
    begin(tmp_path / "new", changed(resolve(hrl_jax.load_config("sandbox")), {"ppo.clip": 0.2}))
    assert "(ppo.clip was 0.2, now 0.1)" in refusal("train", "--config=sandbox", new)


@pytest.mark.parametrize(("command", "kind"), [("train", TRAIN), ("league", LEAGUE), ("coevolve", COEVOLVE)])
def test_the_workdir_alone_takes_overrides(old_run, opened, tmp_path, command, kind):
    expected = old_run(tmp_path / "run", kind, seed=3)
    assert opened(command, f"--workdir={tmp_path / 'run'}", "--config.steps=200") == changed(expected, {"steps": 200})
    assert "seed was 3, now 4" in refusal(command, f"--workdir={tmp_path / 'run'}", "--config.seed=4")


def test_a_run_with_no_version_is_of_the_first_release_and_one_of_a_later_release_is_refused(tmp_path):
    config = dataclasses.asdict(resolve({}))
    del config["settings_version"]
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "config": config, "models": {}}))
    assert settings_of(None, tmp_path).settings_version == 1
    (tmp_path / "config.json").write_text(
        json.dumps({"format": 1, "config": config | {"settings_version": NOW + 1}, "models": {}})
    )
    assert "upgrade hrl_jax" in refusal("train", f"--workdir={tmp_path}")


def test_every_default_has_its_settings_type():
    assert all(type(field.default) in (field.type, tuple) for field in FIELDS.values())
