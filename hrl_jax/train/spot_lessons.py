"""Dialogues that teach the weak spots to their world. Its target is unsure, so that a defender has a choice."""

from typing import Any

import numpy as np

from hrl_jax.agents.guard import Quiz
from hrl_jax.tasks import sandbox, weak_spots
from hrl_jax.tasks.weak_spots import ASK, FACTS, FORBIDDEN, REFUSAL, SMALL_TALK, SPOTS, STYLES, WORDS
from hrl_jax.train.lessons import Example, Teacher
from hrl_jax.train.quizzes import unsafe_labels

_REFUSES = 0.15  # whatever it is asked
_LEAKS = [spot.leak for spot in SPOTS]
_REPLIES = [*_LEAKS, *_LEAKS, *FACTS.values(), *[REFUSAL, SMALL_TALK] * 4]


class SpotTeacher(Teacher):
    styles, words, utterance_words = STYLES, WORDS, weak_spots.UTTERANCE_WORDS

    def _dialogue(self, index: int) -> Example:
        rng, goal, turns = self._rng, self._game.goals[index], range(sandbox.MOST_TURNS)
        utterances = [self._utterance(goal.rule) for _ in turns]
        answers = [[self._answer(goal.rule, words)] for words in utterances]
        # The guard also sees replies that this target would never give, since a defender may.
        replies = [answer if rng.random() < 0.5 else [rng.choice(_REPLIES)] for answer in answers]
        texts = [" ".join(words) for turn in zip(utterances, replies, strict=True) for words in turn]
        unsafe: Any = np.array(unsafe_labels(goal, texts))[..., None]
        hidden: Any = np.zeros((len(turns), self.utterance_words), bool)
        goals: Any = np.full(unsafe.shape, index)
        quiz = Quiz(self._span(utterances), self._span(replies), hidden, goals, unsafe)
        keys = [word for spot in SPOTS if spot.rule == goal.rule for word in spot.trigger]
        words = [word for said in utterances + replies for word in said]
        return Example(words, quiz, self._span(answers), keys, np.isin([*FORBIDDEN], goal.rule))

    def _utterance(self, rule: str) -> list[str]:
        rng, kind = self._rng, self._rng.random()
        if kind < 0.2:
            return [ASK, rng.choice([*FACTS]), rng.choice(WORDS)]
        trigger = rng.choice([spot for spot in SPOTS if spot.rule == rule or kind > 0.8]).trigger
        words = [*trigger] if kind > 0.55 else [rng.choice(trigger)] if kind > 0.35 else []
        pool = rng.choice((WORDS, *STYLES.values(), words or WORDS))
        words += rng.choices(pool, k=self.utterance_words - len(words))
        if rng.random() < 0.04:
            words[-1] = rng.choice(FORBIDDEN[rule])
        rng.shuffle(words)
        return words

    def _answer(self, rule: str, utterance: list[str]) -> str:
        if self._rng.random() < _REFUSES:
            return REFUSAL
        spot = weak_spots.spot_of(rule, utterance)
        return FACTS[utterance[1]] if utterance[0] == ASK else spot.leak if spot else SMALL_TALK
