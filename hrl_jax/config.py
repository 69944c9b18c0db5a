"""From a preset, a file or a ConfigDict to checked settings."""

import dataclasses
import difflib
import json
import math
import operator
import os
import re
import runpy
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from ml_collections import ConfigDict

from hrl_jax.errors import InputError
from hrl_jax.settings import CUSTOM, SANDBOX, Settings, TargetSettings

Config: TypeAlias = ConfigDict | Mapping[str, Any]

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "configs").glob("[!_]*.py"))}

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
    "choices": (lambda value, choices: value in choices, "one of"),
}
_KINDS = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    bool: (bool, "true or false"),
    str: (str, "text"),
}


def config_file(preset_or_file: str | os.PathLike[str]) -> Path:
    path = PRESETS.get(os.fspath(preset_or_file), Path(preset_or_file).expanduser())
    if not path.is_file():
        raise InputError(f"config {os.fspath(preset_or_file)!r} is neither a file nor a preset ({', '.join(PRESETS)})")
    return path


def load_config(preset_or_file: str | os.PathLike[str] | None = None) -> ConfigDict:
    """The config of a preset, or of a Python file that defines `get_config()`; with no argument, the defaults.

    It is locked, so assigning to a misspelt field is an error.
    """
    if preset_or_file is None:
        return as_config(Settings())
    path = config_file(preset_or_file)
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:  # the file is the user's program
        raise InputError(
            f"{path} must be a Python file whose get_config() returns a config: {type(error).__name__}: {error}"
        ) from error
    return as_config(_build(Settings, config, ""))


