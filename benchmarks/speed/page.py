"""Writes tables and plots into the docs."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import table

PAGE = Path(__file__).parents[2] / "docs" / "speed.md"
_PACKAGES = ("jax", "numpyro", "blackjax", "bayesianbandits", "mabwiser", "vowpalwabbit")


def publish(name: str, header: list[str], rows: list[list[object]]) -> None:
    """Replace what stands between the comments `<!-- name -->` and `<!-- end -->`."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    machine = (
        f"Processor: {processor}. Cores used: {len(os.sched_getaffinity(0))}. Python "
        f"{platform.python_version()}, {', '.join(f'{x} {version(x)}' for x in _PACKAGES)}."
    )
    text = PAGE.read_text()
    for place, new in ((name, table(header, rows)), ("machine", machine)):
        before, rest = text.split(f"<!-- {place} -->")
        text = f"{before}<!-- {place} -->\n\n{new}\n\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text)


def save(figure: Figure, name: str) -> None:
    figure.savefig(PAGE.with_name(f"speed-{name}.png"), dpi=110)
