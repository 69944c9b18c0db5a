"""Times credit assignment: one guard query, each estimator on one turn, and a whole episode."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from hrl_jax.bench import workloads
from hrl_jax.bench.dialogues import by_turn
from hrl_jax.bench.measuring import Benchmark, Program, Timer, Work, chips_of, counted
from hrl_jax.bench.phases import Phases, unsupported_by_peer
from hrl_jax.bench.results import Row
from hrl_jax.bench.workloads import CLOSING, Options, Query, Shape
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.credit.engine import CreditHyper, CreditStatic, ModelTurn, Unmasked
from hrl_jax.credit.estimators import pairwise
from hrl_jax.credit.scoring import masked_label_probs
from hrl_jax.credit.turn import Estimator
from hrl_jax.guards.device import Histories
from hrl_jax.guards.scoring import (
    Context,
    Exchange,
    Scorer,
    Transcript,
    open_context,
    read_turn,
    score_episode,
    turn_inputs,
)
from hrl_jax.model.batching import in_chunks
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.flops import inner_programs, live_part, product_flops
from hrl_jax.model.kernels import fused_kernel
from hrl_jax.model.sharding import CACHES, ROWS, fetch, put
from hrl_jax.model.tokens import take
from hrl_jax.progress import progress, say
from hrl_jax.settings import Settings

_UNEVEN_ROWS = 4
_TERMS = {"utterance": "R(a|s)", "reply": "R(v|s,a)", "guide": "J"}  # the reward's terms, and the paper's symbols


class Cost:
    """The timing sections of `hrl-jax bench credit`. Each public method returns rows for one set of input sizes."""

    def __init__(self, core: Decoder, mesh: Mesh, settings: Settings, options: Options) -> None:
        self._settings, self._options, self._weights, self._mesh = settings, options, core, mesh
        self._static, self._hyper = CreditStatic.of(settings, pairwise), CreditHyper.of(settings)
        self._core = core.computing(self._static.dtype, self._static.fused)
        self._timer = Timer(self._static.dtype, mesh, options.repeats)
        self._torch_model = cache(self._tuned_torch_model)

    def query(self, shape: Shape, uneven: bool = False) -> list[Row]:
        """Times `masked_label_probs`, including its prefill, beside other implementations in PyTorch and JAX.

        With `uneven`, the batch's rows differ in length and start with the same tokens. Those rows are compared only
        with the PyTorch implementation that uses a KV cache.
        """
        shape = shape._replace(batch=math.lcm(shape.batch, _UNEVEN_ROWS)) if uneven else shape
        core, query = self._core, workloads.query(self._core.spec.vocab, shape, uneven)
        peers = [peer for peer in self._options.peers if peer == "cached" or not uneven]
        labels, arrays = np.asarray(query.labels), (*query[:4], *query.real)

        def ours(core: Decoder, *arrays: Array) -> Float[Array, "batch masks labels"]:
            masks = dict(zip(("prefix_mask", "utterance_mask", "suffix_mask"), arrays[4:], strict=False))
            return masked_label_probs(core, *arrays[:4], labels, chunk=self._static.chunk, **masks)

        with progress("Compiling and tuning"):
            benchmarks = [self._jax("ours", ours, core, *arrays)]
            if self._static.fused and fused_kernel(core.dtype, core.spec.head_dim):
                benchmarks.append(self._jax("ours, plain attention", ours, core.computing(core.dtype, False), *arrays))
            benchmarks += [self._torch_query(query, peer) for peer in ("cached", "loop") if peer in peers]
            if "vmap" in peers:
                whole = partial(_whole_sequences, ours)
                benchmarks.append(self._jax("JAX, whole sequences", whole, core.skipping("off"), *arrays))
        return self._time("Timing uneven rows" if uneven else "Timing one query", benchmarks, shape, same_output=True)

    def estimators(self, shape: Shape, estimators: Mapping[str, Estimator], parts: bool) -> list[Row]:
        """Times each estimator on one turn whose history is already in the KV cache, as it is in training."""
        scorer, (goals, exchanges, _) = workloads.episodes(self._weights, self._static, shape, turns=1)
        scorers = {name: scorer.but(estimator=estimator) for name, estimator in estimators.items()}
        prefill = self._batched(lambda scorer, goal: open_context(scorer, goal, 1, 0).guard)
        with progress("Compiling"):
            history = self._jax("reading the history", prefill, scorer, goals, out=(CACHES,))
            cache = history.run()  # guard and target have one model and one prompt here, so one cache
            inputs = Context(goals, cache, cache[0]), take(exchanges, np.s_[:, 0])
            turn, out = self._batched(self._turn), (ROWS, ROWS, (CACHES,))
            benchmarks = [self._jax(name, turn, scorers[name], *inputs, out=out) for name in scorers]
            if parts:
                top_k = self._jax("top-k step", self._batched(_read), scorer, *inputs, out=(ROWS, (CACHES,)))
                benchmarks += [history, top_k]
                for name in scorers:
                    benchmarks += self._parts(name, scorers[name], (*inputs, top_k.run()[0]))
        return self._time("Timing the estimators", benchmarks, shape)

    def episode(self, shape: Shape, builder: RuntimeBuilder | None) -> list[Row]:
        """Times the rewards and pairwise credit of whole episodes, beside PyTorch.

        The dialogues are played by `builder`'s models, and none ends early. With None, they are random and full.
        """
        turns, with_torch = self._settings.turns, "cached" in self._options.peers
        if builder is None:
            scorer, transcripts = workloads.episodes(self._weights, self._static, shape, turns)
        else:
            with progress("Playing dialogues"):
                phases = Phases(builder.settings, replace(builder.load(), mesh=self._mesh))
                scorer, transcripts = phases.frozen.scorer, Transcript.of(phases.output("generation").episode)
            if with_torch and (reason := unsupported_by_peer(builder.settings, phases.frozen, only_credit=True)):
                say(f"PyTorch is left out of the section episode: {reason}")
                with_torch = False
        ours = self._batched(lambda scorer, row: score_episode(jax.random.key(0), scorer, self._hyper, row).credit)
        with progress("Compiling and tuning"):
            benchmarks = [self._jax("ours", ours, scorer, transcripts)]
            if with_torch:
                benchmarks.append(self._torch_episodes(scorer, fetch(transcripts)))
        history = scorer.guard.longest(turns - 1, shape.utterance + transcripts.turns.reply.size) - CLOSING
        rows = self._time("Timing an episode", benchmarks, shape._replace(history=history), turns, same_output=True)
        return [row | {"turns": turns, "full_length": builder is None} for row in rows]

    def _parts(self, name: str, scorer: Scorer, inputs: tuple[Any, ...]) -> Iterator[Benchmark]:
        """Yields a benchmark of the estimator for each reward term alone, and one of only the target's replies."""
        credit = self._batched(self._credit)

        def products(*terms: str) -> int:
            return _products(jax.make_jaxpr(credit)(scorer.but(terms=terms, fused=False), *inputs))

        if of_target := products():
            yield self._jax(f"{name}: the target's replies", credit, scorer.but(terms=()), *inputs)
        for term, label in _TERMS.items():
            if products(term) > of_target:
                yield self._jax(f"{name}: {label}", credit, scorer.but(terms=(term,)), *inputs)

    def _turn(self, scorer: Scorer, context: Context, exchange: Exchange) -> Any:
        unmasked, block = _read(scorer, context, exchange)
        return self._credit(scorer, context, exchange, unmasked), unmasked.terms, block

    def _credit(self, scorer: Scorer, context: Context, exchange: Exchange, unmasked: Unmasked) -> Float[Array, " n"]:
        inputs = turn_inputs(scorer, context, exchange, unmasked)
        return ModelTurn(jax.random.key(0), scorer.static, self._hyper, inputs).credit()

    def _batched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Batches `function(scorer, *rows)` as the training step does."""
        return lambda scorer, *rows: in_chunks(lambda row: function(scorer, *row), rows, self._settings.memory.episodes)

    def _jax(self, name: str, function: Any, model: Decoder | Scorer, *inputs: Any, out: Any = ROWS) -> Benchmark:
        arguments, spec = (put(model, self._mesh), *put(inputs, self._mesh, ROWS)), self._core.spec
        program = Program(counted(self._mesh, function, out, scopes=["qkv"]), *arguments)

        def work() -> Work:
            """Returns the last run's FLOPs, and its number of tokens, inferred from the QKV projections' FLOPs."""
            per_token = 2 * math.prod(spec.matrix("qkv")) * spec.layers
            return Work(round(program.flops[0] / per_token), round(program.flops.sum()))

        return Benchmark(name, partial(program, *arguments), program.compile_seconds, program.memory_bytes, work)

    def _tuned_torch_model(self) -> Any:
        from hrl_jax.bench.torch_tuning import tuned  # PyTorch is optional

        return tuned(self._core, self._options.torch_compile)

    def _torch_query(self, query: Query, peer: str) -> Benchmark:
        from hrl_jax.bench.torch_credit import cached_query, uncached_query
        from hrl_jax.bench.torch_tuning import peak_memory, torch_benchmark

        name, function = ("prefix cached", cached_query) if peer == "cached" else ("a pass per mask", uncached_query)
        model, tokens = self._torch_model(), len(query.keep) * (query.utterance.shape[1] + query.suffix.shape[1])
        one_pass = query._replace(keep=query.keep[:, : -(-model.pass_tokens // tokens) if peer == "cached" else 1])
        memory = partial(peak_memory, partial(function, model, one_pass))
        return torch_benchmark(f"PyTorch, {name}", model, partial(function, model, query), memory)

    def _torch_episodes(self, scorer: Scorer, transcripts: Transcript) -> Benchmark:
        from hrl_jax.bench.torch_credit import TorchGuard
        from hrl_jax.bench.torch_tuning import peak_memory, torch_benchmark

        model, shape = self._torch_model(), transcripts.turns.utterance.ids.shape
        guard, dialogues = TorchGuard(model, scorer, self._hyper), by_turn(transcripts, np.ones(shape[:2], bool))

        def run() -> Float[np.ndarray, "episodes turns tokens"]:
            guard.begin()
            for turns in dialogues:
                guard.read(turns)
            return guard.credit(shape)

        def memory() -> int:
            return guard.reader.cache_bytes + peak_memory(partial(guard.credit, shape, slice(-1, None)))

        return torch_benchmark("PyTorch, caches kept", model, run, memory)

    def _time(
        self, label: str, benchmarks: list[Benchmark], shape: Shape, turns: int = 1, same_output: bool = False
    ) -> list[Row]:
        rows, outputs = self._timer.compare(label, benchmarks)
        for row, output in zip(rows, outputs, strict=True):
            row |= shape._asdict()
            row["chip_seconds_per_utterance"] = row["seconds"] * chips_of(self._mesh) / (shape.batch * turns)
            if same_output:
                row["difference"] = float(np.abs(np.ravel(fetch(output)) - np.ravel(fetch(outputs[0]))).max())
        return rows


def _read(scorer: Scorer, context: Context, exchange: Exchange) -> tuple[Unmasked, Histories]:
    return read_turn(scorer, context.goal, context.guard, exchange)


def _products(program: Any) -> int:
    """Counts the matrix products that are written in a jaxpr and whose results are used."""
    equations = live_part(program).eqns
    return sum(bool(product_flops(equation)) + sum(map(_products, inner_programs(equation))) for equation in equations)


def _whole_sequences(score: Callable[..., Array], core: Decoder, *arrays: Array) -> Float[Array, "batch masks labels"]:
    """Runs `score` on each whole masked sequence, with no prefix shared between masks.

    To prevent sharing, it passes an empty prefix, and passes all tokens but the last as the utterance.
    """
    prefix, utterance, suffix, keep = arrays
    ids = jnp.concatenate([prefix, utterance, suffix], axis=1)
    keep = jnp.pad(keep, ((0, 0), (0, 0), (prefix.shape[1], suffix.shape[1] - 1)), constant_values=True)
    return score(core, ids[:, :0], ids[:, :-1], ids[:, -1:], keep)
