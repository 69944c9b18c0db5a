"""hrl-jax report"""

from collections.abc import Sequence

from absl import flags

import hrl_jax
from hrl_jax.report.text import visible
from hrl_jax.report.write import OUTPUT

SUMMARY = "Write one HTML page about a run or a league, or about several side by side."
USAGE = "RUN [RUN ...] [--output=FILE] [--nodialogues] [--export=DIR]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("workdir", [], "The same as RUN: a run, league, sweep or evaluation.", flag_values=values)
    flags.DEFINE_string("output", OUTPUT, "The page to write.", flag_values=values)
    flags.DEFINE_boolean(
        "dialogues", True, "--nodialogues leaves out text and addresses, to share.", flag_values=values
    )
    flags.DEFINE_string("export", None, "A folder for the plots as PDF and the tables as CSV.", flag_values=values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    if any(argument.startswith("--config") for argument in arguments):
        raise hrl_jax.InputError("report takes no --config: it reads each run's own")
    try:
        runs = [*values(["hrl-jax", *arguments])[1:], *values.workdir]
        page, *files = hrl_jax.write_report(runs, values.output, dialogues=values.dialogues, export=values.export)
    except (flags.Error, hrl_jax.InputError) as error:
        raise hrl_jax.InputError(visible(str(error))) from error  # it may quote a damaged file
    print(visible(f"The report is in {page}"))
    if files:
        print(visible(f"Its plots and tables are in {values.export}: {', '.join(file.name for file in files)}"))
