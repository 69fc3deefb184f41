"""Tables in the terminal. Users' words go in as `Text`, which is never read as markup."""

from typing import TYPE_CHECKING

import pandas
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from ppl_bandits.diagnostics.report import Report

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_UNLIMITED = 10_000


def _table(frame: pandas.DataFrame) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    labels, frame = frame.index.nlevels, frame.reset_index()
    for place, name in enumerate(frame.columns):
        table.add_column(Text(str(name)), justify="left" if place < labels else "right")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def show(title: str, frame: pandas.DataFrame) -> None:
    Console().print(Text(title), end="\n\n")
    # A narrow terminal wraps long lines, where Rich would cut digits off.
    Console(width=_UNLIMITED).print(_table(frame))


def show_report(report: "Report") -> None:
    console = Console()
    cells, key = report._view.excerpt()
    show(report._view.title, cells.loc[:, (cells != "").any()])
    status = (f"{report.status.upper()}: ", f"bold {_COLOURS[report.status]}")
    console.print(Text(f"\n{key}\n", style="dim"))
    console.print(Text.assemble(status, report.verdict))
    for finding in report.findings:
        console.print(Text(f"- {finding}"))
