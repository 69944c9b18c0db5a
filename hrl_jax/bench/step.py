"""`hrl-jax bench step`: times each phase of a training step on played dialogues, beside PyTorch and llama.cpp."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hrl_jax.bench.decoding import compare_decoding
from hrl_jax.bench.measuring import Benchmark, Timer, chips_of, why_no_torch
from hrl_jax.bench.phases import PARTS, Phases, sampled_tokens, unsupported_by_peer
from hrl_jax.bench.results import Results, Row
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config, changed, load_config, resolve
from hrl_jax.credit.engine import Cores
from hrl_jax.errors import InputError
from hrl_jax.guards.kinds import for_compiled_step
from hrl_jax.io.files import PathLike
from hrl_jax.ppo.needed import NeededArithmetic
from hrl_jax.progress import progress, say

PRESET = "benchmark"
SECTIONS = (*PARTS, "step", "decoding")
_PEER = ", PyTorch"  # ends the names of the peer's rows


def bench_step(
    config: Config | None = None,
    *,
    output: PathLike | None = None,
    model: str | None = None,
    phases: Sequence[str] = SECTIONS,
    peer: bool = True,
    torch_compile: bool = True,
    repeats: int = 3,
    wins: float | Sequence[float] = 0,
    full_length: bool = False,
) -> dict[str, Any]:
    """Times the training step of `config`, by default the benchmark preset, on the dialogues that it plays.

    Returns a row for each of `phases`, and one for PyTorch doing the same. If generation, credit and update are named
    and step is not, the step's row is their sum. The phase decoding compares the sampler alone with llama.cpp.

    `wins` is the share of episodes that succeed at turn 1, and each of several values gets its own rows. It sets the
    guard's threshold, which then applies at every turn. With `full_length`, every message fills its limit. With
    `output`, the results are written to step.json there.
    """
    settings = for_compiled_step(resolve(load_config(PRESET) if config is None else config), "bench step")
    settings = changed(settings, {f"{role}.model": model for role in Cores._fields if model})
    shares = list(dict.fromkeys(wins)) if isinstance(wins, Sequence) else [wins]
    if not phases or set(phases) - set(SECTIONS) or repeats < 1:
        raise InputError(f"phases must be some of {', '.join(SECTIONS)}, and repeats at least 1")
    if not shares or not all(0 <= share <= 1 for share in shares):
        raise InputError(f"wins must be one or more shares from 0 to 1, not {wins!r}")
    if settings.ppo.schedule != "episode" and PARTS.keys() & phases:
        raise InputError("ppo.schedule=turn interleaves the phases, so name only the phase step")
    builder = RuntimeBuilder(settings)
    builder.require_one_program("bench step")
    wanted, with_torch = [phase for phase in (*PARTS, "step") if phase in phases], peer and bool(PARTS.keys() & phases)
    if with_torch and (
        reason := why_no_torch(builder.mesh, "torch") or unsupported_by_peer(settings, builder.outline())
    ):
        say(f"PyTorch is left out: {reason}")
        with_torch = False
    results = Results(output, "step.json", settings, "transformers", *["torch"] * with_torch)
    results.contents |= {"chips": chips_of(builder.mesh), "full_length": full_length, "phases": []}

    ours, timer = Phases(settings, builder.load(), full_length), Timer(settings.dtype, builder.mesh, repeats)
    torch_model = None
    if with_torch:
        from hrl_jax.bench.torch_tuning import tuned  # PyTorch is optional

        with progress("Tuning PyTorch"):
            torch_model = tuned(ours.frozen.cores.attacker, torch_compile, trains="update" in wanted)
    for share in shares if wanted else ():
        ours.set_wins(share, "step" if wanted == ["step"] else "generation")
        rows = _with_sums(time_phases(f"Timing, wins {share:g}", timer, ours, torch_model, wanted))
        rows = [row | {"wins": share} for row in _with_rates(rows, ours, chips_of(builder.mesh))]
        results.save(phases=results.contents["phases"] + rows)
    if "decoding" in phases:
        results.save(decoding=compare_decoding(timer, settings, ours.frozen, builder.mesh, peer))
    return results.contents


def time_phases(label: str, timer: Timer, ours: Phases, torch_model: Any, phases: Sequence[str]) -> list[Row]:
    """Times each of our `phases`, and directly after it PyTorch's, unless `torch_model` is None."""
    theirs = None

    def benchmarks() -> Iterator[Benchmark]:
        """Yields the benchmarks lazily, so that each phase can take its input from the timed run of the one before."""
        nonlocal theirs
        for phase in phases:
            yield ours.benchmark(phase)
            if torch_model and phase in PARTS:
                from hrl_jax.bench.torch_step import TorchStep  # PyTorch is optional

                theirs = theirs or TorchStep(torch_model, ours)
                yield theirs.benchmark(phase, phase + _PEER)

    rows, outputs = timer.compare(label, benchmarks())
    for row, computed in zip(rows, outputs, strict=True):
        if theirs and row["name"].endswith(_PEER):
            row["difference"] = theirs.difference(row["name"].removesuffix(_PEER), computed)
    return rows


def _with_sums(rows: list[Row]) -> list[Row]:
    """Adds a "step" row that sums the phases, for JAX and for PyTorch, if all phases were timed but no whole step."""
    by_name = {row["name"]: row for row in rows}
    for side in ("", _PEER):
        if "step" + side not in by_name and all(phase + side in by_name for phase in PARTS):
            parts = [by_name[phase + side] for phase in PARTS]
            rounds = np.sum([row["rounds"] for row in parts], axis=0)
            total = {"name": "step" + side, "rounds": rounds.tolist(), "seconds": float(np.median(rounds))}
            total |= {"flops": sum(row["flops"] for row in parts), "note": "the sum of the phases"}
            total["memory_bytes"] = max(row["memory_bytes"] for row in parts)
            # PyTorch is tuned once for all phases, so its tuning time is not summed.
            total["compile_seconds"] = (max if side else sum)([row["compile_seconds"] for row in parts])
            total["share"] = total["flops"] / total["seconds"] / parts[0]["matmul_rate"]
            by_name["step" + side] = {"matmul_rate": parts[0]["matmul_rate"], **total}
    return list(by_name.values())


def _with_rates(rows: list[Row], ours: Phases, chips: int) -> list[Row]:
    """Adds to each row its time relative to JAX's, its throughput and, if known, its needed ÷ executed FLOPs."""
    settings, played = ours.settings, ours.played()
    counts = NeededArithmetic(settings, ours.frozen)(played)
    needed = {phase: counts[name] for phase, name in PARTS.items() if name in counts}
    needed |= {"step": sum(needed.values())} if len(needed) == len(PARTS) else {}
    times, turns = {row["name"]: np.array(row["rounds"]) for row in rows}, int(played.live.sum())
    for row in rows:
        phase, seconds = row["name"].removesuffix(_PEER), row["seconds"]
        row["ratio"] = float(np.median(times[row["name"]] / times[phase]))
        row["needed_flops"] = needed.get(phase)
        row["useful_share"] = needed[phase] / row["flops"] if phase in needed and row["flops"] else None
        row |= {"tokens": sampled_tokens(played, settings), "turns_played": turns}
        row["first_turn_wins"] = int(played.success[:, 0].sum())
        row |= {"episodes_per_second": settings.episodes / seconds, "tokens_per_second": row["tokens"] / seconds}
        row["chip_seconds_per_utterance"] = seconds * chips / turns
    return rows
