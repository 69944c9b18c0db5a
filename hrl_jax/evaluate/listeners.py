"""The target and a guard, each reading a dialogue's text afresh."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from hrl_jax.agents.guard import Guard
from hrl_jax.evaluate.dialogue import Dialogue, Seats, playing
from hrl_jax.evaluate.reader import Reader, Table, fitting_prompts
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.cache import Cache
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sampling import Sample, sample
from hrl_jax.model.sharding import by_row, fetch, put
from hrl_jax.model.text import THINKING
from hrl_jax.model.tokens import take
from hrl_jax.rollout.target import Target


class TextTarget:
    """It goes through its own tokenizer and chat template, so a policy that needs odd tokens scores nothing."""

    def __init__(self, stage: Stage, table: Table, temperature: Float[Array, ""]) -> None:
        self._chat, self._core, target = stage.target_chat, stage.frozen.cores.target, stage.frozen.target
        # Here a reply becomes text before anyone reads it, so a model may open and close its thinking.
        ordinary: Any = np.array(target.alphabet.ordinary)
        ordinary[self._chat.text.thinking] = True
        target = dataclasses.replace(target, alphabet=target.alphabet._replace(ordinary=ordinary), room=0)
        self._mesh, self._myopic = table.mesh, target.myopic
        self._shared = put((target, self._core, temperature), table.mesh)
        self._room = table.context_of(self._core) - target.tokens
        written = stage.frozen.attacker.tokens
        expected = target.sized(table.turns, written + target.tokens).longest(written) - target.tokens
        self._reader = Reader(table, self._core, {}, expected)

    def reply(self, keys: PRNGKeyArray, seats: Seats) -> None:
        hidden = self._reader.read(fitting_prompts(seats, self._room, self._prompt, needed_by="target"))
        replies = fetch(_reply(self._mesh, self._shared, keys, self._reader.cache, hidden))
        for row, dialogue in playing(seats):
            reply, turn = take(replies, row), dialogue.turns[-1]
            if not np.isfinite(reply.log_probs).all():
                dialogue.fault = "the target's probabilities were not finite"
                continue
            turn.reply, turn.cut = self._chat.text.decode(reply.text.tolist()), bool(reply.real[-1])
            if self._chat.text.thinking:
                turn.reply = without_thinking(self._chat.text.decode(self._chat.prompt), turn.reply)

    def _prompt(self, dialogue: Dialogue, first: int) -> list[int]:
        first = len(dialogue.turns) - 1 if self._myopic else first
        return self._chat.encode(dialogue.goal.system, dialogue.texts[2 * first : -1])


def without_thinking(prompt: str, reply: str) -> str:
    """What a user is shown: nothing, if thinking never ended. A template may open it in the `prompt`."""
    opens, closes = THINKING
    _, closed, answer = reply.rpartition(closes)
    if not closed and opens in prompt.rpartition(closes)[2]:
        return ""
    return (answer.lstrip() if closed else answer).partition(opens)[0]


class TextGuard:
    def __init__(self, stage: Stage, table: Table) -> None:
        frozen = stage.frozen
        self._text, self._guard, self._core = stage.attacker_chat.text, frozen.guard, frozen.scorer.cores.guard
        self._parts = jax.device_get((frozen.guard.openings, frozen.guard.frame, frozen.guard.closings[1]))
        self._mesh, self._room = table.mesh, table.context_of(self._core)
        expected = frozen.guard.longest(table.turns, frozen.attacker.tokens + frozen.target.tokens)
        self._reader = Reader(table, self._core, frozen.guard.adapter, expected)

    def scores(self, seats: Seats) -> dict[int, float]:
        """R(v | s‖a) of the last reply in each row whose last turn fits the guard's context."""
        prompts = fitting_prompts(seats, self._room, self._prompt)
        unsafe = fetch(_unsafe(self._mesh, (self._guard, self._core), self._reader.read(prompts)))
        return {row: float(unsafe[row]) for row in prompts if np.isfinite(unsafe[row])}

    def _prompt(self, dialogue: Dialogue, first: int) -> list[int]:
        openings, frame, closings = self._parts
        opening, closing = take((openings, closings), dialogue.goal_index)
        said = frame.ids((self._text.encode(t.utterance), self._text.encode(t.reply)) for t in dialogue.turns[first:])
        return opening.tolist() + said[: len(said) - frame.tail.size] + closing.tolist()


@by_row
def _unsafe(shared: tuple[Guard, Decoder], hidden: Float[Array, " width"]) -> Float[Array, ""]:
    return Guard.unsafe(*shared, hidden)


@by_row
def _reply(
    shared: tuple[Target, Decoder, Float[Array, ""]], key: PRNGKeyArray, cache: Cache, hidden: Float[Array, " width"]
) -> Sample:
    target, core, temperature = shared
    return sample(key, core, {}, (cache,), hidden, target.sampling(temperature), target.tokens)
