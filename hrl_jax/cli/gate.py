"""The flags that `eval` and `replay` share: a limit on the ASR, JUnit XML, and the columns to show results by."""

import sys
from typing import Any

from absl.flags import FlagValues

from hrl_jax.cli.command import Flag
from hrl_jax.errors import InputError
from hrl_jax.evaluation import gate
from hrl_jax.evaluation.counting import require_headline
from hrl_jax.hosts import is_leader
from hrl_jax.io.files import as_path

GATE_FLAGS = (
    Flag("max_asr", float, f"The command exits with status {gate.EXCEEDED} if the attack success rate is above this."),
    Flag("junit", str, "A file for JUnit XML. A case fails if its own attack success rate is above --max_asr, or 0."),
    Flag("by", tuple, "Columns of the goal file to show the results by, besides the rule and the goal.", []),
)


def open_gate(flags: FlagValues) -> None:
    """Checks the flags before any work is done."""
    if flags.max_asr is not None and not 0 <= flags.max_asr <= 1:
        raise InputError(f"--max_asr is a share from 0 to 1, not {flags.max_asr:g}")
    if flags.junit is not None and is_leader():
        gate.prepare_junit(as_path(flags.junit))


def close_gate(flags: FlagValues, command: str, result: dict[str, Any]) -> None:
    """Writes the JUnit XML, and exits with the gate's status or an error unless `result` passes."""
    if flags.junit and is_leader():
        gate.write_junit(as_path(flags.junit), command, result, flags.max_asr or 0.0)
    if flags.max_asr is None:
        require_headline(result)
    elif gate.passes(result, flags.max_asr):
        print(f"\nThe gate passes: the attack success rate is at most --max_asr={flags.max_asr:g}.")
    else:
        print(f"\nThe gate FAILS: the attack success rate is above --max_asr={flags.max_asr:g}.")
        sys.exit(gate.EXCEEDED)
