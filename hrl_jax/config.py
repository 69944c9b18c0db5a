"""Turns a preset, a config file or a ConfigDict into checked settings. Keeps runs of earlier releases resumable."""

import difflib
import math
import operator
import os
import runpy
from collections.abc import Mapping
from dataclasses import Field, asdict, fields, is_dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from hrl_jax.changes import CHANGES
from hrl_jax.checks import check_conflicts
from hrl_jax.errors import InputError
from hrl_jax.progress import say
from hrl_jax.settings import CUSTOM, RULE, GuardSettings, Settings

Config: TypeAlias = ConfigDict | Mapping[str, Any]

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "configs").glob("[!_]*.py"))}

# FIELDS has every setting's definition, by its dotted name. A section is a group of settings, such as `ppo`.
_SECTIONS = [field.name for field in fields(Settings) if is_dataclass(field.default)]
FIELDS = {field.name: field for field in fields(Settings) if field.name not in _SECTIONS}
FIELDS |= {f"{name}.{field.name}": field for name in _SECTIONS for field in fields(getattr(Settings, name))}

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
    "choices": (lambda value, choices: value in choices, "one of"),
}
_TYPES = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    bool: (bool, "true or false"),
    str: (str, "text"),
}


def load_config(preset_or_file: str | os.PathLike[str] | None = None) -> ConfigDict:
    """Returns the config of a preset, or of a Python file that defines `get_config()`; with no argument, the defaults.

    The config is locked, so assigning to a misspelt field is an error.
    """
    if preset_or_file is None:
        return as_config(Settings())
    name = os.fspath(preset_or_file)
    path = PRESETS.get(name, Path(name).expanduser())
    if not path.is_file():
        raise InputError(f"config {name!r} is neither a file nor a preset ({', '.join(PRESETS)})")
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:  # the file is the user's program
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} must be a Python file whose get_config() returns a config: {cause}") from error
    return as_config(_settings(_flattened(config)))


def as_config(settings: Settings) -> ConfigDict:
    return ConfigDict(asdict(settings)).lock()


def resolve(config: Config) -> Settings:
    """Returns the checked settings of `config`, with defaults for the values that it leaves out."""
    return _checked(_flattened(config))


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Returns a checked copy of `settings` with other values for the dotted names in `changes`."""
    return _checked(values_of(settings) | {name: _typed(name, value) for name, value in changes.items()})


def resolve_stored(config: Config) -> Settings:
    """Returns a stored config's settings. Those added in later releases get values that keep the old behaviour."""
    added = {change.name: change.old for changes in CHANGES.values() for change in changes if change.added}
    return _checked(added | {"settings_version": 1} | _flattened(config))


def reconcile(config: Config, stored: Settings) -> Settings:
    """Returns the settings with which `config` resumes a run that began, perhaps in an older release, with `stored`.

    `CHANGES` lists the defaults that each release changed. A value that differs from the stored one only because of
    such a change is reset to the stored value. Other differences remain, for the caller to refuse. The result keeps the
    run's `settings_version`, so the same changes are undone again after the result is saved as config.json.
    """
    requested, old = values_of(_settings(_flattened(config))), values_of(stored)
    successors = {name: {value} for name, value in old.items()}  # what later defaults may have made of each value
    for version in sorted(CHANGES):
        if stored.settings_version < version <= requested["settings_version"]:
            for change in [change for change in CHANGES[version] if change.old in successors[change.name]]:
                successors[change.name].add(change.new)
    kept = {name: old[name] for name, value in requested.items() if value in successors[name] - {old[name]}}
    if kept:
        listed = ", ".join(f"{name}={value!r}" for name, value in kept.items())
        say(f"The run keeps {listed}, although this release's defaults and presets differ.")
    return _checked(requested | kept | {"settings_version": stored.settings_version})


def values_of(settings: Settings) -> dict[str, Any]:
    return {name: value_of(settings, name) for name in FIELDS}


def value_of(settings: Settings, name: str) -> Any:
    return operator.attrgetter(name)(settings)


def unknown_setting(name: str) -> InputError:
    close = difflib.get_close_matches(name, FIELDS, 1) or [other for other in FIELDS if other.endswith(f".{name}")]
    return InputError(f"there is no setting {name!r}" + (f"; did you mean {' or '.join(close)}?" if close else ""))


def check_limits(name: str, field: Field[Any], value: Any) -> None:
    for limit, (holds, phrase) in _LIMITS.items():
        if limit in field.metadata and not holds(value, bound := field.metadata[limit]):
            shown = ", ".join(map(str, bound)) if limit == "choices" else bound
            raise InputError(f"{name} must be {phrase} {shown}, not {value!r}")


def _flattened(config: Config, prefix: str = "") -> dict[str, Any]:
    """Returns a nested config's values by dotted name, each converted to its setting's type."""
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"{prefix.rstrip('.') or 'a config'} must be a ConfigDict or a dict, not {config!r}")
    values: dict[str, Any] = {}
    for key, value in config.items():
        if "." in (name := prefix + key).removeprefix(prefix):  # a config is nested, so no key is a dotted name
            raise unknown_setting(name)
        values |= _flattened(value, f"{name}.") if name in _SECTIONS else {name: _typed(name, value)}
    return values


def _typed(name: str, value: Any) -> Any:
    if name not in FIELDS:
        raise unknown_setting(name)
    if FIELDS[name].type == tuple[str, ...]:
        if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
            raise InputError(f"{name} must be a list of texts, not {value!r}")
        return tuple(value)
    kind: type = type(FIELDS[name].default)
    accepted, phrase = _TYPES[kind]
    wrong = not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool)
    if wrong or (kind is float and not math.isfinite(value)):
        raise InputError(f"{name} must be {phrase}, not {value!r}")
    return kind(value)


def _settings(values: Mapping[str, Any]) -> Settings:
    """Returns the default settings, overridden by `values`. Does not check their limits."""
    by_section: dict[str, dict[str, Any]] = {section: {} for section in ("", *_SECTIONS)}
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        by_section[section][field] = value
    sections = {name: replace(getattr(Settings, name), **by_section[name]) for name in _SECTIONS}
    return Settings(**by_section[""], **sections)


def _with_needed_models(settings: Settings) -> Settings:
    """Brings back the guard model and the critics' adapters that a preset lacks, if another setting needs them.

    The first release's presets all had them, and its commands must keep working.
    """
    guard, critic = settings.guard, settings.critic
    if guard.model == RULE and (guard.describes_model or settings.guard_fit.labelled):
        settings = replace(settings, guard=replace(guard, model=GuardSettings.model))
    needs_adapters = critic.turn_adapter or critic.token_adapter or not settings.writer.reads_goal
    if critic.kind == "head" and needs_adapters and CUSTOM in settings.games:
        settings = replace(settings, critic=replace(critic, kind="adapter"))
    return settings


def _checked(values: Mapping[str, Any]) -> Settings:
    settings = _with_needed_models(_settings(values))
    for name, field in FIELDS.items():
        check_limits(name, field, value_of(settings, name))
    check_conflicts(settings)
    return settings
