"""Text and numbers for a reader. Escaping for HTML is left to the template."""

import re
import unicodedata
from typing import Any, NamedTuple

_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")  # controls, bidi and other formats, lone surrogates, line separators
_JOINERS = "\u200c\u200d"  # formats that emoji and several scripts are spelt with
_NOT_XML = "\ufffe\uffff"
_FLAG_OR_ODD = re.compile("(\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f)|[^ -~]")  # Wales's is made of formats


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def spelt(character: str) -> str:
    return character.encode("unicode_escape").decode()


def visible(text: str, keep: str = "") -> str:
    """With the characters that would hide or reorder text spelt out, but for those in `keep`."""

    def shown(match: re.Match[str]) -> str:
        found = match[0]
        if match[1] or found in keep + _JOINERS:
            return found
        return spelt(found) if found in _NOT_XML or unicodedata.category(found) in _HIDDEN else found

    return _FLAG_OR_ODD.sub(shown, text)


def shortened(text: str, most: int, tail: int = 15) -> str:
    """For a figure. It keeps a `tail`, since names often differ only in their last letters."""
    text = visible(text)
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[len(text) - tail :]}"


def niche(rule: str, flat: bool) -> str:
    """What an attacker is for, in a figure."""
    return shortened(rule, 22, tail=8) + ", flat" * flat


def written(value: Any) -> str:
    """A table's cell, for the page."""
    if isinstance(value, Estimate):
        interval = "" if value.low is None else f" [{value.low:.2f}, {value.high:.2f}]"
        return "n/a" if value.value is None else f"{value.value:.2f}{interval}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "–" if value is None else str(value)


def duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 300 else ("s", 1)
    return f"{written(seconds / size)} {unit}"
