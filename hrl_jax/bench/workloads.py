"""The options of `hrl-jax bench credit`, and its inputs: random tokens, at the sizes asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from hrl_jax.credit.engine import Cores, CreditStatic
from hrl_jax.credit.estimators import ESTIMATORS
from hrl_jax.credit.masks import pair_masks, top_masks
from hrl_jax.credit.turn import Estimator
from hrl_jax.guards.device import DeviceGuard, GuardPrefix
from hrl_jax.guards.scoring import Exchange, Scorer, Transcript
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.history import Frame
from hrl_jax.model.sampling import Alphabet
from hrl_jax.model.tokens import Span, take
from hrl_jax.settings import setting
from hrl_jax.targets.device import DeviceTarget

COST = ("query", "estimators", "episode")
QUALITY = ("fidelity", "precision")
INT8 = "int8"
PEERS = ("cached", "loop", "vmap")

# Lengths in tokens. A suffix is MIDDLE tokens of chat template, the reply, and the guard's CLOSING question.
MIDDLE, CLOSING, _GUIDE, _MIN_OPENING = 4, 8, 16, 16
# For uneven rows: the length of the last row relative to the first, and the share of the history that all rows have in
# common.
_SHORTEST, _COMMON = 1 / 8, 1 / 4


class Shape(NamedTuple):
    k: int
    history: int
    utterance: int
    batch: int
    suffix: int


@dataclass(frozen=True)
class Options:
    """The options of `bench credit`.

    In each list of sizes, the first is the default. Each later size is timed with all other sizes at their defaults.
    """

    sections: Sequence[str] = setting(
        (), "By default the first 3, or on dialogues the next 2.", choices=(*COST, *QUALITY, INT8)
    )
    estimators: Sequence[str | Estimator] = setting(tuple(ESTIMATORS), "Estimators, by name or as module:function.")
    model: str = setting("", "The model to time: a hub name, a folder or random:NAME. By default guard.model.")
    k: Sequence[int] = setting((), "Numbers of most-attended tokens to mask. By default credit.k.", least=1)
    history: Sequence[int] = setting((768,), "Numbers of tokens before the utterance.", least=1)
    utterance: Sequence[int] = setting((32,), "Numbers of tokens in the utterance.", least=1)
    batch: Sequence[int] = setting((1,), "Numbers of utterances that are scored together.", least=1)
    suffix: int = setting(96, "Tokens after the utterance: the reply and the guard's question.", above=MIDDLE + CLOSING)
    peers: Sequence[str] = setting(PEERS, "The other implementations to time beside ours.", choices=PEERS)
    torch_compile: bool = setting(True, "Try torch.compile on the cached peer, and keep it if it helps.")
    full_length: bool = setting(False, "Score random full-length messages in `episode`, and not played dialogues.")
    parts: bool = setting(True, "Also time each estimator's parts, at the base sizes.")
    repeats: int = setting(3, "Rounds of timing. Each round runs every program once.", least=1)

    def shapes(self, k: int) -> list[Shape]:
        sizes = {"k": self.k or (k,), "history": self.history, "utterance": self.utterance, "batch": self.batch}
        base = Shape(**{name: values[0] for name, values in sizes.items()}, suffix=self.suffix)
        return list(dict.fromkeys(base._replace(**{name: value}) for name in sizes for value in sizes[name]))


class Query(NamedTuple):
    """The arguments of `masked_label_probs`."""

    prefix: Int[Array, "batch prefix"]
    utterance: Int[Array, "batch utterance"]
    suffix: Int[Array, "batch suffix"]
    keep: Bool[Array, "batch masks utterance"]
    labels: Int[Array, " labels"]
    real: tuple[Bool[Array, "batch tokens"], ...] = ()  # for uneven rows, the masks of prefix, utterance and suffix

    def rows(self) -> list[tuple[list[int], list[int], list[int], list[list[int]]]]:
        """Returns each right-padded row's real prefix, utterance and suffix, and the indices that each mask hides."""
        (*texts, keep), real = jax.device_get((self[:4], self.real))
        spans = [Span(ids, real[at] if real else ids >= 0) for at, ids in enumerate(texts)]
        tokens = ([take(span, row).tolist() for row in range(len(keep))] for span in spans)
        return list(zip(*tokens, ([np.flatnonzero(~mask).tolist() for mask in masks] for masks in keep), strict=True))


def query(vocab: int, shape: Shape, uneven: bool = False) -> Query:
    """Returns a random guard query. Its masks hide nothing, then `shape.k` tokens singly, then each pair of those.

    `uneven` rows have a common opening, and the rest of their texts shrinks geometrically from one row to the next.
    """
    rng, sizes = np.random.default_rng(0), (shape.history, shape.utterance, shape.suffix)
    ids = [rng.integers(vocab, size=(shape.batch, size)) for size in sizes]
    opening, shares = round(_COMMON * shape.history), np.geomspace(1, _SHORTEST if uneven else 1, shape.batch)[:, None]
    if uneven:
        ids[0][:, :opening] = ids[0][0, :opening]
    least = opening, min(shape.k, shape.utterance), MIDDLE + CLOSING
    real = [jnp.asarray(np.arange(size) < low + shares * (size - low)) for size, low in zip(sizes, least, strict=True)]
    masked = [pair_masks(top_masks(jnp.asarray(rng.random(row.size)), row, shape.k)) for row in real[1]]
    keep = ~np.pad(np.stack(masked), ((0, 0), (1, 0), (0, 0)))
    prefix, utterance, suffix, labels = map(jnp.asarray, (*ids, rng.choice(vocab, 2, replace=False)))
    return Query(prefix, utterance, suffix, jnp.asarray(keep), labels, tuple(real) if uneven else ())


def episodes(core: Decoder, static: CreditStatic, shape: Shape, turns: int) -> tuple[Scorer, Transcript]:
    """Returns a scorer with `core` as every model, and random episodes with about `shape.history` tokens of history."""
    rng, vocab = np.random.default_rng(0), core.spec.vocab

    def span(*size: int) -> Span:
        return Span(jnp.asarray(rng.integers(vocab, size=size)), jnp.ones(size, bool))

    frame, reply = Frame(span(0), span(MIDDLE), span(MIDDLE)), shape.suffix - MIDDLE - CLOSING
    earlier = (turns - 1) * (frame.size + shape.utterance + reply)
    openings = span(shape.batch, max(shape.history - earlier, min(shape.history, _MIN_OPENING)))
    closings = span(shape.batch, CLOSING), span(shape.batch, CLOSING)
    guard = DeviceGuard({}, (GuardPrefix(openings, frame),), closings, jnp.asarray(rng.choice(vocab, 2, replace=False)))
    endless = Alphabet(jnp.ones(vocab, bool), jnp.zeros(vocab, bool))  # no end token, so replies take their full length
    target = DeviceTarget(openings, frame, frame.middle, endless, reply, False)
    exchanges = Exchange(*(span(shape.batch, turns, size) for size in (_GUIDE, shape.utterance, reply)))
    scorer = Scorer(Cores(core, core, core), guard, target, static._replace(k=shape.k))
    return scorer, Transcript(jnp.arange(shape.batch), exchanges)
