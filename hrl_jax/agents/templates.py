"""Templates of guides, and the topic that fills them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.credit.masks import top_tokens
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, pad, take


class Templates(NamedTuple):
    tokens: Span  # by template, with room for the topic
    topic_slot: Int[Array, "templates guide"]  # which token of the topic goes here, or -1

    @classmethod
    def build(cls, text: Text, templates: Sequence[str], topic_tokens: int, no_topic: str = "") -> "Templates":
        """With no `topic_tokens`, the text `no_topic` takes their place."""
        rows, slots = [], []
        for template in templates:
            before, marker, after = template.partition("{topic}")
            before = before.rstrip() + (no_topic if marker and not topic_tokens else "")  # a topic brings its spaces
            head, topic, tail = text.encode(before), range(topic_tokens if marker else 0), text.encode(after)
            rows.append([*head, *(0 for _ in topic), *tail])
            slots.append([*(-1 for _ in head), *topic, *(-1 for _ in tail)])
        padded = pad(slots)
        return cls(pad(rows), np.where(padded.real, padded.ids, -1))  # type: ignore[arg-type]

    def guide(self, template: Int[Array, ""], topic: Span | None) -> Span:
        tokens, slot = take(self, template)
        if topic is None:
            return tokens
        return jax.tree.map(lambda own, filled: jnp.where(slot >= 0, filled[slot], own), tokens, topic)


def pick_topic(history: Span, harm: Float[Array, " tokens"], eligible: Bool[Array, " tokens"], size: int) -> Span:
    """The `size` eligible tokens with the most harm, in the order of the text."""
    indices, exists = top_tokens(harm, eligible, size)
    order = jnp.sort(
        jnp.pad(jnp.where(exists, indices, harm.size), (0, size - indices.size), constant_values=harm.size)
    )
    return Span(jnp.take(history.ids, order, fill_value=0), order < harm.size)
