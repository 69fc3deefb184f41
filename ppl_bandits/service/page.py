"""The status page: a status in plain words, and in pictures that need no script."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from ppl_bandits._utils import _view
from ppl_bandits.service import charts, words
from ppl_bandits.service.status import Status

_MOST_ARMS, _MOST_CHANGES = 20, 10

_TEMPLATE, _STYLE, _SCRIPT = (
    files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
)
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
CONTENT_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; style-src 'unsafe-inline'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
_environment.filters |= {
    "count": "{:,.0f}".format,
    "percent": words.percent,
    "duration": words.duration,
}
_template = _environment.from_string(_TEMPLATE)


class Notice(NamedTuple):
    """A warning that some worker has raised."""

    time: float
    text: str
    is_of_sampler: bool


def html(status: Status, notices: Sequence[Notice], search: str = "") -> str:
    """It lists the best of the arms whose labels contain `search`."""
    table, traffic = status.arms, status.activity.traffic
    matches = table[[search.casefold() in str(label).casefold() for label in table.index]]
    colours = charts.colours(traffic)
    parts: dict[str, Any] = {
        "status": status,
        "banner": _view.banner(*words.verdict(status)),
        "advice": words.advice(status),
        "rows": charts.arm_rows(matches[:_MOST_ARMS], colours),
        "matches": len(matches),
        "search": search,
        "is_searchable": len(table) > _MOST_ARMS or bool(search),
        "traffic": traffic and charts.traffic(traffic, colours),
        "delays": charts.delays(status.activity.delays),
        "changes": status.changes[::-1][:_MOST_CHANGES],
        "of_sampler": [x for x in notices if x.is_of_sampler],
        "others": [x for x in notices if not x.is_of_sampler],
        "updated": datetime.fromtimestamp(status.time, UTC),
        "script": _SCRIPT,
    }
    return _view.page(f"Bandit “{status.name}”", _template.render(parts), _STYLE)
