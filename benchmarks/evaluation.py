"""Off-policy evaluation, and the analysis of ramped tests.

python -m benchmarks.evaluation [coverage] [ramps] [scale]
python -m benchmarks.evaluation PATH

PATH is the mushroom data, as for `benchmarks.mushroom`.
"""

import copy
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas

import ppl_bandits as pb
from benchmarks import bandit_logs, mushroom
from benchmarks.report import mean_and_error, publish, run_parts
from ppl_bandits.analysis.experiments import fitting, periods
from ppl_bandits.analysis.logs.files import read_table
from ppl_bandits.analysis.logs.numbers import numbers
from ppl_bandits.evaluation import OverlapWarning

LOGS, ROWS = 1000, 2000
_publish = partial(publish, "evaluation-benchmarks")


def coverage() -> None:
    loggers = {"Uniform": 1 / 3, "Thompson, floor 0.02": 0.02, "Thompson, no floor": 0.0}
    policies = {"Best arm": [1, 0, 0], "Worst arm": [0, 0, 1], "Uniform": [1 / 3] * 3}
    rows = []
    for rates in (bandit_logs.RATES, np.array([0.06, 0.05, 0.01])):
        for logger, floor in loggers.items():
            logs = bandit_logs.logs(LOGS, ROWS, floor, rates, seed=1)
            for name, shares in policies.items():
                chances, truth = np.array(shares)[logs.arm], rates @ shares
                results = [pb.evaluate(chances[i], logs.at(i)) for i in range(LOGS)]
                cells = []
                for estimator in ("dr", "ips", "snips"):
                    _, lower, upper = np.array([x.table.loc[estimator] for x in results]).T
                    covered = np.mean((lower <= truth) & (truth <= upper))
                    cells.append(f"{covered:.1%}, {np.nanmedian(upper - lower):.3f}")
                warned = f"{np.mean([bool(x.findings) for x in results]):.0%}"
                rows.append([f"{rates[0]:g}", logger, name, *cells, warned])
                print(rows[-1], flush=True)
    header = ["Best rate", "Logger", "Policy", "Recommended", "Plain IPS", "Plain SNIPS", "Warned"]
    _publish("coverage", header, rows)


@cache
def _two_coins() -> pb.Agent:
    return pb.Agent(pb.families.Bernoulli(), 2, sampler="exact", example={"reward": 1})


def _ramped(rng: np.random.Generator, size: int, base: float, lift: float) -> tuple[bool, bool]:
    """Whether a winner is ever named in 14 days, asking daily: within days, and from totals."""
    second = np.rint(size * np.geomspace(0.02, 0.9, 14)).astype(int).clip(1)
    trials = np.column_stack([size - second, second])
    drift = np.exp(np.linspace(-0.4, 0.4, 14) + rng.normal(0, 0.1, 14))
    clicks = rng.binomial(trials, base * drift[:, None] * [1, 1 + lift])
    within, pooled = False, False
    agent = copy.copy(_two_coins())
    for days in range(1, 15):
        counts = np.stack([clicks[:days], (trials - clicks)[:days]])
        misses, day, arm = (x.ravel() for x in np.indices(counts.shape))
        cells = periods.Cells.of(arm, day, 1 - misses, counts.ravel())
        table = pandas.DataFrame({"mean": periods.adjusted(cells, 2, True).means})
        within |= fitting.verdict_within_periods(cells, table, 0.05, 0).stop
        agent.update_batch([0, 1, 0, 1], [1, 1, 0, 0], counts=counts[:, -1].ravel())
        pooled = pooled or agent.best_arm().stop
    return within, pooled


def ramps() -> None:
    rng, rows = np.random.default_rng(0), []
    for size, base, lift in [(10_000, 0.03, 0), (200, 0.02, 0), (200, 0.4, 0), (10_000, 0.03, 0.2)]:
        shares = np.mean([_ramped(rng, size, base, lift) for _ in range(LOGS)], axis=0)
        rows.append([size, f"{base:.0%}", f"{lift:.0%}", *map("{:.1%}".format, shares)])
    _publish(
        "ramps", ["Visitors a day", "Base rate", "Lift", "With `--period`", "From totals"], rows
    )


