"""What every diagnostic returns: a verdict in words, a table, the draws and a picture."""

import json
import textwrap
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas
import xarray

from ppl_bandits._utils._view import View

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Status = Literal["pass", "fail", "inconclusive"]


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
        """Whether the status is a pass. This is also the report's truth value."""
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
        """Write a page that needs no other file and no network.

        Parameters
        ----------
        path
            Where to write it.
        """
        self._view.to_html(Path(path), self.status, self.verdict, self.findings)
