"""Statlog Shuttle as a bandit: name one of seven classes, and hear only whether that was right.

python -m benchmarks.shuttle PATH [RUNS]

PATH has a row for each example, with nine features and then its class (J. Catlett and NASA, from
the UCI repository).
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import publish
from benchmarks.speed.players import VowpalWabbit
from benchmarks.yardstick import in_new_process, time_nuts
from models import deep_clicks

ROUNDS, ARMS, STRETCH = 10_000, deep_clicks.arms, 1000
ENCODINGS = {
    "Each feature standardised": lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
    "Each row of length 1": lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
}


def _network(seed: int) -> Any:
    return pb.Agent(deep_clicks.model, ARMS, seed=seed)


def _linear(seed: int) -> Any:
    return pb.Agent(truth.logistic, ARMS, seed=seed)


def _wabbit(seed: int) -> Any:
    return VowpalWabbit(ARMS, seed)


PLAYERS = {"The network": _network, "Logistic arms": _linear, "Vowpal Wabbit": _wabbit}


def _played(make: Callable[[int], Any], x: np.ndarray, classes: np.ndarray, seed: int) -> Any:
    """The mistakes, and the time at which each round ended."""
    order, mistakes, ends = np.random.default_rng(seed).permutation(len(x))[:ROUNDS], 0, []
    # Vowpal Wabbit adds an intercept itself, and the network has its biases.
    x = np.column_stack([np.ones(len(x)), x]) if make is _linear else x
    began, player = time.perf_counter(), make(seed)
    for context, right in zip(x[order], classes[order].tolist(), strict=True):
        arm = player.select(context)
        player.update(arm, int(arm == right), context)
        mistakes += arm != right
        ends.append(time.perf_counter() - began)
    return mistakes, np.array(ends)


def main(path: str, runs: int) -> None:
    table, rng = np.loadtxt(path), np.random.default_rng(0)
    classes = np.unique(table[:, -1], return_inverse=True)[1]
    nuts = in_new_process(time_nuts, rng.normal(size=(200, 5)), rng.integers(2, size=200))
    rows = []
    for encoding, encoded in ENCODINGS.items():
        for name, make in PLAYERS.items():
            given = make, encoded(table[:, :-1]), classes
            played = [in_new_process(_played, *given, seed) for seed in range(runs)]
            mistakes, ends = zip(*played, strict=True)
            ends = np.mean(ends, axis=0)
            early, late = (ends[t + STRETCH - 1] - ends[t] for t in (STRETCH, ROUNDS - STRETCH))
            times = f"{ends[-1]:.0f}", f"{ends[-1] / nuts:.1f}", f"{late / early:.2f}"
            rows.append([encoding, name, ", ".join(f"{x:,}" for x in mistakes), *times])
    header = ["Features", "Player", "Mistakes", "Seconds", "In NUTS runs", "Late rounds over early"]
    publish("hard-posteriors", "shuttle", header, rows)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3)
