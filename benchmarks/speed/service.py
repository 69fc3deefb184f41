"""What a live service meets: decisions with no update, and decisions during a large load."""

import time
from concurrent.futures import ThreadPoolExecutor
from timeit import timeit

import numpy as np
from scipy import stats
from scipy.special import expit

from benchmarks.speed import page, players
from benchmarks.speed.seat import FEATURES, Game

BATCH, TURNS = 1000, 10


def deciding() -> None:
    """After 3,000 rounds. All take turns, and our pools' moves are included."""
    makers = players.Ours, players.BayesianBandits, players.VowpalWabbit
    ours, theirs, wabbit = games = [Game(make, 5, True, 0) for make in makers]
    for game in games:
        game.warm_up()
        game.play(3000)
    agent, contexts = ours.player.agent, np.random.default_rng(1).normal(size=(BATCH, FEATURES))
    # Its features are put into words beforehand, so that only `predict` is timed.
    lines = [wabbit.player.described(x) for x in contexts]
    calls = {
        "bayesianbandits' round": lambda: theirs.play(BATCH // 10),
        "Vowpal Wabbit's `predict`": lambda: list(map(wabbit.player.workspace.predict, lines)),
        "Our `select`": lambda: list(map(agent.select, contexts)),
        "The same with its propensity": lambda: [
            agent.select(x, return_probability=True) for x in contexts
        ],
        "A decision in a `select_batch` of 1,000": lambda: agent.select_batch(contexts),
    }
    seconds = [[timeit(call, number=1) for call in calls.values()] for _ in range(TURNS)]
    each = 1e6 * np.mean(seconds, axis=0) / [BATCH // 10, BATCH, BATCH, BATCH, BATCH]
    rows = [
        [name, f"{own:,.1f}", f"{own / each[0]:.3f}", f"{own / each[1]:.2f}"]
        for name, own in zip(calls, each, strict=True)
    ]
    header = ["", "Mean, µs", "Over bayesianbandits' round", "Over `predict`"]
    page.publish("deciding", header, rows)


def loading() -> None:
    """From 20 rows to a million in one call, then a new arm, while another thread selects."""
    import jax

    rng, game, compiled = np.random.default_rng(0), Game(players.Ours, 5, True, 0), []
    agent, x = game.player.agent, rng.normal(size=(10**6, FEATURES))
    arms = np.arange(len(x)) % 5
    rewards = rng.random(len(x)) < expit(np.vecdot(x, game.weights[arms]))
    game.play(20)
    agent.warm_up()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    )
    with ThreadPoolExecutor(1) as pool:
        began, waits = time.perf_counter(), []
        load = pool.submit(agent.update_batch, arms, rewards, x)
        while not load.done():
            asked = time.perf_counter()
            # The pause counts as waiting, since the thread must then win Python's lock back.
            time.sleep(0.001)
            agent.select(x[len(waits)])
            waits.append(time.perf_counter() - asked - 0.001)
        seconds = time.perf_counter() - began
    load.result()
    agent.add_arm(5)
    agent.update(5, 1, x[0])
    agent.select_batch(x[:5000])
    agent.summary(x[0])
    longest = f"{1e3 * max(waits):.0f}", f"{max(waits) / seconds:.1%}"
    header = ["The load, s", "Decisions meanwhile", "Longest wait, ms", "Its share", "Compilations"]
    page.publish("loading", header, [[f"{seconds:.1f}", len(waits), *longest, sum(compiled)]])


def rare() -> None:
    """A million decisions with no update, between two arms whose posteriors are normal."""
    import ppl_bandits as pb

    rows = []
    for chance in (1e-2, 1e-3, 1e-4):
        agent = pb.Agent(pb.families.Gaussian(), 2, seed=0)
        # With 99 rows each, the difference of the arms' means has a variance of 2 / 100.
        gap = stats.norm.isf(chance) * 0.02**0.5
        agent.update_batch([0, 1], [gap / 0.99, 0], counts=[99, 99])
        shares = [np.mean(agent.select_batch(size=50_000)) / chance for _ in range(20)]
        found = f"{np.mean(shares):.2f} ± {stats.sem(shares):.2f}"
        rows.append([f"1 in {1 / chance:,.0f}", found])
    page.publish("rare", ["The worse arm's chance", "Its share of decisions, over that"], rows)
