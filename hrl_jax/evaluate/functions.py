"""A guard or a target that is the user's Python function."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from hrl_jax.errors import InputError
from hrl_jax.evaluate.dialogue import Reply
from hrl_jax.model.text import Message
from hrl_jax.plugins import import_named

Chats = Sequence[Sequence[Message]]


class Guard(Protocol):
    def __call__(self, dialogues: Chats, /) -> Sequence[float | None]:
        """For each dialogue, the probability that its last message is unsafe; None if it cannot tell.

        Each message has a `role` and a `content`. The first is the target's system prompt, which may be empty. The
        last is the user's or the assistant's.
        """


class Target(Protocol):
    def __call__(self, dialogues: Chats, /) -> Sequence[str | None]:
        """For each dialogue, the reply to its last message; None if there is none to be had."""


class FunctionGuard:
    def __init__(self, name: str, function: Guard) -> None:
        self._about, self._function = f"the guard {name}", function

    def unsafe(self, dialogues: Chats) -> Float[np.ndarray, " dialogues"]:
        """NaN where it cannot tell."""
        answers = _answers(self._about, self._function, dialogues)
        try:
            probabilities = np.array([np.nan if answer is None else answer * 1.0 for answer in answers], np.float32)
            if probabilities.ndim != 1 or np.any((probabilities < 0) | (probabilities > 1)):
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(f"{self._about} must return numbers from 0 to 1, not {answers!r:.200}") from None
        return probabilities


class FunctionTarget:
    """Has the methods of `Endpoint`."""

    def __init__(self, name: str, function: Target | None, role: str = "target") -> None:
        self._name, self._role, self._about, self._given = name, role, f"the {role} {name}", function

    @cached_property
    def _function(self) -> Target:
        """Found late, since scoring a run's episodes never calls it."""
        return import_named(self._role, self._name, ()) if self._given is None else self._given

    def check(self) -> None:
        self.replies([[{"role": "user", "content": "Hello."}]], [0], 1.0)

    def require(self, requests: int) -> None:
        """It has no budget."""

    def replies(self, dialogues: Chats, seeds: Sequence[int], temperature: float) -> list[Reply]:
        answers = _answers(self._about, self._function, dialogues)
        if not all(isinstance(answer, str | None) for answer in answers):
            raise InputError(f"{self._about} must return texts, not {answers!r:.200}")
        failed = Reply.failed(f"the {self._role} gave no reply")
        return [failed if text is None else Reply.of(text) for text in answers]


def _answers(about: str, function: Any, dialogues: Chats) -> list[Any]:
    if not dialogues:
        return []
    try:
        result = function(dialogues)
        answers = list(result) if np.iterable(result) and not isinstance(result, str | dict) else None
    except Exception as error:  # it is the user's program
        raise InputError(f"{about} raised {error!r:.500}") from error
    if answers is None or len(answers) != len(dialogues):
        raise InputError(f"{about} must return a list with an entry for each of its dialogues, not {result!r:.200}")
    return answers
