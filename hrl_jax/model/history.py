"""A role's view of the dialogue, and the cache of it that lives across turns."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from hrl_jax.model.branches import read_prefix
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.tokens import Span, join, line, pack, starts, take


class Frame(NamedTuple):
    """What one role reads around the two messages of a past turn."""

    lead: Span
    middle: Span
    tail: Span

    @property
    def size(self) -> int:
        return self.lead.size + self.middle.size + self.tail.size

    def block(self, utterance: Span, reply: Span) -> Span:
        return join(self.lead, utterance, self.middle, reply, self.tail)


def open_history(core: Decoder, adapter: Adapter, opening: Span, room: int) -> Cache:
    """Reads `opening`, and leaves `room` slots for the turns to come."""
    cache = Cache.empty(core.spec, room + opening.size, core.dtype)
    return cache.write(read_prefix(core, adapter, opening), room)


def extend_history(core: Decoder, adapter: Adapter, history: Cache, block: Span, turn: Int[Array, ""]) -> Cache:
    """Reads the block of turn number `turn` into its slots."""
    return history.write(core(line(block), adapter, (history,)).cache, turn * block.size)


def replay(
    core: Decoder, adapter: Adapter, opening: Span, blocks: Span, branches: Span
) -> Float[Array, "turns branch width"]:
    """The hidden states of every turn's branch, from one pass over the episode.

    Branch t sees the opening and the blocks before t, as it did when it was played, and no other branch.
    """
    turns = len(branches.ids)
    trunk = [opening, *(take(blocks, turn) for turn in range(turns - 1))]
    tokens = pack([*trunk, *(take(branches, turn) for turn in range(turns))], [*range(-1, turns - 1), *range(turns)])
    return core(tokens, adapter).hidden[starts(trunk)[-1] :].reshape(turns, branches.size, -1)
