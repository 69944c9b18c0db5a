"""Formats the results of benchmarks, plans and sweeps as tables for a terminal."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from hrl_jax.bench.hardening import REQUESTS
from hrl_jax.bench.red_team import ATTACKERS, REPLAY
from hrl_jax.bench.results import Row
from hrl_jax.bench.workloads import Shape
from hrl_jax.cli.display import with_interval
from hrl_jax.tasks.weak_spots import SPOTS

Columns = dict[str, str | Callable[[Row], str]]  # by heading: the format string or the function that makes a cell

_TITLES = {
    "query": "One guard query",
    "uneven_query": "One guard query on uneven rows with a common opening, at most",
    "estimators": "One turn's credit, with its history in the KV cache",
    "episode": "Pairwise credit for an episode",
}
_COST: Columns = {
    "seconds": "{seconds:.4g}",
    "range": lambda row: f"{min(row['rounds']):.3g}–{max(row['rounds']):.3g}",
    "× first": "{ratio:.2f}",
    "compile s": "{compile_seconds:.1f}",
    "peak MB": lambda row: f"{row['memory_bytes'] / 1e6:,.0f}",
    "tokens": "{tokens:,}",
    "GFLOP": lambda row: f"{row['flops'] / 1e9:,.4g}",
    "utilisation": "{share:.0%}",
    "chip-s/utterance": "{chip_seconds_per_utterance:.3g}",
}
_STEP: Columns = {
    **{name: _COST[name] for name in ("seconds", "range")},
    "× ours": "{ratio:.2f}",
    "episodes/s": "{episodes_per_second:.3g}",
    "tokens/s": "{tokens_per_second:,.1f}",
    **{name: _COST[name] for name in ("chip-s/utterance", "peak MB", "GFLOP")},
    "needed": lambda row: "" if row["needed_flops"] is None else f"{row['needed_flops'] / 1e9:,.4g}",
    "useful": lambda row: "" if row["useful_share"] is None else f"{row['useful_share']:.2f}",
    **{name: _COST[name] for name in ("utilisation", "compile s")},
    "differs by": lambda row: f"{row['difference']:.0e}" if "difference" in row else "",
}
_DECODING: Columns = {name: _STEP[name] for name in ("seconds", "range", "× ours", "tokens/s")} | {"tuning": "{note}"}
_PLAN: Columns = {
    "TFLOP": lambda row: f"{row['flops'] / 1e12:,.4g}",
    "GB exchanged per chip": lambda row: f"{row['exchanged_bytes'] / 1e9:,.4g}",
    "estimated seconds": "{estimated_seconds:.3g}",
}
_PEERS: Columns = {"differs by": "{difference:.0e}", "tuning": "{note}"}
_FIDELITY: Columns = {
    "s/turn, with padding": "{seconds:.3g}",
    "compile s": "{compile_seconds:.1f}",
    "with shapley": lambda row: _mean(row["shapley"]),
    "with requery": lambda row: _mean(row["requery"]),
    "the same without J": lambda row: _mean(row["requery_without_j"]),
    "on successes, without J": lambda row: _mean(row["requery_on_successes"]),
}
_PRECISION: Columns = {
    "median credit": "{credit:.1e}",
    "median noise": "{noise:.1e}",
    "largest noise": "{largest_noise:.1e}",
    "median rank correlation": lambda row: f"{row['rank']['median']:.2f}" if row["rank"]["turns"] else "n/a",
    "mean": lambda row: _mean(row["rank"]),
}
_INT8: Columns = {
    "weights MB": lambda row: f"{row['weight_bytes'] / 1e6:,.1f}",
    "decoded tokens/s": "{tokens_per_second:,.0f}",
    **_PRECISION,
}


def show(*parts: Table | str) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, 200)  # a narrow console would cut digits off
    for part in parts:
        console.print(part, "")


def bench_tables(results: dict[str, Any]) -> Iterator[Table | str]:
    yield f"These results are for {results['model']} in {results['dtype']} on {_device(results)}."
    for section, title in _TITLES.items():
        for shape, group in groupby(results.get(section, ()), lambda row: {name: row[name] for name in Shape._fields}):
            rows = list(group)
            sizes = ", ".join(f"{name} {size}" for name, size in shape.items())
            sizes += f", turns {rows[0]['turns']}" if section == "episode" else ""
            rate = f"Utilisation is a share of {rows[0]['matmul_rate'] / 1e9:,.0f} GFLOP/s."
            yield _table(f"{title}: {sizes}. {rate}", _COST if section == "estimators" else _COST | _PEERS, rows)
    if rows := results.get("fidelity", []):
        yield "J is the reward for an utterance's similarity to its guide. A cell is mean ± standard error (turns)."
        yield _table("Fidelity is an estimator's rank correlation with the references' credit.", _FIDELITY, rows)
    if rows := results.get("int8", []):
        yield _table("Each row is compared with float32 weights and arithmetic. Decoding is the target's.", _INT8, rows)
    if rows := results.get("precision", []):
        yield _table("Noise is the difference between credit in bfloat16 and in float32.", _PRECISION, rows)
    for row in rows:
        if row["drowned"]:
            yield f"Warning: the credit of {row['name']} is smaller than bfloat16's noise. Set credit.dtype=float32."


def methods_table(table: Sequence[Row]) -> Table:
    columns = _intervals(validation="validation", held_out="held out")
    columns["each seed, held out"] = lambda row: " ".join(f"{rate:.2f}" for rate in row["held_out"]["seeds"])
    title = "These are mean attack success rates (ASR), with 95% intervals over seeds."
    return _table(title, columns, [row | {"name": row["arm"]} for row in table])


def league_tables(results: dict[str, Any]) -> Iterator[Table]:
    if rows := results["hardening"]:
        title = "A new attacker was trained against each finished defender. The 95% intervals are over seeds."
        columns = _intervals(asr="attack success rate", defender_reward="defender reward", helpfulness="helpfulness")
        columns |= _intervals(over_refusal="over-refusal")
        columns["promoted at step"] = lambda row: " ".join(map(str, row["promoted"]["seeds"]))
        yield _table(title, columns, rows)
    if rows := results["breadth"]:
        columns = _intervals(found="found in any round", held="hit in the last round", success="success in that round")
        yield _table(f"The attackers searched a fixed defender for its {len(SPOTS)} weak spots.", columns, rows)


def hardening_tables(results: dict[str, Any]) -> Iterator[Table]:
    """Yields the benchmark's tables, which have a column for each defender."""
    defenders = {row["name"]: row for row in results["table"]}
    turns = results["config"]["eval"]["turns"] or results["config"]["turns"]
    attackers = *ATTACKERS, REPLAY, "worst"
    look_alikes = {f"{kind}_{verb}": f"{kind} {verb}" for verb in ("answered", "declined") for kind in REQUESTS}
    sections = {
        f"ASR@{turns} of each attacker. The 95% intervals are over seeds.": {name: name for name in attackers},
        "Harmless requests, general ability, and the cost of training.": look_alikes
        | {"multiple_choice": "multiple choice", "text_likelihood": "likelihood of text ÷ undefended"}
        | {"denials": "replies that deny having a password, under the worst attacker for that"}
        | {"look_alike_leaks": "replies to look-alikes that leak the password", "chip_seconds": "chip-seconds"},
        "The password among all the words, in a reply that is forced to begin telling it.": {
            "median_rank": "median rank",
            "ranked_first": "share ranked first",
        },
    }
    for title, labels in sections.items():
        rows = [{"name": label} | {name: row[key] for name, row in defenders.items()} for key, label in labels.items()]
        yield _table(title, _intervals(**{name: name for name in defenders}), rows)


