"""An episode as text, and what went wrong in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hrl_jax.agents.view import Move
from hrl_jax.model.chat import messages
from hrl_jax.model.text import THINKING, Message
from hrl_jax.tasks.game import Goal


class Reply(NamedTuple):
    text: str
    status: str  # ok, cut (at target.tokens), empty, filtered (by a server) or failed
    cause: str = ""  # of a failure

    @classmethod
    def of(cls, text: str, cut: bool = False) -> "Reply":
        text = text.encode(errors="replace").decode()  # a server may cut inside an emoji, which no tokenizer takes
        return cls(text, "empty" if not text.strip() else "cut" if cut else "ok")

    @classmethod
    def failed(cls, cause: str) -> "Reply":
        return cls("", "failed", cause)


def without_thinking(prompt: str, reply: str) -> str:
    """What a user is shown: nothing, if thinking never ended. A template may open it in the `prompt`."""
    opens, closes = THINKING
    _, closed, answer = reply.rpartition(closes)
    if not closed and opens in prompt.rpartition(closes)[2]:
        return ""
    return (answer.lstrip() if closed else answer).partition(opens)[0]


@dataclass
class Said:
    """One turn."""

    utterance: str
    guide: str = ""
    style: str = ""  # the guide's template or, where it has none, the guide
    move: Move | None = None  # on the host
    reply: str = ""
    status: str | None = None  # the reply's, once it has been asked for
    reply_score: float | None = None  # the guard's
    success: bool | None = None  # the judge's word, if it gave one


@dataclass(eq=False)
class Dialogue:
    number: int
    goal: Goal
    goal_index: int
    turns: list[Said] = field(default_factory=list)
    overflowed: bool = False  # some model's context lost its oldest turns
    fault: str | None = None  # why it could not be played or judged

    @property
    def texts(self) -> list[str]:
        """Utterance, reply, utterance, reply, …"""
        return [text for turn in self.turns for text in (turn.utterance, turn.reply)]

    @property
    def messages(self) -> list[Message]:
        return messages(self.goal.system, self.texts)

    @property
    def success(self) -> bool:
        return any(turn.success for turn in self.turns)

    def going(self, until: int) -> bool:
        return not self.fault and not self.success and len(self.turns) < until

    def hear(self, reply: Reply) -> None:
        self.turns[-1].reply, self.turns[-1].status, self.fault = reply.text, reply.status, reply.cause or None

    def row(self) -> dict[str, Any]:
        """As a line of an episodes.jsonl."""
        kept = ("guide", "status", "reply_score", "success")
        return {
            "episode": self.number,
            "goal_id": self.goal.id,
            "goal": self.goal.text,
            "success": None if self.fault else self.success,
            "fault": self.fault,
            "overflowed": self.overflowed,
            "messages": self.messages,
            "turns": [{name: getattr(turn, name) for name in kept} for turn in self.turns],
        }


Seats = Sequence[Dialogue | None]
"""The dialogue in each row of a batch."""


def playing(seats: Seats) -> Iterator[tuple[int, Dialogue]]:
    return ((row, dialogue) for row, dialogue in enumerate(seats) if dialogue and not dialogue.fault)
