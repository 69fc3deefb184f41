"""The default sampler on hard posteriors: its errors, and its time beside its peers'.

python -m benchmarks.posteriors FOLDER [NAME ...]

For each real posterior NAME, the folder has NAME.py, with `model`, `N_ARMS` and a `load()` that
returns arms, rewards and contexts; and NAME.ref.json, with each site's `mean` and `sd`. The other
names are those in cases.py, `levels` and `network`.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.posteriors import cases, levels, network, nutpie_peer, runs
from benchmarks.report import publish_rows
from benchmarks.yardstick import in_new_process

_WAYS = "At once", "Streamed", "`pb.SGLD`"
_MADE_UP_AND_TIMED = "five_clicks", "low_rank", "many_ids"
_OTHERS = {"levels": levels.compare, "network": network.compare}


def _compare(folder: Path, name: str) -> None:
    case = cases.load(folder, name)

    def measured(way: Callable[[cases.Case], runs.Run]) -> runs.Result:
        return in_new_process(runs.measured, way, folder, name)

    agent, streamed = (
        measured(way) if case.has_independent_rows else None
        for way in (runs.at_once, runs.streamed)
    )
    ours, label = (agent, streamed, measured(runs.kernel)), f"`{name}`"

    errors = [
        f"{x.mean:.2f} ({x.raw_mean:.2f}), {x.sd:.0%} ({x.raw_sd:.0%})" if x else "" for x in ours
    ]
    warned = ", ".join(way for way, x in zip(_WAYS, ours, strict=True) if x and x.warned)
    header = ["Model", *_WAYS, "Warnings"]
    publish_rows("hard-posteriors", "errors", header, [[label, *errors, warned or "none"]])
    is_real = name not in cases.MADE_UP
    if not (is_real or name in _MADE_UP_AND_TIMED):
        return

    def time_of(peer: runs.Result) -> str:
        return f"{peer.seconds:.1f}" + (" †" if max(peer.mean, peer.sd) > 0.1 else "")

    nuts, nutpie = measured(runs.nuts), time_of(measured(nutpie_peer.run)) if is_real else ""
    times = [f"{x.seconds:.1f} ({nuts.seconds / x.seconds:.1f}x)" if x else "" for x in ours[::2]]
    streaming = f"{streamed.learning:.0f} ({streamed.slowest:.1f})" if streamed else ""
    row = [label, time_of(nuts), nutpie, *times, streaming]
    header = ["Model", "NUTS", "nutpie", "Agent", "`pb.SGLD`", "Streaming (slowest round)"]
    publish_rows("hard-posteriors", "times", header, [row])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    every = [*sorted(path.stem for path in folder.glob("*.py")), *cases.MADE_UP, *_OTHERS]
    for name in sys.argv[2:] or every:
        _OTHERS[name]() if name in _OTHERS else _compare(folder, name)
