"""How a live round's cost grows with rows and arms, and where it passes that of NUTS."""

import copy
import time
import tracemalloc
from collections.abc import Callable
from itertools import cycle, islice, repeat
from timeit import timeit
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

from benchmarks.speed import page, players
from benchmarks.speed.seat import FEATURES, Game

ROUNDS, _MORE_ROWS = 6000, 40_000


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

    pulled, y, x = _data(arms, size + _MORE_ROWS)
    agent = pb.Agent(truth.logistic if contextual else pb.families.Gaussian(), arms, seed=0)
    # Gaussian rewards, unlike clicks, are all distinct.
    y = y if contextual else x[:, 0]
    agent.update_batch(pulled[:size], y[:size], x[:size] if contextual else None)
    agent.warm_up()
    further = cycle(
        zip(y[size:].tolist(), x[size:].copy() if contextual else repeat(None), strict=False)
    )

    def play(agent: Any, rounds: int) -> list[float]:
        seconds, began = [], time.perf_counter()
        for reward, context in islice(further, rounds):
            agent.update(agent.select(context), reward, context)
            seconds.append(-began + (began := time.perf_counter()))
        return seconds

    return agent, play


def rows() -> None:
    found = []
    for name, contextual in (("Gaussian", False), ("Logistic, 10 features", True)):
        both = [_player(5, n, contextual) for n in (1000, 10**7)]
        turns = [[play(agent, 100) for agent, play in both] for _ in range(ROUNDS // 100)]
        few, many = 1e6 * np.hstack(turns)
        ratios = (f"{f(many) / f(few):.2f}" for f in (np.mean, np.median))
        found.append([name, round(few.mean()), round(many.mean()), *ratios])
    header = ["Five arms", "From 1,000 rows, µs", "From 10⁷ rows, µs"]
    page.publish("rows", [*header, "Ratio of means", "Ratio of medians"], found)


def arms() -> None:
    found = []
    for count in (10, 100, 1000):
        ours, theirs = [
            Game(make, count, True, 0) for make in (players.Ours, players.BayesianBandits)
        ]
        ours.warm_up()
        tracemalloc.start()
        ours.load(200)
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        theirs.load(200)
        theirs.warm_up()
        # Long enough for every pool to fall due. The peer's rounds all cost the same.
        length = max(count // 2, 100)
        turns = [(np.mean(ours.play(length)), np.mean(theirs.play(2))) for _ in range(30)]
        own, peer = 1e6 * np.mean(turns, axis=0)
        found.append(
            [count, round(own), round(peer), f"{peer / own:.1f}", round(kept / count / 1000)]
        )
    header = ["Arms", "Our round, µs", "bayesianbandits', µs", "Speed-up", "Our memory an arm, kB"]
    page.publish("arms", header, found)


def removed() -> None:
    """`decide` among ten arms, of which each has a row, with and without 1,000 removed ones."""
    import ppl_bandits as pb

    found = []
    for sampler in ("sgld", "exact"):
        agents = [pb.Agent(pb.families.Gaussian(), n, sampler=sampler, seed=0) for n in (10, 1010)]
        for agent in agents:
            agent.update_batch(agent.arms, np.zeros(len(agent.arms)))
            for arm in agent.arms[10:]:
                agent.remove_arm(arm)
            agent.warm_up()
        turns = [[timeit(agent.decide, number=100) for agent in agents] for _ in range(30)]
        few, many = 1e6 * np.mean(turns, axis=0) / 100
        found.append([f"`{sampler}`", round(few), round(many), f"{many / few:.2f}"])
    page.publish("removed", ["Sampler", "None removed, µs", "1,000 removed, µs", "Ratio"], found)


def nuts() -> None:
    from benchmarks.speed.nuts_peer import Peer

    sizes, found, means = [30, 100, 1000, 10_000, 100_000], [], []
    for each in sizes:
        _, y, x = _data(1, each)
        (agent, play), peer = _player(5, 5 * each), Peer(x, y)
        # Copies, so that the rows grow by at most half.
        rounds, ours, theirs = min(5 * each // 2, ROUNDS // 2), [], []
        for _ in range(10):
            ours += play(copy.copy(agent), rounds)
            theirs += [peer.decide() for _ in range(10)]
        means.append([1e6 * np.mean(seconds) for seconds in (ours, theirs)])
        ratio = f"{means[-1][1] / means[-1][0]:.1f}"
        found.append([each, *map(round, means[-1]), ratio, f"{peer.starting:.0f}"])
    header = ["Rows an arm", "Our round, µs", "NUTS, µs", "Speed-up", "NUTS's start, s"]
    page.publish("nuts", header, found)

    figure = Figure(figsize=(5.5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.loglog(sizes, means, "o-", label=["Our select and update", "NUTS's draws"])
    axes.set(xlabel="Rows an arm", ylabel="µs a decision")
    axes.legend()
    page.save(figure, "rows")
