"""hrl-jax bench step"""

import time
from collections.abc import Sequence

from absl import flags

import hrl_jax
from hrl_jax.bench.step import PRESET, SECTIONS
from hrl_jax.cli.flags import parse
from hrl_jax.cli.hosts import define_host_flags
from hrl_jax.cli.tables import show, step_table

SUMMARY = "Measure generation, credit, the update and a whole step, beside PyTorch."
USAGE = "[--config=PRESET_OR_FILE] [--model=NAME] [--phases=generation,update] [--config.episodes=32 ...]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "For every role: a hub name, a folder or random:NAME.", flag_values=values)
    flags.DEFINE_list("phases", list(SECTIONS), "What to measure.", flag_values=values)
    flags.DEFINE_bool("peer", True, "Run PyTorch too, where it can do the same.", flag_values=values)
    flags.DEFINE_bool("torch_compile", True, "Try torch.compile on the peer's credit.", flag_values=values)
    flags.DEFINE_integer("repeats", 3, "Rounds. In each, everything that is compared runs once.", 1, flag_values=values)
    flags.DEFINE_string("output", None, "Folder for the results. By default runs/bench/DATE.", flag_values=values)
    define_host_flags(values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    _, config = parse([f"--config={PRESET}", *arguments], values)  # a later --config replaces it
    output = values.output or time.strftime("runs/bench/%Y-%m-%d-%H%M%S")
    options = {name: getattr(values, name) for name in ("model", "phases", "peer", "torch_compile", "repeats")}
    show(step_table(hrl_jax.bench_step(config, output=output, **options)))
    print(f"The results are in {output}: step.json")
