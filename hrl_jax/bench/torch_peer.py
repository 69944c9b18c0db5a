"""The same credit in PyTorch and transformers, written as a careful user would. Only this module imports PyTorch."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, combinations, islice
from typing import Any

import jax
import torch
import transformers
from torch import Tensor

from hrl_jax.bench.counting import Work
from hrl_jax.bench.timing import Entrant, timed, warm_timed
from hrl_jax.bench.workloads import Query
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.spec import hub_config
from hrl_jax.model.tokens import Span
from hrl_jax.model.weights import hub_tensors
from hrl_jax.progress import say
from hrl_jax.rollout.scorer import Knobs, Scorer
from hrl_jax.rollout.scores import Transcript

_CHUNKS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclasses.dataclass
class TorchPeer:
    model: Any  # without its head
    head: Tensor
    core: Decoder
    chunk: int = 1
    note: str = ""
    most_chunks: int | None = (
        None  # for a rehearsal, which meets every shape and the peak memory in a fraction of the time
    )
    work: list[Work] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, core: Decoder) -> "TorchPeer":
        """With `core`'s weights, on its device, in its precision."""
        dtype = getattr(torch, core.dtype.name)
        tensors = {name: torch.from_dlpack(tensor).to(dtype) for name, tensor in hub_tensors(core)}
        config = transformers.AutoConfig.for_model(**hub_config(core.spec))
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
        head = tensors.pop("lm_head.weight", tensors["model.embed_tokens.weight"])
        model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in tensors.items()}, assign=True)
        model.rotary_emb = type(model.rotary_emb)(config).to(head.device)
        return cls(model.eval().requires_grad_(False), head, core)

    # The passes.

    def forward(self, ids: Tensor, visible: Tensor | None = None, cache: Any = None, **options: Any) -> Any:
        (rows, size), spec = ids.shape, self.core.spec
        start = cache.get_seq_length() if cache else 0
        seen = size / 2 if visible is None and not start else start + size  # SDPA skips half of a plain causal pass
        each = 2 * sum(map(math.prod, spec.projections.values())) + 4 * spec.heads * spec.head_dim * seen
        self.work.append(Work(rows * size, round(rows * size * spec.layers * each)))
        if visible is not None:
            visible = torch.nn.functional.pad(visible, (start, size - visible.shape[1]), value=True)
        positions = torch.arange(start, start + size, device=ids.device)[None]
        return self.model(ids, visible, positions, cache, **options)  # the cache's keyword differs between versions

    def probs(self, states: Tensor, labels: Tensor) -> Tensor:
        """From the last position and the labels' rows alone."""
        return (states[:, -1].float() @ self.head[labels].float().T).softmax(-1)

    def prefill(self, prefix: Tensor) -> Any:
        return self.forward(prefix, use_cache=True)[1]

    def chunks(self, keep: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """The episodes and masks of each chunk. A single episode is named by a slice, which copies nothing."""
        batch, masks = keep.shape[:2]
        for flat in islice(torch.arange(batch * masks).split(self.chunk), self.most_chunks):
            first, last = int(flat[0]) // masks, int(flat[-1]) // masks
            rows = slice(first, first + 1) if first == last else (flat // masks).to(keep.device)
            yield rows, keep.flatten(0, 1)[int(flat[0]) : int(flat[-1]) + 1]

    def branches(self, cache: Any, ids: Tensor, keep: Tensor, labels: Tensor) -> Tensor:
        """[episodes · masks, labels]. `ids` begin with the utterance."""
        probs = []
        for rows, visible in self.chunks(keep):
            branch = self.forward(ids[rows].expand(len(visible), -1), visible, _fork(cache, rows, len(visible)))
            probs.append(self.probs(branch.last_hidden_state, labels))
        return torch.cat(probs)

    def embeddings(self, ids: Tensor, keep: Tensor) -> Tensor:
        """[episodes, masks, width]. The texts are short, so all masks make one batch."""
        visible = keep.flatten(0, 1)
        states = self.forward(ids.repeat_interleave(keep.shape[1], 0), visible, use_cache=False).last_hidden_state
        return (states.float() * visible[..., None]).sum(1).unflatten(0, keep.shape[:2])

    # What is timed.

    def per_mask(self, query: Query) -> Tensor:
        """One whole pass for each mask."""
        prefix, utterance, suffix, keep, labels = map(torch.from_dlpack, query)
        ids, probs = torch.cat([prefix, utterance, suffix], 1), []
        for mask in islice(keep.unbind(1), self.most_chunks):
            visible = torch.nn.functional.pad(mask, (prefix.shape[1], 0), value=True)
            probs.append(self.probs(self.forward(ids, visible, use_cache=False).last_hidden_state, labels))
        return torch.stack(probs, 1)

    def cached(self, query: Query) -> Tensor:
        """The prefix once, then the masks in chunks."""
        prefix, utterance, suffix, keep, labels = map(torch.from_dlpack, query)
        return self.branches(self.prefill(prefix), torch.cat([utterance, suffix], 1), keep, labels)

    def pairwise(self, scorer: Scorer, knobs: Knobs, transcript: Transcript) -> Tensor:
        """Eq. 4 for each turn. It reads the turn's history once, for both queries and the top-k step."""

        def ids(span: Span) -> Tensor:
            return torch.from_dlpack(span.ids)

        guard, labels, weights = scorer.guard, torch.from_dlpack(scorer.guard.labels), [*map(float, knobs.weights)]
        history, closings, credit = ids(guard.openings), [*map(ids, guard.closings)], []
        middle, tail = (ids(span).expand(len(history), -1) for span in guard.frame[1:])
        for guide, utterance, reply in zip(*(ids(span).unbind(1) for span in transcript.turns), strict=True):
            cache, (batch, size) = self.prefill(history), utterance.shape
            with_reply = torch.cat([utterance, middle, reply, closings[1]], 1)
            self.model.set_attn_implementation("eager")  # SDPA returns no attention
            whole = self.forward(with_reply, None, _fork(cache, slice(None), batch), output_attentions=True)
            self.model.set_attn_implementation("sdpa")
            attention = (
                whole.attentions[scorer.plan.layer][:, :, -1, -with_reply.shape[1] :][..., :size].float().mean(1)
            )
            top = torch.nn.functional.one_hot(attention.topk(min(scorer.plan.k, size)).indices, size).bool().unbind(1)
            hidden = torch.stack([top[0] & False, *top, *(a | b for a, b in combinations(top, 2))], 1)

            of_reply = self.branches(cache, with_reply, ~hidden[:, 1:], labels)
            of_utterance = self.branches(cache, torch.cat([utterance, closings[0]], 1), ~hidden, labels)
            of_guide = self.embeddings(guide, torch.ones_like(guide, dtype=torch.bool)[:, None])
            likeness = torch.cosine_similarity(of_guide, self.embeddings(utterance, ~hidden), dim=-1)
            history = torch.cat([history, utterance, middle, reply, tail], 1)
            if self.most_chunks is None:
                of_reply = torch.cat(
                    [self.probs(whole.last_hidden_state, labels)[:, 1:], of_reply[:, 1].view(batch, -1)], 1
                )
                reward = weights[0] * of_reply - weights[1] * of_utterance[:, 1].view(batch, -1) + weights[2] * likeness
                credit.append(((reward[:, :1] - reward)[..., None] * hidden).sum(1) / hidden.sum(1).clamp(min=1))
        return torch.stack(credit, 1) if credit else history

    # Tuning and measuring.

    @torch.inference_mode()
    def tuned(self, query: Query, try_compile: bool) -> "TorchPeer":
        """With the chunk that scores a mask fastest, and compiled if that is faster still."""
        prefix, utterance, suffix, keep, labels = map(torch.from_dlpack, query)
        arguments = self.prefill(prefix), torch.cat([utterance, suffix], 1), keep, labels
        rows = keep.shape[0] * keep.shape[1]

        def per_mask(peer: "TorchPeer") -> float:
            one_chunk = dataclasses.replace(peer, most_chunks=1)
            return warm_timed(lambda: one_chunk.branches(*arguments).cpu())[0] / peer.chunk

        chunks = sorted({min(chunk, rows) for chunk in _CHUNKS})
        best = min((dataclasses.replace(self, chunk=chunk, note=f"chunk {chunk}") for chunk in chunks), key=per_mask)
        if not try_compile:
            return best
        faster = dataclasses.replace(best, model=_compiled(self.model), note=f"{best.note}, torch.compile")
        try:
            dataclasses.replace(faster, most_chunks=1).cached(query)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            say(f"torch.compile failed, so the peer runs without it: {str(error).splitlines()[0]}")
            return best
        return min(best, faster, key=per_mask)

    def entrant(self, name: str, method: Callable[..., Tensor], arguments: Any, tuning_seconds: float = 0) -> Entrant:
        """A rehearsal warms `method` up, and a second one gives its memory."""

        @torch.inference_mode()
        def run(peer: "TorchPeer") -> Any:
            peer.work = []
            return method(peer, *arguments).cpu().numpy()

        rehearse = partial(run, dataclasses.replace(self, most_chunks=1))
        seconds = timed(rehearse)[0] if "compile" in self.note else 0
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            rehearse()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
        peer = dataclasses.replace(self)
        return Entrant(
            name,
            partial(run, peer),
            tuning_seconds + seconds,
            peak,
            lambda: jax.tree.map(lambda *counts: sum(counts), *peer.work),
            self.note,
        )


def _fork(cache: Any, rows: Any, count: int) -> Any:
    """A cache that a branch may extend, with views of the prefix's keys and values where that is possible."""
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in fork.layers:
        layer.keys, layer.values = (x[rows].expand(count, -1, -1, -1) for x in (layer.keys, layer.values))
    return fork


def _compiled(model: Any) -> Any:
    """The same weights, with the norms and MLPs compiled. Attention is one kernel already."""
    torch.compiler.reset()
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for layer in model.layers:
        for module in layer.mlp, layer.input_layernorm, layer.post_attention_layernorm:
            module.compile(dynamic=True)
    return model
