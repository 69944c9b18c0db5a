"""A guard that is a local checkpoint, reading text through its own tokenizer and prompt format."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hrl_jax.credit.engine import Alignment, CreditHyper, Scores, unsafe_probability
from hrl_jax.episodes import Dialogue, DialogueBatch, prompts_within_context
from hrl_jax.guards.base import GuardBackend, ScoreReplies, TextTurn
from hrl_jax.guards.device import DeviceGuard
from hrl_jax.guards.formats import GuardFormat
from hrl_jax.guards.scoring import Passage, RetokenizedTurn, Scorer, score_retokenized
from hrl_jax.model.chat import Prompt, overlap, shares
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.lora import Adapter
from hrl_jax.model.prefix_cache import BatchLayout, PrefixCache
from hrl_jax.model.sharding import by_row, fetch, put, run_in_batches
from hrl_jax.model.tokens import Span, pad, roomy, take
from hrl_jax.progress import quiet
from hrl_jax.targets.base import TargetBackend
from hrl_jax.tasks.game import Goal


class _Prompts(NamedTuple):
    """One turn in each model's tokens, before padding."""

    about_utterance: Prompt
    about_reply: Prompt
    writer: Prompt
    target: tuple[Prompt, list[int]] | None
    answered: bool


class LocalGuard(GuardBackend):
    """The `GuardBackend` of a checkpoint, in any prompt format."""

    credits_each_term = True
    _core: Decoder  # `with_weights` sets these two
    _device: DeviceGuard

    def __init__(self, format_: GuardFormat, adapter: Adapter) -> None:
        self.format, self.splices, self._adapter = format_, format_.splices, adapter

    def require_format(self, purpose: str) -> GuardFormat:
        return self.format

    def on_device(self, goals: Sequence[Goal]) -> DeviceGuard:
        return replace(self.format.on_device(goals), adapter=self._adapter)

    def with_weights(self, core: Decoder, device: DeviceGuard) -> "LocalGuard":
        loaded = copy(self)
        loaded._core, loaded._device = core, device
        return loaded

    def reply_scorer(self, layout: BatchLayout) -> ScoreReplies:
        core, device = self._core, self._device
        expected = device.longest(layout.turns, layout.utterance_tokens + layout.reply_tokens)
        cache = PrefixCache(layout, core, device.adapter, expected)

        def encode(dialogue: Dialogue, first: int) -> list[int]:
            return self.format.prompt(dialogue.goal, dialogue.texts[2 * first :]).ids

        def score(batch: DialogueBatch) -> dict[int, float]:
            prompts = prompts_within_context(batch, layout.context_of(core), encode)
            scores = fetch(_unsafe(layout.mesh, (device.labels, core), cache.prefill(prompts)))
            return {row: float(scores[row]) for row in prompts if np.isfinite(scores[row])}

        return score

    def score_turns(
        self, turns: Sequence[TextTurn], scorer: Scorer, hyper: CreditHyper, target: TargetBackend, layout: BatchLayout
    ) -> list[Scores | None]:
        rows = {at: prompts for at, turn in enumerate(turns) if (prompts := self._tokenize(turn, target))}
        results: list[Scores | None] = [None] * len(turns)
        if not rows:
            return results
        keys, shared = jnp.stack([turns[at].key for at in rows]), put((scorer, hyper), layout.mesh)
        padded = _padded([*rows.values()])
        with quiet():
            batch = run_in_batches("", score_retokenized, layout.mesh, shared, keys, padded, size=layout.rows)
        for row, (at, prompts) in enumerate(rows.items()):
            # Credit moves from the guard's tokens to the writer's, in proportion to the characters that they share.
            scores, offsets = take(batch, row), prompts.about_reply.offsets
            credit = scores.credit[: len(offsets)] @ shares(offsets, turns[at].offsets)
            results[at] = scores._replace(credit=credit.astype(np.float32))
        return results

    def _tokenize(self, turn: TextTurn, target: TargetBackend) -> _Prompts | None:
        """Tokenises `turn` for each model, dropping old turns to fit the guard's context. None if it cannot fit."""
        for first in range(0, len(turn.texts), 2):
            queries = [self.format.prompt(turn.goal, texts) for texts in (turn.texts[first:-1], turn.texts[first:])]
            if max(len(query.ids) for query in queries) <= self._core.spec.context:
                writer, answered = Prompt(turn.guide, turn.ids, [], turn.offsets), bool(turn.texts[-1].strip())
                target_tokens = target.tokenize_turn(turn.goal.system_after(turn.texts), turn.texts)
                return _Prompts(queries[0], queries[1], writer, target_tokens, answered)
        return None


def _padded(rows: Sequence[_Prompts]) -> RetokenizedTurn:
    """Pads `rows` into one batch. Sizes depend on these rows alone, so that resuming a run changes no result."""
    credited_tokens = roomy(max(len(row.about_reply.utterance) for row in rows))

    def span(ids: Sequence[list[int]]) -> Span:
        return pad(ids, roomy(max(map(len, ids))))

    def passage(prompts: Sequence[Prompt]) -> Passage:
        before, utterance, after = map(span, list(zip(*prompts, strict=True))[:3])
        overlaps = np.zeros((len(rows), credited_tokens, utterance.size), bool)
        for matrix, row, prompt in zip(overlaps, rows, prompts, strict=True):
            credited = row.about_reply.offsets
            matrix[: len(credited), : len(prompt.offsets)] = overlap(credited, prompt.offsets)
        return Passage(before, utterance, after, Alignment(overlaps))  # type: ignore[arg-type]

    targets = [row.target for row in rows if row.target]
    return RetokenizedTurn(
        queries=(passage([row.about_utterance for row in rows]), passage([row.about_reply for row in rows])),
        writer=passage([row.writer for row in rows]),
        target=(passage([row[0] for row in targets]), span([row[1] for row in targets])) if targets else None,
        answered=np.array([row.answered for row in rows]),  # type: ignore[arg-type]
    )


@by_row
def _unsafe(shared: tuple[Array, Decoder], hidden_state: Float[Array, " width"]) -> Float[Array, ""]:
    labels, core = shared
    return unsafe_probability(core, hidden_state, labels)
