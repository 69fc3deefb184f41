"""Brings a document of an earlier format to the present one, which is all that the loader reads.

Each step takes a document to the next format. For a new format, raise `archive.VERSION` and add a
step to `_STEPS`. A step spells out the names and defaults of its own time, so it never changes.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_bandits._utils._streams import Stream
from ppl_bandits.storage import archive, plain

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


def _from_2(saved: Document) -> Document:
    """Format 2 has each sum of rewards in two parts, and the default sampler in another layout.

    It does not say whether the agent had a seed, so it resumes exactly, as it used to.
    """
    upgraded = {key: value for key, value in saved.items() if key != "spare"}
    upgraded |= {"streams": saved["streams"] | {"is_seeded": True}, "serving": None}
    upgraded |= _with_decisions_from_2(saved)
    if (data := saved["data"]) is not None and data["reward_sums"] is not None:
        upgraded["data"] = data | {"reward_sums": np.sum(data["reward_sums"], axis=0, dtype=float)}
    return _with_pools_from_2(upgraded)


def _with_decisions_from_2(saved: Document) -> Document:
    """Every settled decision has been learnt, so those after the oldest that waits become gaps."""
    old, example = saved["decisions"], saved["example"]
    waiting, settled = (json.loads(old[name].tobytes()) for name in ("waiting", "settled"))
    for entry in (*waiting, *settled):
        entry[5] = _request_from_2(entry[5], saved["columns"])
        entry[6] = plain.plain(_keyed(entry[6], saved["columns"].get("reward", ())))
    count = max((entry[1] + 1 for entry in (*waiting, *settled)), default=0)
    statuses = [entry[7] for entry in settled]
    default = _keyed(old["default_reward"], saved["columns"].get("reward", ()))
    decisions = old | {
        "default_reward": plain.as_text(plain.plain(default)),
        "waiting": np.frombuffer(plain.as_text(waiting).encode(), np.uint8),
        "settled": np.frombuffer(plain.as_text(settled).encode(), np.uint8),
        "count": count,
        "events": 0,
        "answers": [statuses.count("reported"), statuses.count("expired")],
        "young": None,
    }
    if default is not None:
        numbers = [entry[1] for entry in waiting]
        first = min(numbers, default=count)
        decisions["answers"] = [0, 0]
        # It could have a default reward with no timeout, and a year is as good as none.
        decisions["timeout"] = old["timeout"] or 365 * 86_400.0
        decisions["young"] = {
            "first": first,
            "gaps": np.setdiff1d(np.arange(first, count), numbers),
            "scales": 1.0,
            "clock": max((entry[2] for entry in (*waiting, *settled)), default=-np.inf),
            "delays": None,
            "backlog": [np.inf, np.inf],
        }
        if not any(entry["path"][0] == "reward" for entry in example):
            example = [*example, {"path": ["reward"], "array": np.nan_to_num([default])}]
    return {"decisions": decisions, "example": example}


def _keyed(value: Any, keys: Any) -> Any:
    """JSON has turned any keys that were numbers into text."""
    names = {str(key): key for key in keys}
    return {names.get(k, k): x for k, x in value.items()} if type(value) is dict else value


def _request_from_2(text: str, columns: Document) -> str:
    if not text or all(type(key) is str for keys in columns.values() for key in keys):
        return text
    *contexts, among = json.loads(text)
    keys = (columns.get(name, ()) for name in ("context", "arm_context"))
    return plain.as_text(plain.plain([*map(_keyed, contexts, keys), among]))


def _with_pools_from_2(saved: Document) -> Document:
    """They have other names, and only those that have rows are there."""
    entries = saved["state"] and saved["state"]["sampler"]
    old = {entry["name"]: entry["array"] for entry in entries or []}
    if "['pools'].chains.z" not in old:
        return saved
    if "['pools'].chains.searched" not in old:
        return saved | {"state": saved["state"] | {"sampler": None}}
    pools = {name.removeprefix("['pools']."): array for name, array in old.items()}
    arrays = _pools_from_2(pools, saved["data"])
    listed = [{"name": name, "array": array} for name, array in arrays.items()]
    return saved | {"state": saved["state"] | {"sampler": listed}}


def _pools_from_2(old: dict[str, np.ndarray], data: Document) -> dict[str, np.ndarray]:
    size, count = len(old["['life']"]), len(old["rows"])
    used = np.arange(count) if size == 1 else np.unique(data["arms"])
    which = np.full(size, -1)
    which[used] = np.arange(count)
    has_reference = old.get("chains.anchor.since", np.zeros(count)) > 0
    arrays = {
        "which": which,
        "moves": old["['moves']"],
        "draws_left": old["['life']"],
        "pools.z": old["chains.z"].mT,
        "pools.weights": old["weights"],
        "pools.rows": old["rows"],
        "pools.modes_weighed": old["chains.searched"],
        # Its chains may lie in a false mode, so its next move searches.
        "pools.next_search": 0 * old["rows"] + 1,
        "pools.has_reference": has_reference,
        "pools.is_stepping": np.zeros_like(has_reference),
        "stats.step_size": old["chains.effort.step"],
    }
    for name in ("diverged", "trajectories", "gradients", "accept_prob", "problems", "modes"):
        arrays[f"stats.{name}"] = old[f"chains.effort.{name}"]
    if has_reference.any():
        arrays["references.points"] = old["chains.anchor.probes"][has_reference].mT
        arrays["references.exact"] = old["chains.anchor.exact"][has_reference].mT
        for name in ("rows", "since", "batch"):
            arrays[f"references.{name}"] = old[f"chains.anchor.{name}"][has_reference]
        unaged = {"scale": 1.0, "clock": 0, "first": 0, "whole": 0, "share": 1.0}
        for name, value in unaged.items():
            column = old.get(f"fading.age.{name}", np.full(count, value))
            arrays[f"ages.{name}"] = column[has_reference]
    if "fading.kept" in old:
        # A last entry, which -1 picks, stands for the pools that have no rows.
        unknown = np.full((1, old["weights"].shape[1]), np.nan)
        arrays["kept"] = np.append(old["fading.kept"], 1.0)[which]
        arrays["offsets"] = np.concatenate([old["fading.base"], unknown])
        arrays["offsets.which"] = which % (count + 1)
    return arrays


# By the format that each step reads.
_STEPS: dict[int, Callable[[Document], Document]] = {1: _from_1, 2: _from_2}
