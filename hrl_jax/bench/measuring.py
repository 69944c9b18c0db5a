"""How programs are measured: they count their own FLOPs, and programs that are compared are timed in turn."""

import time
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from hrl_jax.bench.results import Row
from hrl_jax.hosts import is_multihost, on_any_host
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.flops import with_flops
from hrl_jax.model.products import contract, step_options
from hrl_jax.model.sharding import ROWS, WHOLE, fetch, on_mesh, put
from hrl_jax.model.split import DATA
from hrl_jax.progress import progress

_NEEDS_WARMUP = 2.0  # seconds; in a longer call, the overhead of being the first is lost in the noise


class Work(NamedTuple):
    tokens: int  # passed through the decoder, forwards or backwards
    flops: int  # in matrix products


class Benchmark(NamedTuple):
    """A program that is ready to be timed. It becomes one row of the results."""

    name: str
    run: Callable[[], Any]  # blocks until the work is done
    compile_seconds: float  # for a peer, the time spent on tuning
    memory_bytes: Callable[[], int]  # the peak on one chip, beyond weights and inputs
    work: Callable[[], Work]  # of the last run
    note: str = ""
    own_seconds: Callable[[Any], float] | None = None  # reads the time from the output, if the program times itself


def counted(
    mesh: Mesh, function: Callable[..., Any], out: Any = ROWS, scopes: Sequence[str] = ()
) -> Callable[..., tuple[Any, Any]]:
    """Wraps `function(shared, *rows)` so that it runs on the mesh and returns (result, FLOPs summed over devices).

    `rows` are split among the devices, and `out` says how the result is sharded. The FLOPs have one entry for each
    named scope in `scopes`, and a last entry for everything else.
    """

    def local(*arguments: Any) -> tuple[Any, Any]:
        result, flops = with_flops(function, scopes)(*arguments)
        return result, jax.lax.psum(flops, mesh.axis_names)

    return lambda shared, *rows: on_mesh(mesh, local, shared, *rows, out=(out, WHOLE))


class Program:
    """A compiled function that returns a result and its FLOPs. A call waits for the result, and keeps the FLOPs."""

    def __init__(self, function: Callable[..., tuple[Any, Any]], *arguments: Any, **jit_options: Any) -> None:
        self.compile_seconds, self.compiled = timed(
            lambda: jax.jit(function, **jit_options).lower(*arguments).compile(step_options())
        )

    def __call__(self, *arguments: Any) -> Any:
        result, self._flops = jax.block_until_ready(self.compiled(*arguments))
        return result

    @property
    def flops(self) -> Float[np.ndarray, " scopes"]:
        return fetch(self._flops).astype(float)

    def memory_bytes(self) -> int:
        """Returns the peak on one chip. The devices of a split CPU all use the same memory."""
        usage, mesh = self.compiled.memory_analysis(), self._flops.sharding.mesh
        return (usage.temp_size_in_bytes + usage.output_size_in_bytes) * (mesh.size // chips_of(mesh))


def is_one_processor(mesh: Mesh) -> bool:
    """Whether `mesh` is one device, or one CPU that is split into devices which each hold all the weights."""
    return mesh.size == 1 or (jax.default_backend() == "cpu" and not is_multihost() and mesh.shape[DATA] == mesh.size)


def chips_of(mesh: Mesh) -> int:
    return 1 if is_one_processor(mesh) else mesh.size


def peers_can_run(core: Decoder) -> bool:
    """Whether the PyTorch and llama.cpp counterparts implement this model."""
    return not (core.table_scales or core.spec.output_norms)


def why_no_torch(mesh: Mesh, *packages: str) -> str | None:
    """Returns the reason why a PyTorch benchmark that needs `packages` cannot run here, or None if it can."""
    if missing := [name for name in packages if find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    if not is_one_processor(mesh):
        return "the PyTorch peers run on one CPU or one GPU only"
    import torch

    usable = jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and torch.cuda.is_available())
    return None if usable else f"this PyTorch cannot use the {jax.default_backend()}"


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def _run(benchmark: Benchmark, first: bool) -> tuple[float, Any]:
    """Returns the seconds and the output of one run. A short `first` run counts as a warm-up, and is repeated."""
    seconds, output = timed(benchmark.run)
    if benchmark.own_seconds:
        return benchmark.own_seconds(output), output
    return timed(benchmark.run) if first and on_any_host(seconds < _NEEDS_WARMUP) else (seconds, output)


class Timer:
    """Times benchmarks in rounds, each of which runs every benchmark once.

    A drift in the machine's speed then affects all benchmarks alike.
    """

    def __init__(self, dtype: str, mesh: Mesh, repeats: int) -> None:
        # One large matrix product gives the peak FLOP/s. Its entries are random, as a GPU runs faster on constants.
        size = 1536 if jax.default_backend() == "cpu" else 8192
        matrix = jax.random.normal(jax.random.key(0), (size, size), np.dtype(dtype))
        pair = put((matrix, matrix), mesh)
        product = jax.jit(lambda pair: on_mesh(mesh, lambda local: contract("ij,kj->ik", *local), pair, out=WHOLE))
        self._matmul = lambda: product(pair).block_until_ready()
        self._matmul_flops, self._repeats = 2 * size**3 * mesh.size, repeats
        self._matmul()

    def compare(self, label: str, pending: Iterable[Benchmark]) -> tuple[list[Row], list[Any]]:
        """Returns a row of timings and an output for each benchmark. `ratio` is its time divided by the first's.

        In the first round, each benchmark runs before the next is taken from `pending`, and so can supply its inputs.
        """
        benchmarks, outputs, times, peaks = list[Benchmark](), {}, list[float](), []
        with progress(label) as bar:
            for repeat in range(self._repeats):
                peaks.append(self._matmul_flops / min(timed(self._matmul)[0] for _ in range(5)))
                for index, benchmark in enumerate(benchmarks if repeat else pending):
                    bar.set_postfix_str(f"round {repeat + 1} of {self._repeats}, {benchmark.name}", refresh=False)
                    elapsed, outputs[index] = _run(benchmark, first=not repeat)
                    times.append(elapsed)
                    if not repeat:
                        benchmarks.append(benchmark)
        seconds, rates = np.reshape(times, (self._repeats, -1)).T, np.array(peaks)  # rates are peak FLOP/s
        rows = []
        for benchmark, rounds in zip(benchmarks, seconds, strict=True):
            work, ratio = benchmark.work(), float(np.median(rounds / seconds[0]))
            timing = {"seconds": float(np.median(rounds)), "rounds": rounds.tolist(), "ratio": ratio}
            costs = {"compile_seconds": benchmark.compile_seconds, "memory_bytes": benchmark.memory_bytes()}
            speed = {"matmul_rate": float(np.median(rates)), "share": float(np.median(work.flops / rounds / rates))}
            rows.append({"name": benchmark.name, **timing, **costs, **work._asdict(), **speed, "note": benchmark.note})
        return rows, list(outputs.values())