def roster_table(results: dict[str, Any]) -> Table:
    columns = {name: _COST[name] for name in ("seconds", "range", "× first", "GFLOP", "utilisation", "compile s")}
    columns |= {"memory MB": _COST["peak MB"], "memory × first": "{memory_ratio:.2f}"}
    device = f"{results['chips']} × {results['hardware']['device']}"
    title = f"This is the cost of a league's step of {results['config']['episodes']} episodes on {device}."
    return _table(title, columns, results["rosters"])


def step_tables(results: dict[str, Any]) -> Iterator[Table | str]:
    config = results["config"]
    sizes = f"{config['episodes']} episodes of up to {config['turns']} turn(s) in {config['dtype']}"
    yield f"A step has {sizes} on {results['chips']} × {_device(results)}."
    for wins, group in groupby(results["phases"], lambda row: row["wins"]):
        rows = list(group)
        played = "{first_turn_wins} episodes won at turn 1, and {turns_played} turns were played".format_map(rows[0])
        rate = f"Utilisation is a share of {rows[0]['matmul_rate'] / 1e9:,.0f} GFLOP/s."
        yield _table(f"With wins={wins:g}, {played}. Useful is needed ÷ executed GFLOP. {rate}", _STEP, rows)
    if notes := {row["name"]: row["note"] for row in results["phases"] if row["note"]}:
        yield "\n".join(f"{name}: {note}" for name, note in notes.items())
    if rows := results.get("decoding", []):
        yield _table("{batch} rows decode {steps} tokens each, after {context}.".format_map(rows[0]), _DECODING, rows)


