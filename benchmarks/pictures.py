"""The pictures of the tutorial, and each gallery model's diagnosis.

python -m benchmarks.pictures [tutorial] [gallery]
"""

import re
from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.report import DOCS, counting_warnings, replace_block, run_parts
from ppl_bandits.cli import diagnose


def tutorial() -> None:
    page, names = (DOCS / "tutorial.md").read_text(), dict[str, Any]()
    with TemporaryDirectory() as folder, chdir(folder):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    for name in re.findall(r"\(tutorial-(\w+)\.png\)", page):
        names[name].savefig(DOCS / f"tutorial-{name}.png", dpi=90)


def gallery() -> None:
    """What `ppl-bandits diagnose` finds for each model that has a block on the gallery's page."""
    for name in re.findall(r"<!-- diagnosis of (\w+) -->", (DOCS / "gallery.md").read_text()):
        with counting_warnings([]):
            path = DOCS.parent / "models" / f"{name}.py"
            report = diagnose.run(path, "sgld", "thompson", "auto", horizon=500, draws=4000, seed=0)
        report.plot().savefig(DOCS / "gallery" / f"{name}.png", dpi=60)
        ks = report.table["ks"].max()
        words = (
            f"**{report.status.capitalize()}.** {report.verdict} The largest KS distance is "
            f"{ks:.2f}."
        )
        print(name, words, flush=True)
        picture = f"![The diagnosis of {name}.py](gallery/{name}.png)"
        replace_block(DOCS / "gallery.md", f"diagnosis of {name}", f"{words}\n\n{picture}")


if __name__ == "__main__":
    run_parts(tutorial, gallery)
