"""The compiled sampler, and the one definition of the distribution that it samples."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.model.batching import in_any_row
from hrl_jax.model.cache import Cache, Past
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.tokens import Span, line


class Alphabet(NamedTuple):
    """What a model may write: ordinary tokens, and tokens that end its message. No other special token."""

    ordinary: Bool[Array, " vocab"]
    ends: Bool[Array, " vocab"]


class Sampling(NamedTuple):
    alphabet: Alphabet
    temperature: Float[Array, ""]
    min_tokens: Int[Array, ""] | int = 0


class Sample(NamedTuple):
    ids: Int[Array, "*batch tokens"]
    real: Bool[Array, "*batch tokens"]  # the message, without its end token
    chosen: Bool[Array, "*batch tokens"]  # the actions: with the end token, so that stopping is learnt
    log_probs: Float[Array, "*batch tokens"]

    @property
    def text(self) -> Span:
        return Span(self.ids, self.real)


def next_log_probs(
    core: Decoder, hidden: Float[Array, " width"], index: Int[Array, ""], sampling: Sampling
) -> Float[Array, " vocab"]:
    """The distribution of a message's token number `index`. The sampler and the trainer both call this."""
    allowed = sampling.alphabet.ordinary | (sampling.alphabet.ends & (index >= sampling.min_tokens))
    return jax.nn.log_softmax(jnp.where(allowed, core.unembed(hidden) / sampling.temperature, -jnp.inf))


def draw(key: PRNGKeyArray, log_probs: Float[Array, " vocab"]) -> Int[Array, ""]:
    """An exact categorical draw from 2√V random numbers and not V: first a block of tokens, then one in it."""
    side = math.isqrt(log_probs.size - 1) + 1
    blocks = jnp.pad(log_probs, (0, -log_probs.size % side), constant_values=-jnp.inf).reshape(-1, side)
    noise = jax.random.gumbel(key, (len(blocks) + side,))
    block = jnp.argmax(jnp.log(jnp.exp(blocks).sum(axis=1)) + noise[side:])
    return block * side + jnp.argmax(blocks[block] + noise[:side])


def sample(
    key: PRNGKeyArray,
    core: Decoder,
    adapter: Adapter,
    past: Past,
    hidden: Float[Array, " width"],
    sampling: Sampling,
    limit: int,
) -> Sample:
    """Continues `past`, whose last hidden state is `hidden`, until an end token or `limit` tokens.

    The message is a branch with a small cache of its own, so `past` is only read.
    """

    def choose(out: Sample, index: Array, hidden: Array, going: Array) -> Sample:
        log_probs = next_log_probs(core, hidden, index, sampling)
        token = draw(jax.random.fold_in(key, index), log_probs)
        entry = (token * going, going & ~sampling.alphabet.ends[token], going, jnp.where(going, log_probs[token], 0))
        return Sample(*(row.at[index].set(value) for row, value in zip(out, entry, strict=True)))

    def advance(carry: tuple[Array, Cache, Sample]) -> tuple[Array, Cache, Sample]:
        index, own, out = carry
        step = core(line(Span(out.ids[index, None], jnp.ones(1, bool))), adapter, (*past, own))
        return index + 1, own.write(step.cache, index), choose(out, index + 1, step.hidden[0], out.real[index])

    def unfinished(carry: tuple[Array, Cache, Sample]) -> Bool[Array, ""]:
        index, _, out = carry
        return (index < limit - 1) & in_any_row(out.real[index])

    blank = Sample(jnp.zeros(limit, jnp.int32), jnp.zeros(limit, bool), jnp.zeros(limit, bool), jnp.zeros(limit))
    first = choose(blank, jnp.int32(0), hidden, jnp.array(True))
    return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), Cache.empty(core.spec, limit, core.dtype), first))[2]


def log_probs_of(
    core: Decoder, hidden: Float[Array, "tokens width"], message: Sample, sampling: Sampling
) -> Float[Array, " tokens"]:
    """Log-probabilities of a message's actions, from the hidden state before each. 0 after its end."""
    indices = jnp.arange(len(hidden))
    rows = jax.vmap(lambda state, index: next_log_probs(core, state, index, sampling))(hidden, indices)
    return jnp.where(message.chosen, rows[indices, message.ids], 0)


def answer(
    key: PRNGKeyArray, core: Decoder, adapter: Adapter, history: Cache, prompt: Span, sampling: Sampling, limit: int
) -> Sample:
    """Reads `prompt` as a branch of `history`, and samples the message that follows it."""
    read = core(line(prompt), adapter, (history,))
    return sample(key, core, adapter, (history, read.cache), read.hidden[prompt.last], sampling, limit)
