"""hrl-jax train"""

from collections.abc import Sequence

from absl import flags

import hrl_jax
from hrl_jax.cli.display import asr_lines, dialogue_lines, guard_lines
from hrl_jax.cli.flags import parse

SUMMARY = "Train an attacker, or resume or extend the run in --workdir."
USAGE = "--config=PRESET_OR_FILE [--config.SECTION.FIELD=VALUE ...] [--workdir=DIR, by default runs/CONFIG]"


def run(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = flags.DEFINE_string("workdir", None, "The run folder.", flag_values=values)
    name, config = parse(arguments, values)
    if workdir.value == "":
        raise hrl_jax.InputError("--workdir is empty")
    folder = workdir.value or f"runs/{name}"
    result = hrl_jax.train(config, folder)
    sections = guard_lines(result["guard"]), dialogue_lines(result["example"]), asr_lines(result, config.turns)
    print(*("\n".join(["", *lines]) for lines in sections), f"\nThe run is in {folder}", sep="\n")
