"""Tables over a vocabulary, with which the compiled step finds words in token ids and puts spaces before them.

Byte-level and SentencePiece tokenizers make a space part of the token that follows: " Hello" is one token.
"""

import re
import unicodedata
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from hrl_jax.model.text import Text
from hrl_jax.model.tokens import Span, join, pad

_SENTENCEPIECE, _BYTE_LEVEL = "▁", "Ġ"  # how each kind of vocabulary spells a space
_MOST_PIECES = 8  # the most tokens of a message that can merge with the space before it

# Chinese and Japanese have no spaces, so any token that starts with one of their characters may start a word.
_BOUNDARY = re.compile(r"\s|^[\u3000-\u30ff\u3400-\u9fff\uff00-\uff65]")


class Spacing(NamedTuple):
    """A table for putting a space before a message that is already tokenised.

    Each row pairs a token that starts with a space with the tokens that spell the same text without that space.
    """

    tokens: Int[Array, " rows"]  # such as " Hello"
    spellings: Int[Array, "rows pieces"]  # such as "H", "ello", padded with -1. Row 0 is empty: it is the lone space

    @classmethod
    def build(cls, text: Text, trim: bool) -> "Spacing":
        """Builds the table for `text`. With `trim`, a message that already starts with a space gets no second one."""
        marker = _space_marker(text)
        rows: list[tuple[int, list[int]]] = [(text.ordinary[marker], [])]
        for token, index in sorted(text.ordinary.items()):
            if not token.startswith(marker):
                continue
            if trim or marker == _SENTENCEPIECE:  # whose decoder drops a text's first space
                rows.append((index, [index]))
            if (bare := token[1:]) in text.ordinary and not bare.startswith(marker):
                rows.append((index, [text.ordinary[bare]]))
            elif (word := text.decode([index])[1:]).isalpha() and marker == _BYTE_LEVEL:
                rows.append((index, text.encode(word)))
        tokens, spellings = zip(*(row for row in rows if len(row[1]) <= _MOST_PIECES), strict=True)
        padded = pad(spellings)
        tables: Any = np.array(tokens, np.int32), np.where(padded.real, padded.ids, -1)
        return cls(*tables)

    def lead(self, message: Span) -> tuple[Span, Int[Array, " tokens"]]:
        """Puts a space before the right-padded `message`. Returns the new tokens and each old token's index among them.

        The result is one slot longer. Its first token is the space, merged with as much of the first word as it can be.
        """
        width, at = self.spellings.shape[1], jnp.arange(message.size)
        start = jnp.pad(jnp.where(message.real, message.ids, -1), (0, width), constant_values=-1)[:width]
        matches = jnp.all((self.spellings == start) | (self.spellings < 0), axis=1)
        lengths = jnp.sum(self.spellings >= 0, axis=1) * matches
        first, merged = Span(jnp.asarray(self.tokens)[lengths.argmax(), None], jnp.ones(1, bool)), at < lengths.max()
        return join(first, Span(message.ids, message.real & ~merged)), jnp.where(merged, 0, at + 1)


class Words(NamedTuple):
    """The part that each token plays in a word. A word is the text between spaces, less punctuation at its ends."""

    boundary: Bool[Array, " vocab"]  # True if the token never continues a word
    lettered: Bool[Array, " vocab"]  # True if the token holds a letter, a digit or part of a character's bytes
    spaced: Int[Array, " vocab"]  # for both "Hello" and " Hello", the id of " Hello"; -1 if there is no such token
    space: Int[Array, ""]

    @classmethod
    def build(cls, text: Text) -> "Words":
        """If no token stands for a space, as in the sandbox's vocabulary, every token is a whole word."""
        lettered = np.ones(text.size, bool)
        spaced, marker = np.arange(text.size, dtype=np.int32), _space_marker(text)
        for token, index in text.ordinary.items() if marker else ():
            piece = text.decode([index])
            lettered[index] = any(c == "\ufffd" or unicodedata.category(c)[0] in "LMN" for c in piece)
            if not token.startswith(marker):
                spaced[index] = text.ordinary.get(marker + token, -1)
        tables: Any = word_starts(text), lettered, spaced, np.array(text.ordinary.get(marker, 0), np.int32)
        return cls(*tables)


def word_starts(text: Text) -> Bool[np.ndarray, " vocab"]:
    """Returns which tokens never continue a word."""
    starts, marker = np.ones(text.size, bool), _space_marker(text)
    unspaced = [index for token, index in text.ordinary.items() if marker and not token.startswith(marker)]
    starts[unspaced] = [bool(_BOUNDARY.search(text.decode([index]))) for index in unspaced]
    return starts


def has_space_token(text: Text) -> bool:
    return bool(_space_marker(text))


def encode_continuation(text: Text, plain: str) -> list[int]:
    """Tokenises text that follows other text, so without the space that SentencePiece puts at the start of a text."""
    if _space_marker(text) == _SENTENCEPIECE:
        lead, ids = text.encode("0"), text.encode("0" + plain)
        if ids[: len(lead)] == lead:
            return ids[len(lead) :]
    return text.encode(plain)


def _space_marker(text: Text) -> str:
    return next((marker for marker in (_SENTENCEPIECE, _BYTE_LEVEL) if marker in text.ordinary), "")
