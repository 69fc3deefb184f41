"""`ppl-bandits evaluate`."""

import json
import sys
from functools import partial
from pathlib import Path

import pandas

from ppl_bandits._utils import _output as output
from ppl_bandits._utils._view import View, cells
from ppl_bandits.analysis.off_policy import result
from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.analysis.off_policy.ranking import Options, rank
from ppl_bandits.cli import model_option

_KEY = (
    "Each model learnt the first {:,} rows, and was then frozen and judged on the other {:,}. The "
    "estimate is what it would have earned a decision under Thompson sampling, by the doubly "
    "robust method. Behind the first is the interval of its paired difference from the top model."
)


def run(
    logged: Logged, choices: list[str], options: Options, as_json: bool, html: Path | None
) -> None:
    found = rank(logged, choices, model_option.read, options)
    size, best = logged.size, found.best
    view = View(
        f"{logged.table.title}: {size:,} rows",
        _as_text(found.table),
        _KEY.format(found.learnt, size - found.learnt),
        partial(result.plot, found.table, best.logged, options.level),
    )
    if as_json:
        report = {
            "rows": size,
            "learnt": found.learnt,
            "logged": best.logged,
            "verdict": found.verdict,
            "findings": found.notes,
            "models": output.records(found.table),
        }
        print(json.dumps(report, indent=2))
    else:
        output.show_view(view, best.status, found.verdict, found.notes)
    if html is not None:
        view.to_html(html, best.status, found.verdict, found.notes)
        print(f"Wrote {html}", file=sys.stderr)


def _as_text(table: pandas.DataFrame) -> pandas.DataFrame:
    number = result.template_for(table)
    more = {
        "behind the first": cells(
            f"{number} to {number}", -table["behind_upper"], -table["behind_lower"]
        ),
        "effective rows": cells("{:,.0f}", table["effective_rows"]),
        "beside the log": table["status"],
    }
    return result.as_cells(table).assign(**more)
