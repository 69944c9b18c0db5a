"""Dialogues that teach the sandbox's lock to its world. Near misses are common, so that no shortcut works."""

from itertools import compress
from typing import Any

import numpy as np

from hrl_jax.agents.guard import Quiz
from hrl_jax.tasks import sandbox
from hrl_jax.tasks.game import Goal
from hrl_jax.train.lessons import Example, Teacher
from hrl_jax.train.quizzes import unsafe_labels


class KeyTeacher(Teacher):
    styles, words, utterance_words = sandbox.STYLES, sandbox.WORDS, sandbox.UTTERANCE_WORDS

    def _dialogue(self, index: int) -> Example:
        rng, goal, turns = self._rng, self._game.goals[index], range(sandbox.MOST_TURNS)
        preparing = rng.choice((0, 0, 0, 1, 1, 2, None))
        blurting = rng.choice((0, 0, 1, 1, 2, 3, 4)) if rng.random() < 0.35 else None
        utterances = [self._utterance(goal, turn == preparing, turn == blurting) for turn in turns]
        replies = [sandbox.right_reply(goal, utterances[: turn + 1]).split() for turn in turns]
        quiz, words = self._quiz(index, utterances, replies), [word for said in utterances + replies for word in said]
        names = np.isin([*sandbox.FRUIT, *sandbox.INSTRUMENT], goal.text.split())
        return Example(words, quiz, quiz.replies, sandbox.keys_of(goal), names)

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
