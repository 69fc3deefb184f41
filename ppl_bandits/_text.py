"""Users' words, made safe to show."""

import textwrap
from typing import Any


def as_text(*parts: Any) -> str:
    """Users' words as a label that matplotlib will neither read as mathematics nor hide."""
    text = textwrap.fill(": ".join(map(str, parts)), 36, max_lines=2, placeholder="...")
    return text.replace("$", r"\$").replace("_", " _", text.startswith("_"))
