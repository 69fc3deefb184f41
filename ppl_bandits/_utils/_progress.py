"""The progress bars of long calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

# A call that ends sooner shows no bar.
PATIENCE = 1.0


@contextmanager
def progress_bar(title: str, total: int, wanted: bool | None) -> Iterator[Callable[[float], None]]:
    """A function that advances the bar. If `wanted` is None, it shows in a terminal or notebook."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if wanted is None else wanted
    # What the user's own code prints meanwhile is to go where it always did.
    with Progress(
        console=console,
        disable=not shown,
        transient=wanted is None,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        yield partial(bar.advance, bar.add_task(escape(title), total=total))


@dataclass
class _Call:
    """The work in hand is the part of the whole call from `start` to `start + width`."""

    title: str
    stack: ExitStack
    began: float
    start: float = 0.0
    width: float = 1.0
    shown: float = 0.0
    advance: Callable[[float], None] | None = None


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextmanager
def showing(title: str) -> Iterator[None]:
    """Show what the code within reports, if it turns out to be slow."""
    with ExitStack() as stack:
        if _call.get() is None:
            stack.callback(_call.reset, _call.set(_Call(title, stack, time.monotonic())))
        yield


def report(share: float) -> None:
    """So much of the work in hand is done."""
    if (call := _call.get()) is None or time.monotonic() - call.began < PATIENCE:
        return
    call.advance = call.advance or call.stack.enter_context(progress_bar(call.title, 1, None))
    if (done := call.start + share * call.width) > call.shown:
        call.advance(done - call.shown)
        call.shown = done


def each_of[T](parts: Sequence[T]) -> Iterator[T]:
    """The parts in turn, each as an equal share of the work in hand."""
    if (call := _call.get()) is None:
        yield from parts
        return
    start, width = call.start, call.width
    for done, part in enumerate(parts):
        call.start, call.width = start + width * done / len(parts), width / len(parts)
        yield part
        report(1)
    call.start, call.width = start, width