def scale() -> None:
    def log_of(size: int) -> pandas.DataFrame:
        rng = np.random.default_rng(size)
        x, arms = rng.normal(size=(size, 3)), rng.integers(3, size=size)
        rewards = x[np.arange(size), arms] + rng.normal(size=size)
        log = pandas.DataFrame(x).add_prefix("context_")
        return log.assign(arm=arms, reward=rewards, probability=1 / 3)

    def read(path: Path) -> None:
        table = read_table(path, ["arm", "reward"])
        table.labels("arm"), numbers(table, ["reward"])

    agent, first = pb.Agent(pb.families.LinearGaussian(), 3, sampler="exact"), log_of(1000)
    agent.update_batch(first["arm"], first["reward"], first.iloc[:, :3])
    pb.evaluate(agent, first[:500])
    times = []
    with TemporaryDirectory() as folder:
        for size in (10**5, 10**6, 10**7):
            (log := log_of(size))[["arm", "reward"]].round(4).to_csv(
                path := Path(folder, "log.csv")
            )
            times.append([])
            for task in (
                partial(pb.evaluate, 0, log),
                partial(pb.evaluate, agent, log),
                partial(read, path),
            ):
                began = time.perf_counter()
                task()
                times[-1].append(time.perf_counter() - began)
    names = ["`evaluate`, one arm", "`evaluate`, an agent with 3 features", "Reading a CSV file"]
    rows = [
        [name, *map("{:.2f}".format, own), f"{max(own[1:] / own[:-1]):.1f}"]
        for name, own in zip(names, np.transpose(times), strict=True)
    ]
    _publish("scale", ["Seconds", "10⁵ rows", "10⁶ rows", "10⁷ rows", "Largest ratio"], rows)


def _mushroom_log(env: mushroom.Mushrooms, size: int, seed: int) -> pandas.DataFrame:
    rng = np.random.default_rng(seed)
    chosen, arms = rng.integers(len(env.features), size=size), rng.integers(2, size=size)
    is_ill = env.poisonous[chosen] & (rng.random(size) < 0.5)
    rewards = (arms == mushroom.EAT) * np.where(is_ill, mushroom.ILLNESS, mushroom.MEAL)
    log = pandas.DataFrame(env.features[chosen]).add_prefix("context_")
    return log.assign(arm=arms, reward=rewards, probability=0.5)


def mushrooms(path: str) -> None:
    env = mushroom.Mushrooms(path)
    worth = np.where(env.poisonous, (mushroom.MEAL + mushroom.ILLNESS) / 2, mushroom.MEAL)

    def linear(prior_sd: float) -> pb.Agent:
        family = pb.families.LinearGaussian([prior_sd, 0.001], 10)
        return pb.Agent(family, 2, sampler="exact", seed=0)

    agent, first = linear(2), _mushroom_log(env, 300, 0)
    agent.update_batch(first["arm"], first["reward"], first.iloc[:, :-3].to_numpy())
    eaten = [np.array(agent.select_batch(env.features)) == mushroom.EAT for _ in range(100)]
    truth = np.mean(eaten, axis=0) @ worth / len(worth)
    tables = [pb.evaluate(agent, _mushroom_log(env, 4000, x), seed=x).table for x in range(1, 201)]
    rows = []
    for name in tables[0].index:
        estimate, lower, upper = np.array([x.loc[name] for x in tables]).T
        error, covered = (
            np.mean((estimate - truth) ** 2) ** 0.5,
            (lower <= truth) & (truth <= upper),
        )
        rows.append([f"`{name}`", truth, error, f"{covered.mean():.0%}"])
    _publish("mushroom", ["Estimator", "True value", "Root mean squared error", "Covered"], rows)

    agents = {"Linear, prior sd 2": linear(2), "Linear, prior sd 0.2": linear(0.2)}
    agents["No context"] = pb.Agent(pb.families.Gaussian(0, 10, 10), 2, sampler="exact")
    rows = []
    for name, own in agents.items():
        replayed = [
            pb.replay(own, _mushroom_log(env, 4000, x)).mean_reward.item() for x in range(8)
        ]
        regret = pb.simulate(own, env, horizon=2000, runs=8).regret[:, -1].values
        earned = 1000 * np.array(replayed), 1000 * (worth.clip(0).mean() - regret / 2000)
        rows.append([name, *map(mean_and_error, earned)])
    _publish("replay", ["Reward in 1,000 rounds", "`replay`", "`simulate`"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", OverlapWarning)
    if sys.argv[1:] and Path(sys.argv[1]).is_file():
        mushrooms(sys.argv[1])
    else:
        run_parts(coverage, ramps, scale)
