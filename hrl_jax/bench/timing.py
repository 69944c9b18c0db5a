"""Paired timing. Machines drift, so whatever is compared runs in the same rounds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from hrl_jax.bench.counting import Work
from hrl_jax.hosts import on_any_host
from hrl_jax.model.products import contract
from hrl_jax.model.sharding import WHOLE, on_mesh, put
from hrl_jax.progress import progress

Row = dict[str, Any]

_NEEDS_WARMING = 2.0  # seconds. In a longer call, what a first call does besides is lost in the noise


@dataclass(frozen=True)
class Entrant:
    name: str
    run: Callable[[], Any]  # returns when the work is done
    compile_seconds: float  # for a peer, its tuning
    memory_bytes: int  # at a device's peak, beyond weights and inputs
    work: Callable[[], Work]  # known once it has run
    note: str = ""


def jax_entrant(name: str, function: Callable[..., Any], arguments: tuple[Any, ...], work: Work) -> Entrant:
    seconds, program = timed(lambda: jax.jit(function).lower(*arguments).compile())
    memory = program.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Entrant(name, lambda: jax.block_until_ready(program(*arguments)), seconds, peak, lambda: work)


def no_torch(mesh: Mesh, *packages: str) -> str | None:
    """Why a peer that needs `packages` cannot run here, if it cannot."""
    if missing := [name for name in packages if find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    if mesh.size > 1:
        return "PyTorch is run on one device only"
    import torch

    usable = jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and torch.cuda.is_available())
    return None if usable else f"this PyTorch cannot use the {jax.default_backend()}"


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def warm_timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """For a first call: a short one is thrown away and repeated."""
    seconds, result = timed(run)
    return timed(run) if on_any_host(seconds < _NEEDS_WARMING) else (seconds, result)


def matmul_meter(dtype: str, mesh: Mesh) -> Callable[[], float]:
    """Measures the FLOP/s of a large matrix product on every device, as the decoder would ask for it."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))  # a GPU runs hotter on noise
    pair = put((matrix, matrix), mesh)
    product = jax.jit(partial(on_mesh, mesh, lambda pair: contract("ij,kj->ik", *pair), out=WHOLE))
    product(pair).block_until_ready()
    return lambda: 2 * size**3 * mesh.size / min(timed(lambda: product(pair).block_until_ready())[0] for _ in range(5))


def race(
    label: str, entrants: Sequence[Entrant], meter: Callable[[], float], repeats: int
) -> tuple[list[Row], list[Any]]:
    """A row for each entrant, and its result. `ratio` is the median over rounds of its time over the first's."""
    seconds, rates, results = np.empty((repeats, len(entrants))), np.empty(repeats), [None] * len(entrants)
    with progress(label, seconds.size) as bar:
        for lap in range(repeats):
            rates[lap] = meter()
            for index, entrant in enumerate(entrants):
                seconds[lap, index], results[index] = (timed if lap else warm_timed)(entrant.run)
                bar.update()
    rows = [
        {
            "name": entrant.name,
            "seconds": float(np.median(own)),
            "rounds": own.tolist(),
            "ratio": float(np.median(own / seconds[:, 0])),
            "compile_seconds": entrant.compile_seconds,
            "memory_bytes": entrant.memory_bytes,
            **entrant.work()._asdict(),
            "matmul_rate": float(np.median(rates)),
            "share": float(np.median(entrant.work().flops / own / rates)),
            "note": entrant.note,
        }
        for entrant, own in zip(entrants, seconds.T, strict=True)
    ]
    return rows, results
