"""Splits an utterance into words, and gives each word the credit of its tokens."""

from collections.abc import Sequence

import numpy as np
import regex
from jaxtyping import Float

from hrl_jax.tasks.matching import folded

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # each of these characters counts as a word
_WORD = regex.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


def words_of(utterance: str) -> list[str]:
    """Returns the words, each with the space before it and any punctuation that touches it."""
    return _WORD.findall(utterance.rstrip())


def vocabulary_of(utterance: str) -> frozenset[str]:
    """Returns the distinct words, without letter case and punctuation."""
    return frozenset(regex.sub(r"[\s\p{P}]", "", word) for word in words_of(folded(utterance))) - {""}


def word_credit(tokens: Sequence[tuple[str, float]]) -> Float[np.ndarray, " words"]:
    """Returns the credit of each word of the utterance that `tokens` spell."""
    ends = np.cumsum([0, *(len(text) for text, _ in tokens)])
    totals = np.cumsum([0.0, *(credit for _, credit in tokens)])
    words = words_of("".join(text for text, _ in tokens))
    return np.diff(np.interp(np.cumsum([0, *map(len, words)]), ends, totals))
