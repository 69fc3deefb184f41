"""Whether an agent has learnt rows of a log, by the ids of its decisions or by the rows themselves.

Rows such as "arm a, no click" recur by chance, so a match shows nothing by itself. What does is a
row, or a run of rows, that stands exactly once in each of the two, more often than chance explains.
"""

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent.access import settled_arms
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows, blaming
from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.data import arrays
from ppl_bandits.data.spelling import spelt_as
from ppl_bandits.model.bound import CONTEXTS

_AT_ONCE, _ERRORS = 2**16, 4
# Each run is made of four of the length before.
_LENGTHS = (1, 4, 16, 64, 256)
# Fewer rows than this may have the same totals by chance.
_FEWEST_FOR_TOTALS = 100
_ODD = np.uint64(0x9E3779B97F4A7C15)


def has_learnt(agent: Agent, now: Experiment, logged: Logged, own: AgentRows) -> bool:
    """`now` is the agent's experiment, ready for the rows."""
    return _shares_ids(agent, logged) or _shares_rows(now, logged, own)


def _shares_ids(agent: Agent, logged: Logged) -> bool:
    """Two agents may number their decisions alike, but they will not also have chosen alike."""
    if not (logged.has("id") and (settled := settled_arms(agent))):
        return False
    ids, codes = logged.texts("id")
    labels = list(map(spelt_as(set(settled.values())), logged.labels))
    positions = 0 * codes if logged.slates is None else logged.slates.positions
    keys = zip(map(ids.__getitem__, codes.tolist()), positions.tolist(), strict=True)
    pairs = zip(keys, logged.arms.tolist(), strict=True)
    agree = [settled[key] == labels[arm] for key, arm in pairs if key in settled]
    return bool(agree) and all(agree)


def _shares_rows(now: Experiment, logged: Logged, own: AgentRows) -> bool:
    history, rows = now.running.history, np.flatnonzero(own.ever >= 0)
    if not (history.size and len(rows)):
        return False
    parts = [
        _of_log(now, logged, own, x) for x in np.split(rows, range(_AT_ONCE, len(rows), _AT_ONCE))
    ]
    requests, ours = np.concatenate(parts, axis=1)
    data, weights = history.take(slice(history.size))
    data = {name: x for name, x in data.items() if name != "reward" or own.outcomes is not None}
    learnt_requests, theirs = _hashes(history.buffers.arms[: history.size], data)
    if _have_same_totals(ours, theirs, weights):
        return True
    runs, chances = [requests, learnt_requests, ours, theirs], logged.chances[rows]
    for length in _LENGTHS:
        # Users who are in both, with the same features, may get the same arms by chance.
        by_chance = chances[_Matches(*runs[:2]).places].sum()
        if _Matches(*runs[2:]).are_too_many(length, by_chance):
            return True
        for half in (length, 2 * length):
            runs = [_mixed(hashes[:-half], hashes[half:]) for hashes in runs]
            chances = chances[:-half] * chances[half:]
    return False


def _of_log(now: Experiment, logged: Logged, own: AgentRows, rows: np.ndarray) -> np.ndarray:
    now, given = own.read(now, logged, rows)
    evaluator = now.running.evaluator
    with blaming(logged, rows):
        data = arrays.check_contexts(given, evaluator)
        if "reward" in given:
            stored = evaluator.row["reward"]
            data["reward"] = arrays.conform(
                "reward", given["reward"], stored, evaluator.keeps_nan, True
            )
    return _hashes(own.ever[rows], data)


def _mixed(hashes: np.ndarray, more: np.ndarray) -> np.ndarray:
    found = (hashes * _ODD + more) * _ODD
    return found ^ (found >> np.uint64(32))


@np.errstate(all="ignore")
def _hashes(arms: np.ndarray, data: Tree) -> np.ndarray:
    """One of each row's context, and one of the whole row."""

    def with_columns(hashes: np.ndarray, tree: Tree) -> np.ndarray:
        for leaf in jax.tree.leaves(tree):
            for column in leaf.reshape(len(leaf), -1).T:
                # In float32, which forgives a file's last digits. Adding 0 drops the sign of -0.
                is_real = column.dtype.kind == "f"
                bits = (column.astype(np.float32) + 0).view(np.uint32) if is_real else column
                hashes = _mixed(hashes, bits.astype(np.uint64))
        return hashes

    requests = with_columns(np.ones(len(arms), np.uint64), [data.get(name) for name in CONTEXTS])
    return np.array([requests, with_columns(requests, [arms, data.get("reward")])])


def _have_same_totals(ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray) -> bool:
    """As when a log was learnt in another order, or as counts, or twice."""
    kinds, counts = np.unique(ours, return_counts=True)
    learnt_kinds, places = np.unique(theirs, return_inverse=True)
    if len(ours) < _FEWEST_FOR_TOTALS or not np.array_equal(kinds, learnt_kinds):
        return False
    shares = np.bincount(places, weights) / counts
    return bool(np.allclose(shares, shares[0], rtol=1e-9, atol=0))


class _Matches:
    """`places` are those of our hashes that stand once in ours and once in theirs.

    `twice` counts the hashes that stand twice in ours and not in theirs, and the converse.
    """

    def __init__(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        both = np.concatenate([ours, theirs])
        order = both.argsort()
        edges = np.concatenate([[0], np.flatnonzero(np.diff(both[order])) + 1, [len(both)]])
        starts = edges[:-1][np.diff(edges) == 2]
        pairs = np.sort([order[starts], order[starts + 1]], axis=0)
        in_ours = (pairs < len(ours)).sum(axis=0)
        self.places = pairs[0, in_ours == 1]
        self.twice = np.count_nonzero(in_ours == 2), np.count_nonzero(in_ours == 0)

    def are_too_many(self, length: int, by_chance: float) -> bool:
        """For runs of some length, whose matches come in clumps of up to that many.

        By Cauchy and Schwarz, two independent samples have on average no more matches than twice
        the geometric mean of `twice`, even if they come from different distributions.
        """
        ours, theirs = (count + length + 2 for count in self.twice)
        expected = by_chance + 2 * (ours * theirs) ** 0.5
        return bool(len(self.places) > expected + _ERRORS * (length * expected) ** 0.5)
