"""Users' words, made safe to show in a plot, whatever their script."""

import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FOR_A_BROWSER = ContextVar("for_a_browser", default=False)
_DEFAULT_FONT = "DejaVu Sans"


@cache
def _characters(path: str) -> frozenset[int]:
    from matplotlib import font_manager

    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except (RuntimeError, OSError):
        return frozenset()  # FreeType cannot scale a font of coloured bitmaps.


@cache
def font_for(character: str) -> str | None:
    """The name of an installed font that has it."""
    if character.isascii():
        return _DEFAULT_FONT
    from matplotlib import font_manager

    upright = [x for x in font_manager.fontManager.ttflist if x.style == "normal"]
    fonts = sorted(upright, key=lambda x: (x.name != _DEFAULT_FONT, x.weight != 400, x.name))
    # The last resort has a box for every character.
    real = (x for x in fonts if not x.name.startswith("Last Resort"))
    return next((x.name for x in real if ord(character) in _characters(x.fname)), None)


def needs_other_fonts(text: str) -> bool:
    return any(font_for(character) != _DEFAULT_FONT for character in set(text))


@contextmanager
def for_a_browser() -> Iterator[None]:
    """While a figure is made for a page, whose reader has fonts of their own."""
    token = _FOR_A_BROWSER.set(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Glyph .* missing|Matplotlib currently does not support"
            )
            yield
    finally:
        _FOR_A_BROWSER.reset(token)


def as_text(*parts: Any) -> str:
    """Users' words as a label that matplotlib will neither read as mathematics nor hide.

    What no installed font can draw is spelt in Latin letters.
    """
    text = ": ".join(map(str, parts))
    text = "".join(
        x if x.isprintable() or x.isspace() or x == "\u200d" else ascii(x)[1:-1] for x in text
    )
    if not _FOR_A_BROWSER.get() and not text.isascii():
        from anyascii import anyascii

        text = "".join(x if font_for(x) else anyascii(x) for x in text)
    text = textwrap.fill(text, 36, max_lines=2, placeholder="...")
    return text.replace("$", r"\$").replace("_", " _", text.startswith("_"))


def in_any_script[**P](plot: Callable[P, "Figure"]) -> Callable[P, "Figure"]:
    """Gives each text of a figure the installed fonts that its characters need."""

    @wraps(plot)
    def with_fonts(*args: P.args, **kwargs: P.kwargs) -> "Figure":
        from matplotlib.text import Text

        for text in (figure := plot(*args, **kwargs)).findobj(Text):
            if others := set(map(font_for, text.get_text())) - {_DEFAULT_FONT, None}:
                text.set_fontfamily([*text.get_fontfamily(), *sorted(map(str, others))])
        return figure

    return with_fonts
