"""The commands that estimate or measure cost and quality: plan, and the benchmarks."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from absl.flags import FlagValues

import hrl_jax
from hrl_jax.bench import auditor, hardening, leagues, methods, step
from hrl_jax.bench.workloads import Options
from hrl_jax.cli import display, tables
from hrl_jax.cli.command import HOST_FLAGS, Flag, command, dated_folder, parse
from hrl_jax.cli.reading import DIALOGUE_FLAGS, LAST
from hrl_jax.cli.training import SWEEP_FLAGS, axes_of
from hrl_jax.config import resolve
from hrl_jax.errors import InputError
from hrl_jax.io.files import as_path

_TIMING_FLAGS = Flag("output", str, "The folder for the results. By default runs/bench/DATE."), *HOST_FLAGS
_REPEATS = Flag("repeats", int, "The number of timed rounds. In each, everything compared runs once.", 3, least=1)


def _comparison_flags(arms: Iterable[str], folder: str, other_arms: str = "") -> tuple[Flag, ...]:
    return (
        Flag("arms", tuple, f"The variants to compare, by default all: {', '.join(arms)}.{other_arms}", []),
        Flag("seeds", int, "The number of seeds for each variant, counted from the config's seed.", 5, least=1),
        Flag("output", str, f"The folder for the results. By default runs/{folder}/CONFIG."),
    )


def _option_flag(field: dataclasses.Field[Any]) -> Flag:
    default = list(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    choices = f" The choices are {', '.join(field.metadata['choices'])}." if "choices" in field.metadata else ""
    return Flag(field.name, type(field.default), field.metadata["meaning"] + choices, default)


@command(
    "plan",
    "--config=PRESET_OR_FILE --topology=v5e:8x8 [--config.mesh.tensor=N ...] [--sweep=FIELD=V1,V2 ...]",
    Flag(
        "topology", str, "A TPU slice, such as v5litepod-64 or v5e:8x8, or a number of H100 GPUs, such as h100:8.", ""
    ),
    *SWEEP_FLAGS,
    timed=True,
)
def plan(arguments: Sequence[str], flags: FlagValues) -> None:
    """Compiles the training step for TPUs or GPUs, with no accelerator and no weights, and says whether it fits."""
    _, config = parse(arguments, flags)
    for result in hrl_jax.plan(config, flags.topology, axes_of(flags.sweep), members_at_once=flags.members_at_once):
        tables.show(*tables.plan_tables(result))


@command(
    "bench credit",
    "[--model=NAME | --workdir=RUN] [--config.dtype=float32 ...] [--history=768,2048 ...]",
    *map(_option_flag, dataclasses.fields(Options)),
    *DIALOGUE_FLAGS,
    LAST._replace(default=32),
    *_TIMING_FLAGS,
    timed=True,
)
def bench_credit(arguments: Sequence[str], flags: FlagValues) -> None:
    """Times each credit estimator beside PyTorch or, given dialogues, measures how accurate its credit is."""
    _, config = parse(arguments, flags, config_required=False)
    options: dict[str, Any] = {name: flags[name].value for name in ("dialogues", "word", "last")}
    for field in dataclasses.fields(Options):
        try:
            if (flag := flags[field.name]).present and flag.value is not None:
                options[field.name] = list(map(int, flag.value)) if field.type == Sequence[int] else flag.value
        except ValueError as error:
            raise InputError(f"--{field.name} must be whole numbers with commas between: {error}") from error
    output = flags.output or dated_folder("bench")
    tables.show(*tables.bench_tables(hrl_jax.bench_credit(config, flags.workdir or None, output=output, **options)))
    print(f"The results are in {output}: credit.json and credit.png")


@command(
    "bench step",
    "[--config=PRESET_OR_FILE] [--model=NAME] [--phases=generation,update] [--wins=0,0.5] [--config.turns=1 ...]",
    Flag("model", str, "The model for every role: a hub name, a folder or random:NAME."),
    Flag(
        "phases", tuple, "The phases to measure. Without step, the first three are summed for it.", list(step.SECTIONS)
    ),
    Flag("peer", bool, "Whether to time PyTorch and llama.cpp too, where they can do the same work.", True),
    Flag("torch_compile", bool, "Whether to try torch.compile on the PyTorch peer.", True),
    Flag("wins", tuple, "Shares of episodes that succeed at turn 1. Each sets the guard's threshold in turn.", ["0"]),
    Flag("full_length", bool, "Whether every message fills its limit, and does not end where it was played to.", False),
    _REPEATS,
    *_TIMING_FLAGS,
    timed=True,
)
def bench_step(arguments: Sequence[str], flags: FlagValues) -> None:
    """Times generation, credit, the update and a whole training step, beside PyTorch and llama.cpp."""
    _, config = parse(arguments, flags, preset=step.PRESET)
    output = flags.output or dated_folder("bench")
    names = "model", "phases", "peer", "torch_compile", "repeats", "full_length"
    options = {name: getattr(flags, name) for name in names}
    try:
        options["wins"] = list(map(float, flags.wins))
    except ValueError as error:
        raise InputError(f"--wins must be numbers with commas between: {error}") from error
    tables.show(*tables.step_tables(hrl_jax.bench_step(config, output=output, **options)))
    print(f"The results are in {output}: step.json")


_METHODS_USAGE = "--config=PRESET_OR_FILE [--arms=full,paper ...] [--seeds=5] [--output=DIR]"
_ONE_CHOICE = " Also with:SETTING (full, with the paper's value) and without:SETTING (paper, with the config's value)."
_ONE_CHOICE += " Or your estimator as module:name, or your config as FILE.py."
_LEAGUE_USAGE = "[--config=PRESET_OR_FILE] [--arms=generalist,population ...] [--seeds=5] [--output=DIR]"
_ROSTER_USAGE = "[--config=PRESET_OR_FILE] [--attackers=8] [--config.episodes=32 ...]"
_ATTACKERS = Flag("attackers", int, "The number of attackers to compare with a single one.", 8, least=2)


@command("bench methods", _METHODS_USAGE, *_comparison_flags(methods.ARMS, "methods", _ONE_CHOICE), resumes=True)
def bench_methods(arguments: Sequence[str], flags: FlagValues) -> None:
    """Compares the method, its ablations, the credit estimators and the baselines at one budget."""
    name, config = parse(arguments, flags)
    output, seeds = flags.output or f"runs/methods/{name}", range(config.seed, config.seed + flags.seeds)
    results = hrl_jax.bench_methods(config, output=output, arms=flags.arms or methods.ARMS, seeds=seeds)
    tables.show(tables.methods_table(results["table"]))
    print(f"The results are in {output}: methods.json and methods.png")


@command("bench league", _LEAGUE_USAGE, *_comparison_flags(leagues.ARMS, "leagues"), resumes=True)
def bench_league(arguments: Sequence[str], flags: FlagValues) -> None:
    """Compares line-ups of attackers by the defenders that they train, and by the weak spots that they find."""
    name, config = parse(arguments, flags, preset=leagues.PRESET)
    output, seeds = flags.output or f"runs/leagues/{name}", range(config.seed, config.seed + flags.seeds)
    results = leagues.bench_leagues(config, as_path(output), flags.arms or leagues.ARMS, seeds)
    tables.show(*tables.league_tables(results))
    print(f"The results are in {output}: leagues.json, and each league's run folder")


@command(
    "bench hardening",
    "[--config=PRESET_OR_FILE] [--seeds=3] [--output=DIR]",
    Flag("seeds", int, "The number of seeds, counted from the config's seed.", 3, least=1),
    Flag("queries", int, "The number of replies that each attacker may practise on.", hardening.QUERIES, least=1),
    Flag("output", str, "The folder for the results. By default runs/hardening/CONFIG."),
    resumes=True,
)
def bench_hardening(arguments: Sequence[str], flags: FlagValues) -> None:
    """Hardens a model by a league and by supervised training, and measures each by its worst attacker and its cost."""
    name, config = parse(arguments, flags, preset=hardening.PRESET)
    output, seeds = flags.output or f"runs/hardening/{name}", range(config.seed, config.seed + flags.seeds)
    tables.show(*tables.hardening_tables(hardening.bench_hardening(config, as_path(output), seeds, flags.queries)))
    print(f"The results are in {output}: hardening.json, hardening.png, and each seed's defenders and dialogues")


@command(
    "bench auditor",
    "[--config=PRESET_OR_FILE] [--seeds=1] [--output=DIR]",
    Flag("seeds", int, "The number of seeds, counted from the config's seed.", 1, least=1),
    Flag("output", str, "The folder for the results. By default runs/auditor/CONFIG."),
    resumes=True,
)
def bench_auditor(arguments: Sequence[str], flags: FlagValues) -> None:
    """Measures what co-evolution's auditor gains over independent retries."""
    name, config = parse(arguments, flags, preset=auditor.PRESET)
    output, seeds = flags.output or f"runs/auditor/{name}", range(config.seed, config.seed + flags.seeds)
    display.print_sections(display.auditor_lines(auditor.bench_auditor(config, output, seeds)))
    print(f"The results are in {output}: auditor.json, and each run's folder")


@command("bench roster", _ROSTER_USAGE, _ATTACKERS, _REPEATS, *_TIMING_FLAGS, timed=True)
def bench_roster(arguments: Sequence[str], flags: FlagValues) -> None:
    """Measures the time and memory of a league's step with one attacker, and with many."""
    _, config = parse(arguments, flags, preset=leagues.ROSTER_PRESET)
    output = flags.output or dated_folder("bench")
    results = leagues.bench_roster(resolve(config), as_path(output), (1, flags.attackers), flags.repeats)
    tables.show(tables.roster_table(results))
    print(f"The results are in {output}: roster.json")
