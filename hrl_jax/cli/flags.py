"""The flags that commands share."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from hrl_jax.config import PRESETS, load_config, unknown_setting, walk
from hrl_jax.errors import InputError
from hrl_jax.settings import Settings


def parse(arguments: Sequence[str], values: flags.FlagValues) -> tuple[str, ConfigDict]:
    """The name of `--config`, and the config with its overrides. It also parses the command's own `values`."""
    try:
        arguments = values.read_flags_from_files(list(arguments))
        # --config is read first, wherever it stands, because the overrides are flags that it defines.
        base = flags.FlagValues()
        name = flags.DEFINE_string("config", None, "A preset or a file.", flag_values=base)
        overrides = base(["hrl-jax", *arguments], known_only=True)
        if name.value is None:
            raise InputError(f"--config is required: a file, or a preset ({', '.join(PRESETS)})")
        _refuse_unknown_settings(overrides)
        config = config_flags.DEFINE_config_dict(
            "config", load_config(name.value), flag_values=values, sys_argv=overrides
        )
        stray = values(overrides)[1:]
    except flags.Error as error:
        raise InputError(str(error)) from error
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}; flags are written --name=value")
    return Path(name.value).stem, config.value


def _refuse_unknown_settings(arguments: Sequence[str]) -> None:
    known = {name for name, _, _ in walk(Settings())}
    for argument in arguments:
        flag, _, name = argument.partition("=")[0].lstrip("-").partition(".")
        if argument.startswith("-") and flag in ("config", "noconfig") and name not in known:
            raise unknown_setting(name)


def settings_help() -> str:
    lines = (
        f"  {f'--config.{name}={value}':<44}  {field.metadata['meaning']}" for name, field, value in walk(Settings())
    )
    return f"presets: {', '.join(PRESETS)}\n\nsettings, with the defaults that a preset starts from:\n" + "\n".join(
        lines
    )
