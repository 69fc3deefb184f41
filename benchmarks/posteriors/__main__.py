"""The default sampler on hard posteriors: its errors, and its time beside NUTS's.

python -m benchmarks.posteriors FOLDER [NAME ...]

For each real posterior NAME, the folder has NAME.py, with `model`, `N_ARMS` and a `load()` that
returns arms, rewards and contexts; and NAME.ref.json, with each site's `mean` and `sd`. The other
names are those in cases.py, `levels` and `network`.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.posteriors import cases, levels, network, runs, truths
from benchmarks.report import publish_rows

_WAYS = "At once", "Streamed", "`pb.SGLD`"
_OTHERS = {"levels": levels.compare, "network": network.compare}


def _compare(folder: Path, name: str) -> None:
    truths.truth(folder, name, cases.load(folder, name))
    found = []
    for way in (runs.at_once, runs.streamed, runs.kernel, runs.nuts):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            found.append(fresh.submit(runs.measured, way, folder, name).result())
    ours, (agent, streamed, kernel, nuts) = found[:3], found

    errors = [f"{x.mean:.2f} ({x.raw_mean:.2f}), {x.sd:.0%} ({x.raw_sd:.0%})" for x in ours]
    warned = ", ".join(way for way, x in zip(_WAYS, ours, strict=True) if x.warned) or "none"
    header = ["Model", *_WAYS, "Warnings"]
    publish_rows("hard-posteriors", "errors", header, [[f"`{name}`", *errors, warned]])

    times = [f"{x.seconds:.1f}" for x in (nuts, agent, kernel)]
    ratios = [f"{nuts.seconds / x.seconds:.1f}" for x in (agent, kernel)]
    header = ["Model", "NUTS, s", "Agent, s", "`pb.SGLD`, s", "Agent's lead", "`pb.SGLD`'s lead"]
    row = [f"`{name}`", *times, *ratios, nuts.divergences, f"{streamed.learning:.0f}"]
    publish_rows("hard-posteriors", "times", [*header, "NUTS's divergences", "Streaming, s"], [row])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    every = [*sorted(path.stem for path in folder.glob("*.py")), *cases.MADE_UP, *_OTHERS]
    for name in sys.argv[2:] or every:
        _OTHERS[name]() if name in _OTHERS else _compare(folder, name)
