"""A table and a picture as they are shown to people, in a terminal or on a page."""

import base64
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

import pandas

from ppl_bandits._utils._text import for_a_browser, needs_other_fonts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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

    def _picture(self) -> str:
        """The plot as a data URL. Text in another script stays text, for the browser to draw."""
        from matplotlib import pyplot

        is_foreign, picture = needs_other_fonts(self.cells.to_csv()), io.BytesIO()
        with for_a_browser(), pyplot.rc_context({"svg.fonttype": "none"}):
            figure = self.plot()
            figure.savefig(
                picture, format="svg" if is_foreign else "png", dpi=130, bbox_inches="tight"
            )
        pyplot.close(figure)
        kind = "svg+xml" if is_foreign else "png"
        return f"data:image/{kind};base64,{base64.b64encode(picture.getvalue()).decode()}"

    def _section(self) -> str:
        table = self.cells.reset_index().to_html(index=False, border=0, escape=True)
        return (
            f'<img alt="Plots of the figures in the table below" src="{self._picture()}">\n'
            f'<div class="table">{table}</div>\n<p class="key">{escape(self.key)}</p>\n'
        )

    def to_html(
        self,
        path: Path,
        status: str,
        verdict: str,
        findings: Iterable[str],
        more: Iterable["View"] = (),
    ) -> None:
        others = [f"<h2>{escape(view.title)}</h2>\n{view._section()}" for view in more]
        parts = [banner(status, status, verdict), listed(findings), self._section(), *others]
        path.write_text(page(self.title, "\n".join(parts)), "utf-8")


def page(title: str, body: str, style: str = "") -> str:
    """A whole page, around a `body` of HTML and with any further CSS."""
    frame = Template(files(__package__).joinpath("_view.html").read_text("utf-8"))
    return frame.substitute(title=escape(title), body=body, style=style)


def banner(status: str, headline: str, text: str) -> str:
    """A verdict, in the colour that the page's style gives its `status`."""
    return f'<p class="verdict {status}"><b>{escape(headline)}:</b> {escape(text)}</p>'


def listed(findings: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(text)}</li>' for text in findings)}</ul>"


def cells(template: str, *columns: pandas.Series) -> pandas.Series:
    """Columns written into one, which is blank where the first is missing."""
    text = [
        "" if pandas.isna(row[0]) else template.format(*row) for row in zip(*columns, strict=True)
    ]
    return pandas.Series(text, columns[0].index)
