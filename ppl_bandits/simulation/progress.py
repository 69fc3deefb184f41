"""The progress bar of long calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


@contextmanager
def progress_bar(title: str, total: int, wanted: bool | None) -> Iterator[Callable[[float], None]]:
    """A function that advances the bar. If `wanted` is None, it shows in a terminal or notebook."""
    console = Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if wanted is None else wanted
    with Progress(console=console, disable=not shown, transient=wanted is None) as bar:
        yield partial(bar.advance, bar.add_task(escape(title), total=total))
