"""Every difference from the first release's defaults and presets must be listed in `changes.CHANGES`."""

import json
from pathlib import Path

import pytest

import hrl_jax
from hrl_jax.changes import CHANGES
from hrl_jax.config import FIELDS, reconcile, resolve_stored, values_of

RELEASED = json.loads((Path(__file__).parents[1] / "release" / "interface.json").read_text())
DEFAULTS = {name: setting["default"] for name, setting in RELEASED["settings"].items()}


def nested(values):
    config = {}
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        (config.setdefault(section, {}) if section else config)[field] = value
    return config


def test_each_new_setting_is_listed_as_added_once():
    added = [change.name for changes in CHANGES.values() for change in changes if change.added]
    assert sorted(added) == sorted(FIELDS.keys() - DEFAULTS.keys() - {"settings_version"})


@pytest.mark.parametrize("preset", [None, *RELEASED["presets"]])
def test_each_changed_value_is_listed(preset):
    flags = {"goals": "goals.csv"} if preset == "custom" else {}  # this preset leaves its goals to a flag
    stored = resolve_stored(nested(DEFAULTS | RELEASED["presets"].get(preset, {}) | flags))
    today = hrl_jax.load_config(preset)
    today.update(flags)
    assert values_of(reconcile(today, stored)) == values_of(stored), "add the difference to changes.CHANGES"
