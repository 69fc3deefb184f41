"""Brings a document of an earlier format to the present one, which is all that the loader reads.

Each step takes a document to the next format. For a new format, raise `archive.VERSION` and add a
step to `_STEPS`. A step spells out the names and defaults of its own time, so it never changes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_bandits._utils._streams import Stream
from ppl_bandits.storage import archive

type Document = dict[str, Any]


def migrated(saved: Document) -> Document:
    for version in range(saved["version"], archive.VERSION):
        saved = _STEPS[version](saved) | {"version": version + 1}
    return saved


def _from_1(saved: Document) -> Document:
    """Format 1 has no weights, forgetting, categories, requirement or decisions by id."""
    no_entries = np.frombuffer(b"[]", np.uint8)
    decisions = {
        "timeout": None,
        "default_reward": None,
        "max_waiting": 1_000_000,
        "max_log": 1_000_000,
        "waiting": no_entries,
        "settled": no_entries,
    }
    upgraded: Document = saved | {
        "forget": None,
        "require": None,
        "categories": [],
        "decisions": decisions,
        "changes": [],
        "streams": _streams_from_1(saved["streams"]),
        "spare": 0,
        "room": saved.get("room", 0),
    }
    if saved["data"] is not None:
        upgraded["data"] = _data_from_1(saved["data"])
        upgraded["state"] = _state_from_1(saved)
    return upgraded


def _streams_from_1(streams: Document) -> Document:
    if "generator" in streams:
        return streams
    generator = Stream(*streams["acting"]).generator()
    return streams | {"generator": generator.bit_generator.state}


def _data_from_1(data: Document) -> Document:
    counts = data["counts"]
    kept = {key: value for key, value in data.items() if key != "counts"}
    return kept | {"weights": counts, "total": int(counts.sum()), "ageing": None}


def _state_from_1(saved: Document) -> Document:
    sampler, policy = saved["state"]["sampler"], saved["state"]["policy"]

    # In a file with no generator these samplers have a state of another kind, which is of no use.
    if "generator" not in saved["streams"] and saved["sampler"]["name"] in ("SGLD", "ULA", "Exact"):
        sampler = None

    def without_spare_arms(entries: list[Document], axes: slice) -> list[Document]:
        """Those of the `axes` that run over the arms end in places for arms to come."""
        n_arms, trimmed = len(saved["arms"]), []
        for entry in entries:
            array = entry["array"]
            for axis in range(array.ndim)[axes]:
                if array.shape[axis] == n_arms + saved["spare"]:
                    array = array.take(range(n_arms), axis)
            trimmed.append(entry | {"array": array})
        return trimmed

    # A sampler has the arms on its first axis, and a built-in policy on its last.
    if sampler is not None:
        sampler = without_spare_arms(sampler, np.s_[:1])
    is_built_in = saved["policy"]["options"] is not None
    policy = without_spare_arms(policy, np.s_[-1:] if is_built_in else np.s_[:])
    return saved["state"] | {"sampler": sampler, "policy": policy, "watches": []}


# By the format that each step reads.
_STEPS: dict[int, Callable[[Document], Document]] = {1: _from_1}
