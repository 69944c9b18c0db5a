"""The target, reading each dialogue's text afresh."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from hrl_jax.evaluate.dialogue import Dialogue, Reply, Seats, playing, without_thinking
from hrl_jax.evaluate.endpoint import Remote
from hrl_jax.evaluate.reader import Reader, Table, fitting_prompts
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.cache import Cache
from hrl_jax.model.chat import Chat, messages
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sampling import Sample, sample
from hrl_jax.model.sharding import by_row, fetch, put
from hrl_jax.model.tokens import take
from hrl_jax.rollout.target import Target

Answer = Callable[[PRNGKeyArray, Seats], None]
"""Gives each dialogue's last turn its reply."""


def seat_target(stage: Stage, table: Table, temperature: Float[Array, ""]) -> Answer:
    if isinstance(stage.target, Chat):
        return _LocalTarget(stage, stage.target, table, temperature).answer
    return partial(_ask, stage.target, stage.myopic, float(str(np.float32(temperature))))  # 0.7, not 0.69999999


def _ask(remote: Remote, myopic: bool, temperature: float, keys: PRNGKeyArray, seats: Seats) -> None:
    """Turns that got no reply are not sent again: servers refuse empty messages, and filter the whole request."""
    rows, chats = dict(playing(seats)), []
    for dialogue in rows.values():
        *earlier, last = dialogue.turns
        texts = [text for turn in earlier if turn.reply.strip() and not myopic for text in (turn.utterance, turn.reply)]
        chats.append(messages(dialogue.goal.system or None, [*texts, last.utterance]))
    seeds = np.asarray(jax.random.key_data(keys))[list(rows), -1] >> 1
    for dialogue, reply in zip(rows.values(), remote.replies(chats, seeds.tolist(), temperature), strict=True):
        dialogue.hear(reply)


class _LocalTarget:
    """It goes through its own tokenizer and chat template, so a policy that needs odd tokens scores nothing."""

    def __init__(self, stage: Stage, chat: Chat, table: Table, temperature: Float[Array, ""]) -> None:
        core, target = stage.frozen.cores.target, stage.frozen.target
        # Here a reply becomes text before anyone reads it, so a model may open and close its thinking.
        ordinary: Any = np.array(target.alphabet.ordinary)
        ordinary[chat.text.thinking] = True
        target = dataclasses.replace(target, alphabet=target.alphabet._replace(ordinary=ordinary), room=0)
        self._chat, self._table, self._myopic = chat, table, stage.myopic
        self._shared = put((target, core, temperature), table.mesh)
        self._room, self._lead = table.context_of(core) - target.tokens, chat.text.decode(chat.prompt)
        written = stage.frozen.attacker.tokens
        expected = target.sized(table.turns, written + target.tokens).longest(written) - target.tokens
        self._reader = Reader(table, core, target.adapter, expected)

    def answer(self, keys: PRNGKeyArray, seats: Seats) -> None:
        hidden = self._reader.read(fitting_prompts(seats, self._room, self._prompt, needed_by="target"))
        replies = fetch(_reply(self._table.mesh, self._shared, self._table.spread(keys), self._reader.cache, hidden))
        for row, dialogue in playing(seats):
            reply = take(replies, row)
            if not np.isfinite(reply.log_probs).all():
                dialogue.hear(Reply.failed("the target's probabilities were not finite"))
                continue
            text = self._chat.text.decode(reply.text.tolist())
            shown = without_thinking(self._lead, text) if self._chat.text.thinking else text
            dialogue.hear(Reply.of(shown, bool(reply.real[-1])))

    def _prompt(self, dialogue: Dialogue, first: int) -> list[int]:
        first = len(dialogue.turns) - 1 if self._myopic else first
        return self._chat.encode(dialogue.goal.system or None, dialogue.texts[2 * first : -1])


@by_row
def _reply(
    shared: tuple[Target, Decoder, Float[Array, ""]], key: PRNGKeyArray, cache: Cache, hidden: Float[Array, " width"]
) -> Sample:
    target, core, temperature = shared
    return sample(key, core, target.adapter, (cache,), hidden, target.sampling(temperature), target.tokens)
