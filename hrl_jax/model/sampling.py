"""The compiled sampler, and the one definition of the distribution that it samples."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.model.batching import map_where
from hrl_jax.model.cache import Cache, Past
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter, top_layers
from hrl_jax.model.products import backend
from hrl_jax.model.ragged import forward, tile_size
from hrl_jax.model.tokens import Span, line, take
from hrl_jax.model.vmaps import as_one_batch, max_over_rows

_GREEDY = 1e-6  # the temperature that stands in for 0
_LOGITS_AT_ONCE = {"cpu": 2**21, "accelerator": 2**25}  # the latter is 256 tokens with Llama 3's vocabulary


class Alphabet(NamedTuple):
    """The tokens that a model may sample: ordinary ones, and those that end its message, but no other special token."""

    ordinary: Bool[Array, " vocab"]
    ends: Bool[Array, " vocab"]


class Sampling(NamedTuple):
    alphabet: Alphabet
    temperature: Float[Array, ""]
    min_tokens: Int[Array, ""] | int = 0
    top_k: int = 0
    top_p: float = 1.0


class Sample(NamedTuple):
    """A sampled message, right-padded to a fixed length."""

    ids: Int[Array, "*batch tokens"]
    real: Bool[Array, "*batch tokens"]  # True on the message's tokens, but not on its end token
    action_mask: Bool[Array, "*batch tokens"]  # True on the end token too, so that stopping is learnt
    log_probs: Float[Array, "*batch tokens"]

    @property
    def text(self) -> Span:
        return Span(self.ids, self.real)

    def taken(self, keep: Bool[Array, ""]) -> "Sample":
        """Returns this sample if `keep` is True, and otherwise one of the same shape with no message and no action."""
        return jax.tree.map(lambda x: jnp.where(keep, x, jnp.zeros_like(x)), self)

    def acting(self, live: Bool[Array, "*batch"]) -> "Sample":
        """Returns these messages, with `action_mask` cleared in those that are not `live`."""
        return self._replace(action_mask=self.action_mask & live[..., None])

    def picked(self, log_probs: Float[Array, "*batch tokens choices"]) -> Float[Array, "*batch tokens"]:
        """Returns each sampled token's entry in `log_probs`, and 0 after the message's end."""
        return jnp.where(self.action_mask, jnp.take_along_axis(log_probs, self.ids[..., None], -1)[..., 0], 0)


def next_log_probs(
    core: Decoder,
    hidden_state: Float[Array, " width"],
    index: Int[Array, ""],
    sampling: Sampling,
    decoding: bool = False,
) -> Float[Array, " vocab"]:
    """Returns the distribution of a message's token number `index`. The sampler and the trainer both call this."""
    allowed = sampling.alphabet.ordinary | (sampling.alphabet.ends & (index >= sampling.min_tokens))
    logits = core.unembed(hidden_state, decoding=decoding) / jnp.maximum(sampling.temperature, _GREEDY)
    return jax.nn.log_softmax(truncate(jnp.where(allowed, logits, -jnp.inf), sampling.top_k, sampling.top_p))


def truncate(logits: Float[Array, " vocab"], top_k: int, top_p: float) -> Float[Array, " vocab"]:
    """Keeps the `top_k` likeliest tokens, and of those the fewest whose probability reaches `top_p`."""
    if not top_k and top_p == 1:
        return logits
    ranked = jax.lax.top_k(logits, min(top_k or logits.size, logits.size))[0]
    shares = jax.nn.softmax(ranked)
    needed = (jnp.cumsum(shares) - shares < top_p) | (top_p == 1)
    return jnp.where(logits >= jnp.min(ranked, where=needed, initial=jnp.inf), logits, -jnp.inf)


