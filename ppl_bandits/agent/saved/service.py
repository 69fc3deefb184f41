"""The saved form of what a service adds to a bandit: levels, decisions by id, and its watches."""

import json
from typing import Any

import numpy as np

from ppl_bandits.agent.decision_log import DecisionLog, Entry, Terms
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data.categories import Categories, Category
from ppl_bandits.forgetting.detection import Sums, Watch
from ppl_bandits.forgetting.watching import Change

type Document = dict[str, Any]


def _packed(entries: list[Entry]) -> np.ndarray:
    """As a member of their own, since a million would swamp the document."""
    return np.frombuffer(json.dumps(entries, separators=(",", ":")).encode(), np.uint8)


def _unpacked(packed: np.ndarray) -> list[Entry]:
    return list(map(Entry._make, json.loads(packed.tobytes())))


def described(now: Experiment, waiting: list[Entry], settled: list[Entry]) -> Document:
    return {
        "categories": [
            {"column": name, "levels": list(x.codes), "room": x.room, "learns": x.learns}
            for name, x in now.categories.items()
        ],
        "decisions": now.decisions.terms._asdict()
        | {"waiting": _packed(waiting), "settled": _packed(settled)},
        "changes": [(x.arm, x.observation, x.noticed) for x in now.changes],
    }


def categories_of(saved: Document) -> Categories:
    return {
        x["column"]: Category({k: i for i, k in enumerate(x["levels"])}, x["room"], x["learns"])
        for x in saved["categories"]
    }


def restored(now: Experiment, saved: Document) -> Experiment:
    decisions = saved["decisions"]
    terms = Terms(**{name: decisions[name] for name in Terms._fields})
    log = DecisionLog(terms, _unpacked(decisions["waiting"]), _unpacked(decisions["settled"]))
    changes = tuple(Change(*change) for change in saved["changes"])
    return now._replace(categories=categories_of(saved), decisions=log, changes=changes)


def listed_watches(watches: dict[int, Watch]) -> list[Any]:
    """Those of arms are stacked, so that a joint model of many arms has few members."""

    listed = []
    for posterior, watch in watches.items():
        draws = watch.z, watch.log_weights, watch.mass, watch.born
        stacked = [np.array(field) for field in zip(*watch.sums.values(), strict=True)]
        listed.append([posterior, *draws, list(watch.sums), *stacked])
    return listed


def watches_of(listed: list[Any]) -> dict[int, Watch]:
    return {
        posterior: Watch(z, weights, mass, born, dict(zip(keys, map(Sums, *sums), strict=True)))
        for posterior, z, weights, mass, born, keys, *sums in listed
    }
