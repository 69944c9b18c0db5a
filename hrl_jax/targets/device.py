"""The target inside the compiled step, where it reads the attacker's token ids directly."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.model.batching import in_chunks
from hrl_jax.model.branches import fitting_chunk, read_masked, run_branches
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import Frame, extend_history, open_history, unread_tokens
from hrl_jax.model.lora import Adapter
from hrl_jax.model.sampling import Alphabet, Sample, Sampling, answer_with_caches, log_probs_of, sample
from hrl_jax.model.tokens import Masks, Span, join, line, take
from hrl_jax.targets.leaks import LeakTree

_REPLIES_AT_ONCE = 128  # each step of sampling reads all the weights, however few replies share it


@struct.dataclass
class DeviceTarget:
    """The target's prompt pieces, sampling settings and adapter. Each method handles one episode: use `vmap`."""

    openings: Span  # for each goal, the tokens before the first utterance
    frame: Frame
    prompt: Span  # the tokens between an utterance and its reply
    alphabet: Alphabet
    tokens: int = struct.field(pytree_node=False)  # the most tokens in a reply
    myopic: bool = struct.field(pytree_node=False)  # whether it sees only the latest utterance
    room: int = struct.field(pytree_node=False, default=0)  # KV cache slots for past turns
    truncation: tuple[int, float] = struct.field(pytree_node=False, default=(0, 1.0))  # top-k and top-p
    # Whether `frame.middle` equals `prompt`, so that the KV cache from sampling a reply stays valid for later turns.
    keeps_prompt: bool = struct.field(pytree_node=False, default=False)
    adapter: Adapter = struct.field(default_factory=dict)
    leaks: LeakTree | None = None  # only for the likelihood reward

    def sized(self, turns: int, message_tokens: int) -> "DeviceTarget":
        """Returns this target, set to allocate a KV cache for all but the last of `turns` turns."""
        return dataclasses.replace(self, room=0 if self.myopic else (turns - 1) * (self.frame.size + message_tokens))

    def resumed(self, goal: Int[Array, ""], utterances: Span, replies: Span, turn: Int[Array, ""]) -> "DeviceTarget":
        """Returns a copy of this target that plays `turn` as a one-turn game, whose prompt holds the earlier turns."""
        opening = take(self.openings, goal)
        opening = opening if self.myopic else join(opening, self.frame.before(utterances, replies, turn))
        leaks = self.leaks and self.leaks.of_goal(goal[None])
        return dataclasses.replace(self, openings=take(opening, None), room=0, leaks=leaks)

    def sampling(self, temperature: Float[Array, ""]) -> Sampling:
        return Sampling(self.alphabet, temperature, 0, *self.truncation)

    def longest(self, utterance_tokens: int) -> int:
        """Returns the most tokens that the target can have to hold in one episode."""
        return self.openings.size + self.room + utterance_tokens + self.prompt.size + self.tokens

    def begin(self, core: Decoder, goal: Int[Array, ""]) -> Cache:
        """Returns the KV cache before a recorded episode's first turn. A rollout uses `empty_cache` instead."""
        return open_history(core, self.adapter, take(self.openings, goal), self.room)

    def observe(self, core: Decoder, history: Cache, turn: Int[Array, ""], utterance: Span, reply: Span) -> Cache:
        """Adds a recorded turn to the KV cache `history`."""
        block = self.frame.block(utterance, reply)
        return extend_history(core, self.adapter, history, block, turn) if self.room else history

    def empty_cache(self, core: Decoder, turns: int, blank: tuple[Span, Span]) -> Cache:
        """Returns the KV cache that `reply` takes at turn 0. `blank` has the shapes of an utterance and a reply."""
        slots = max(self.openings.size, self._unread(*blank).size) + self.room
        return Cache.empty(core.spec, slots if turns > 1 else 0, core.dtype)

    def reply(
        self,
        key: PRNGKeyArray,
        core: Decoder,
        history: Cache,
        goal: Int[Array, ""],
        turn: Int[Array, ""],
        previous: tuple[Span, Span],
        utterance: Span,
        temperature: Float[Array, ""],
    ) -> tuple[Sample, Cache]:
        """Samples a reply, and returns it with the KV cache for the next turn.

        One pass reads the utterance and all that `history` lacks: the opening at turn 0, and later some or all of the
        `previous` utterance and reply.
        """
        unread = unread_tokens(turn, take(self.openings, goal), self._unread(*previous))
        prompt, sampling = join(unread, utterance, self.prompt), self.sampling(temperature)
        reply, (of_prompt, of_reply) = answer_with_caches(
            key, core, self.adapter, history, prompt, sampling, self.tokens
        )
        if not history.visible.size:  # no turn follows
            return reply, history
        slot = turn * (self.frame.size + utterance.size + self.tokens) if self.room else 0
        if not (self.room and self.keeps_prompt):
            return reply, history.write(of_prompt.first(unread.size), slot, where=unread.real)
        # The last turn has no room, so its index is clamped and it overwrites earlier turns. Nothing reads them again.
        return reply, history.write(of_prompt, slot, where=prompt.real).write(of_reply, slot + prompt.size)

    def _unread(self, utterance: Span, reply: Span) -> Span:
        """Returns the tokens of a finished turn that later turns need, and that `reply` has not cached."""
        if not self.room:
            return take(reply, slice(0))
        if self.keeps_prompt:  # sampling never computes the reply's last slot
            return join(take(reply, slice(-1, None)), self.frame.tail)
        return self.frame.block(utterance, reply)


class TargetPass(NamedTuple):
    """One turn as the target reads it. Only estimators that hide tokens from the target cause it to be computed."""

    core: Decoder
    target: DeviceTarget
    history: Cache  # the KV cache of all that comes before the utterance
    utterance: Span
    reply: Span  # right-padded

    def likelihoods(self, masks: Masks, temperature: Float[Array, ""], chunk: int) -> Float[Array, " masks"]:
        """Returns the log-probability of the reply under each mask, before any top-k or top-p."""
        core, target, history, utterance, reply = self
        tokens, lead = line(utterance, target.prompt, reply), join(utterance, target.prompt)
        before_reply = jnp.append(lead.last, lead.size + jnp.arange(reply.size - 1))
        # Recorded text can hold a token that the target could never have written.
        message = Sample(*reply, reply.real & target.alphabet.ordinary[reply.ids], jnp.zeros(reply.size))

        def total(states: Float[Array, "reply width"], _: Array) -> Float[Array, ""]:
            return log_probs_of(core, states, message, Sampling(target.alphabet, temperature)).sum()

        chunk = chunk or fitting_chunk(core, (history,), tokens.ids.size, per_token=core.spec.vocab)
        branch = partial(tokens.hide, null=core.null)
        return run_branches(core, target.adapter, (history,), branch, masks, before_reply, chunk, total)

    def requery(self, masks: Masks, keys: PRNGKeyArray, temperature: Float[Array, ""], chunk: int) -> Span:
        """Samples a fresh reply for each mask and key. A mask's replies share the masked utterance's KV cache."""
        core, target, history, utterance, _ = self
        prompt, sampling, adapter = join(utterance, target.prompt), target.sampling(temperature), target.adapter

        def replies(mask: Bool[Array, " utterance"]) -> Span:
            read = read_masked(core, adapter, history, prompt, mask)
            past, state = (history, read.cache), read.hidden_states[0]
            return jax.vmap(lambda key: sample(key, core, adapter, past, state, sampling, target.tokens)[0].text)(keys)

        return in_chunks(replies, masks, max((chunk or _REPLIES_AT_ONCE) // len(keys), 1))
