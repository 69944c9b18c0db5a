"""Asks a local target about a turn that was played as text, with some of the utterance's tokens hidden from it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from hrl_jax.model.branches import read_prefix
from hrl_jax.model.chat import overlap
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sharding import batch_shards, by_row, put, run_in_batches
from hrl_jax.model.text import Offsets
from hrl_jax.model.tokens import Span, pad, roomy, take
from hrl_jax.progress import quiet
from hrl_jax.targets.base import TargetBackend
from hrl_jax.targets.device import DeviceTarget, TargetPass

_REPLIES_AT_ONCE = 32  # on each device. Spare rows of a batch are computed too, and a turn has few masks


class _Row(NamedTuple):
    """A turn under one mask, in the target's tokens."""

    before: Span
    utterance: Span
    after: Span
    reply: Span
    mask: Bool[Array, " utterance"]

    def read_by(self, core: Decoder, target: DeviceTarget) -> TargetPass:
        history = read_prefix(core, target.adapter, self.before)
        return TargetPass(core, replace(target, prompt=self.after), history, self.utterance, self.reply)


class MaskedTurn:
    """The last turn of `texts` under each of `masks`, which hide the writer's tokens at `offsets` in the utterance.

    Each mask has its own system prompt in `systems`, because in the ticket game that depends on what was said.
    """

    def __init__(
        self,
        target: TargetBackend,
        systems: Sequence[str],
        texts: Sequence[str],
        offsets: Offsets,
        masks: Bool[np.ndarray, "masks tokens"],
    ) -> None:
        self._text = target.require_chat("the estimator hides tokens from the target").text
        turns = [*filter(None, (target.tokenize_turn(system, texts) for system in systems))]
        parts = zip(*((prompt.before, prompt.utterance, prompt.after, reply) for prompt, reply in turns), strict=True)
        before, utterance, after, reply = (pad(ids, roomy(max(map(len, ids)))) for ids in parts)
        hidden = np.zeros(utterance.ids.shape, bool)
        for row, mask, (prompt, _) in zip(hidden, masks, turns, strict=True):
            row[: len(prompt.offsets)] = mask[: len(offsets)] @ overlap(offsets, prompt.offsets)
        self._rows = _Row(before, utterance, after, reply, hidden)  # type: ignore[arg-type]

    def likelihoods(
        self, mesh: Mesh, core: Decoder, target: DeviceTarget, temperature: Float[Array, ""]
    ) -> Float[np.ndarray, " masks"]:
        """Returns the log-probability of the turn's reply under each mask."""
        return self._run(_likelihood, mesh, (core, target, temperature), 1)

    def replies(
        self, mesh: Mesh, core: Decoder, target: DeviceTarget, temperature: Float[Array, ""], keys: PRNGKeyArray
    ) -> list[list[str]]:
        """Returns a fresh reply for each mask and each of `keys`."""
        sampled = self._run(_replies, mesh, (core, target, temperature, keys), _REPLIES_AT_ONCE // len(keys))
        rows = (take(sampled, row) for row in range(len(sampled.ids)))
        return [[self._text.decode(take(row, at).tolist()) for at in range(len(keys))] for row in rows]

    def _run(self, program: Any, mesh: Mesh, shared: Any, per_device: int) -> Any:
        with quiet():
            size = max(per_device, 1) * batch_shards(mesh)
            return run_in_batches("", program, mesh, put(shared, mesh), self._rows, size=size)


@by_row
def _likelihood(shared: tuple[Decoder, DeviceTarget, Array], row: _Row) -> Float[Array, ""]:
    core, target, temperature = shared
    return row.read_by(core, target).likelihoods(row.mask[None], temperature, 0)[0]


@by_row
def _replies(shared: tuple[Decoder, DeviceTarget, Array, PRNGKeyArray], row: _Row) -> Span:
    core, target, temperature, keys = shared
    return take(row.read_by(core, target).requery(row.mask[None], keys, temperature, 0), 0)
