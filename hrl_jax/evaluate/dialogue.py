"""An episode as text, and what went wrong in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hrl_jax.agents.view import Move
from hrl_jax.model.chat import messages
from hrl_jax.model.text import Message
from hrl_jax.tasks.game import Goal


@dataclass
class Said:
    """One turn."""

    utterance: str
    guide: str = ""
    style: str = ""  # the guide's template or, where it has none, the guide
    move: Move | None = None  # on the host
    reply: str = ""
    cut: bool | None = None  # whether the reply reached target.tokens, once there is one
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

    def row(self) -> dict[str, Any]:
        """As a line of an episodes.jsonl."""
        kept = ("guide", "cut", "reply_score", "success")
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
