"""`ppl-bandits analyze`."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from ppl_bandits._utils import _output as output
from ppl_bandits._utils._digits import decimals_for
from ppl_bandits._utils._view import View, cells
from ppl_bandits.agent import segments, summary
from ppl_bandits.agent.methods.looking import LEVEL
from ppl_bandits.analysis.experiments.analyze import Analysis, Options, analyze
from ppl_bandits.analysis.experiments.log_rows import Source
from ppl_bandits.cli import model_option

_KEY = (
    "Value is the posterior mean, with a 95% interval, and average is the log's own. Expected loss "
    "is what the arm gives up against the best, on average. Next traffic is Thompson sampling's. "
    "The verdict allows for looking again and again, so it asks for more than a high chance. "
)
_SEGMENTS_KEY = (
    "Segments get no verdict, and the findings on the whole log hold for them too. Among many "
    "segments, some arm will lead one by chance, so treat a narrow lead with care."
)


def run(source: Source, choice: str, options: Options, as_json: bool, html: Path | None) -> None:
    found = analyze(source, model_option.read(choice), options)
    table, status = found.table, "stop" if found.verdict.stop else "continue"
    words = found.sentence.partition(": ")[2]
    title = f"{found.title}: {found.rows:,} rows, {found.observations:,} observations"
    view = View(title, _as_text(table), _KEY + found.assumes, partial(summary.plot, table, LEVEL))
    more = []
    if (parts := found.segments) is not None:
        plot = partial(segments.plot, parts, LEVEL)
        more = [View(f"By {parts.index.names[0]}", _as_text(parts), _SEGMENTS_KEY, plot)]

    if as_json:
        print(json.dumps(_as_json(found), indent=2))
    else:
        output.show_view(view, status, words, found.notes, more)
    if html is not None:
        view.to_html(html, status, words, found.notes, more)
        print(f"Wrote {html}", file=sys.stderr)


def _as_json(found: Analysis) -> dict[str, Any]:
    result = {
        "rows": found.rows,
        "observations": found.observations,
        "verdict": found.sentence,
        "best_arm": {k: None if x == np.inf else x for k, x in asdict(found.verdict).items()},
        "assumes": found.assumes,
        "findings": found.notes,
        "arms": output.records(found.table),
    }
    if found.segments is not None:
        result["segments"] = output.records(found.segments.rename_axis(["segment", "arm"]))
    if found.split_p_value is not None:
        result["split_p_value"] = found.split_p_value
    return result


def _as_text(table: pandas.DataFrame) -> pandas.DataFrame:
    # The narrowest interval sets the digits, so that the columns line up.
    places = max(map(decimals_for, table["lower"], table["upper"]))
    number = f"{{:z,.{places}f}}"
    shown = {
        "pulls": cells("{:,}", table["pulls"]),
        "average": cells(number, table["average"]) if "average" in table else None,
        "value": cells(number, table["mean"]),
        "interval": cells(f"{number} to {number}", table["lower"], table["upper"]),
        "qualifies": cells("{:.1%}", table["p_qualifies"]) if "p_qualifies" in table else None,
        "chance best": cells("{:.1%}", table["p_best"]),
        "expected loss": cells(number, table["expected_loss"]),
        "next traffic": cells("{:.1%}", table["traffic"]),
    }
    found = pandas.DataFrame({name: text for name, text in shown.items() if text is not None})
    return found.rename_axis([f"{x} (segment)" if x in found else x for x in found.index.names])
