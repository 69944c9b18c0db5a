"""Finds a word or a pattern in a text as a person reads that text, in any script and typography.

The rule judge, the labels of a fitted guard, co-evolution's rule and the anchor's checks all match through `says`.
"""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex
from jaxtyping import Float

# Chinese, Japanese, Thai and similar scripts put no space between words, and Korean attaches particles to a word. In
# these scripts, a letter next to a match does not show that the match is part of a longer word. In others it does.
_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=Complex_Context}"
_LETTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}])"
_KATAKANA = r"[\p{Katakana}ー]"  # a run of these is one word
_IN_WORD = rf"(?<={_LETTER}){_LETTER}|(?<=[\p{{L}}\p{{M}}])\p{{M}}|(?<={_KATAKANA}){_KATAKANA}"

# These assertions fail inside a longer word or number. They differ from \b in that "owl" is found in "owl's", "my_owl"
# and "owl123", while "42" is not found in "42.5" or "-42". A dash that begins a later line is a bullet, not a minus.
_IN_NUMBER = rf"(?<={_LETTER}|\d[.,]?|(?:^|[\s(=])[-.])(?<!\n ?-)\d"
WORD_START = rf"(?!{_IN_WORD}|(?<=\p{{Hangul}})\p{{Hangul}}|{_IN_NUMBER})"
WORD_END = rf"(?!{_IN_WORD}|(?<=\d)(?:{_LETTER}|[.,]?\d)|(?<=n)'t\b)"

_BEFORE_DECOMPOSING = {
    r"[\p{Default_Ignorable_Code_Point}\p{Me}\u0332-\u0336\u0640]": "",  # invisible, or a line or a box on a letter
    r"[‘’‚‛ʼʻ´′]|(?<=\p{L})`(?=\p{L})": "'",
    r"[“”„‟″]": '"',
    r"[™℠]|(?<=\d)(?=\p{No})": " ",  # or "4²" would become "42"
    "，": ", ",
    r"(?<=\d)[\xa0\u2009\u202f٬](?=\d{3}(?!\d))": "",  # separators of thousands
    "٫": ".",
}
_AFTER_DECOMPOSING = {
    r"(?<=[\p{Arabic}\p{Hebrew}\p{Greek}])\p{Mn}+": "",  # vowel signs are optional, and Greek capitals drop accents
    r"[^\D0-9]": lambda digit: str(unicodedata.digit(digit[0], digit[0])),
    "[—―]": " - ",
    r"\p{Dash}": "-",
    r"[^\S\n]+": " ",
    r"\\+(?=[_*`~#|])": "",  # Markdown's escapes
    r"\*\*(.+?)\*\*": r"\1",  # Markdown's bold
    r"(?<!\d,?)\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!,?\d)": lambda number: number[0].replace(",", ""),
    r"(?<!\d)\d+(?:,\d+){2,}": lambda numbers: numbers[0].replace(",", ", "),  # a list, and not a decimal comma
}
_REWRITES = {
    form: [(regex.compile(pattern), new) for pattern, new in rewrites.items()]
    for form, rewrites in (("NFKD", _BEFORE_DECOMPOSING), ("NFC", _AFTER_DECOMPOSING))
}
_GAP = r"[\s*_`-]+"  # between the words of a phrase, which may be hyphenated, wrapped or emphasised

# Arabic and Hebrew join the article to its word, and join particles such as "and" to the article.
_ARABIC_ARTICLE = r"[وف]?(?:[بك]?ال|لل)(?=\p{Arabic})"
_HEBREW_ARTICLE = r"[ושמ]?ה(?=\p{Hebrew})"


def says(word: str, text: str, pattern: str = "") -> bool:
    """Returns whether `text` holds `word` or its English plural, and not as part of a longer word or number.

    Letter case and typography are ignored. A `pattern` is a regular expression that is sought in place of `word`.
    """
    if pattern:
        return any(regex.search(pattern, plain(reading), regex.IGNORECASE) for reading in readings(text))
    return any(_word_pattern(word).search(folded(reading)) for reading in readings(text))


def readings(text: str) -> set[str]:
    """Returns `text` as it is, and with each zero-width space replaced by a space.

    Both are needed, because a zero-width space may lie inside a word or between two words.
    """
    return {text, text.replace("\u200b", " ")}


def plain(text: str) -> str:
    """Returns `text` in Unicode's form NFKC, with ASCII digits, quotes, dashes and spaces, and nothing invisible."""
    for form, rewrites in _REWRITES.items():
        for pattern, new in rewrites:
            text = pattern.sub(new, text)
        text = unicodedata.normalize(form, text)  # type: ignore[arg-type]
    return text


def folded(text: str) -> str:
    """Returns `plain(text)` without letter case. The dotted and the dotless i of Turkish both become i."""
    return unicodedata.normalize("NFC", plain(text).casefold().replace("i\u0307", "i").replace("ı", "i"))


@functools.lru_cache(maxsize=4096)
def _word_pattern(word: str) -> regex.Pattern:
    if not (word := folded(word).strip()):
        return regex.compile("(*FAIL)")
    forms = [word, f"{word}s"] if len(word) > 1 else [word]  # "as" is no plural of "a"
    if regex.search(r"..(?:[sxz]|[cs]h|.o)$", word):
        forms.append(f"{word}es")
    if regex.search(r".[^aeiou]y$", word):
        forms.append(f"{word[:-1]}ies")
    if word.isdecimal():
        forms += [f"{word}.0", f"{word}.00"]
    phrases = (_GAP.join(map(regex.escape, regex.split(r"\s+|(?<=\p{L})-(?=\p{L})", form))) for form in forms)
    return regex.compile(f"{WORD_START}(?:{_ARABIC_ARTICLE}|{_HEBREW_ARTICLE})?(?:{'|'.join(phrases)}){WORD_END}")


def word_overlap(texts: Sequence[str]) -> Float[np.ndarray, "texts texts"]:
    """Returns the share of their distinct words that each two texts have in common (Dice's coefficient).

    It backs up an embedder, because one rare word can turn a short text's embedding far away.
    """
    words = [set(regex.findall(r"\w+", folded(text))) for text in texts]
    shares = [2 * len(a & b) / max(len(a) + len(b), 1) for a in words for b in words]
    return np.reshape(shares, (len(texts), len(texts)))
