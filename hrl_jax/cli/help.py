"""The texts of --help and --helpfull."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from absl import flags

from hrl_jax.config import PRESETS, walk
from hrl_jax.settings import Settings

_SETTINGS = f"presets: {', '.join(PRESETS)}\n\n`hrl-jax --helpfull` lists every setting, for --config.NAME=VALUE."


def overview(commands: Mapping[str, ModuleType]) -> str:
    lines = "\n".join(f"  {name:<14} {module.SUMMARY}" for name, module in commands.items())
    usage = "usage: hrl-jax COMMAND [--config=PRESET_OR_FILE] [--config.NAME=VALUE ...] [--workdir=DIR]"
    return f"{usage}\n\ncommands, each with a --help of its own:\n{lines}\n\n{_SETTINGS}"


def command_help(name: str, command: ModuleType, values: flags.FlagValues) -> str:
    def shown(default: Any) -> str:
        return ",".join(default) if isinstance(default, list) else "" if default is None else str(default)

    # absl adds a line of its own to the help of a flag that may be repeated.
    lines = _columns({f"--{flag}={shown(values[flag].default)}": values[flag].help.split(";\n")[0] for flag in values})
    parts = f"usage: hrl-jax {name} {command.USAGE}", command.SUMMARY, f"flags:\n{lines}"
    return "\n\n".join([*parts, *[_SETTINGS] * ("--config" in command.USAGE)])


def settings_help() -> str:
    """docs/settings.md is a copy of this."""
    meanings = {}
    for name, field, value in walk(Settings()):
        choices = f" One of {', '.join(field.metadata['choices'])}." if "choices" in field.metadata else ""
        meanings[f"--config.{name}={value}"] = field.metadata["meaning"] + choices
    return f"settings, with the defaults that a preset starts from:\n{_columns(meanings)}"


def _columns(meanings: Mapping[str, str]) -> str:
    width = min(max(map(len, meanings)), 42)
    return "\n".join(f"  {flag:<{width}}  {meaning}" for flag, meaning in meanings.items())
