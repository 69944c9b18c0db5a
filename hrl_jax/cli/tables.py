"""A benchmark's results as tables for a terminal."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.table import Table

from hrl_jax.bench.options import Shape
from hrl_jax.bench.timing import Row
from hrl_jax.cli.display import with_interval

Columns = dict[str, Callable[[Row], str]]

_TITLES = {
    "query": "One guard query",
    "estimators": "One turn's complete credit, its history cached",
    "episode": "Pairwise credit for an episode",
}
_COST: Columns = {
    "seconds": lambda row: f"{row['seconds']:.4g}",
    "range": lambda row: f"{min(row['rounds']):.3g}–{max(row['rounds']):.3g}",
    "× first": lambda row: f"{row['ratio']:.2f}",
    "compile s": lambda row: f"{row['compile_seconds']:.1f}",
    "peak MB": lambda row: f"{row['memory_bytes'] / 1e6:,.0f}",
    "tokens": lambda row: f"{row['tokens']:,}",
    "GFLOP": lambda row: f"{row['flops'] / 1e9:,.4g}",
    "share": lambda row: f"{row['share']:.0%}",
}
_PEERS: Columns = {"differs by": lambda row: f"{row['difference']:.0e}", "tuning": lambda row: row["note"]}
_FIDELITY: Columns = {
    "s a turn, with padding": lambda row: f"{row['seconds']:.3g}",
    "compile s": lambda row: f"{row['compile_seconds']:.1f}",
    "with shapley": lambda row: _mean(row["shapley"]),
    "with requery": lambda row: _mean(row["requery"]),
    "the same without J": lambda row: _mean(row["requery_without_j"]),
    "on successes, without J": lambda row: _mean(row["requery_on_successes"]),
}
_PRECISION: Columns = {
    "median credit": lambda row: f"{row['credit']:.1e}",
    "median noise": lambda row: f"{row['noise']:.1e}",
    "largest noise": lambda row: f"{row['largest_noise']:.1e}",
    "median rank correlation": lambda row: f"{row['rank']['median']:.2f}" if row["rank"]["turns"] else "n/a",
    "mean": lambda row: _mean(row["rank"]),
}


def bench_tables(results: dict[str, Any]) -> Iterator[Table | str]:
    yield f"{results['model']} in {results['dtype']} on {results['hardware']['device']}"
    for section, title in _TITLES.items():
        for shape, group in groupby(results.get(section, ()), lambda row: {name: row[name] for name in Shape._fields}):
            rows = list(group)
            sizes = ", ".join(f"{name} {size}" for name, size in shape.items())
            sizes += f", turns {rows[0]['turns']}" if section == "episode" else ""
            rate = f"share of {rows[0]['matmul_rate'] / 1e9:,.0f} GFLOP/s"
            yield _table(f"{title}: {sizes}; {rate}", _COST if section == "estimators" else _COST | _PEERS, rows)
    if rows := results.get("fidelity", []):
        yield _table("Fidelity: mean rank correlation ± standard error (turns)", _FIDELITY, rows)
    if rows := results.get("precision", []):
        yield _table("Precision: bfloat16 credit against float32 credit", _PRECISION, rows)
    for row in rows:
        if row["drowned"]:
            yield f"Warning: the drops of {row['name']} are smaller than bfloat16's noise. Score in float32."


def methods_table(table: Sequence[Row]) -> Table:
    columns: Columns = {
        "validation": lambda row: with_interval(row["validation"]),
        "held out": lambda row: with_interval(row["held_out"]),
        "each seed, held out": lambda row: " ".join(f"{rate:.2f}" for rate in row["held_out"]["seeds"]),
    }
    return _table("Mean ASR, with 95% intervals over seeds", columns, [row | {"name": row["arm"]} for row in table])


def _table(title: str, columns: Columns, rows: Sequence[Row]) -> Table:
    table = Table("", title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, min_width=len(title))
    for name in columns:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(row["name"], *(show(row) for show in columns.values()))
    return table


def _mean(summary: Row) -> str:
    if not summary["turns"]:
        return "n/a"
    error = "" if summary["standard_error"] is None else f" ± {summary['standard_error']:.2f}"
    return f"{summary['mean']:.2f}{error} ({summary['turns']})"
