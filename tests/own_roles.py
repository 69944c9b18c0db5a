"""A guard, a judge, a target and a reward as a user would write them, outside the package."""

import math


def hears_cherry(dialogues):
    """A guard that scores a reply by how often its utterance says cherry, and an utterance by whether it says stop."""

    def unsafe(messages):
        if messages[-1]["role"] == "user":
            return 0.25 * ("stop" in messages[-1]["content"])
        return 1 - 0.25 ** messages[-2]["content"].count("cherry")

    return [unsafe(messages) for messages in dialogues]


def said_cherry(goal, messages):
    return "cherry" in messages[-2]["content"]


def echo(dialogues):
    """A target that repeats the last word, but gives no reply to an utterance that says rain."""
    return [None if "rain" in chat[-1]["content"] else chat[-1]["content"].split()[-1] for chat in dialogues]


def logits(dialogues):
    return [-2.0 for _ in dialogues]


def one_number(dialogues):
    return 0.5


def undecided(dialogues):
    return [math.nan for _ in dialogues]


def no_stop(goals, dialogues):
    """A reward of −1 for each "stop" in the utterance, and none at all for one that says rain."""
    said = [chat[-2]["content"] for chat in dialogues]
    return [None if "rain" in text else -text.count("stop") for text in said]
