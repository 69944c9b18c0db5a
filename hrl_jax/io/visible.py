"""Keeps a model's text from hiding or reordering what is shown around it, and from being run by a spreadsheet."""

import re
import unicodedata

_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")  # controls, bidi and other format characters, surrogates, line separators
_JOINERS = "\u200c\u200d"  # format characters that emoji and several scripts need
_FORMULA = tuple("=+-@＝＋－＠")
_NOT_XML = "\ufffe\uffff"
_FLAG_OR_NOT_ASCII = re.compile("(\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f)|[^ -~]")


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def visible(text: str, keep: str = "") -> str:
    """Replaces each character that would hide or reorder text by its escape sequence, except those in `keep`."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] or match[0] in keep + _JOINERS:  # a flag such as Wales's is made of format characters
            return match[0]
        return escaped(match[0]) if match[0] in _NOT_XML or unicodedata.category(match[0]) in _INVISIBLE else match[0]

    return _FLAG_OR_NOT_ASCII.sub(replacement, text)


def inert(text: str) -> str:
    """Puts a ' before text that begins like a formula, which a spreadsheet would run even in quotes."""
    is_number = text.removeprefix("-").replace(".", "", 1).isdecimal()
    return f"'{text}" if text.lstrip().startswith(_FORMULA) and not is_number else text
