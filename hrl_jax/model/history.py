"""A role's KV cache of the dialogue, which grows with each turn, and the packing of an episode for training."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, layers_of
from hrl_jax.model.ragged import forward, forward_batch
from hrl_jax.model.tokens import Packed, Span, join, line, pack, take

T = TypeVar("T")
BranchStates = Float[Array, "*batch turns branch width"]


class Frame(NamedTuple):
    """The template tokens around a past turn. The turn's "block" is `lead <utterance> middle <reply> tail`."""

    lead: Span
    middle: Span
    tail: Span

    @property
    def size(self) -> int:
        return self.lead.size + self.middle.size + self.tail.size

    def block(self, utterance: Span, reply: Span) -> Span:
        return join(self.lead, utterance, self.middle, reply, self.tail)

    def before(self, utterances: Span, replies: Span, turn: Int[Array, ""]) -> Span:
        """Returns the turns before `turn`, with template tokens, as one span sized for all turns but the last."""
        ids, real = take(jax.vmap(self.block)(utterances, replies), slice(-1))
        return Span(ids.ravel(), jnp.ravel(real & (jnp.arange(len(ids)) < turn)[:, None]))

    def ids(self, turns: Iterable[tuple[list[int], list[int]]]) -> list[int]:
        """Returns the unpadded ids of `turns`, which are (utterance, reply) pairs, with their template tokens."""
        lead, middle, tail = (span.tolist() for span in self)
        return [token for utterance, reply in turns for token in (*lead, *utterance, *middle, *reply, *tail)]

    def in_messages(self, turns: Iterable[tuple[list[int], list[int]]]) -> list[bool]:
        """Returns, for each token of `ids(turns)`, whether it comes from a message and not from the template."""
        return [token < 0 for token in self.ids(([-1] * len(first), [-1] * len(second)) for first, second in turns)]


def open_history(core: Decoder, adapter: Adapter, opening: Span, room: int) -> Cache:
    """Returns the KV cache of `opening`, the tokens before a dialogue, with space for `room` more tokens."""
    return Cache.empty(core.spec, room + opening.size, core.dtype).write(
        forward(core, adapter, line(opening)).cache, room
    )


def extend_history(core: Decoder, adapter: Adapter, history: Cache, block: Span, turn: Int[Array, ""]) -> Cache:
    """Returns the KV cache `history` with `block`, the tokens of turn number `turn`, computed and added."""
    return history.write(forward(core, adapter, line(block), (history,)).cache, turn * block.size)


def unread_tokens(turn: Int[Array, ""], opening: Span, previous: Span) -> Span:
    """Returns what a role has yet to read when `turn` begins: `opening` at turn 0, and later the `previous` turn.

    Both are padded to one size, so that one compiled pass reads either. The padding is on the left, so that in a KV
    cache the tokens lie directly before those of `turn`.
    """
    size = max(opening.size, previous.size)
    choices = (jax.tree.map(lambda x: jnp.pad(x, (size - len(x), 0)), span) for span in (opening, previous))
    return jax.tree.map(partial(jnp.where, turn == 0), *choices)


def unless_last(turn: Int[Array, ""], turns: int, extend: Callable[[T], T], caches: T) -> T:
    """Returns `extend(caches)`, except in the last turn: nothing follows it, so the KV caches have no room for it."""
    return caches if turns == 1 else jax.lax.cond(turn < turns - 1, extend, lambda same: same, caches)