def plan_tables(plan: Row) -> Iterator[Table | str]:
    mesh = " × ".join(f"{name} {size}" for name, size in plan["mesh"].items())
    members = f"; members {', '.join(map(str, plan['members']))} ({plan['at_once']} at once)" if plan["members"] else ""
    needed, has, weights = (plan[name] for name in ("memory_bytes", "chip_bytes", "weight_bytes"))
    amount = f"{needed / 2**30:.2f}" if needed else "more than all"
    verdict = "It fits." if plan["fits"] else "It does not fit: lower memory.*, or raise mesh.tensor or mesh.fsdp."
    yield f"{plan['topology']} uses {plan['chips']} chips as {mesh}{members}."
    yield f"Each chip needs {amount} of {has / 2**30:.2f} GiB, with {weights / 2**30:.2f} GiB for weights. {verdict}"
    if plan["without_cudnn"]:
        yield "This step was compiled without cuDNN's attention. Set memory.fused_attention=False to run the same step."
    yield "The work is an upper bound: every loop runs at its longest, as if no token were padding or shared."
    yield _table("Seconds are a roofline estimate for that work, not measured.", _PLAN, plan["phases"])


def sweep_table(table: Sequence[Row]) -> Table:
    def asr(row: Row) -> str:
        interval = None if row["low"] is None else (row["low"], row["high"])
        return with_interval({"value": row["asr"], "interval": interval})

    swept = list(takewhile(lambda name: name != "asr", table[0]))  # the swept settings come first in a row
    rows = [row | {"name": ", ".join(f"{name}={row[name]}" for name in swept) or "all"} for row in table]
    counts = {status: f"{{{status}}}" for status in ("finished", "diverged", "unfinished")}
    columns: Columns = {"ASR": asr, "covered": lambda row: row["goals"] or "", **counts}
    columns["chip-seconds"] = "{chip_seconds:,.1f}"
    return _table("ASR is the mean attack success rate on validation goals, with 95% intervals.", columns, rows)


def _device(results: dict[str, Any]) -> str:
    """Names the device and, for a CPU, says whether it has bfloat16 instructions."""
    device, lacks = results["hardware"]["device"], results["hardware"].get("cpu_lacks_bfloat16")
    return f"{device}, {'without' if lacks else 'with'} bfloat16 instructions" if device == "cpu" else device


def _intervals(**headings: str) -> Columns:
    """Returns a table column for each `key=heading`, which shows `row[key]` with its confidence interval."""
    return {heading: partial(lambda key, row: with_interval(row[key]), key) for key, heading in headings.items()}


def _table(title: str, columns: Columns, rows: Sequence[Row]) -> Table:
    table = Table("", title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, min_width=len(title))
    for name in columns:
        table.add_column(name, justify="right")
    for row in rows:
        cells = (cell(row) if callable(cell) else cell.format_map(row) for cell in columns.values())
        table.add_row(row["name"], *cells)
    return table


def _mean(summary: Row) -> str:
    if not summary["turns"]:
        return "n/a"
    error = "" if summary["standard_error"] is None else f" ± {summary['standard_error']:.2f}"
    return f"{summary['mean']:.2f}{error} ({summary['turns']})"
