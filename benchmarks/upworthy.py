"""Clicks gained over an even split on Upworthy's headline tests, reallocating traffic in batches.

python -m benchmarks.upworthy COUNTS.csv

The file has the columns test_id, impressions, clicks and id_date, with a row for each headline. The
data are the Upworthy Research Archive's (Matias, Munger and Aubin Le Quere; CC BY 4.0).
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas

import ppl_bandits as pb
from benchmarks.report import counting_warnings, publish
from models import hierarchical_clicks

TESTS, BATCHES, HEADLINES = 300, 10, (4, 5, 6)
# The archive advises against the tests between these dates.
UNRELIABLE = ("2013-06-25", "2014-01-10")
AGENTS = {
    "Independent": partial(pb.Agent, pb.families.Bernoulli(), sampler="exact"),
    "Hierarchical": partial(pb.Agent, hierarchical_clicks.model),
}


def chosen_tests(path: Path) -> list[np.ndarray]:
    """Each test's impressions and clicks, with its headlines shuffled."""
    frame = pandas.read_csv(path, parse_dates=["id_date"])
    reliable = frame[~frame["id_date"].between(*UNRELIABLE)]
    counts = reliable.groupby("test_id", sort=False)[["impressions", "clicks"]]
    tests = [x.to_numpy() for _, x in counts if len(x) in HEADLINES]
    rng = np.random.default_rng(0)
    return [rng.permutation(tests[i]).T for i in rng.choice(len(tests), TESTS, replace=False)]


def replay(
    make: Callable[..., pb.Agent], test: np.ndarray, recorded: bool, seed: int
) -> tuple[float, float]:
    """The bandit's clicks, and those that an even split could expect."""
    (impressions, clicks), rng = test, np.random.default_rng(seed)
    agent, rates = make(len(clicks), seed=seed), clicks / impressions
    # Each headline's recorded readers, in a random order that both models meet.
    readers = [rng.permutation(n) < k for n, k in test.T]
    batch = (impressions.min() if recorded else impressions.sum()) // BATCHES
    used, earned = np.zeros_like(clicks), 0
    for _ in range(BATCHES):
        shown = rng.multinomial(batch, list(agent.probabilities(draws=512).values()))
        if recorded:
            got = np.array(
                [x[i : i + n].sum() for x, i, n in zip(readers, used, shown, strict=True)]
            )
        else:
            got = rng.binomial(shown, rates)
        outcomes = np.repeat([1, 0], len(clicks))
        agent.update_batch(agent.arms * 2, outcomes, counts=np.append(got, shown - got))
        used, earned = used + shown, earned + got.sum()
    return earned, BATCHES * batch * rates.mean()


def main(path: str) -> None:
    tests, rows = chosen_tests(Path(path)), []
    for recorded, kind in [(True, "Recorded readers"), (False, "Redrawn, full length")]:
        for name, make in AGENTS.items():
            results, warned = [], 0
            for seed, test in enumerate(tests):
                with counting_warnings(heard := []):
                    results.append(replay(make, test, recorded, seed))
                warned += bool(heard)
            earned, even = np.transpose(results)
            gain, error = (earned - even).sum(), (earned - even).std(ddof=1) * np.sqrt(TESTS)
            share = f"{gain / even.sum():.1%} ± {error / even.sum():.1%}"
            rows.append(
                [kind, name, round(even.sum()), f"{gain:,.0f} ± {error:,.0f}", share, warned]
            )
    header = [
        "Replay",
        "Model",
        "Even split's clicks",
        "Clicks gained",
        "Gain",
        "Tests that warned",
    ]
    publish("fidelity", "upworthy", header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
