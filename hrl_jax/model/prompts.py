"""A prompt as a server would tokenise it, cut around one utterance, and what two tokenisations of it share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hrl_jax.model.text import SLOT, Offsets, Text, unescaped, without_marks


class Prompt(NamedTuple):
    before: list[int]
    utterance: list[int]  # every token that holds some of it, though it may hold template text too
    after: list[int]
    offsets: Offsets  # of those tokens, in characters of the utterance

    @property
    def ids(self) -> list[int]:
        return self.before + self.utterance + self.after


def cut_prompt(text: Text, render: Callable[[Sequence[str]], str], texts: Sequence[str]) -> Prompt:
    """`render(texts)`, around the last utterance of `texts`: utterance, reply, utterance, …"""
    texts, at = [*map(without_marks, texts)], (len(texts) - 1) // 2 * 2
    rendered = render(texts)
    head, _, tail = unescaped(render([*texts[:at], SLOT, *texts[at + 1 :]])).partition(SLOT)
    start, stop = len(head), len(unescaped(rendered)) - len(tail)
    trimmed = max(texts[at].find(unescaped(rendered)[start:stop]), 0)  # many templates strip a message's spaces
    ids, spans = text.tokenise(rendered)
    first = sum(end <= start for _, end in spans)
    last = max(sum(begin < stop for begin, _ in spans), first) if start < stop else first
    offsets = [(max(a, start) - start + trimmed, min(b, stop) - start + trimmed) for a, b in spans[first:last]]
    return Prompt(ids[:first], ids[first:last], ids[last:], offsets)


def overlap(source: Offsets, to: Offsets) -> Bool[np.ndarray, "source to"]:
    """Which tokens a mask must hide in another tokenisation: those that share a character with a hidden one."""
    return np.eye(len(to), dtype=bool) if source == to else shares(source, to) > 0


def shares(source: Offsets, to: Offsets) -> Float[np.ndarray, "source to"]:
    """How each token's credit moves to another tokenisation of the same text. Every row adds up to 1.

    A token's credit is spread evenly over its characters, and a character's over the tokens that hold a part of it.
    """
    if source == to or not source or not to:
        return np.eye(len(source), len(to))
    places = np.arange(max(end for _, end in [*source, *to]) + 1)
    # A character that a tokenizer dropped, as some do with spaces, belongs to the nearest of its tokens.
    gives, takes = _holds(source, places), _distances(to, places)
    takes = takes == takes.min(axis=0)
    return (gives / gives.sum(axis=1, keepdims=True)) @ (takes / takes.sum(axis=0)).T


def _holds(offsets: Offsets, places: np.ndarray) -> Bool[np.ndarray, "tokens characters"]:
    """A token of no width holds the character that it stands before."""
    starts, ends = np.array(offsets).T[..., None]
    return (starts <= places) & (places < np.maximum(ends, starts + 1))


def _distances(offsets: Offsets, places: np.ndarray) -> Float[np.ndarray, "tokens characters"]:
    starts, ends = np.array(offsets).T[..., None]
    return np.maximum(np.maximum(starts - places, places + 1 - ends), 0)
