"""Picks the command, prints help, and turns bad input into a message."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jax
from absl import flags
from safetensors import SafetensorError

from hrl_jax.cli import benchmarks, findings, launching, reading, training
from hrl_jax.cli.command import Command, commands_in
from hrl_jax.config import FIELDS, PRESETS
from hrl_jax.errors import InputError
from hrl_jax.hosts import is_multihost
from hrl_jax.io.files import cache_root

COMMANDS = commands_in(training, reading, findings, launching, benchmarks)

_TWO_WORDS = {"bench": "benchmark", "launch": "launcher"}  # the first words of commands, and what the second names
_HELP = {"-h", "--help"}
_SETTINGS = f"presets: {', '.join(PRESETS)}\n\n`hrl-jax --helpfull` lists every setting, for --config.NAME=VALUE."
_LESS_MEMORY = (
    "Lower memory.rollout, memory.episodes, memory.masks, memory.eval_episodes or a sweep's --members_at_once.\n"
    "Or set memory.remat=True, or split the weights with mesh.tensor or mesh.fsdp. A run resumes with these changed."
)


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    full_help = "--helpfull" in (name, *arguments)
    if (first := name) in _TWO_WORDS and not full_help:
        second, *arguments = arguments or [""]
        name = second if second in _HELP else f"{first} {second}"
        if name not in (*COMMANDS, *_HELP):
            choices = ", ".join(name for name in COMMANDS if name.startswith(first))
            sys.exit(f"hrl-jax: name the {_TWO_WORDS[first]} first: {choices}")
    if full_help or name in _HELP:
        print(_settings_help() if full_help else _overview())
    elif name not in COMMANDS:
        sys.exit(f"hrl-jax: there is no command {name!r}\n\n{_overview()}" if name else _overview())
    elif _HELP.intersection(arguments):
        print(_command_help(COMMANDS[name]))
    else:
        _run(COMMANDS[name], arguments)


def _run(command: Command, arguments: Sequence[str]) -> None:
    # Cache compiled programs on disk. Seeds and learning rates are inputs of a program, not constants in it, so runs
    # that differ only in those, like a resumed run or most members of a sweep, can reuse one program.
    if not jax.config.values["jax_compilation_cache_dir"] and not command.timed:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # transformers would advise installing PyTorch
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for a terminal that is not UTF-8
    sys.path.append("")  # module:name finds a file in this folder, as it does under `python -m`
    advice = " Repeat the command to go on." if command.resumes else ""
    try:
        command.run(arguments, command.flag_values())
    except (InputError, FloatingPointError, flags.Error) as error:
        _fail(str(error))
    except (OSError, SafetensorError) as error:  # safetensors reports a full disk with its own error
        _fail(f"{error}.{advice}")
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:  # JAX's allocators raise all three
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        _fail(f"the command ran out of memory ({str(error).partition(os.linesep)[0][:200]})\n{_LESS_MEMORY}")
    except KeyboardInterrupt:
        print(f"\nhrl-jax: the command was interrupted.{advice}", file=sys.stderr)
        sys.exit(130)


def _fail(message: str) -> NoReturn:
    if not is_multihost():
        sys.exit(f"hrl-jax: {message}")
    print(f"hrl-jax: {message}", file=sys.stderr, flush=True)
    os._exit(1)  # an ordinary exit would wait for the other hosts, which may be waiting for this one


def _overview() -> str:
    usage = "usage: hrl-jax COMMAND [--config=PRESET_OR_FILE] [--config.NAME=VALUE ...] [--workdir=DIR]"
    summaries = _columns({name: command.run.__doc__ for name, command in COMMANDS.items()})
    return f"{usage}\n\ncommands, each with a --help of its own:\n{summaries}\n\n{_SETTINGS}"


def _command_help(command: Command) -> str:
    meanings = {}
    for flag in command.flags:
        default = ",".join(flag.default) if isinstance(flag.default, list) else flag.default
        meanings[f"--{flag.name}={'' if default is None else default}"] = flag.meaning
    text = f"usage: hrl-jax {command.name} {command.usage}\n\n{command.run.__doc__}\n\nflags:\n{_columns(meanings)}"
    return f"{text}\n\n{_SETTINGS}" if "--config" in command.usage else text


def _settings_help() -> str:
    """Returns the list of settings, which `make settings` copies into docs/settings.md."""
    meanings = {}
    for name, field in FIELDS.items():
        choices = f" One of {', '.join(map(str, field.metadata['choices']))}." if "choices" in field.metadata else ""
        meanings[f"--config.{name}={field.default}"] = field.metadata["meaning"] + choices
    return f"settings, with the defaults that a preset starts from:\n{_columns(meanings)}"


def _columns(meanings: Mapping[str, str | None]) -> str:
    width = min(max(map(len, meanings), default=0), 42)
    return "\n".join(f"  {name:<{width}}  {meaning}" for name, meaning in meanings.items())
