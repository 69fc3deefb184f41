"""Catalogues of many items: a week of slates beside two peers, and the worth of the log.

python -m benchmarks.catalogue [week] [colder] [frequencies] [uniform]
"""

import time
from functools import partial

import numpy as np
import pandas
from scipy import special, stats

import ppl_bandits as pb
from benchmarks import news_week
from benchmarks.news_week import SLATE, World, play
from benchmarks.report import publish, publish_rows, run_parts
from benchmarks.truth import pooled_chances
from models import news

_publish = partial(publish, "service")


def _median_seconds(call: partial, readers: np.ndarray) -> float:
    times = []
    for reader in readers:
        began = time.process_time()
        call(reader)
        times.append(time.process_time() - began)
    return float(np.median(times))


_WEEK = ["", "Regret", "On day 7", "Seconds, day 1", "Day 7", "Median decision, ms", "Slowest"]


def _regrets(played: news_week.Week) -> list[int]:
    return [round(played.regret.sum()), round(played.regret[-24:].sum())]


def week() -> None:
    world = World(0)
    # Agents on one model share what is compiled, so the week's times include none of that.
    play(news_week.Ours(world), world, 2)
    players = {
        "Ours": (ours := news_week.Ours(world)),
        "bayesianbandits": news_week.BayesianBandits(world),
        "Vowpal Wabbit": news_week.VowpalWabbit(world),
        "Uniform play": news_week.Uniform(world),
    }
    for name, player in players.items():
        _, seconds, waits = played = play(player, world)
        times = seconds[:24].sum(), seconds[-24:].sum(), 1e3 * np.median(waits), 1e3 * waits.max()
        publish_rows(
            "service", "week", _WEEK, [[name, *_regrets(played), *map("{:.1f}".format, times)]]
        )
    readers = world.readers[-5:].reshape(-1, news.TOPICS)
    ranking, deciding = (
        _median_seconds(partial(call, k=SLATE), readers)
        for call in (ours.agent.rank, ours.agent.decide)
    )
    row = [f"{1e3 * ranking:.1f}", f"{1e3 * deciding:.1f}", f"{deciding / ranking:.1f}"]
    _publish("propensities", ["`rank`, ms", "`decide`, ms", "Ratio"], [row])


def colder() -> None:
    """The same week at a lower temperature, for its regret alone."""
    played = play(news_week.Ours(world := World(0), 0.25), world)
    row = ["Ours, `item_temperature=0.25`", *_regrets(played), *[""] * 4]
    publish_rows("service", "week", _WEEK, [row])


def _taught(stories: int, rng: np.random.Generator) -> pb.Agent:
    """An agent that has seen uniform play, of four rows for each story and at least 4,000."""
    world, size = World(0), max(4 * stories, 4000)
    agent = pb.Agent(news.model, stories, arm_params={"topics": world.topics[:stories]}, seed=0)
    shown, readers = rng.integers(stories, size=size), rng.normal(size=(size, news.TOPICS))
    odds = np.array([world.odds(*x) for x in zip(readers, shown, strict=True)])
    agent.update_batch(shown, rng.random(size) < special.expit(odds), readers)
    return agent


def frequencies() -> None:
    rows, positions, rankings, decisions = [], np.arange(SLATE), 20_000, 1000
    for stories in (300, 5000):
        agent = _taught(stories, rng := np.random.default_rng(0))
        reader, counts = rng.normal(size=news.TOPICS), np.zeros((SLATE, stories))
        for _ in range(rankings):
            counts[positions, agent.rank(reader, k=SLATE)] += 1
        made = [agent.decide(reader, k=SLATE) for _ in range(decisions)]
        shares, logged = counts / rankings, np.array([x.probabilities for x in made])
        served = shares[positions, [x.arms for x in made]]
        for low, high in [(0, 0.001), (0.001, 0.01), (0.01, 1)]:
            if not (total := shares[(low < shares) & (shares <= high)].sum()):
                continue
            is_in = (low < served) & (served <= high)
            weighed = (is_in * served / logged).sum(axis=1) / total
            ends = np.quantile((logged / served.clip(1e-9))[is_in], [0.1, 0.9])
            mean = f"{weighed.mean():.2f} ± {stats.sem(weighed):.2f}"
            described = [stories, f"{low} to {high}", f"{total / SLATE:.0%}"]
            rows.append([*described, mean, "{:.2f} to {:.2f}".format(*ends)])
    header = ["Stories", "Frequency", "Of all served", "Weights", "Logged over frequency"]
    _publish("frequencies", header, rows)


def _logged(is_exact: bool, rates: np.ndarray, seed: int) -> pandas.DataFrame:
    rng, size, parts = np.random.default_rng(seed), len(rates), []
    agent, clicks, shown = (
        pb.Agent(pb.models.pooled_bernoulli, size, seed=seed),
        *np.zeros((2, size)),
    )
    for _ in range(12):
        if is_exact:
            chances = pooled_chances(clicks, shown)
            arms = rng.choice(size, 250, p=chances)
            chances = chances[arms]
        else:
            arms, chances = agent.select_batch(size=250, return_probability=True)
        rewards = (rng.random(250) < rates[arms]).astype(int)
        clicks, shown = (
            clicks + np.bincount(arms, rewards, size),
            shown + np.bincount(arms, None, size),
        )
        if not is_exact:
            agent.update_batch(arms, rewards)
        parts.append(pandas.DataFrame({"arm": arms, "reward": rewards, "probability": chances}))
    return pandas.concat(parts, ignore_index=True)


def uniform() -> None:
    rows, runs = [], 6
    rates = special.expit(np.random.default_rng(0).normal(-3, 0.5, 300))
    for name, is_exact in [("The default sampler", False), ("Exact sampling", True)]:
        logs = [_logged(is_exact, rates, seed) for seed in range(runs)]
        found = [pb.evaluate(np.full(len(log), 1 / len(rates)), log) for log in logs]
        lower, upper = np.array([(x.lower, x.upper) for x in found]).T
        covered = int(((lower < rates.mean()) & (rates.mean() < upper)).sum())
        reached = round(np.mean([log["arm"][:250].nunique() for log in logs]))
        rows.append([name, reached, f"{covered} of {runs}", float(np.median(upper - lower))])
    header = ["Logger", "Arms in the first 250", "Intervals that cover", "Median width"]
    _publish("uniform", header, rows)


if __name__ == "__main__":
    run_parts(week, colder, frequencies, uniform)
