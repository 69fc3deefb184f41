"""How a live round's cost grows with rows and arms, and where it passes that of NUTS."""

import copy
import time
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

from benchmarks.speed import page
from benchmarks.speed.seat import FEATURES


def _data(arms: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The arms have the same weights, so that all go on being pulled."""
    rng = np.random.default_rng(0)
    weights, x = rng.normal(0, 0.5, FEATURES), rng.standard_normal((size, FEATURES), np.float32)
    return np.arange(size) % arms, np.float32(rng.random(size) < expit(x @ weights)), x


def _player(
    arms: int, size: int, contextual: bool = True
) -> tuple[Any, Callable[..., list[float]]]:
    """An agent that has `size` rows, and a function that times its further rounds."""
    import ppl_bandits as pb
    from benchmarks import truth

    pulled, y, x = _data(arms, size + 1000)
    agent = pb.Agent(truth.logistic if contextual else pb.families.Gaussian(), arms, seed=0)
    agent.update_batch(pulled[:size], y[:size], x[:size] if contextual else None)
    y, x, rng = y[size:].tolist(), x[size:].copy(), np.random.default_rng(1)

    def play(agent: Any, rounds: int) -> list[float]:
        seconds, began = [], time.perf_counter()
        for i in rng.choice(len(y), rounds, replace=False):
            context = x[i] if contextual else None
            agent.update(agent.select(context), y[i], context)
            seconds.append(-began + (began := time.perf_counter()))
        return seconds

    play(copy.copy(agent), 2)
    return agent, play


def _in_turns(players: list[Any], rounds: int) -> np.ndarray:
    """Microseconds for each player's rounds."""
    turns = [[play(agent, 20) for agent, play in players] for _ in range(rounds // 20)]
    return 1e6 * np.hstack(turns)


def rows() -> None:
    found = []
    for name, contextual in (("Gaussian", False), ("Logistic, 10 features", True)):
        few, many = _in_turns([_player(5, n, contextual) for n in (1000, 10**7)], 600)
        ratios = (f"{f(many) / f(few):.2f}" for f in (np.median, np.mean))
        times = np.median(few), np.median(many), np.percentile(many, 99)
        found.append([name, *map(round, times), *ratios])
    header = ["Five arms", "1,000 rows, µs", "10⁷ rows, µs", "99th percentile there, µs"]
    page.publish("rows", [*header, "Ratio of medians", "Ratio of means"], found)


def arms() -> None:
    counts = 10, 100, 1000
    times = np.median(_in_turns([_player(k, 200 * k) for k in counts], 100), axis=1)
    found = [[k, round(t), f"{t / k:.0f}"] for k, t in zip(counts, times, strict=True)]
    page.publish("arms", ["Arms", "A round, µs", "For each arm, µs"], found)


def nuts() -> None:
    from benchmarks.speed.nuts_peer import Peer

    sizes, found, means = [30, 100, 300, 1000, 10_000, 100_000], [], []
    for each in sizes:
        _, y, x = _data(1, each)
        (agent, play), peer = _player(5, 5 * each), Peer(x, y)
        # Copies, so that the rows stay near their stated number.
        rounds, ours, selects, theirs = min(each // 2, 200), [], [], []
        for _ in range(10):
            ours += play(played := copy.copy(agent), 1 + rounds)[1:]
            selects += [timeit(partial(played.select, x[i]), number=1) for i in range(30)]
            theirs += [peer.decide() for _ in range(10)]
        means.append([1e6 * np.mean(seconds) for seconds in (ours, selects, theirs)])
        ratios = (f"{means[-1][2] / own:.1f}" for own in means[-1][:2])
        found.append([each, *map(round, means[-1]), *ratios, f"{peer.starting:.0f}"])
    gains = np.log([theirs / ours for ours, _, theirs in means])
    even = np.exp(np.interp(0, np.maximum.accumulate(gains), np.log(sizes)))
    found.append([f"About {round(even, -2):,.0f}", "", "", "", "1", "", ""])
    header = ["Rows an arm", "Our round, µs", "Our `select`, µs", "NUTS, µs", "Round's speed-up"]
    page.publish("nuts", [*header, "`select`'s speed-up", "NUTS's start, s"], found)

    figure = Figure(figsize=(5.5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.loglog(sizes, means, "o-", label=["Our select and update", "Our select", "NUTS's draws"])
    axes.set(xlabel="Rows an arm", ylabel="µs a decision")
    axes.legend()
    page.save(figure, "rows")
