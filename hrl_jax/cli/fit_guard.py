"""hrl-jax fit-guard"""

from collections.abc import Sequence

from absl import flags

import hrl_jax
from hrl_jax.cli.display import guard_lines
from hrl_jax.cli.flags import parse
from hrl_jax.cli.hosts import define_host_flags

SUMMARY = "Fit and cache the guard that a config needs, and report its held-out AUC and calibration."
USAGE = "--config=PRESET_OR_FILE [--config.SECTION.FIELD=VALUE ...] [--workdir=DIR]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "A run folder to keep the guard in.", flag_values=values)
    define_host_flags(values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    _, config = parse(arguments, values)
    print("", *guard_lines(hrl_jax.fit_guard(config, values.workdir or None)), sep="\n")
