"""Writes the tables of speed.md, and their plots."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report

_PACKAGES = ("jax", "numpyro", "blackjax", "bayesianbandits", "mabwiser", "vowpalwabbit")


def publish(name: str, header: list[str], rows: list[list[object]]) -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    machine = (
        f"Processor: {processor}. Cores used: {len(os.sched_getaffinity(0))}. Python "
        f"{platform.python_version()}, {', '.join(f'{x} {version(x)}' for x in _PACKAGES)}."
    )
    report.publish("speed", name, header, rows)
    report.replace_block(report.PAGES / "speed.md", "machine", machine)


def save(figure: Figure, name: str) -> None:
    figure.savefig(report.DOCS / f"speed-{name}.png", dpi=110)
