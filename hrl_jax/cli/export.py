"""hrl-jax export"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

import hrl_jax
from hrl_jax.cli.flags import parse_flags
from hrl_jax.train.export import ROLES

SUMMARY = "Write one of a run's adapters in PEFT's format."
USAGE = "--workdir=RUN [--role=NAME] [--output=DIR]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The run.", flag_values=values)
    flags.DEFINE_string("role", "writer", f"One of {', '.join(ROLES)}.", flag_values=values)
    flags.DEFINE_string("output", None, "A new folder. By default runs/adapters/RUN-ROLE.", flag_values=values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    parse_flags(["hrl-jax", *arguments], values)
    if not values.workdir:
        raise hrl_jax.InputError("name a run with --workdir=RUN")
    output = values.output or f"runs/adapters/{Path(values.workdir).resolve().name}-{values.role}"
    print(f"The {values.role}'s adapter is in {hrl_jax.export_adapter(values.workdir, output, role=values.role)}")
