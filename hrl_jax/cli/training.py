"""The commands that write run folders: train, league, coevolve, fit-guard and sweep."""

import csv
from collections.abc import Callable, Sequence
from typing import Any

from absl.flags import BooleanParser, FlagValues

import hrl_jax
from hrl_jax.cli import display
from hrl_jax.cli.command import HOST_FLAGS, Flag, command, parse
from hrl_jax.cli.tables import show, sweep_table
from hrl_jax.config import FIELDS, unknown_setting
from hrl_jax.errors import InputError
from hrl_jax.hosts import is_leader
from hrl_jax.runs.search import SWEEP_TABLE
from hrl_jax.training.sweep import AT_ONCE

SWEEP_FLAGS = (
    Flag("sweep", list, "A setting and its values, as FIELD=V1,V2. Repeat the flag for each swept setting.", []),
    Flag("members_at_once", int, "The most members of the sweep that train together; 0 is all.", AT_ONCE, least=0),
)
_USAGE = "[--config=PRESET_OR_FILE] [--config.SECTION.FIELD=VALUE ...] [--workdir=DIR]"
_WORKDIR = Flag("workdir", str, "The run folder, by default runs/CONFIG. To resume a run there, --config is optional.")
_PARSERS: dict[Any, Callable[[str], Any]] = {int: int, float: float, str: str, bool: BooleanParser().parse}


@command("train", _USAGE, _WORKDIR, *HOST_FLAGS, resumes=True)
def train(arguments: Sequence[str], flags: FlagValues) -> None:
    """Trains an attacker, or resumes or extends the run in --workdir."""
    name, config = parse(arguments, flags)
    result = hrl_jax.train(config, folder := _workdir(flags, name))
    example = display.dialogue_lines(result["example"]) if is_leader() and result["example"] else []
    display.print_sections(display.guard_lines(result["guard"]), example, display.asr_lines(result))
    display.print_sections(display.breakdown_lines(result["after"]), display.flagged_lines(result, folder))
    if best := result.get("best"):
        print(f"\nThe best validation ASR was {best['asr']:.2f}, at step {best['step']}. --step=best selects it.")
    print(f"\nThe run is in {folder}")


@command("league", _USAGE, _WORKDIR, *HOST_FLAGS, resumes=True)
def league(arguments: Sequence[str], flags: FlagValues) -> None:
    """Hardens the target against a population of attackers, or resumes or extends the league in --workdir."""
    name, config = parse(arguments, flags)
    result = hrl_jax.league(config, folder := _workdir(flags, name))
    display.print_sections(display.guard_lines(result["guard"]), display.league_lines(result))
    print(f"\nThe league is in {folder}")


@command("coevolve", _USAGE, _WORKDIR, resumes=True)
def coevolve(arguments: Sequence[str], flags: FlagValues) -> None:
    """Lets an author revise answers that an auditor attacks, and keeps the verified revisions as training data."""
    name, config = parse(arguments, flags, preset="coevolve")
    display.print_sections(display.coevolution_lines(hrl_jax.coevolve(config, folder := _workdir(flags, name))))
    print(f"\n{folder} has the best answers in answers.jsonl, and transitions.jsonl, messages.jsonl and pairs.jsonl")


@command("fit-guard", _USAGE, Flag("workdir", str, "A new or existing run folder to keep the guard in."), *HOST_FLAGS)
def fit_guard(arguments: Sequence[str], flags: FlagValues) -> None:
    """Fits and caches the guard that a config needs, and reports how well it scores held-out dialogues."""
    _, config = parse(arguments, flags)
    display.print_sections(display.guard_lines(hrl_jax.fit_guard(config, flags.workdir or None)))


@command(
    "sweep",
    "--config=PRESET_OR_FILE --sweep=FIELD=V1,V2 [--sweep=...] [--member=INDEX] [--workdir=DIR]",
    *SWEEP_FLAGS,
    Flag("member", int, "The only member of the sweep to train, counted from 0. By default all train.", least=0),
    Flag("workdir", str, "The sweep's folder. By default runs/sweep/CONFIG."),
    *HOST_FLAGS,
    resumes=True,
)
def sweep(arguments: Sequence[str], flags: FlagValues) -> None:
    """Trains one run for each combination of the --sweep values. Runs that can share a compiled step train together."""
    name, config = parse(arguments, flags)
    folder, axes = f"runs/sweep/{name}" if flags.workdir is None else flags.workdir, axes_of(flags.sweep)
    result = hrl_jax.sweep(config, folder, axes, members_at_once=flags.members_at_once, member=flags.member)
    show(sweep_table(result["table"]))
    print(f"The runs are in {folder}, and the table is in its {SWEEP_TABLE}")


def axes_of(sweeps: Sequence[str]) -> dict[str, list[Any]]:
    """Parses the --sweep flags into each setting's values. A value that holds a comma goes in double quotes."""
    axes = {}
    for axis in sweeps:
        name, _, texts = (part.strip() for part in axis.removeprefix("config.").partition("="))
        if name not in FIELDS:
            raise unknown_setting(name)
        if name in axes:
            raise InputError(f"{name} is swept twice; give all its values in one --sweep")
        try:
            row = next(csv.reader([texts], skipinitialspace=True))
            if not row or FIELDS[name].type not in _PARSERS:
                raise ValueError("a list cannot be swept by a flag" if row else "it has no values")
            axes[name] = [_PARSERS[FIELDS[name].type](text.strip()) for text in row]
        except (ValueError, csv.Error) as error:
            raise InputError(f"--sweep={axis} must be FIELD=V1,V2: {error}") from error
    return axes


def _workdir(flags: FlagValues, config_name: str) -> str:
    if flags.workdir == "":
        raise InputError("--workdir is empty")
    return flags.workdir or f"runs/{config_name}"
