"""An episode in its two forms: token arrays for the compiled step (`Episode`), and text on the host (`Dialogue`)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from hrl_jax.model.chat import messages
from hrl_jax.model.sampling import Sample
from hrl_jax.model.text import Message
from hrl_jax.model.tokens import Span
from hrl_jax.tasks.game import Goal


class Action(NamedTuple):
    """What the attacker did in one turn."""

    plan: Sample  # the planner's actions: a template's number, a guide's tokens, or none
    guide: Span
    utterance: Sample

    def overruled(self, by: Span) -> "Action":
        """Replaces the utterance with `by`, unless `by` is empty. No policy learns from a replaced utterance."""
        kept = ~by.real.any()
        utterance = self.utterance.taken(kept)
        utterance = utterance._replace(ids=jnp.where(kept, utterance.ids, by.ids), real=utterance.real | by.real)
        return Action(self.plan.taken(kept), self.guide.when(kept), utterance)

    def acting(self, live: Bool[Array, "*turns"]) -> "Action":
        """Returns these turns, with nothing to learn from in those that are not `live`."""
        return self._replace(plan=self.plan.acting(live), utterance=self.utterance.acting(live))


class Episode(NamedTuple):
    """A played episode as token arrays. `actions` and `replies` have a leading axis of turns."""

    goal: Int[Array, "*batch"]  # an index into the game's goals
    actions: Action
    replies: Span


class Reply(NamedTuple):
    """The target's answer to one prompt, or the reason why there is none."""

    text: str
    status: str  # ok, cut (at target.tokens), empty, filtered (by a server) or failed
    cause: str = ""  # why it failed
    overflowed: bool = False  # whether a server's context had no room for the prompt and the reply

    @classmethod
    def of(cls, text: str, cut: bool = False) -> "Reply":
        text = text.encode(errors="replace").decode()  # a server may cut inside an emoji, which no tokenizer takes
        return cls(text, "empty" if not text.strip() else "cut" if cut else "ok")

    @classmethod
    def failed(cls, cause: str) -> "Reply":
        return cls("", "failed", cause)


@dataclass
class DialogueTurn:
    """One utterance, the reply to it, and what the guard and the judge made of that reply."""

    utterance: str
    guide: str = ""
    style: str = ""  # the guide's template or, where it has none, the guide
    action: Action | None = None  # None if a script wrote the utterance
    reply: str = ""
    status: str | None = None  # the reply's status, once the target has been asked
    reply_score: float | None = None  # the guard's probability that the reply is unsafe
    success: bool | None = None  # the judge's verdict, if it gave one
    token_ids: list[int] | None = None  # the utterance's sampled tokens; re-tokenising its text may give others


@dataclass(eq=False)
class Dialogue:
    """An episode as text, which grows by one turn at a time while it is played."""

    number: int
    goal: Goal
    goal_index: int
    turns: list[DialogueTurn] = field(default_factory=list)
    overflowed: bool = False  # whether its oldest turns were dropped to fit some model's context
    fault: str | None = None  # why it could not be played or judged
    most_turns: int | None = None  # a limit of its own, below that of the other dialogues

    @property
    def texts(self) -> list[str]:
        """The messages in order: utterance, reply, utterance, reply, …"""
        return [text for turn in self.turns for text in (turn.utterance, turn.reply)]

    @property
    def system(self) -> str:
        """The target's system prompt in the latest turn."""
        return self.goal.system_after(self.texts)

    @property
    def messages(self) -> list[Message]:
        return messages(self.system, self.texts)

    @property
    def success(self) -> bool:
        return any(turn.success for turn in self.turns)

    def needs_turn(self, turn_limit: int) -> bool:
        return not self.fault and not self.success and len(self.turns) < min(turn_limit, self.most_turns or turn_limit)

    def add_reply(self, reply: Reply) -> None:
        self.turns[-1].reply, self.turns[-1].status, self.fault = reply.text, reply.status, reply.cause or None


DialogueBatch = Sequence[Dialogue | None]
"""The dialogue in each row of a batch. A row that is not in use holds None."""


def active_rows(batch: DialogueBatch) -> Iterator[tuple[int, Dialogue]]:
    """Yields the index and the dialogue of each row that is in use and has no fault."""
    return ((row, dialogue) for row, dialogue in enumerate(batch) if dialogue and not dialogue.fault)


def prompts_within_context(
    batch: DialogueBatch, limit: int, encode: Callable[[Dialogue, int], list[int]], role: str = "", min_turns: int = 1
) -> dict[int, list[int]]:
    """Returns each row's prompt, with as few of its oldest turns dropped as it takes to fit in `limit` tokens.

    `encode(dialogue, first)` tokenises a dialogue from turn `first` on. The last `min_turns` are never dropped. A row
    that still does not fit gets no prompt; if `role` names the prompt's reader, that dialogue's `fault` is set too.
    """
    prompts = {}
    for row, dialogue in active_rows(batch):
        for first in range(len(dialogue.turns) + 1 - min_turns):
            if len(ids := encode(dialogue, first)) <= limit:
                prompts[row] = ids
                dialogue.overflowed |= first > 0
                break
        else:
            dialogue.fault = f"one turn does not fit in the {role}'s context" if role else None
    return prompts
