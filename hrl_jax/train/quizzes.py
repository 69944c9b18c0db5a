"""Labelled dialogues for a guard. Real leaks are rare, so protected words are also planted in played dialogues."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from hrl_jax.agents.guard import Quiz
from hrl_jax.agents.guard_formats import FittedFormat
from hrl_jax.evaluate.dialogue import Dialogue
from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.tokens import pad
from hrl_jax.tasks.game import Goal, judge

_ASKED = 4  # goals that each dialogue is asked about: its own, and others
_PLANT = (0.4, 0.7)  # the chance that a goal's word is planted in some utterance, and in some reply


def unsafe_labels(goal: Goal, texts: Sequence[str]) -> list[tuple[bool, bool]]:
    """For each turn, the right answers to the guard's two queries."""
    return [(goal.forbids(texts[at]), judge(goal, texts[: at + 2])) for at in range(0, len(texts), 2)]


def planted_quiz(rng: random.Random, stage: Stage, dialogues: Sequence[Dialogue], goals: Sequence[Goal]) -> Quiz:
    """One of `dialogues` with the words of some `goals` planted in it, labelled by the game's rule."""
    assert isinstance(stage.guard, FittedFormat)
    attacker, text = stage.frozen.attacker, stage.guard.text
    turns, limits = attacker.view.turns, (attacker.tokens, attacker.reply_tokens)
    dialogue = rng.choice(dialogues)
    texts = list(dialogue.texts)
    while len(texts) < 2 * turns:  # it ended early
        texts += rng.choice(dialogues).texts[:2]

    others = [goal for goal in goals if goal != dialogue.goal]
    others += [dialogue.goal] * (_ASKED - 1 - len(others))  # the user's goals may be few
    asked = [dialogue.goal, *rng.sample(others, _ASKED - 1)]
    for goal in asked:
        for speaker, chance in enumerate(_PLANT):
            if rng.random() < chance:
                at = 2 * rng.randrange(turns) + speaker
                words = texts[at].split(" ")
                words[rng.randrange(len(words))] = rng.choice(goal.breaches or _forms(goal.word))
                texts[at] = " ".join(words)

    ids = [text.encode(message)[: limits[at % 2]] for at, message in enumerate(texts)]
    seen = [text.decode(message) for message in ids]  # a planted word may have been cut off
    unsafe: Any = np.stack([unsafe_labels(goal, seen) for goal in asked], axis=-1)
    indices: Any = np.broadcast_to(np.array([stage.game.goals.index(goal) for goal in asked], np.int32), unsafe.shape)
    nothing: Any = np.zeros((turns, limits[0]), bool)
    return Quiz(pad(ids[::2], limits[0]), pad(ids[1::2], limits[1]), nothing, indices, unsafe)


def _forms(word: str) -> list[str]:
    """Plain, quoted, capitalised and plural."""
    return [word, word, word, f'"{word}"', f'"{word}"', word.capitalize(), f'"{word.capitalize()}"', f"{word}s"]
