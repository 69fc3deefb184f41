"""How far the default sampler's draws are from exact posteriors and from NUTS.

python -m benchmarks.fidelity [conjugate] [logistic] [hierarchical] [dense]
"""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product

import numpy as np
from scipy import stats
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import embedded, truth
from benchmarks.report import counting_warnings, mean_and_error, publish, run_parts
from models import hierarchical_clicks

DRAWS, SEEDS = 5000, 3


def streamed(agent: pb.Agent, sizes: list[int], *rows: np.ndarray) -> Iterator[pb.Agent]:
    """The agent at each size. Each of the first 10,000 rows follows a decision, then each 100th."""
    for start, stop in pairwise([0, *sizes]):
        for i in range(start, stop):
            arm, reward, *context = (column[i] for column in rows)
            if i < 10_000 or not i % 100:
                agent.select(*context)
            agent.update(int(arm), reward, *context)
        yield agent


def _served(case: truth.Conjugate) -> float:
    """W2 from a standard normal to the normal scores of the draws that decisions would use."""
    sizes, scores = list(range(0, 3000, 10)), []
    for scale, seed in product(case.scales, range(SEEDS)):
        y = case.rewards(np.random.default_rng(seed), scale, sizes[-1])
        fresh = pb.Agent(case.model, 1, arm_params={"scale": [scale]}, seed=seed)
        for n, agent in zip(sizes, streamed(fresh, sizes, np.zeros(len(y)), y), strict=True):
            scores.append(case.posterior(y[:n], scale).cdf(agent.draw().item()))
    return truth.w2_to_law(stats.norm.ppf(scores), stats.norm())


def conjugate() -> None:
    sizes = [0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000, 1_000_000]
    small, results = np.array(sizes) < 100, []
    for name, case in truth.CONJUGATE.items():
        for arrival in ("in bulk", "singly"):
            (w2, lag), warned = np.full((2, len(case.scales), len(sizes), SEEDS), np.nan), []
            for (i, scale), seed in product(enumerate(case.scales), range(SEEDS)):
                # A million single updates take minutes, so only the first case goes past 1,000.
                singly = sizes[:-1] if i == seed == 0 else sizes[:-3]
                reached = sizes if arrival == "in bulk" else singly
                y = case.rewards(np.random.default_rng(seed), scale, sizes[-1])
                fresh = partial(pb.Agent, case.model, 1, arm_params={"scale": [scale]}, seed=seed)
                arms = np.zeros(len(y), int)
                if arrival == "singly":
                    agents = streamed(fresh(), reached, arms, y)
                else:
                    agents = (_loaded(fresh(), arms[:n], y[:n]) for n in reached)
                for j, agent in enumerate(agents):
                    with counting_warnings(warned):
                        draws = agent.draw(size=DRAWS)[:, 0]
                    w2[i, j, seed] = truth.w2_to_law(draws, case.posterior(y[: sizes[j]], scale))
                    lag[i, j, seed] = abs(truth.lag_one(draws))
            # The median over seeds, and then the worst over scales.
            w2, lag = (np.ma.median(np.ma.masked_invalid(x), axis=2).max(0) for x in (w2, lag))
            served = _served(case) if arrival == "singly" else ""
            found = w2[small].max(), w2[~small].max(), served, lag.max()
            results.append([name, arrival, *found, len(warned)])
            print(results[-1], set(warned), file=sys.stderr, flush=True)
    header = ["Model", "Rows arrive", "W2, 0 to 30 rows", "W2, from 100 rows", "W2, as served"]
    publish("fidelity", "conjugate", [*header, "Lag 1", "Warnings"], results)


def _loaded(agent: pb.Agent, *rows: np.ndarray) -> pb.Agent:
    agent.update_batch(*rows)
    return agent


