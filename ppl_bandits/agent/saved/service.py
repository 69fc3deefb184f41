"""The saved form of what a service adds to a bandit: levels, decisions by id, and its watches."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from ppl_bandits.agent import lessons
from ppl_bandits.agent.experiment import Answers, Experiment
from ppl_bandits.data.categories import Categories, Category
from ppl_bandits.delays.backlog import Backlog
from ppl_bandits.delays.estimate import Delays
from ppl_bandits.forgetting.detection import Sums, Watch
from ppl_bandits.forgetting.watching import Change
from ppl_bandits.storage import plain
from ppl_bandits.storage.events import DECISION, EXPIRY, REWARD, Entry, Lesson, Terms
from ppl_bandits.storage.ledger import Contents

type Document = dict[str, Any]


def _packed(entries: Iterable[Entry]) -> np.ndarray:
    """As a member of their own, since a million would swamp the document.

    Only the first of a slate's entries has its request.
    """
    listed, slates = [], set()
    for entry in entries:
        fields: Any = entry[:-1]
        if entry.position is not None:
            fields = entry._replace(request=None) if entry.id in slates else entry  # type: ignore[arg-type]
            slates.add(entry.id)
        listed.append(plain.plain(fields) if type(entry.reward) is dict else fields)
    return np.frombuffer(plain.as_text(listed).encode(), np.uint8)


def _unpacked(packed: np.ndarray) -> list[Entry]:
    entries = [Entry(*fields) for fields in plain.from_text(packed.tobytes().decode())]
    requests = {
        x.id: x.request for x in entries if x.position is not None and x.request is not None
    }
    return [x if x.position is None else x._replace(request=requests[x.id]) for x in entries]


def described(now: Experiment, contents: Contents) -> Document:
    return {
        "categories": [
            {"column": name, "levels": list(x.codes), "room": x.room, "learns": x.learns}
            for name, x in now.categories.items()
        ],
        "decisions": {
            **now.setup.terms._asdict(),
            "default_reward": plain.as_text(plain.plain(now.setup.terms.default_reward)),
            "waiting": _packed(contents.waiting),
            "settled": _packed(contents.settled),
            "count": contents.count,
            "events": contents.events,
            "answers": now.answers,
            "young": _described_young(now),
        },
        "changes": [(x.arm, x.observation, x.noticed) for x in now.changes],
    }


def _described_young(now: Experiment) -> Document | None:
    if now.young is None:
        return None
    young = now.young.with_tally()
    return {
        "first": young.first,
        "gaps": young.gaps(),
        "unsuited_until": young.unsuited_until,
        "scales": young.columns.scales[young.places],
        "clock": young.clock,
        "delays": young.matured,
        "backlog": now.backlog,
    }


def categories_of(saved: Document) -> Categories:
    return {
        x["column"]: Category({k: i for i, k in enumerate(x["levels"])}, x["room"], x["learns"])
        for x in saved["categories"]
    }


def terms_of(saved: Document) -> Terms:
    terms = Terms(**{name: saved["decisions"][name] for name in Terms._fields})
    return terms._replace(default_reward=plain.from_text(terms.default_reward))


def contents_of(saved: Document) -> Contents:
    own = saved["decisions"]
    return Contents(
        _unpacked(own["waiting"]), _unpacked(own["settled"]), own["count"], own["events"]
    )


def restored(now: Experiment, saved: Document) -> Experiment:
    return now._replace(
        categories=categories_of(saved),
        changes=tuple(Change(*change) for change in saved["changes"]),
        learnt=saved["decisions"]["events"],
        since=None if saved.get("since") is None else dict(saved["since"]),
        answers=Answers(*saved["decisions"]["answers"]),
    )


def with_young(now: Experiment, saved: Document, contents: Contents, refit: bool) -> Experiment:
    """The young decisions' rows are made again from their requests."""
    if (own := saved["decisions"]["young"]) is None or now.young is None:
        return now
    first, gaps = own["first"], set(own["gaps"].tolist())
    young = now.young._replace(origin=first, tallied=first, first=first, stop=first)
    if own["delays"] is not None:
        young = young._replace(matured=Delays(*own["delays"]))
    entries = [x for x in (*contents.waiting, *contents.settled) if x.number >= first]
    entries = sorted((x for x in entries if x.number not in gaps), key=attrgetter("number"))
    events = [Lesson(0, DECISION, entry) for entry in entries]
    kinds = {"reported": REWARD, "expired": EXPIRY}
    events += [Lesson(0, kinds[x.status], x) for x in entries if x.status in kinds]
    young = young._replace(gaps_until=max(gaps, default=-1) + 1)
    unsuited_until = own.get("unsuited_until", young.gaps_until)
    now = now._replace(young=young._replace(unsuited_until=unsuited_until))
    with np.errstate(all="ignore"):
        now = lessons.with_young(now, events, lessons.refuse if refit else lessons.pass_over)
    young = lessons.extended(now, contents.count).decayed(own["scales"])
    return now._replace(young=young._replace(clock=own["clock"]), backlog=Backlog(*own["backlog"]))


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
