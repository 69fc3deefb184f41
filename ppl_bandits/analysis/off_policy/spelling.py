"""Matches a log's arms and levels to those that an agent knows, which a file may have respelt."""

import re
from collections.abc import Callable, Iterable
from typing import Any
from unicodedata import normalize

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")


def label_key(text: str) -> str:
    """One spelling for 17 and 17.0, for all kinds of space, and for true and false in any case."""
    text = " ".join(normalize("NFC", text).split())
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.capitalize() if text.casefold() in ("true", "false") else text


def spelt_as(known: Iterable[str]) -> Callable[[Any], str]:
    """A function from any label to its text, which is one of the `known` if it stands for one."""
    exact = list(known)
    spellings = {label_key(text): text for text in exact} | {text: text for text in exact}

    def spelt(label: Any) -> str:
        if (text := str(label)) in spellings:
            return spellings[text]
        return spellings.get(plain := label_key(text), plain)

    return spelt