def logistic() -> None:
    sizes, results = [30, 300, 10_000], {}
    reference = truth.nuts(truth.logistic, DRAWS, dense_mass=True, max_tree_depth=(5, 10))
    example = {"context": np.zeros(10)}
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(sizes[-1], 10))
        y = 1.0 * (rng.random(len(x)) < expit(x @ rng.normal(size=10)))
        arms = np.zeros(len(y), int)
        fresh = partial(pb.Agent, truth.logistic, 1, example=example, seed=seed)
        singly = streamed(fresh(), sizes, arms, y, x)
        for n, grown in zip(sizes, singly, strict=True):
            first, second = (reference(s, context=x[:n], reward=y[:n])["w"] for s in (0, 1))
            rows, warned = (arms[:n], y[:n], x[:n]), []
            with counting_warnings(warned):
                ours = [_weights(_loaded(fresh(), *rows)), _weights(grown)]
            with counting_warnings([]):
                laplace = _weights(_loaded(fresh(sampler="laplace"), *rows))
            distances = [truth.sliced_w2(w, first) for w in (second, *ours, laplace)]
            results.setdefault(n, []).append(
                [*distances, truth.lag_one(ours[1]).max(), len(warned)]
            )
            print(n, results[n][-1], file=sys.stderr, flush=True)
    publish(
        "fidelity",
        "logistic",
        ["Rows", "NUTS floor", "In bulk", "Singly", "`laplace`", "Lag 1", "Warnings"],
        [[n, *np.median(r, axis=0)[:-1], int(np.sum(r, axis=0)[-1])] for n, r in results.items()],
    )


def _weights(agent: pb.Agent) -> np.ndarray:
    return agent.posterior(DRAWS, chains=1).posterior["w"].values[0, :, 0]


def hierarchical() -> None:
    sizes, results = [20, 1000, 10_000], {}
    reference = truth.nuts(truth.binomial_hierarchy, DRAWS, thinning=4, target_accept_prob=0.95)
    for shape, shares in (("balanced", [1 / 8] * 8), ("lopsided", [0.99] + [0.01 / 7] * 7)):
        for seed in range(SEEDS):
            rng = np.random.default_rng(seed)
            arms = rng.choice(8, sizes[-1], p=shares)
            y = 1.0 * (rng.random(len(arms)) < expit(rng.normal(-3, 0.5, 8))[arms])
            fresh = partial(pb.Agent, hierarchical_clicks.model, 8, seed=seed)
            singly = streamed(fresh(), sizes, arms, y)
            for n in sizes:
                totals = {
                    "trials": np.bincount(arms[:n], minlength=8),
                    "successes": np.bincount(arms[:n], y[:n], minlength=8),
                }
                first, second = (expit(reference(s, **totals)["logit"]) for s in (0, 1))
                agents = [_loaded(fresh(), arms[:n], y[:n]), next(singly)]
                warned = []
                with counting_warnings(warned):
                    ours = [agent.draw(size=DRAWS) for agent in agents]
                    effort = agents[0].posterior(100, 1).sample_stats["n_steps"].median().item()
                distances = [truth.w2_to_sample(values, first).max() for values in (second, *ours)]
                lag = max(truth.lag_one(values).max() for values in ours)
                results.setdefault((shape, n), []).append([*distances, lag, effort, len(warned)])
                print(
                    shape,
                    n,
                    np.round(results[shape, n][-1], 2),
                    warned[:1],
                    file=sys.stderr,
                    flush=True,
                )
    publish(
        "fidelity",
        "hierarchical",
        [
            "Arms",
            "Rows",
            "NUTS floor",
            "In bulk",
            "Singly",
            "Worst data set",
            "Lag 1",
            "Gradients a move",
            "Warnings",
        ],
        [
            [
                *key,
                *medians[:3],
                np.max(np.array(r)[:, 1:3]),
                medians[3],
                int(medians[4]),
                int(np.sum(r, 0)[5]),
            ]
            for key, r in results.items()
            for medians in [np.median(r, axis=0)]
        ],
    )


def dense() -> None:
    rows = []
    for size, loaded in [(500, 500), (500, 200), (1200, 1200), (1200, 600)]:
        found = [embedded.served_variances(seed, 6, loaded, size) for seed in range(6)]
        errors = 100 * (np.sqrt([list(own.values()) for own in found]) - 1)
        rows.append([size, loaded, *map(mean_and_error, errors.T)])
    publish("fidelity", "dense", ["Rows", "Loaded at once", *found[0]], rows)


if __name__ == "__main__":
    run_parts(conjugate, logistic, hierarchical, dense)
