"""Where a command's report goes: the terminal, JSON, HTML or NetCDF."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from ppl_bandits._utils import _output as output
from ppl_bandits.diagnostics.report import Report
from ppl_bandits.errors import InputError


@dataclass(frozen=True)
class Destination:
    as_json: bool
    html: Path | None
    netcdf: Path | None

    def __post_init__(self) -> None:
        # Now, so that a path that cannot be written fails before the work and not after it.
        for path in filter(None, (self.html, self.netcdf)):
            path.parent.mkdir(parents=True, exist_ok=True)
        if self.html and self.netcdf and self.html.resolve() == self.netcdf.resolve():
            raise InputError(f"--html and --netcdf both name {self.html}.")

    def deliver(self, report: Report) -> None:
        if self.as_json:
            print(json.dumps(report.to_dict(), indent=2))
        else:
            output.show_view(report._view, report.status, report.verdict, report.findings)
        if self.html:
            report.to_html(self.html)
        if self.netcdf:
            report.tree.to_netcdf(self.netcdf, engine="h5netcdf")
        for path in filter(None, (self.html, self.netcdf)):
            print(f"Wrote {path}", file=sys.stderr)
