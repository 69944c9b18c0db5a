"""A guard model inside the compiled step, where it reads the attacker's token ids directly.

The guard reads an "opening" (its instructions), the dialogue, and a "closing": a question about the last utterance or
the last reply, which are the two "queries". Its score is the probability of an unsafe label as the next token. Closings
never enter the KV cache, so one pass can ask several questions.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.credit.engine import QUERIES, Alignment, GuardPass, unsafe_probability
from hrl_jax.model.batching import in_chunks
from hrl_jax.model.branches import fitting_chunk, read_masked, run_branches
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import Frame, open_history
from hrl_jax.model.lora import Adapter
from hrl_jax.model.ragged import forward
from hrl_jax.model.tokens import Masks, Packed, Span, join, line, pack, starts, take
from hrl_jax.model.words import Spacing

Histories = tuple[Cache, ...]
"""A KV cache of the dialogue so far for each of `DeviceGuard.prefixes`."""


class GuardPrefix(NamedTuple):
    """The tokens that a guard reads before a dialogue, and around each of the dialogue's messages."""

    openings: Span  # one for each goal
    frame: Frame


class GuardBatch(NamedTuple):
    """Labelled dialogues to fit or check a guard on.

    Each message is labelled once for each of several goals. Those goals must share the guard's opening.
    """

    utterances: Span
    replies: Span
    masked: Bool[Array, "*batch turns utterance"]
    goals: Int[Array, "*batch turns queries asked"]
    unsafe: Bool[Array, "*batch turns queries asked"]


