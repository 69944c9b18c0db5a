"""Makes the PyTorch peer as fast as it gets on this machine, and enters it in a race."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import torch
from torch import Tensor

from hrl_jax.bench.timing import Entrant, timed
from hrl_jax.bench.torch_peer import TorchPeer
from hrl_jax.bench.workloads import Query
from hrl_jax.progress import say

_CHUNKS = (1, 2, 4, 8, 16, 32, 64, 128)
_TRIES, _PATIENCE = 3, 6.0  # a candidate's time is its best of so many tries, or of as many as start in so many seconds


@torch.inference_mode()
def tuned(peer: TorchPeer, query: Query, try_compile: bool) -> TorchPeer:
    """Chooses in turn the chunk, whether SDPA shares key-value heads, and whether to compile."""
    prefix, utterance, suffix, keep, labels = map(torch.from_dlpack, query)
    ids, rows = torch.cat([utterance, suffix], 1), keep.shape[0] * keep.shape[1]
    arguments = peer.prefill(prefix), ids, keep, labels

    def per_mask(candidate: TorchPeer) -> float:
        seconds: list[float] = []
        while len(seconds) < _TRIES and sum(seconds) < _PATIENCE:
            seconds.append(timed(lambda: replace(candidate, most_chunks=1).branches(*arguments).cpu())[0])
        return min(seconds) / (candidate.chunk_tokens // ids.shape[1])

    times: dict[int, float] = {}
    for chunk in sorted({min(chunk, rows) for chunk in _CHUNKS}):
        times[chunk] = per_mask(replace(peer, chunk_tokens=chunk * ids.shape[1]))
        if chunk > 2 * min(times, key=times.__getitem__):  # two doublings brought nothing
            break
    chunk = min(times, key=times.__getitem__)
    best = replace(peer, chunk_tokens=chunk * ids.shape[1], note=f"chunk {chunk}")
    best = min(best, replace(best, shares_heads=True, note=f"{best.note}, GQA"), key=per_mask)
    if not try_compile:
        return best
    compiled = replace(best, model=_compiled(peer.model), note=f"{best.note}, compiled")
    try:
        replace(compiled, most_chunks=1).cached(query)
    except torch._dynamo.exc.ShortenTraceback as error:  # no C++ compiler, or no Triton
        say(f"torch.compile failed, so the peer runs without it: {str(error).splitlines()[0]}")
        return best
    return min(best, compiled, key=per_mask)


def torch_entrant(
    name: str, method: Callable[..., Tensor], peer: TorchPeer, *arguments: Any, tuning_seconds: float = 0
) -> Entrant:
    """A rehearsal warms `method` up and gives its memory."""

    @torch.inference_mode()
    def run(peer: TorchPeer) -> Any:
        peer.work = []
        return method(peer, *arguments).cpu().numpy()

    peak = peak_memory(lambda: run(replace(peer, most_chunks=1)))
    own = replace(peer)
    return Entrant(
        name, partial(run, own), tuning_seconds, peak, lambda: jax.tree.map(lambda *x: sum(x), *own.work), peer.note
    )


def peak_memory(run: Callable[[], Any]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _compiled(model: Any) -> Any:
    """The same weights, with the norms and MLPs compiled. Attention is one kernel already."""
    torch.compiler.reset()
    model = sharing_weights(model)
    for layer in model.layers:
        for module in layer.mlp, layer.input_layernorm, layer.post_attention_layernorm:
            module.compile(dynamic=True)
    return model
