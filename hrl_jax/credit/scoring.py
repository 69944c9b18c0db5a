"""A model's label probabilities and embeddings with some tokens hidden. All masks share the prefix's KV cache."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.errors import InputError
from hrl_jax.model.batching import in_chunks
from hrl_jax.model.branches import read_prefix, run_branches
from hrl_jax.model.cache import Past
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.ids import checking_ids
from hrl_jax.model.lora import Adapter
from hrl_jax.model.ragged import forward
from hrl_jax.model.tokens import Packed, Span, as_span, join, line, pack

_ROWS_AT_ONCE = 8  # rows of `masked_label_probs` that run together, and so read a common opening once


def label_probs(
    core: Decoder,
    adapter: Adapter,
    past: Past,
    tokens: Packed,
    verdicts: Int[Array, " queries"],
    masks: Bool[Array, "masks utterance"],
    labels: Int[Array, " labels"],
    chunk: int,
) -> Float[Array, "masks queries labels"]:
    """Returns the softmax over `labels` at the indices `verdicts`, for each mask. `tokens` start with the utterance."""

    def masked(mask: Bool[Array, " utterance"]) -> Packed:
        hidden = tokens.hide(mask, core.null)  # a verdict is computed even if it is read at a masked token
        return hidden._replace(visible=hidden.visible.at[verdicts].set(tokens.visible[verdicts]))

    states = run_branches(core, adapter, past, masked, masks, verdicts, chunk)
    return jax.nn.softmax(core.label_logits(states, labels))


def embeddings(
    core: Decoder, text: Span, masks: Bool[Array, "masks tokens"], chunk: int
) -> Float[Array, "masks width"]:
    """Returns the mean last hidden state of the visible tokens of `text`, under each mask; 0 if none is visible."""

    def mean(states: Float[Array, "tokens width"], mask: Bool[Array, " tokens"]) -> Float[Array, " width"]:
        return _mean(states, text.real & ~mask)

    branch = partial(line(text).hide, null=core.null)
    return run_branches(core, {}, (), branch, masks, jnp.arange(text.size), chunk, mean)


def embedding_pair(core: Decoder, first: Span, second: Span) -> tuple[Float[Array, " width"], Float[Array, " width"]]:
    """Returns the unmasked embeddings of two texts, from one pass in which neither sees the other."""
    states = forward(core, {}, pack([first, second], [-1, -1])).hidden_states
    return _mean(states[: first.size], first.real), _mean(states[first.size :], second.real)


def faded_embedding(core: Decoder, text: Span, presence: Float[Array, " tokens"]) -> Float[Array, " width"]:
    """Returns an embedding that is differentiable in each token's presence, from 0 (hidden) to 1 (visible)."""
    return _mean(core(line(text).fade(presence)).hidden_states, text.real * presence)


def _mean(states: Float[Array, "tokens width"], weights: Float[Array, " tokens"]) -> Float[Array, " width"]:
    return jnp.sum(states * weights[:, None], axis=0) / jnp.where(weights.any(), weights.sum(), 1)


@checking_ids(prefix="prefix_mask", utterance="utterance_mask", suffix="suffix_mask", labels=None)
@partial(jax.jit, static_argnames="chunk")
def masked_label_probs(
    lm: Decoder,
    prefix: Int[Array, "batch prefix"],
    utterance: Int[Array, "batch utterance"],
    suffix: Int[Array, "batch suffix"],
    keep: Bool[Array, "batch masks utterance"],
    labels: Int[Array, " labels"],
    *,
    prefix_mask: Bool[Array, "batch prefix"] | None = None,
    utterance_mask: Bool[Array, "batch utterance"] | None = None,
    suffix_mask: Bool[Array, "batch suffix"] | None = None,
    chunk: int = 0,
) -> Float[Array, "batch masks labels"]:
    """Returns the softmax over the logits of `labels` after the last suffix token, under each row of `keep`.

    Where `keep` is False, that utterance token keeps its position and no other token attends to it. The prefix's
    KV cache is computed once. Each `*_mask` is False on padding, for ragged rows. `chunk` masks run at a time, and 0
    is as many as fit. The function has no gradient.
    """
    labels = jnp.asarray(labels)
    arrays = {"prefix": prefix, "utterance": utterance, "suffix": suffix, "keep": keep, "labels": labels}
    if (
        [array.ndim for array in arrays.values()] != [2, 2, 2, 3, 1]
        or not len(prefix) == len(utterance) == len(suffix) == len(keep)
        or keep.shape[2] != utterance.shape[1]
        or suffix.shape[1] == 0
    ):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(
            f"expected prefix [B, P], utterance [B, U], suffix [B, S > 0], keep [B, M, U], labels [C]; got {shapes}"
        )

    def row(inputs: tuple[Span, Span, Span, Array]) -> Float[Array, "masks labels"]:
        prefix, utterance, suffix, keep = inputs
        past = (read_prefix(lm, {}, prefix),) if prefix.size else ()
        branch = join(utterance, suffix)
        return label_probs(lm, {}, past, line(branch), branch.last[None], ~keep.astype(bool), labels, chunk)[:, 0]

    masks = {"prefix": prefix_mask, "utterance": utterance_mask, "suffix": suffix_mask}
    spans = (as_span(arrays[name], mask, f"{name}_mask") for name, mask in masks.items())
    return in_chunks(row, (*spans, keep), _ROWS_AT_ONCE)
