"""When two texts are one label, although programs have written it in different ways."""

import re
from collections.abc import Callable, Iterable
from typing import Any
from unicodedata import normalize

# The joiners U+200C and U+200D are not among these, since they change how text is drawn.
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_SPACES = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")
_WHOLE = re.compile(r"-?\d+(\.0)?", re.A)
# Spreadsheets write a number of twelve digits or more in this way, and pandas a float of 17.
_ROUNDED = re.compile(r"-?\d([.,]\d+)?e\+(1[1-9]|[2-9]\d)", re.A | re.I)

ROUNDED_ID = (
    "has been rounded to a float, so different ids may have become one. Keep ids as text or "
    "integers from the start"
)


def as_seen(text: str) -> str:
    """One form for texts that no reader could tell apart, without any surrounding space."""
    if not text.isascii():
        text = normalize("NFC", _SPACES.sub(" ", _INVISIBLE.sub("", text)))
    return text.strip()


def label_key(label: object) -> str:
    """What to match a log's label to an agent's by. 17 and "17.0" have one, as do True and TRUE."""
    text = as_seen(str(label))
    if text in ("TRUE", "true", "FALSE", "false"):
        return text.title()
    return text[:-2] if text.endswith(".0") and _WHOLE.fullmatch(text) else text


def spelt_as(known: Iterable[str]) -> Callable[[Any], str]:
    """A function from any label to its text, which is one of the `known` if it stands for one."""
    exact = list(known)
    spellings = {label_key(text): text for text in exact} | {text: text for text in exact}

    def spelt(label: Any) -> str:
        if (text := str(label)) in spellings:
            return spellings[text]
        return spellings.get(plain := label_key(text), plain)

    return spelt


def as_whole_numbers(texts: list[str]) -> list[str]:
    """A column's distinct texts, without the ".0" that pandas adds if one of them is missing.

    Where every cell has it, or some are no whole numbers, it may be meant, as in a version.
    """
    are_whole = all(_WHOLE.fullmatch(text) for text in texts if text)
    if are_whole and not all(text.endswith(".0") for text in texts):
        return [text.removesuffix(".0") for text in texts]
    return texts


def first_rounded(texts: Iterable[str]) -> str | None:
    """The first that is a long id which has lost its last digits."""
    return next(filter(_ROUNDED.fullmatch, texts), None)
