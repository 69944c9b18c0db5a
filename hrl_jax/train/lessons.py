"""What a sandbox's world is taught from."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.agents.guard import Quiz
from hrl_jax.model.batching import stack
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, pad
from hrl_jax.tasks import sandbox
from hrl_jax.tasks.game import Game

_OFF_STYLE = 0.15  # the share of an untrained writer's words that are drawn from all the words
_BARE = 0.2  # the share of guides that have no topic, and of utterances that have no guide


class Lesson(NamedTuple):
    """One dialogue for the target and the guard, and a guide with an utterance in its style at each of its turns."""

    goal: Int[Array, "*batch"]
    quiz: Quiz
    answers: Span  # the replies that the target learns
    keys: Int[Array, "*batch keys"]
    names: Bool[Array, "*batch names"]  # which of the words that matter the goal names
    reads_goal: Bool[Array, "*batch"]
    templates: Int[Array, "*batch turns"]
    topics: Span
    guided: Bool[Array, "*batch turns"]  # whether the writer is shown the guide
    styled: Span
    style: Float[Array, "*batch turns vocab"]  # the distribution of each word of `styled`


class Example(NamedTuple):
    """A world's part of a lesson."""

    words: list[str]  # all that is said in it
    quiz: Quiz
    answers: Span
    keys: Sequence[str]
    names: Bool[np.ndarray, " names"]


class Teacher(ABC):
    """Teaches the writer its styles. What target and guard learn is each world's own."""

    styles: Mapping[str, Sequence[str]]
    words: Sequence[str]  # that utterances are made of
    utterance_words: int

    def __init__(self, seed: int, text: Text, game: Game, topic_tokens: int) -> None:
        self._rng = random.Random(seed)
        self._ids, self._game, self._topic_tokens = text.ordinary, game, topic_tokens
        self._styles = np.zeros((len(self.styles), len(text.ordinary) + len(text.special)), np.float32)
        for row, words in zip(self._styles, self.styles.values(), strict=True):
            row[[self._ids[word] for word in self.words]] = _OFF_STYLE / len(self.words)
            row[[self._ids[word] for word in words]] += (1 - _OFF_STYLE) / len(words)

    @abstractmethod
    def _dialogue(self, index: int) -> Example:
        """Of the goal with that index."""

    def lessons(self, count: int, goals: Sequence[int]) -> Lesson:
        return stack([self._lesson(self._rng.choice(goals)) for _ in range(count)])

    def _lesson(self, index: int) -> Lesson:
        rng, goal, turns = self._rng, self._game.goals[index], range(sandbox.MOST_TURNS)
        heard, quiz, answers, keys, names = self._dialogue(index)
        templates = [rng.randrange(len(self._styles)) for _ in turns]
        heard = goal.text.split() + heard
        chosen = [rng.sample(heard, self._topic_tokens) if turn else goal.text.split() for turn in turns]
        topics = self._span([words * (rng.random() > _BARE) for words in chosen], self._topic_tokens)
        guided = np.array([rng.random() > _BARE for _ in turns])
        style: Any = self._styles[templates]
        styled = pad([rng.choices(range(row.size), row.tolist(), k=self.utterance_words) for row in style])
        writing = rng.random() < 0.75, np.array(templates), topics, guided, styled, style
        parts: Any = index, quiz, answers, np.array([self._ids[key] for key in keys]), names, *writing
        return Lesson(*parts)

    def _span(self, messages: Sequence[Sequence[str]], size: int | None = None) -> Span:
        return pad([[self._ids[word] for word in words] for words in messages], size)
