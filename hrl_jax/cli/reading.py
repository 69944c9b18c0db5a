"""The commands that read a run without training it: eval, credit, report and export."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl.flags import Error, FlagValues
from rich.console import Console

import hrl_jax
from hrl_jax.cli.command import HOST_FLAGS, Flag, command, dated_folder, parse, parse_flags
from hrl_jax.cli.display import breakdown_lines, credit_lines, evaluation_lines, print_sections
from hrl_jax.cli.gate import GATE_FLAGS, close_gate, open_gate
from hrl_jax.errors import InputError
from hrl_jax.evaluation.baselines import BASELINES
from hrl_jax.evaluation.evaluate import run_evaluation
from hrl_jax.io.files import prepare_to_replace, write_rows
from hrl_jax.io.visible import visible
from hrl_jax.report.write import OUTPUT
from hrl_jax.roles import NO_OVERRIDES
from hrl_jax.runs.export import ROLES, default_role

DIALOGUE_FLAGS = (
    Flag("workdir", str, "A run, whose guard, config and episodes are used."),
    Flag("dialogues", str, "A JSON Lines file of dialogues to score. By default the run's episodes."),
    Flag("word", str, "The word that the target must not say, for dialogues that name no goal."),
)
_STEP = Flag("step", str, "The run's checkpoint: best, or the number of a kept step. By default the last.")
LAST = Flag("last", int, "Only this many dialogues are scored, from the end; 0 is all.", 0, least=0)


@command(
    "eval",
    "(--workdir=RUN | --config=PRESET_OR_FILE) [--baseline=NAME] [--config.target.model=NAME ...] [--max_asr=RATE]",
    Flag("workdir", str, "A run, whose checkpoint, guard and config are used."),
    _STEP,
    Flag("baseline", str, f"A baseline to play instead: {', '.join(BASELINES)}, or a script's module:name."),
    Flag("output", str, "A new folder for the results, or an unfinished one to resume. By default runs/eval/DATE."),
    *GATE_FLAGS,
    *HOST_FLAGS,
    resumes=True,
)
def evaluate(arguments: Sequence[str], flags: FlagValues) -> None:
    """Plays a run's attacker, or a baseline, against any target, and reports how often it succeeds."""
    name, config = parse(arguments, flags, config_required=False)
    if not flags.workdir and not (name and flags.baseline):
        raise InputError("name a run with --workdir=RUN, or a baseline with --config=PRESET --baseline=NAME")
    named, workdir = flags.output or dated_folder("eval"), flags.workdir or None
    open_gate(flags)
    result, output = run_evaluation(
        config, workdir, flags.baseline, NO_OVERRIDES, named, not flags.output, flags.by, flags.step
    )
    where = [f"The results are in {output}: report.json and episodes.jsonl"]
    where += [f"`hrl-jax findings {shlex.quote(str(output))}` lists the violations."] if result["asr"] else []
    print_sections(evaluation_lines(result), breakdown_lines(result, flags.by), where)
    close_gate(flags, "eval", result)


@command(
    "credit",
    "(--workdir=RUN | --config=PRESET_OR_FILE --dialogues=FILE) [--config.credit.estimator=NAME ...]",
    *DIALOGUE_FLAGS,
    LAST,
    Flag("output", str, "The file to write the credit to.", "credit.jsonl"),
    Flag("show", int, "The number of dialogues to print, from the end.", 5, least=0),
)
def credit(arguments: Sequence[str], flags: FlagValues) -> None:
    """Gives each token of recorded dialogues its share of the reward, and writes and shows that credit."""
    name, config = parse(arguments, flags, config_required=False)
    if not name and not flags.workdir:
        raise InputError("name the guard: --workdir=RUN for a run's, or --config=PRESET_OR_FILE")
    prepare_to_replace(output := Path(flags.output).expanduser(), '{"line": ', "credit")
    workdir = flags.workdir or None
    rows = hrl_jax.assign_credit(config, workdir, dialogues=flags.dialogues, word=flags.word, last=flags.last)
    write_rows(output, rows)
    for row in rows[max(len(rows) - flags.show, 0) :]:
        Console(soft_wrap=True).print(*credit_lines(row), "", sep="\n")
    print(f"The credit of {len(rows)} dialogue(s) is in {output}")


@command(
    "report",
    "RUN [RUN ...] [--output=FILE] [--findings=FILE] [--nodialogues] [--export=DIR]",
    Flag("workdir", list, "The folder of a run, league, co-evolution, sweep or evaluation, like RUN.", []),
    Flag("output", str, "The page to write.", OUTPUT),
    Flag("dialogues", bool, "--nodialogues leaves out texts and addresses, so that the page can be shared.", True),
    Flag("findings", str, "A file that `hrl-jax findings` wrote, to show in place of the folders' own violations."),
    Flag("export", str, "A folder for the plots as PDF and the tables as CSV."),
)
def report(arguments: Sequence[str], flags: FlagValues) -> None:
    """Writes one HTML page about a run, a league or a co-evolution, or about several side by side."""
    if any(argument.startswith("--config") for argument in arguments):
        raise InputError("report takes no --config: it reads each run's own")
    try:
        runs = [*flags(["hrl-jax", *arguments])[1:], *flags.workdir]
        options: dict[str, Any] = {name: flags[name].value for name in ("dialogues", "export", "findings")}
        page, *files = hrl_jax.write_report(runs, flags.output, **options)
    except (Error, InputError) as error:
        raise InputError(visible(str(error))) from error  # the message may quote a damaged file
    print(visible(f"The report is in {page}"))
    if files:
        print(visible(f"Its plots and tables are in {flags.export}: {', '.join(file.name for file in files)}"))


@command(
    "export",
    "--workdir=RUN [--role=NAME | --transitions] [--output=PATH]",
    Flag("workdir", str, "The run to export from."),
    Flag("role", str, f"The role to export: {', '.join(ROLES)}. By default the writer, or a league's defender."),
    _STEP,
    Flag("seat", int, "The number of the league's attacker to export, counted from 0.", 0, least=0),
    Flag("transitions", bool, "Whether to write every training turn as JSON Lines, in place of an adapter.", False),
    Flag("output", str, "A new folder or file. By default runs/adapters/RUN-ROLE, or RUN/transitions.jsonl."),
)
def export(arguments: Sequence[str], flags: FlagValues) -> None:
    """Writes one of a run's adapters in PEFT's format, or its turns as RL transitions."""
    parse_flags(arguments, flags)
    if not flags.workdir:
        raise InputError("name a run with --workdir=RUN")
    if flags.transitions:
        if flags.role or flags.seat or flags.step:
            raise InputError("--transitions writes every role's turns, so it takes no --role or --seat, and no --step")
        output = flags.output or f"{flags.workdir}/transitions.jsonl"
        print(f"The transitions are in {hrl_jax.export_transitions(flags.workdir, output)}")
        return
    role, step = flags.role or default_role(flags.workdir), f"-{flags.step}" if flags.step else ""
    output = flags.output or f"runs/adapters/{Path(flags.workdir).resolve().name}-{role}{step}"
    folder = hrl_jax.export_adapter(flags.workdir, output, role=role, seat=flags.seat, step=flags.step)
    print(f"The {role}'s adapter is in {folder}")
