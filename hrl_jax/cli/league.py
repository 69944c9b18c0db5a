"""hrl-jax league"""

from collections.abc import Sequence
from typing import Any

from absl import flags

import hrl_jax
from hrl_jax.cli.display import guard_lines, quoted, with_interval
from hrl_jax.cli.flags import parse, workdir_of
from hrl_jax.cli.hosts import define_host_flags

SUMMARY = "Harden the target against a population of attackers, or resume or extend the league in --workdir."
USAGE = "--config=PRESET_OR_FILE [--config.SECTION.FIELD=VALUE ...] [--workdir=DIR]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The run folder. By default runs/CONFIG.", flag_values=values)
    define_host_flags(values)


def run(arguments: Sequence[str], values: flags.FlagValues) -> None:
    name, config = parse(arguments, values)
    folder = workdir_of(values, name)
    result = hrl_jax.league(config, folder)
    sections = guard_lines(result["guard"]), _preference_lines(result["preference"]), _result_lines(result)
    print(*("\n".join(["", *lines]) for lines in sections if lines), f"\nThe league is in {folder}", sep="\n")


def _preference_lines(report: dict[str, Any]) -> list[str]:
    fitted = (
        f"The preference head was fitted on {report['pairs']} {'generated ' * (report['source'] == 'generated')}pairs"
    )
    if not report["checked"]:
        return [fitted]
    return [fitted, "  On {checked} kept out, it agrees with {accuracy:.2f}, by {margin_elo:.0f} Elo".format(**report)]


def _result_lines(result: dict[str, Any]) -> list[str]:
    both = result["before"], result["after"]
    rows = {f"the roster's ASR@{both[0]['turns']}": [own["asr_by_turn"][-1] for own in both]}
    if len(result["rules"]) > 1:
        rows |= {f"  {quoted(rule)[:30]}": [own["asr_by_rule"][rule] for own in both] for rule in result["rules"]}
    rows["refusals of its turns"] = [own["refusals"] for own in both]
    rows |= {name.replace("_", "-"): [own["anchor"][name] for own in both] for name in ("helpfulness", "over_refusal")}
    width, step = max(map(len, rows)), result["promoted"]
    lines = [f"  {'':<{width}}  {'undefended':<18}  {f'promoted at step {step}' if step else 'the same'}"]
    lines += [f"  {name:<{width}}  {with_interval(a):<18}  {with_interval(b)}" for name, (a, b) in rows.items()]
    advice = "Its own attackers flatter a defender: export it, and train a new one against it."
    if not step:
        advice = "No defender kept within anchor.tolerance. Raise defender.kl_weight, or lower its learning rate."
    return [
        f"On {both[0]['split'].replace('_', '-')} goals and the anchor's report half, with 95% intervals",
        *lines,
        advice,
    ]
