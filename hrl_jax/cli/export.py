"""hrl-jax export"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

import hrl_jax
from hrl_jax.cli.flags import parse_flags
from hrl_jax.train.export import ROLES, default_role

SUMMARY = "Write one of a run's adapters in PEFT's format."
USAGE = "--workdir=RUN [--role=NAME] [--output=DIR]"

_ROLE = f"One of {', '.join(ROLES)}. By default the writer, or a league's defender."


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The run.", flag_values=values)
    flags.DEFINE_string("role", None, _ROLE, flag_values=values)
    flags.DEFINE_integer("seat", 0, "Which of a league's attackers, counted from 0.", 0, flag_values=values)
    flags.DEFINE_string("output", None, "A new folder. By default runs/adapters/RUN-ROLE.", flag_values=values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    parse_flags(["hrl-jax", *arguments], values)
    if not values.workdir:
        raise hrl_jax.InputError("name a run with --workdir=RUN")
    role = values.role or default_role(values.workdir)
    output = values.output or f"runs/adapters/{Path(values.workdir).resolve().name}-{role}"
    print(f"The {role}'s adapter is in {hrl_jax.export_adapter(values.workdir, output, role=role, seat=values.seat)}")
