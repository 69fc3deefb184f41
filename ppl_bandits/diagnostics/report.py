"""What every diagnostic returns: a verdict in words, a table, the draws and a picture."""

import base64
import io
import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any, Literal

import pandas
import xarray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Status = Literal["pass", "fail", "inconclusive"]

_PRINTED_ROWS = 24


@dataclass(frozen=True)
class View:
    """How a report is shown to people. `cells` is its table as text, and `key` explains it."""

    title: str
    cells: pandas.DataFrame
    key: str
    plot: Callable[[], "Figure"]

    def excerpt(self) -> tuple[pandas.DataFrame, str]:
        """As many rows as suit a terminal, problems first, and a key that owns up to the rest."""
        cells, hidden = self.cells, len(self.cells) - _PRINTED_ROWS
        if hidden <= 0:
            return cells, self.key
        if "problem" in cells:
            cells = cells.sort_values("problem", key=lambda text: text == "", kind="stable")
        return cells[:_PRINTED_ROWS], f"The full table has {hidden:,} more rows. {self.key}"


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of a diagnostic. Print it for the verdict and the main figures.

    Attributes
    ----------
    status
        "pass", "fail", or "inconclusive" if there was no trustworthy reference.
    verdict
        One sentence.
    findings
        What was wrong or worth knowing, and what to change.
    table
        The measurements, as a pandas `DataFrame`.
    tree
        The draws or runs behind them, as a `DataTree` for ArviZ and xarray.
    """

    status: Status
    verdict: str
    findings: tuple[str, ...]
    table: pandas.DataFrame
    tree: xarray.DataTree
    _view: View

    def __post_init__(self) -> None:
        self.tree.attrs |= {"status": self.status, "verdict": self.verdict}

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    def __bool__(self) -> bool:
        # Otherwise `assert pb.diagnose(agent)` could never fail.
        return self.ok

    def __repr__(self) -> str:
        cells, key = self._view.excerpt()
        table = cells.to_string(sparsify=False)
        return "\n\n".join([self._words(), table, textwrap.fill(key, 100)])

    def _words(self, width: int = 100) -> str:
        bullet = {"initial_indent": "- ", "subsequent_indent": "  "}
        lines = [textwrap.fill(text, width, **bullet) for text in self.findings]  # type: ignore[arg-type]
        return "\n".join([textwrap.fill(f"{self.status.upper()}: {self.verdict}", width), *lines])

    def plot(self) -> "Figure":
        """A new matplotlib figure."""
        return self._view.plot()

    def to_dict(self) -> dict[str, Any]:
        """The verdict and table as plain values for JSON, with None for what is not finite."""
        rows = json.loads(self.table.reset_index().to_json(orient="records"))
        words = {"verdict": self.verdict, "findings": list(self.findings)}
        return {"ok": self.ok, "status": self.status, **words, "table": rows}

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write a page that needs no other file and no network."""
        from matplotlib import pyplot

        figure, picture = self.plot(), io.BytesIO()
        figure.savefig(picture, format="png", dpi=130, bbox_inches="tight")
        pyplot.close(figure)
        page = Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(
            title=escape(self._view.title),
            status=self.status,
            verdict=escape(self.verdict),
            findings="".join(f"<li>{escape(text)}</li>" for text in self.findings),
            picture=base64.b64encode(picture.getvalue()).decode(),
            table=self._view.cells.reset_index().to_html(index=False, border=0, escape=True),
            key=escape(self._view.key),
        )
        Path(path).write_text(page, "utf-8")


def cells(template: str, *columns: pandas.Series) -> pandas.Series:
    """Columns written into one, which is blank where the first is missing."""
    text = [
        "" if pandas.isna(row[0]) else template.format(*row) for row in zip(*columns, strict=True)
    ]
    return pandas.Series(text, columns[0].index)
