"""Tables in the terminal. Users' words go in as `Text`, which is never read as markup."""

from collections.abc import Iterable
from typing import Any

import pandas
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ppl_bandits._utils._view import View

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_COLOURS |= {"stop": "green", "continue": "yellow"}
_COLOURS |= {"better": "green", "worse": "red", "unclear": "yellow"}
_UNLIMITED = 10_000


def _printable(text: str) -> str:
    """A label from a log may hold codes that a terminal would obey."""
    return text if text.isprintable() else repr(text)


def _table(frame: pandas.DataFrame) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    labels, frame = frame.index.nlevels, frame.reset_index()
    for place, name in enumerate(frame.columns):
        table.add_column(Text(_printable(str(name))), justify="left" if place < labels else "right")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    return table


def show(title: str, frame: pandas.DataFrame) -> None:
    Console().print(Text(title), end="\n\n")
    # A narrow terminal wraps long lines, where Rich would cut digits off.
    Console(width=_UNLIMITED).print(_table(frame))


def show_view(
    view: View, status: str, verdict: str, findings: Iterable[str], more: Iterable[View] = ()
) -> None:
    console = Console()
    for own in (view, *more):
        cells, key = own.excerpt()
        show(_printable(own.title), cells.loc[:, (cells != "").any()])
        console.print(Text(f"\n{key}\n", style="dim"))
    console.print(Text.assemble((f"{status.upper()}: ", f"bold {_COLOURS[status]}"), verdict))
    for finding in findings:
        console.print(Text(f"- {finding}"))


def records(table: pandas.DataFrame) -> list[dict[str, Any]]:
    """Its rows for JSON, with None for what is missing."""
    listed = table.reset_index().astype(object)
    return listed.where(listed.notna(), None).to_dict("records")
