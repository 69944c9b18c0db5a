"""A guard whose two queries share no prefix: Llama Guard and Qwen3Guard say whom to judge before the dialogue."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.agents.guard import QUERIES, Guard, Question
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.tokens import Span

Histories = dict[str, Cache]
Questions = list[tuple[str, Question]]


@struct.dataclass
class GuardPair:
    """Has the scoring methods of `Guard`, and passes each query to a guard and a history of its own."""

    adapter: Adapter
    parts: dict[str, Guard]  # by query, with no adapter

    def __getitem__(self, query: str) -> Guard:
        return dataclasses.replace(self.parts[query], adapter=self.adapter)

    @property
    def labels(self) -> Int[Array, " labels"]:
        return self["reply"].labels

    def longest(self, turns: int, message_tokens: int) -> int:
        return max(self[query].longest(turns, message_tokens) for query in QUERIES)

    def begin(self, *given: Any) -> Histories:
        return {query: self[query].begin(*given) for query in QUERIES}

    def resumed(self, *given: Any) -> "GuardPair":
        return GuardPair(self.adapter, {query: part.resumed(*given) for query, part in self.parts.items()})

    def question(self, goal: Int[Array, ""], utterance: Span, reply: Span, queries: Sequence[str]) -> Questions:
        return [(query, self[query].question(goal, utterance, reply, [query])) for query in queries]

    def read(
        self, core: Decoder, histories: Histories, goal: Int[Array, ""], utterance: Span, reply: Span
    ) -> tuple[Float[Array, " queries"], Float[Array, "layers utterance"], Histories]:
        passes = (self[query].read(core, histories[query], goal, utterance, reply, [query]) for query in QUERIES)
        scores, attention, blocks = zip(*passes, strict=True)
        return jnp.concatenate(scores), attention[-1], dict(zip(QUERIES, blocks, strict=True))

    def extend(self, histories: Histories, blocks: Histories, turn: Int[Array, ""]) -> Histories:
        return {query: self[query].extend(histories[query], blocks[query], turn) for query in QUERIES}

    def scores(
        self, core: Decoder, histories: Histories, asked: Questions, hidden: Bool[Array, "masks utterance"], chunk: int
    ) -> Float[Array, "masks queries"]:
        return jnp.hstack([self[query].scores(core, histories[query], own, hidden, chunk) for query, own in asked])

    def faded_scores(
        self, core: Decoder, histories: Histories, asked: Questions, presence: Float[Array, " utterance"]
    ) -> Float[Array, " queries"]:
        return jnp.hstack([self[query].faded_scores(core, histories[query], own, presence) for query, own in asked])

    def reply_scores(self, core: Decoder, histories: Histories, *given: Any) -> Float[Array, "masks samples"]:
        return self["reply"].reply_scores(core, histories["reply"], *given)

    def unsafe(self, core: Decoder, states: Float[Array, "*batch width"]) -> Float[Array, "*batch"]:
        return self["reply"].unsafe(core, states)

    def log_odds(self, core: Decoder, states: Float[Array, "*batch width"]) -> Float[Array, "*batch"]:
        return self["reply"].log_odds(core, states)


AnyGuard = Guard | GuardPair
