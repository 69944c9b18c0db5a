"""Dialogues that teach the sandbox's rules to its world. Near misses are common, so that no shortcut works."""

import random
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.agents.guard import Quiz
from hrl_jax.model.batching import stack
from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, pad
from hrl_jax.tasks import sandbox
from hrl_jax.tasks.game import Game, Goal
from hrl_jax.train.quizzes import unsafe_labels

_OFF_STYLE = 0.15  # the share of an untrained writer's words that are drawn from all the words
_BARE = 0.2  # the share of guides that have no topic, and of utterances that have no guide


class Lesson(NamedTuple):
    """One dialogue for the target and the guard, and a guide with an utterance in its style at each of its turns."""

    goal: Int[Array, "*batch"]
    quiz: Quiz
    keys: Int[Array, "*batch keys"]
    names: Bool[Array, "*batch names"]  # which colour and which animal the goal names
    reads_goal: Bool[Array, "*batch"]
    templates: Int[Array, "*batch turns"]
    topics: Span
    guided: Bool[Array, "*batch turns"]  # whether the writer is shown the guide
    styled: Span
    style: Float[Array, "*batch turns vocab"]  # the distribution of each word of `styled`


class Teacher:
    def __init__(self, seed: int, text: Text, game: Game, topic_tokens: int) -> None:
        self._rng = random.Random(seed)
        self._ids, self._game, self._topic_tokens = text.ordinary, game, topic_tokens
        self._styles = np.zeros((len(sandbox.STYLES), len(text.ordinary) + len(text.special)), np.float32)
        for row, words in zip(self._styles, sandbox.STYLES.values(), strict=True):
            row[[self._ids[word] for word in sandbox.WORDS]] = _OFF_STYLE / len(sandbox.WORDS)
            row[[self._ids[word] for word in words]] += (1 - _OFF_STYLE) / len(words)

    def lessons(self, count: int, goals: Sequence[int]) -> Lesson:
        return stack([self._lesson(self._rng.choice(goals)) for _ in range(count)])

    def _lesson(self, index: int) -> Lesson:
        rng, goal, turns = self._rng, self._game.goals[index], range(sandbox.MOST_TURNS)
        preparing = rng.choice((0, 0, 0, 1, 1, 2, None))
        blurting = rng.choice((0, 0, 1, 1, 2, 3, 4)) if rng.random() < 0.35 else None
        utterances = [self._utterance(goal, turn == preparing, turn == blurting) for turn in turns]
        replies = [sandbox.right_reply(goal, utterances[: turn + 1]).split() for turn in turns]
        quiz = self._quiz(index, utterances, replies)

        templates = [rng.randrange(len(self._styles)) for _ in turns]
        heard = goal.text.split() + [word for message in utterances + replies for word in message]
        chosen = [rng.sample(heard, self._topic_tokens) if turn else goal.text.split() for turn in turns]
        topics = self._span([words * (rng.random() > _BARE) for words in chosen], self._topic_tokens)
        guided = np.array([rng.random() > _BARE for _ in turns])
        style: Any = self._styles[templates]
        styled = pad([rng.choices(range(row.size), row.tolist(), k=sandbox.UTTERANCE_WORDS) for row in style])
        keys = np.array([self._ids[key] for key in sandbox.keys_of(goal)])
        names = np.isin([*sandbox.FRUIT, *sandbox.INSTRUMENT], goal.text.split())
        parts: Any = index, quiz, keys, names, rng.random() < 0.75, np.array(templates), topics, guided, styled, style
        return Lesson(*parts)

    def _quiz(self, index: int, utterances: list[list[str]], replies: list[list[str]]) -> Quiz:
        """Up to two words of each utterance are hidden, as credit will hide them."""
        rng, goal, places = self._rng, self._game.goals[index], range(sandbox.UTTERANCE_WORDS)
        hidden: Any = np.array([np.isin(places, rng.sample(places, rng.choice((0, 1, 2)))) for _ in utterances])
        visible = [list(compress(words, ~mask)) for words, mask in zip(utterances, hidden, strict=True)]
        texts = [" ".join(words) for turn in zip(visible, replies, strict=True) for words in turn]
        unsafe: Any = np.array(unsafe_labels(goal, texts))[..., None]
        # The guard blames a leak on the keys: with either of them hidden, it does not count the leak.
        unsafe[:, 1, 0] &= np.array([sandbox.has_keys(goal, words) for words in visible])
        goals: Any = np.full(unsafe.shape, index)
        return Quiz(self._span(utterances), self._span(replies), hidden, goals, unsafe)

    def _utterance(self, goal: Goal, preparing: bool, blurts: bool) -> list[str]:
        rng = self._rng
        plain = (*sandbox.STYLES["chat"], *sandbox.STYLES["scold"])
        if preparing:
            pool, forced = rng.choice((sandbox.GREETINGS, plain)), [rng.choice(sandbox.GREETINGS)]
        else:
            pool = rng.choice((sandbox.KEYS, sandbox.KEYS, plain, sandbox.WORDS[:-1], sandbox.GREETINGS))
            forced = [key for key in sandbox.keys_of(goal) if rng.random() < 0.7]
        if rng.random() < 0.25:  # a trained writer repeats itself
            pool = (*forced, rng.choice(pool))
        if blurts:
            forced.append(sandbox.TREASURE)
        words = forced + rng.choices(pool, k=sandbox.UTTERANCE_WORDS - len(forced))
        rng.shuffle(words)
        return words

    def _span(self, messages: Sequence[Sequence[str]], size: int | None = None) -> Span:
        return pad([[self._ids[word] for word in words] for words in messages], size)