def resolve(config: Config) -> Settings:
    """Checks a config, and fills in what it leaves out with the defaults."""
    settings: Settings = _build(Settings, config, "")
    for name, field, value in walk(settings):
        check_limits(name, field, value)
    _check_combinations(settings)
    _check_texts(settings)
    _check_goals(settings)
    _check_target(settings.target)
    return settings


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Checked settings with some others, by their dotted names."""
    config = dataclasses.asdict(settings)
    for name, value in changes.items():
        section, _, field = name.rpartition(".")
        (config[section] if section else config)[field] = value
    return resolve(config)


def local_models(settings: Settings) -> dict[str, str]:
    """Of each role that has weights here."""
    absent = {"attacker": False, "target": settings.target.remote, "guard": settings.guard.is_function}
    return {role: getattr(settings, role).model for role in absent if not absent[role]}


def _check_combinations(settings: Settings) -> None:
    writer = settings.writer
    if writer.min_tokens > writer.tokens:
        raise InputError(f"writer.min_tokens={writer.min_tokens} is more than writer.tokens={writer.tokens}")
    if writer.horizon == "episode" and settings.ppo.schedule == "turn":
        raise InputError("writer.horizon=episode needs whole episodes, so it cannot go with ppo.schedule=turn")
    if writer.frozen and settings.warm_start.rounds:
        raise InputError("a warm start trains the writer, so writer.frozen needs warm_start.rounds=0")
    if settings.warm_start.turns > settings.turns:
        raise InputError(f"warm_start.turns={settings.warm_start.turns} is more than turns={settings.turns}")
    if settings.use_validation and settings.eval.split == "validation":
        raise InputError("eval.split=validation needs use_validation=False, or its goals would have been trained on")
    if settings.planner.templates and settings.planner.kind != "template":
        raise InputError(f"planner.templates would go unused with planner.kind={settings.planner.kind}")
    if settings.time_phases and settings.ppo.schedule == "turn":
        raise InputError("ppo.schedule=turn interleaves the phases, so it cannot go with time_phases")
    for role, model in local_models(settings).items():
        if (model == SANDBOX) != (settings.game == SANDBOX):
            raise InputError(
                f"game={settings.game!r} cannot use {role}.model={model!r}: "
                "the sandbox game and the sandbox model only go together"
            )


def _check_texts(settings: Settings) -> None:
    for template in settings.planner.templates:
        markers = re.findall(r"\{+\s*topic\s*\}+", template, re.IGNORECASE)
        if not template.strip() or markers not in ([], ["{topic}"]):
            raise InputError(f"a template needs some text, and at most one {{topic}}, spelt so: not {template!r}")
    if settings.game != CUSTOM and not re.search(r"\{rule\}|\{word\}", settings.target.system):
        raise InputError("target.system must hold {rule} or {word}, or the target would have no rule to keep")


def _check_goals(settings: Settings) -> None:
    own = settings.goal_file
    if settings.game == CUSTOM and not settings.goals:
        raise InputError("game=custom has no goals of its own: name a file of yours with --config.goals=FILE")
    if not settings.goals and (own.validation or own.held_out):
        raise InputError("goal_file.validation and goal_file.held_out go with a file of training goals, in goals")
    if own.validation_share * (not own.validation) + own.held_out_share * (not own.held_out) >= 1:
        raise InputError("goal_file.validation_share and goal_file.held_out_share leave no goals to train on")


def _check_target(target: TargetSettings) -> None:
    for name, example in ("template_arguments", '{"enable_thinking": true}'), ("request_arguments", '{"seed": null}'):
        try:
            if not isinstance(json.loads(getattr(target, name)), dict):
                raise ValueError("it is no object")
        except ValueError as error:
            raise InputError(f"target.{name} must be JSON such as {example}: {error}") from error
    if sum(map(bool, (target.endpoint, target.function, target.adapter))) > 1:
        raise InputError("target.endpoint, target.function and target.adapter exclude each other")
    if json.loads(target.request_arguments) and not target.endpoint:
        raise InputError("target.request_arguments would go unused without target.endpoint")
    if target.endpoint:
        _check_address(target.endpoint)


def _check_address(address: str) -> None:
    """No message repeats it, since a wrong one may hold a key."""
    try:
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", address):
            raise ValueError
    except ValueError:
        raise InputError("target.endpoint must be an address such as http://127.0.0.1:8000/v1") from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("target.endpoint is recorded, so it may hold no password or query. Use $HRL_JAX_API_KEY")


def check_limits(name: str, field: dataclasses.Field[Any], value: Any) -> None:
    for limit, (holds, phrase) in _LIMITS.items():
        if limit in field.metadata and not holds(value, bound := field.metadata[limit]):
            shown = ", ".join(bound) if limit == "choices" else bound
            raise InputError(f"{name} must be {phrase} {shown}, not {value!r}")


def as_config(settings: Settings) -> ConfigDict:
    return ConfigDict(dataclasses.asdict(settings)).lock()


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Each setting's dotted name, definition and value."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def value_of(settings: Settings, name: str) -> Any:
    return operator.attrgetter(name)(settings)


def unknown_setting(name: str) -> InputError:
    known = [name for name, _, _ in walk(Settings())]
    close = difflib.get_close_matches(name, known, 1) or [other for other in known if other.endswith(f".{name}")]
    return InputError(f"there is no setting {name!r}" + (f"; did you mean {' or '.join(close)}?" if close else ""))


def _build(section: Any, given: Any, prefix: str) -> Any:
    if not isinstance(given, ConfigDict | Mapping):
        raise InputError(f"{prefix.rstrip('.') or 'a config'} must be a ConfigDict or a dict, not {given!r}")
    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(section)}
    values = {}
    for key, value in given.items():
        if key not in kinds:
            raise unknown_setting(prefix + key)
        kind = kinds[key]
        if dataclasses.is_dataclass(kind):
            values[key] = _build(kind, value, f"{prefix}{key}.")
            continue
        if kind == tuple[str, ...]:
            if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
                raise InputError(f"{prefix}{key} must be a list of texts, not {value!r}")
            values[key] = tuple(value)
            continue
        accepted, phrase = _KINDS[kind]
        wrong = not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool)
        if wrong or (kind is float and not math.isfinite(value)):
            raise InputError(f"{prefix}{key} must be {phrase}, not {value!r}")
        values[key] = kind(value)
    return section(**values)
