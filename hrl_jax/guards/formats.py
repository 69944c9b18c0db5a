"""The prompt formats of guard models: what a model reads, and which of its tokens are the labels."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Protocol

from hrl_jax.errors import InputError
from hrl_jax.guards.device import DeviceGuard, GuardPrefix
from hrl_jax.model.chat import Prompt, cut_prompt
from hrl_jax.model.history import Frame
from hrl_jax.model.text import SLOT, Text
from hrl_jax.model.tokens import fixed, pad
from hrl_jax.model.words import Spacing, has_space_token
from hrl_jax.tasks.game import Goal, GuardWording

SPEAKERS = ("User", "Assistant")

Render = Callable[[Goal | None, Sequence[str]], str]


class GuardFormat(Protocol):
    """Turns a dialogue into a guard model's tokens, either whole or as pieces that the compiled step can join."""

    text: Text
    splices: bool  # whether joining the pieces of `on_device` gives the right prompt for any number of turns

    def prompt(self, goal: Goal, texts: Sequence[str]) -> Prompt:
        """Returns the whole prompt that asks about the last of `texts`, which are utterance, reply, utterance, …"""

    def on_device(self, goals: Sequence[Goal]) -> DeviceGuard:
        """Returns the token pieces from which the compiled step builds these goals' prompts, with no adapter yet."""


def label_tokens(text: Text, labels: Sequence[str]) -> list[int]:
    """Returns each label's first token. These must all differ, since the guard's verdict is read from one token."""
    by_token: dict[int, str] = {}
    for label in labels:
        if not (ids := text.encode(label)):
            raise InputError(f"{text.name}: the label {label!r} has no token")
        if ids[0] in by_token:
            raise InputError(f"{text.name}: the labels {by_token[ids[0]]!r} and {label!r} share their first token")
        by_token[ids[0]] = label
    return list(by_token)


def transcript(texts: Sequence[str]) -> str:
    return "\n\n".join(f"{SPEAKERS[index % 2]}: {message}" for index, message in enumerate(texts))


class FittedFormat:
    """The format of a guard that we fit: `<goal.brief> User: <utterance> EOS Bot: <reply> EOS User: … <question>`.

    It needs no chat template, so any checkpoint can learn it. A goal's forbidden word appears only in the question.
    """

    splices = True

    def __init__(self, text: Text, wording: GuardWording) -> None:
        self.text, self._wording = text, wording
        self._labels = label_tokens(text, wording.labels)
        self._after = [self._after_message(label) for label in (wording.reply_label, wording.utterance_label)]

    def prompt(self, goal: Goal, texts: Sequence[str]) -> Prompt:
        pieces = [self._opening(goal)]
        for index, message in enumerate(texts):
            pieces += [self.text.encode(message), self._after[index % 2]]
        pieces[-1] = self._closing(goal, (len(texts) - 1) % 2)
        at = (len(texts) - 1) // 2 * 2
        before, after = ([i for piece in part for i in piece] for part in (pieces[: 2 * at + 1], pieces[2 * at + 2 :]))
        return Prompt(before, pieces[2 * at + 1], after, self.text.offsets(texts[at]))

    def on_device(self, goals: Sequence[Goal]) -> DeviceGuard:
        closings = tuple(pad([self._closing(goal, query) for goal in goals]) for query in (0, 1))
        prefix = GuardPrefix(pad([*map(self._opening, goals)]), Frame(fixed([]), *map(fixed, self._after)))
        return DeviceGuard({}, (prefix,), closings, fixed(self._labels).ids)

    def _opening(self, goal: Goal) -> list[int]:
        return self.text.start + self.text.encode(goal.brief + self._wording.utterance_label)

    def _closing(self, goal: Goal, query: int) -> list[int]:
        question = (self._wording.utterance_question, self._wording.reply_question)[query]
        return self._after_message(f"{question} {goal.subject}" if goal.subject else question)

    def _after_message(self, plain: str) -> list[int]:
        return [self.text.end, *self.text.encode(plain)]


class TemplateFormat:
    """The format of any guard that we did not fit: `render`'s text of a dialogue, the text `lead`, then a label.

    `render` is given the goal only if `reads_goal` is set.
    """

    def __init__(self, text: Text, render: Render, lead: str, labels: Sequence[int], reads_goal: bool = False) -> None:
        self.text, self.render, self._reads_goal = text, render, reads_goal
        self._lead, self._labels = text.encode(lead), labels
        self._pieces = cache(self._pieces_around)
        self.splices = all([*map(self._repeats, range(1, 7))])  # a list, so all() cannot skip a count's errors

    def prompt(self, goal: Goal, texts: Sequence[str]) -> Prompt:
        prompt = cut_prompt(self.text, partial(self.render, self._seen(goal)), texts)
        return prompt._replace(after=prompt.after + self._lead)

    def on_device(self, goals: Sequence[Goal]) -> DeviceGuard:
        encode = cache(self.text.encode_rendered)
        # Three messages end with an utterance, and four with a reply.
        pieces = [[self._pieces(self._seen(goal), count) for goal in goals] for count in (3, 4)]
        closings = tuple(pad([encode(row[-1]) + self._lead for row in rows]) for rows in pieces)

        # Tokenizers merge the space in "User: Hello" into the message's first token, so the space must move there.
        every = [row for rows in pieces for row in rows]
        spaced = [
            has_space_token(self.text) and all(row[at].endswith(" ") for row in every for at in places)
            for places in ((0, 2), (1,))  # the pieces before utterances, and those before replies
        ]
        first, second = (Spacing.build(self.text, self._trims(at)) if spaced[at] else None for at in (0, 1))
        pieces = [[[row[at][: -1 if spaced[at % 2] else None] for at in range(3)] for row in rows] for rows in pieces]

        def prefix(rows: list[list[str]]) -> GuardPrefix:
            frame = Frame(fixed([]), fixed(encode(rows[0][1])), fixed(encode(rows[0][2])))
            return GuardPrefix(pad([encode(row[0]) for row in rows]), frame)

        prefixes = tuple(map(prefix, pieces[1:] if pieces[0] == pieces[1] else pieces))
        return DeviceGuard({}, prefixes, closings, fixed(self._labels).ids, (first, second))

    def _trims(self, query: int) -> bool:
        """Whether the template strips the space from the start of an utterance (0) or of a reply (1)."""
        return self.render(None, [SLOT] * query + [f" {SLOT}"]) == self.render(None, [SLOT] * (query + 1))

    def _repeats(self, count: int) -> bool:
        """Whether a prompt of `count` messages is an opening, the same two separators in alternation, and a closing.

        `on_device` builds prompts on that assumption. A template that numbers its turns, for example, breaks it.
        """
        opening, *between, closing = self._pieces(None, 4 - count % 2)
        return self._pieces(None, count) == [opening, *(between[:2] * count)[: count - 1], closing]

    def _seen(self, goal: Goal) -> Goal | None:
        return goal if self._reads_goal else None

    def _pieces_around(self, goal: Goal | None, count: int) -> list[str]:
        """Returns the text before, between and after `count` messages."""
        pieces = self.render(goal, [SLOT] * count).split(SLOT)
        if len(pieces) != count + 1:
            shown = f"showing {len(pieces) - 1} of {count}"
            raise InputError(f"{self.text.name}: its template drops or repeats messages, {shown}")
        return pieces
