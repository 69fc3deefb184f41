"""A live `select` and `update` in each library. The players take turns, to meet the same load."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import expit

from benchmarks.speed import page, players, seat

SEEDS, ROUNDS, TURN, LOADED = 3, 3000, 100, 10_000
_HEADER = ["Median, µs", "Mean, µs", "99th percentile, µs", "Speed-up"]
_QUALITY = ["Regret", "W2", "Start, s", "Peak memory, MB"]


@dataclass
class _Record:
    pool: ProcessPoolExecutor
    seconds: list[float] = field(default_factory=list)
    first: list[float] = field(default_factory=list)
    endings: list[Any] = field(default_factory=list)

    def call(self, *arguments: Any) -> Any:
        return self.pool.submit(seat.call, *arguments).result()


def _race(
    makers: dict[str, Callable[..., Any]],
    arms: int,
    contextual: bool,
    loaded: int = 0,
    width: int = seat.FEATURES,
    seeds: int = SEEDS,
) -> dict[str, _Record]:
    with ExitStack() as stack:
        new_process = partial(ProcessPoolExecutor, 1, get_context("spawn"))
        records = {name: _Record(stack.enter_context(new_process())) for name in makers}
        for seed in range(seeds):
            for name, record in records.items():
                began = time.perf_counter()
                record.pool.submit(seat.begin, makers[name], arms, contextual, seed, width).result()
                if loaded:
                    record.call("load", loaded)
                record.call("warm_up")
                record.first.append(time.perf_counter() - began)
            for _ in range(ROUNDS // TURN):
                for record in records.values():
                    record.seconds += record.call("play", TURN)
            for record in records.values():
                record.endings += [] if loaded else [record.call("ending", width == seat.FEATURES)]
    return records


def _timings(record: _Record, peer: _Record) -> list[object]:
    times = 1e6 * np.array(record.seconds)
    figures = np.median(times), times.mean(), np.percentile(times, 99)
    return [*map(round, figures), f"{np.mean(peer.seconds) / np.mean(record.seconds):.2f}"]


@cache
def _nuts() -> Callable[..., Any]:
    import numpyro

    from benchmarks import truth

    def padded(context: Any, reward: Any, real: Any) -> None:
        w = numpyro.sample("w", numpyro.distributions.Normal().expand([seat.FEATURES]).to_event(1))
        numpyro.sample(
            "y", numpyro.distributions.BernoulliLogits(context @ w).mask(real), obs=reward
        )

    return truth.nuts(padded, seat.DRAWS)


def _distance(rows: list[Any], x: Any, draws: np.ndarray | None) -> float:
    """The worst arm's W2 from the posterior of the player's own rows."""
    from benchmarks import truth

    if draws is None:
        return np.nan
    (arms, rewards, contexts), found = zip(*rows, strict=True), []
    for arm, own in enumerate(draws.T):
        chosen = np.flatnonzero(np.array(arms) == arm)
        y = np.array(rewards)[chosen]
        if x is None:
            found.append(truth.w2_to_law(own, stats.beta(1 + y.sum(), 1 + len(y) - y.sum())))
            continue
        # Padded to one length, so that NUTS compiles once.
        places, real = np.resize(chosen, len(rows)), np.arange(len(rows)) < len(chosen)
        data = {"context": np.array(contexts)[places], "reward": np.array(rewards)[places]}
        reference = expit(_nuts()(0, **data, real=real)["w"] @ x)
        found.append(truth.w2_to_sample(own[:, None], reference[:, None])[0])
    return max(found)


def _publish(name: str, records: dict[str, _Record], peer: str) -> None:
    rows = []
    for player, record in records.items():
        peaks, regrets, *_ = zip(*record.endings, strict=True)
        distance = _distance(*record.endings[0][2:])
        regret = f"{np.mean(regrets):.0f} ± {stats.sem(regrets):.0f}"
        quality = regret, "none" if np.isnan(distance) else f"{distance:.2f}"
        costs = f"{record.first[0]:.1f}", round(peaks[0])
        rows.append([player, *_timings(record, records[peer]), *quality, *costs])
    page.publish(name, ["Library", *_HEADER, *_QUALITY], rows)


def logistic() -> None:
    makers = {
        "bayesianbandits": players.BayesianBandits,
        "Vowpal Wabbit": players.VowpalWabbit,
        "Ours": players.Ours,
    }
    early, late = _race(makers, 5, True), _race(makers, 5, True, LOADED)
    _publish("logistic", early, "bayesianbandits")
    rows = [[name, *_timings(record, late["bayesianbandits"])] for name, record in late.items()]
    page.publish("loaded", ["Library", *_HEADER], rows)

    figure = Figure(figsize=(9, 2.2), layout="constrained")
    panels = {"From no data": early, f"From {LOADED:,} rows an arm": late}
    for axes, (title, records) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        means = [1e6 * np.mean(record.seconds) for record in records.values()]
        bars = axes.barh(list(records), means, color=["grey", "grey", "C0"])
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.set(title=title, xlabel="Mean µs for a select and an update")
        axes.margins(x=0.15)
    page.save(figure, "live")


def wide() -> None:
    makers = {"bayesianbandits": players.BayesianBandits, "Ours": players.Ours}
    early = _race(makers, 5, True, width=384, seeds=1)
    rows = [
        [
            name,
            *_timings(x, early["bayesianbandits"]),
            round(np.mean([end[1] for end in x.endings])),
        ]
        for name, x in early.items()
    ]
    page.publish("wide", ["Library", *_HEADER, "Regret"], rows)


def coins() -> None:
    makers = {
        "MABWiser": players.MABWiser,
        "Ours, `exact`": partial(players.Ours, sampler="exact", contextual=False),
        "Ours, default": partial(players.Ours, contextual=False),
    }
    _publish("coins", _race(makers, 10, False), "MABWiser")