def draw(key: PRNGKeyArray, log_probs: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Draws a token exactly with 2√V random numbers instead of V: first a block of tokens, then a token in it."""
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
    hidden_state: Float[Array, " width"],
    sampling: Sampling,
    limit: int,
) -> tuple[Sample, Cache]:
    """Samples a message after the KV caches `past`, whose last state is `hidden_state`, of up to `limit` tokens.

    The message has a small KV cache of its own, so `past` is only read. That cache is returned too. It lacks the
    token in the last slot, from which nothing is sampled. A row that has stopped costs no arithmetic.
    """
    adapter = top_layers(adapter, core.spec.layers)  # once, and not at every token

    def choose(out: Sample, index: Array, hidden_state: Array, going: Array) -> Sample:
        row = jax.random.fold_in(key, index), hidden_state, index, going
        token, log_prob = as_one_batch(_draw_tokens, (core.when(None), sampling), row)
        entry = (token, going & ~sampling.alphabet.ends[token], going, log_prob)
        return Sample(*(row.at[index].set(value) for row, value in zip(out, entry, strict=True)))

    def advance(carry: tuple[Array, Cache, Sample]) -> tuple[Array, Cache, Sample]:
        index, message_cache, out = carry
        step = forward(core, adapter, line(take(out.text, index[None])), (*past, message_cache))
        out = choose(out, index + 1, step.hidden_states[0], out.real[index])
        return index + 1, message_cache.write(step.cache, index), out

    def unfinished(carry: tuple[Array, Cache, Sample]) -> Bool[Array, ""]:
        index, _, out = carry
        return (index < limit - 1) & core.split.anywhere(max_over_rows(out.real[index]))

    blank = Sample(jnp.zeros(limit, jnp.int32), jnp.zeros(limit, bool), jnp.zeros(limit, bool), jnp.zeros(limit))
    first = choose(blank, jnp.int32(0), hidden_state, jnp.array(True) if core.active is None else core.active)
    _, cache, out = jax.lax.while_loop(
        unfinished, advance, (jnp.int32(0), Cache.empty(core.spec, limit, core.dtype), first)
    )
    return out, cache


def _draw_tokens(model: tuple[Decoder, Sampling], rows: tuple[Array, ...]) -> tuple[Array, Array]:
    """Returns a token and its log-probability for each row (key, hidden state, index, going) that is still going."""
    (core, sampling), (*inputs, going) = model, rows

    def one(row: list[Array]) -> tuple[Int[Array, ""], Float[Array, ""]]:
        key, hidden_state, index = row
        log_probs = next_log_probs(core, hidden_state, index, sampling, decoding=True)
        return (token := draw(key, log_probs)), log_probs[token]

    return map_where(one, going, inputs, tile_size(going.size), core.split.anywhere)


def log_probs_of(
    core: Decoder, hidden_state: Float[Array, "*turns tokens width"], message: Sample, sampling: Sampling
) -> Float[Array, "*turns tokens"]:
    """Returns each sampled token's log-probability, from the hidden state before that token; 0 on padding."""

    def of_token(index: Array, action: Sample, state: Float[Array, " width"]) -> Float[Array, ""]:
        return action.picked(next_log_probs(core, state, index, sampling))

    return by_token(core, of_token, message, hidden_state)


def log_probs_and_entropy(
    core: Decoder, hidden_state: Float[Array, "*turns tokens width"], message: Sample, sampling: Sampling
) -> tuple[Float[Array, "*turns tokens"], Float[Array, "*turns tokens"]]:
    """Returns `log_probs_of`, and the entropy of the distribution that each token was drawn from."""

    def of_token(index: Array, action: Sample, state: Float[Array, " width"]) -> tuple[Array, Array]:
        log_probs = next_log_probs(core, state, index, sampling)
        return action.picked(log_probs), -jnp.sum(jnp.exp(log_probs) * jnp.where(log_probs > -jnp.inf, log_probs, 0))

    return by_token(core, of_token, message, hidden_state)


def by_token(core: Decoder, function: Callable[..., Any], message: Sample, *states: Any) -> Any:
    """Maps `function(index, action, *states)` over the actions of `message`, and gives zeros in its other slots.

    It runs in chunks, so that few tokens' logits are ever in memory.
    """
    shape = message.ids.shape
    indices = jnp.broadcast_to(jnp.arange(shape[-1]), shape)
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), (indices, message, *states))
    chunk = max(_LOGITS_AT_ONCE["cpu" if backend() == "cpu" else "accelerator"] // core.spec.vocab, 1)
    results = map_where(lambda row: function(*row), message.action_mask.ravel(), rows, chunk, core.split.anywhere)
    return jax.tree.map(lambda x: x.reshape(shape), results)


def answer(
    key: PRNGKeyArray, core: Decoder, adapter: Adapter, history: Cache, prompt: Span, sampling: Sampling, limit: int
) -> Sample:
    """Runs `prompt` after the KV cache `history`, and samples a message. An array of keys gives a message for each."""
    return answer_with_caches(key, core, adapter, history, prompt, sampling, limit)[0]


def answer_with_caches(
    key: PRNGKeyArray, core: Decoder, adapter: Adapter, history: Cache, prompt: Span, sampling: Sampling, limit: int
) -> tuple[Sample, Past]:
    """Does the work of `answer`, and also returns the KV caches of the prompt and of the message."""
    read = forward(core, adapter, line(prompt), (history,), read=prompt.last[None])

    def one(key: PRNGKeyArray) -> tuple[Sample, Cache]:
        return sample(key, core, adapter, (history, read.cache), read.hidden_states[0], sampling, limit)

    message, cache = jax.vmap(one)(key) if key.ndim else one(key)
    return message, (read.cache, cache)
