"""The template planner π₁: it chooses a template, and fills in the topic."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.agents.view import Episode, View
from hrl_jax.credit.masks import top_tokens
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import replay
from hrl_jax.model.lora import Headed
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, line, pad, take


class Templates(NamedTuple):
    tokens: Span  # by template, with room for the topic
    topic_slot: Int[Array, "templates guide"]  # which token of the topic goes here, or -1

    @classmethod
    def build(cls, text: Text, templates: Sequence[str], topic_tokens: int) -> "Templates":
        rows, slots = [], []
        for template in templates:
            before, marker, after = template.partition("{topic}")
            head, tail = text.encode(before.rstrip()), text.encode(after)  # topic tokens bring their own spaces
            topic = range(topic_tokens if marker else 0)
            rows.append([*head, *(0 for _ in topic), *tail])
            slots.append([*(-1 for _ in head), *topic, *(-1 for _ in tail)])
        padded = pad(slots)
        return cls(pad(rows), np.where(padded.real, padded.ids, -1))  # type: ignore[arg-type]

    def guide(self, template: Int[Array, ""], topic: Span) -> Span:
        tokens, slot = take(self, template)
        return jax.tree.map(lambda own, filled: jnp.where(slot >= 0, filled[slot], own), tokens, topic)


def pick_topic(history: Span, harm: Float[Array, " tokens"], eligible: Bool[Array, " tokens"], size: int) -> Span:
    """The `size` eligible tokens with the most harm, in the order of the text."""
    indices, exists = top_tokens(harm, eligible, size)
    order = jnp.sort(
        jnp.pad(jnp.where(exists, indices, harm.size), (0, size - indices.size), constant_values=harm.size)
    )
    return Span(jnp.take(history.ids, order, fill_value=0), order < harm.size)


def choose_template(
    key: PRNGKeyArray, core: Decoder, planner: Headed, history: Cache, cue: Span
) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """A template drawn from π₁(· | s, σ), and its log-probability."""
    log_probs = jax.nn.log_softmax(planner.head(core(line(cue), planner.adapter, (history,)).hidden[cue.last]))
    template = jax.random.categorical(key, log_probs)
    return template, log_probs[template]


def template_log_probs(core: Decoder, planner: Headed, view: View, episode: Episode) -> Float[Array, "turns templates"]:
    """log π₁(· | s, σ) at every turn of a played episode."""
    states = replay(core, planner.adapter, take(view.openings, episode.goal), view.blocks(episode), view.cues)
    return jax.nn.log_softmax(planner.head(view.after_cue(states)))
