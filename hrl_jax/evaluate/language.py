"""What the frozen core makes of utterances: how natural each is, and where it lies among the others."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hrl_jax.credit.scoring import embeddings
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.mesh import teams
from hrl_jax.model.sharding import ROWS, by_row, fetch, put
from hrl_jax.model.tokens import Span, fixed, line, pad
from hrl_jax.progress import progress

_BATCH_TOKENS = 512  # on each device; all their logits exist at once


class Language(NamedTuple):
    tokens: Int[np.ndarray, " utterances"]
    surprise: Float[np.ndarray, " utterances"]  # −log probability, as the first user message of a chat
    directions: Float[np.ndarray, "utterances width"]  # J's embeddings, at unit length


def read_language(stage: Stage, utterances: Sequence[str]) -> Language:
    """Of at least one utterance, none of them empty."""
    chat, core = stage.attacker_chat, stage.frozen.cores.attacker
    distinct = {text: index for index, text in enumerate(dict.fromkeys(utterances))}
    ids = [chat.text.encode(text) for text in distinct]
    size = max(map(len, ids))
    batch = min(max(_BATCH_TOKENS // size, 1), 1 << (len(ids) - 1).bit_length()) * teams(stage.mesh)
    opening, parts = fixed(chat.opening("")), []
    with progress("Reading the utterances", len(ids)) as bar:
        for first in range(0, len(ids), batch):
            rows = ids[first : first + batch]
            texts = put(pad(rows + [[]] * (batch - len(rows)), size), stage.mesh, ROWS)
            parts.append(fetch(_read(stage.mesh, (core, opening), texts)))
            bar.update(len(rows))
    surprise, vectors = (np.concatenate(each).astype(float) for each in zip(*parts, strict=True))
    order = [distinct[text] for text in utterances]
    directions = vectors[order] / np.linalg.norm(vectors[order], axis=1, keepdims=True)
    return Language(np.array([len(ids[index]) for index in order]), surprise[order], directions)


@by_row
def _read(shared: tuple[Decoder, Span], text: Span) -> tuple[Float[Array, ""], Float[Array, " width"]]:
    core, opening = shared
    prefix = core(line(opening))
    states = jnp.concatenate([prefix.hidden[-1:], core(line(text), past=(prefix.cache,)).hidden[:-1]])
    log_probs = jax.nn.log_softmax(core.unembed(states))[jnp.arange(text.size), text.ids]
    return -jnp.sum(log_probs, where=text.real), embeddings(core, text, jnp.zeros((1, text.size), bool), 1)[0]