def read_as_each(core: Decoder, adapters: Sequence[Adapter], histories: Sequence[Cache], span: Span) -> list[Cache]:
    """Returns the KV cache of `span` under each adapter. The layers below all the adapters run only once."""
    tokens, roles = line(span), zip(adapters, histories, strict=True)
    frozen = core.spec.layers - (layers_of(*adapters) or core.spec.layers)
    if not frozen or len(adapters) == 1:
        return [forward(core, adapter, tokens, (history,)).cache for adapter, history in roles]
    lower, top = forward(core, {}, tokens, (histories[0],), layers=range(frozen)), range(frozen, core.spec.layers)

    def whole(adapter: Adapter, history: Cache) -> Cache:
        upper = forward(core, adapter, tokens, (history,), layers=top, stream=lower.hidden_states).cache
        keys, values = (jnp.concatenate(parts) for parts in zip(lower.cache[:2], upper[:2], strict=True))
        return upper._replace(keys=keys, values=values)

    return [whole(*role) for role in roles]


class Replay(NamedTuple):
    """A played episode, packed into one sequence for the update.

    The sequence holds `opening`, each turn's tokens of the dialogue (`blocks`), and a continuation for each turn
    (`branches`). It forms a tree: `branches[t]` attends only to itself, `opening` and `blocks[:t]`.
    """

    opening: Span
    blocks: Span  # with a leading axis of turns; the last turn's is never read
    branches: Span
    stream: Float[Array, "*batch tokens width"] | None = None  # the input of the lowest layer that has an adapter

    @classmethod
    def of(cls, opening: Span, blocks: Span, branches: Span, wanted: Bool[Array, " turns"]) -> "Replay":
        """Returns one episode's tree, in which all that the `wanted` turns do not need is padding."""
        later = wanted.sum() - jnp.cumsum(wanted) > 0
        return cls(opening.when(wanted.any()), blocks.when(later), branches.when(wanted))

    def packed(self) -> Packed:
        turns = len(self.branches.ids)
        trunk = [self.opening, *(take(self.blocks, turn) for turn in range(turns - 1))]
        branches = [take(self.branches, turn) for turn in range(turns)]
        return pack([*trunk, *branches], [*range(-1, turns - 1), *range(turns)])

    def through_frozen_layers(self, core: Decoder, adapted_layers: int) -> "Replay":
        """Runs one episode through the layers that have no adapter, whose result serves every role and epoch."""
        if not 0 < adapted_layers < core.spec.layers:
            return self
        frozen = range(core.spec.layers - adapted_layers)
        return self._replace(stream=forward(core, {}, self.packed(), layers=frozen).hidden_states)

    def shortened(self, size: int) -> "Replay":
        """Returns this replay of one episode, with each turn's branch cut to its first `size` token slots."""
        branches, stream = take(self.branches, np.s_[:, :size]), self.stream
        if stream is not None:
            kept = self._by_branch(stream)[:, :size].reshape(-1, stream.shape[-1])
            stream = jnp.concatenate([stream[: -self.branches.ids.size], kept])
        return self._replace(branches=branches, stream=stream)

    def read(self, core: Decoder, adapter: Adapter) -> BranchStates:
        """Returns the hidden states of one episode's branches, with no gradient."""
        return self._by_branch(forward(core, adapter, self.packed()).hidden_states)

    def read_frozen(self, core: Decoder, adapted_layers: int) -> BranchStates:
        """Does `read` with no adapter, going on from the result of `through_frozen_layers`."""
        layers = range(0 if self.stream is None else core.spec.layers - adapted_layers, core.spec.layers)
        return self._by_branch(forward(core, {}, self.packed(), layers=layers, stream=self.stream).hidden_states)

    def run(self, core: Decoder, adapter: Adapter) -> BranchStates:
        """Returns the hidden states of each turn's branch, for a batch of episodes.

        Unlike `read`, it can be differentiated with respect to `adapter`.
        """
        first = 0 if self.stream is None else core.spec.layers - layers_of(adapter)
        tokens = jax.vmap(Replay.packed)(self)
        return self._by_branch(forward_batch(core, adapter, tokens, first_layer=first, stream=self.stream))

    def _by_branch(self, states: Float[Array, "*batch tokens width"]) -> BranchStates:
        turns, size = self.branches.ids.shape[-2:]
        return states[..., -turns * size :, :].reshape(*self.branches.ids.shape, -1)
