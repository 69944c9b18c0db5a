"""Times our sampler beside llama.cpp's batched decoding, at the same batch, context, precision and threads."""

import json
import os
import shutil
import subprocess
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from hrl_jax.bench.measuring import Benchmark, Program, Timer, Work, counted, is_one_processor, peers_can_run, timed
from hrl_jax.bench.results import Row
from hrl_jax.errors import InputError
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sampling import Alphabet, Sampling, sample
from hrl_jax.model.sharding import ROWS, put
from hrl_jax.progress import progress, say
from hrl_jax.rollout.runtime import Frozen
from hrl_jax.settings import Settings

LLAMA_BENCH = "llama-batched-bench"
_CACHE_TYPES = {"float32": "f32", "bfloat16": "bf16"}


class Sizes(NamedTuple):
    batch: int
    context: int  # the tokens in each row's own KV cache when decoding starts
    steps: int  # the tokens that each row decodes


def compare_decoding(timer: Timer, settings: Settings, frozen: Frozen, mesh: Mesh, peer: bool) -> list[Row]:
    """Times the decoding of a batch of full-length replies halfway through a dialogue, without reading the prompts."""
    core, context = frozen.cores.target, frozen.target.longest(settings.writer.tokens) // 2
    sizes = Sizes(batch=settings.episodes, context=context, steps=settings.target.tokens)
    if peer and (reason := _why_no_llama_cpp(core, mesh)):
        say(f"llama.cpp is left out: {reason}")
        peer = False
    with TemporaryDirectory() as folder:
        with progress("Preparing to decode"):
            benchmarks = [decoding("ours", core, mesh, sizes)]
            if peer:
                benchmarks.append(_llama_cpp(core, Path(folder) / "model.gguf", sizes))
        rows = timer.compare("Timing decoding", benchmarks)[0]
    return [row | sizes._asdict() | {"tokens_per_second": row["tokens"] / row["seconds"]} for row in rows]


def _why_no_llama_cpp(core: Decoder, mesh: Mesh) -> str | None:
    if not peers_can_run(core):
        return "it is not compared on Gemma or in int8"
    if shutil.which(LLAMA_BENCH) is None:
        return f"{LLAMA_BENCH} is not on the PATH"
    if find_spec("gguf") is None:
        return "gguf is not installed"
    return None if jax.default_backend() == "cpu" and is_one_processor(mesh) else "it is compared only on one CPU"


def decoding(name: str, core: Decoder, mesh: Mesh, sizes: Sizes) -> Benchmark:
    """Compiles `sample`. Its cost does not depend on what the KV caches hold, so they hold random numbers."""
    spec, (batch, context, steps) = core.spec, sizes
    endless = Alphabet(jnp.ones(spec.vocab, bool), jnp.zeros(spec.vocab, bool))

    def decode(model: tuple[Decoder, Alphabet], seeds: Int[Array, " batch"], past: Cache, states: Array) -> Array:
        sampling = Sampling(model[1], temperature=jnp.float32(1))

        def one(seed: Array, past: Cache, state: Float[Array, " width"]) -> Int[Array, " tokens"]:
            # The first token comes from `state`, with no pass through the layers.
            return sample(jax.random.key(seed), model[0], {}, (past,), state, sampling, steps + 1)[0].ids

        return jax.vmap(one)(seeds, past, states)

    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    shape, positions = (
        (batch, spec.layers, spec.kv_heads, context, spec.head_dim),
        np.tile(np.arange(context), (batch, 1)),
    )
    keys, values = (jnp.asarray(normal(shape), core.dtype) for _ in range(2))
    past = Cache(keys=keys, values=values, positions=jnp.asarray(positions), visible=jnp.ones(positions.shape, bool))
    arguments = put((core, endless), mesh), *put((np.arange(batch), past, normal((batch, spec.width))), mesh, ROWS)
    program = Program(counted(mesh, decode), *arguments)

    def work() -> Work:
        return Work(batch * steps, round(program.flops.sum()))

    return Benchmark(name, partial(program, *arguments), program.compile_seconds, program.memory_bytes, work)


def _llama_cpp(core: Decoder, path: Path, sizes: Sizes) -> Benchmark:
    """Prepares llama.cpp, with its fused attention on or off, whichever is faster. It does not sample its logits."""
    from hrl_jax.bench.gguf_file import write_gguf  # gguf is optional

    write_gguf(core, path)
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()  # as XLA counts
    room, cache_type = 256 * -(-(sizes.context + sizes.steps) // 256), _CACHE_TYPES[core.dtype.name]
    options = {"-m": path, "-npl": sizes.batch, "-npp": sizes.context, "-ntg": sizes.steps, "-c": sizes.batch * room}
    options |= {"-t": threads, "-ctk": cache_type, "-ctv": cache_type, "-ngl": 0, "--output-format": "jsonl"}

    def run(fused: str) -> dict[str, Any]:
        command = [LLAMA_BENCH, *(str(word) for option in options.items() for word in option), "-fa", fused]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise InputError(f"{LLAMA_BENCH} failed; --nopeer leaves it out. It said: {done.stderr.strip()[-500:]}")
        return json.loads(lines[-1])

    seconds, fused = timed(lambda: min(("on", "off"), key=lambda fused: run(fused)["t_tg"]))
    work, note = Work(sizes.batch * sizes.steps, 0), f"{threads} threads, flash attention {fused}"
    return Benchmark("llama.cpp", partial(run, fused), seconds, lambda: 0, lambda: work, note, itemgetter("t_tg"))