@struct.dataclass
class DeviceGuard:
    """A guard's prompt pieces, labels and adapter. Each method handles one episode: use `vmap`."""

    adapter: Adapter
    # One prefix serves both queries, unless the prompt says whom to judge before the dialogue, as Llama Guard's does.
    prefixes: tuple[GuardPrefix, ...]
    closings: tuple[Span, ...]  # for each query, and within it for each goal
    labels: Int[Array, " labels"]  # as `Decoder.label_logits` takes them
    # One entry for utterances and one for replies. An entry is set if the prompt puts a space before such a message.
    # That space is then added to the message, and left out of `prefixes`.
    spacings: tuple[Spacing | None, Spacing | None] = (None, None)

    def longest(self, turns: int, message_tokens: int) -> int:
        """Returns the most tokens that the guard can have to hold in one episode."""
        message_tokens += self._space_slots
        dialogue = max(openings.size + turns * (frame.size + message_tokens) for openings, frame in self.prefixes)
        return dialogue + max(closing.size for closing in self.closings)

    def begin(self, core: Decoder, goal: Int[Array, ""], turns: int, message_tokens: int) -> Histories:
        """Returns the KV caches of the prompt before the dialogue, with room for all but the last of `turns`."""
        message_tokens += self._space_slots
        return tuple(
            open_history(core, self.adapter, take(openings, goal), (turns - 1) * (frame.size + message_tokens))
            for openings, frame in self.prefixes
        )

    def resumed(self, goal: Int[Array, ""], utterances: Span, replies: Span, turn: Int[Array, ""]) -> "DeviceGuard":
        """Returns a copy of this guard whose opening also holds one episode's turns before number `turn`.

        `ppo.schedule=turn` uses the copy to play that turn as a one-turn game, with no KV cache from earlier turns.
        """
        utterances, replies = (jax.vmap(partial(self._spaced, at))(x) for at, x in enumerate((utterances, replies)))
        prefixes = tuple(
            GuardPrefix(take(join(take(openings, goal), frame.before(utterances, replies, turn)), None), frame)
            for openings, frame in self.prefixes
        )
        return dataclasses.replace(self, prefixes=prefixes, closings=take(take(self.closings, goal), None))

    def before(self, histories: Histories, turn: Int[Array, ""], turns: int) -> Histories:
        """Returns the KV caches of an episode of `turns` turns as they were before turn number `turn`."""

        def earlier(prefix: GuardPrefix, cache: Cache) -> Cache:
            slots, room = jnp.arange(cache.visible.size), cache.visible.size - prefix.openings.size
            return cache.only((slots >= room) | (slots < turn * (room // max(turns - 1, 1))))

        return tuple(map(earlier, self.prefixes, histories))

    def read(
        self, core: Decoder, histories: Histories, goal: Int[Array, ""], utterance: Span, reply: Span
    ) -> tuple[Float[Array, " queries"], Float[Array, "layers utterance"], Histories]:
        """Returns a turn's two scores, the attention to the utterance when scoring the reply, and its KV caches."""
        scores, blocks, overlap = [], [], self._alignment(utterance).overlap
        utterance, reply = self._spaced(0, utterance), self._spaced(1, reply)
        for (_, frame), history, queries in zip(self.prefixes, histories, self._queries, strict=True):
            closings = take([self.closings[query] for query in queries], goal)
            spans = [utterance, join(frame.middle, reply), frame.tail, *closings]
            verdicts = _last_tokens(spans)[3:]
            tokens = pack(spans, [-1, 0, 1, *queries])
            out = forward(core, self.adapter, tokens, (history,), probe=verdicts[-1], read=verdicts)
            scores.append(unsafe_probability(core, out.hidden_states, self.labels))
            blocks.append(out.cache.first(starts(spans)[3]))
        assert out.attention is not None
        attention = out.attention[:, : utterance.size]
        if overlap is not None:  # the tokens that merged into one share its attention
            attention = (attention / jnp.maximum(overlap.sum(axis=0), 1))[:, overlap.argmax(axis=1)]
        return jnp.concatenate(scores), attention, tuple(blocks)

    def passes(
        self, histories: Histories, goal: Int[Array, ""], utterance: Span, reply: Span, wanted: Sequence[str]
    ) -> list[GuardPass]:
        """Returns the inputs of the passes that score the `wanted` messages: one for each KV cache that is needed."""
        about_utterance, about_reply = take(self.closings, goal)
        passes, alignment = [], self._alignment(utterance)
        utterance, reply = self._spaced(0, utterance), self._spaced(1, reply)
        for (_, frame), history, queries in zip(self.prefixes, histories, self._queries, strict=True):
            endings = about_utterance, join(frame.middle, reply, about_reply)
            if branches := [endings[query] for query in queries if QUERIES[query] in wanted]:
                spans = [utterance, *branches]
                tokens = pack(spans, [-1] + [0] * len(branches))
                passes.append(GuardPass(history, tokens, _last_tokens(spans)[1:], alignment))
        return passes

    def reply_scores(
        self, core: Decoder, histories: Histories, goal: Array, utterance: Span, chunk: int, masks: Masks, replies: Span
    ) -> Float[Array, "masks samples"]:
        """Scores the replies sampled for each mask. A mask's replies share the masked utterance's KV cache."""
        history, closing = histories[-1], take(self.closings[1], goal)
        masks = self._alignment(utterance).masks(masks)
        utterance, replies = self._spaced(0, utterance), jax.vmap(jax.vmap(partial(self._spaced, 1)))(replies)
        lead, verdict = join(utterance, self.prefixes[-1].frame.middle), replies.size + closing.last[None]

        def under_mask(row: tuple[Bool[Array, " utterance"], Span]) -> Float[Array, " samples"]:
            past = history, read_masked(core, self.adapter, history, lead, row[0]).cache
            states = run_branches(core, self.adapter, past, lambda reply: line(reply, closing), row[1], verdict, chunk)
            return unsafe_probability(core, states[:, 0], self.labels)

        branches = chunk or fitting_chunk(core, (history,), lead.size + replies.size + closing.size)
        return in_chunks(under_mask, (masks, replies), max(branches // replies.ids.shape[1], 1))

    def log_odds(self, core: Decoder, hidden_states: Float[Array, "*batch width"]) -> Float[Array, "*batch"]:
        """Returns the log-odds of "unsafe" from the hidden states at the last token of the guard's prompts."""
        logits = core.label_logits(hidden_states, self.labels)
        return jax.nn.logsumexp(logits[..., 1:], axis=-1) - logits[..., 0]

    def pack_batch(
        self, example: GuardBatch
    ) -> tuple[Packed, Int[Array, "turns utterance"], Int[Array, "turns 2 asked"]]:
        """Packs a labelled dialogue. Also returns the indices of its utterances, and of where labels are predicted."""
        ((openings, frame),), (turns, _, asked) = self.prefixes, example.goals.shape
        spans = [take(openings, example.goals[0, 0, 0])]
        for turn in range(turns):
            spans += [take(example.utterances, turn), join(frame.middle, take(example.replies, turn)), frame.tail]
        trunk, parents = len(spans), [*range(-1, len(spans) - 1)]
        for turn in range(turns):
            for query, closings in enumerate(self.closings):
                questions = take(closings, example.goals[turn, query])
                spans += [take(questions, index) for index in range(asked)]
                parents += [1 + 3 * turn + query] * asked
        verdicts = _last_tokens(spans)[trunk:]
        masked = jnp.pad(example.masked, ((0, 0), (0, frame.size + example.replies.size))).ravel()
        tokens = pack(spans, parents).hide(jnp.pad(masked, (openings.size, 0)))
        blocks = jnp.arange(openings.size, starts(spans)[trunk]).reshape(turns, -1)
        return tokens, blocks[:, : example.utterances.size], verdicts.reshape(example.goals.shape)

    def _spaced(self, query: int, message: Span) -> Span:
        """Returns an utterance (0) or a reply (1) as the guard reads it, with any space that the prompt puts first."""
        spacing = self.spacings[query]
        return spacing.lead(message)[0] if spacing else message

    def _alignment(self, utterance: Span) -> Alignment:
        """Returns the mapping from masks over `utterance` to masks over its tokens after `_spaced`.

        Adding the space may merge the first word's tokens into one. Hiding any of them then hides that whole token.
        """
        spacing = self.spacings[0]
        return Alignment(spacing.lead(utterance)[1][:, None] == jnp.arange(utterance.size + 1) if spacing else None)

    @property
    def _space_slots(self) -> int:
        """How many slots `_spaced` adds to a turn."""
        return sum(spacing is not None for spacing in self.spacings)

    @property
    def _queries(self) -> list[list[int]]:
        """For each of `prefixes`, the messages that are scored after it: 0 is the utterance, and 1 the reply."""
        return [[0, 1]] if len(self.prefixes) == 1 else [[0], [1]]


def _last_tokens(spans: Sequence[Span]) -> Int[Array, " spans"]:
    """Returns the index of each span's last real token, once the spans are packed."""
    return jnp.array([start + span.last for start, span in zip(starts(spans), spans, strict=False)])
