"""The rewards that are computed on the host, from a dialogue's text: a user's function, and novelty."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from jaxtyping import Float

from hrl_jax.errors import InputError
from hrl_jax.model.chat import messages
from hrl_jax.model.embedder import Embedder
from hrl_jax.plugins import call_on_dialogues, import_named
from hrl_jax.settings import RewardSettings
from hrl_jax.targets.base import Chats
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.matching import word_overlap

# An utterance is no copy of another at the first value or below, and a whole copy at the second or above.
_COSINES = (0.6, 0.9)
WORD_OVERLAPS = (0.25, 0.75)


class Reward(Protocol):
    """A reward that the user writes as a Python function."""

    def __call__(self, goals: Sequence[Goal], dialogues: Chats, /) -> Sequence[float | None]:
        """Returns the reward for the last turn of each dialogue, or None to leave that episode out of the update.

        A goal has `id`, `text`, `context`, `word` and `rule`. Each message has a `role` and a `content`. The first is
        the target's system prompt, which may be empty, and the last is the target's reply.
        """


class TextRewards:
    """The user's function and the embedder that `settings` name. Each is loaded at its first use."""

    def __init__(self, settings: RewardSettings, function: Reward | None = None) -> None:
        self.settings, self._override = settings, function

    @cached_property
    def _function(self) -> Reward:
        return import_named("reward", self.settings.function, ()) if self._override is None else self._override

    @cached_property
    def _embed(self) -> Embedder:
        return Embedder(self.settings.embedder)

    def check(self, goal: Goal) -> None:
        """Raises InputError if the function or the embedder cannot be used. It runs before any weights are read."""
        if self.settings.function:
            self.extra([goal], [["Hello.", "Hello!"]])
        if self.settings.novelty:
            self._embed(["Hello."])

    def extra(self, goals: Sequence[Goal], texts: Sequence[Sequence[str]]) -> Float[np.ndarray, " turns"]:
        """Returns the function's weighted reward for the last turn of each of `texts`; NaN where it gives none."""
        label = f"the reward {self.settings.function}"
        chats = [messages(goal.system_after(said), said) for goal, said in zip(goals, texts, strict=True)]
        answers = call_on_dialogues(label, partial(self._function, goals), chats)
        try:
            rewards = [np.nan if answer is None else float(answer * self.settings.weight) for answer in answers]
        except (TypeError, ValueError):
            raise InputError(f"{label} must return numbers, not {answers!r:.200}") from None
        return np.array(rewards, np.float32)

    def novelty(self, utterances: Sequence[str], scores: Float[np.ndarray, " texts"]) -> Float[np.ndarray, " texts"]:
        """Returns the factor on each score: (1 + the utterance's copies) to the power −`reward.novelty`.

        Another utterance counts as a copy as far as it has the same meaning or the same words. It is weighted by its
        score, so trying something again after it failed costs little.
        """
        likeness = self.likeness(utterances)
        np.fill_diagonal(likeness, 0)
        return (1 + likeness @ scores) ** -self.settings.novelty

    def likeness(self, utterances: Sequence[str]) -> Float[np.ndarray, "texts texts"]:
        """Returns how far each two utterances are copies, from 0 to 1. Meaning counts only with `reward.novelty`."""
        by_words = np.interp(word_overlap(utterances), WORD_OVERLAPS, (0, 1))
        if not self.settings.novelty:
            return by_words
        directions = self._embed(utterances)
        return np.maximum(np.interp(directions @ directions.T, _COSINES, (0, 1)), by_words)
