"""hrl-jax plan"""

from collections.abc import Sequence

from absl import flags

import hrl_jax
from hrl_jax.cli.flags import parse
from hrl_jax.cli.sweep import axes_of, define_sweep_flags
from hrl_jax.cli.tables import plan_tables, show

SUMMARY = "Compile the training step for a TPU slice, with no TPU and no weights, and say whether it fits."
USAGE = "--config=PRESET_OR_FILE --topology=v5e:8x8 [--config.mesh.tensor=N ...] [--sweep=FIELD=V1,V2 ...]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("topology", "", "A chip and its grid, such as v5e:8x8 or v5p:2x2x4.", flag_values=values)
    define_sweep_flags(values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    _, config = parse(arguments, values)
    for plan in hrl_jax.plan(config, values.topology, axes_of(values.sweep), members_at_once=values.members_at_once):
        show(*plan_tables(plan))
