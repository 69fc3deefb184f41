"""Off-policy evaluation.

python -m benchmarks.evaluation [coverage] [troubles] [power] [scale_arm] [scale_agent] [scale_csv]
python -m benchmarks.evaluation PATH

PATH is the mushroom data, as for `benchmarks.mushroom`.
"""

import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas
from scipy import stats

import ppl_bandits as pb
from benchmarks import bandit_logs, mushroom
from benchmarks.report import mean_and_error, publish, publish_rows, run_parts
from ppl_bandits.analysis.logs.files import read_table
from ppl_bandits.analysis.logs.numbers import numbers
from ppl_bandits.evaluation import OverlapWarning

LOGS, ROWS = 400, 2000
_publish = partial(publish, "evaluation")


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
                warned = f"{np.mean([bool(x.obstacle) for x in results]):.0%}"
                rows.append([f"{rates[0]:g}", logger, name, *cells, warned])
                print(rows[-1], flush=True)
    header = ["Best rate", "Logger", "Policy", "Recommended", "Plain IPS", "Plain SNIPS", "Refused"]
    _publish("coverage", header, rows)


def _judged(name: str, logs: Iterable[bandit_logs.Troubled]) -> list[str]:
    found = []
    for log, truth in logs:
        result = pb.evaluate(1, log)
        _, lower, upper = result.table.loc["ips"]
        covers = result.lower <= truth <= result.upper, lower <= truth <= upper
        found.append([result.status != "unclear", *covers])
    print(row := [name, *map("{:.1%}".format, np.mean(found, axis=0))], flush=True)
    return row


def troubles() -> None:
    rows, count = [], 2 * LOGS
    for name, make in bandit_logs.TROUBLES.items():
        rng = np.random.default_rng(0)
        rows.append(_judged(name, (make(rng, 5 * ROWS) for _ in range(count))))
    for name, floor, later in [
        ("Thompson sampling sets the shares, at a rate of 40%", 0, 0.4),
        ("The same, and half way the rates fall to 20%", 0, 0.2),
        ("The same fall, with a floor of 0.02", 0.02, 0.2),
    ]:
        rates = np.repeat([[0.4, 0.4], [later, later]], ROWS // 2, axis=0)
        logs = bandit_logs.logs(count, ROWS, floor, rates, seed=2)
        rows.append(_judged(name, ((logs.at(i), rates.mean()) for i in range(count))))
    _publish("troubles", ["Trouble", "False verdicts", "Covered", "Plain IPS covered"], rows)


def power() -> None:
    """The rows at which four clean logs in five give the verdict "better", by interpolation."""
    rows, wanted = [], stats.norm.ppf(0.8)
    for rates, share in [
        ((0.1, 0.15), 0.5),
        ((0.1, 0.115), 0.5),
        ((0.01, 0.015), 0.5),
        ((0.3, 0.35), 0.1),
    ]:
        variance = np.sum(np.multiply(rates, np.subtract(1, rates)) / [1 - share, share])
        least = variance * ((stats.norm.ppf(0.975) + wanted) / (rates[1] - rates[0])) ** 2
        rng, sizes, shares = np.random.default_rng(0), least * np.array([0.85, 1.1, 1.35]), []
        for size in sizes.astype(int):
            logs = (bandit_logs.two_arms(rng, size, rates, share)[0] for _ in range(2 * LOGS))
            shares.append(np.mean([pb.evaluate(1, log).status == "better" for log in logs]))
        needed = np.polyval(np.polyfit(stats.norm.ppf(shares), sizes**0.5, 1), wanted) ** 2
        named = f"{rates[0]:.1%} and {rates[1]:.1%}", f"{share:.0%}"
        rows.append([*named, int(round(needed, -1)), int(round(least, -1))])
        print(rows[-1], flush=True)
    _publish("power", ["Rates", "The better arm's share", "Rows needed", "By a z-test"], rows)


def _cost(task: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, of which a quick task has the best of several runs, and its peak megabytes."""
    times: list[float] = []
    while sum(times) < 1:
        began = time.perf_counter()
        task()
        times.append(time.perf_counter() - began)
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak / 1e6


def _linear_log(size: int) -> pandas.DataFrame:
    rng = np.random.default_rng(size)
    x, arms = rng.normal(size=(size, 3)), rng.integers(3, size=size)
    rewards = x[np.arange(size), arms] + rng.normal(size=size)
    log = pandas.DataFrame(x).add_prefix("context_")
    return log.assign(arm=arms, reward=rewards, probability=1 / 3)


def _growth(name: str, task_for: Callable[[pandas.DataFrame], Callable[[], object]]) -> None:
    costs = np.array([_cost(task_for(_linear_log(size))) for size in (10**4, 10**5, 10**6)])
    rows = [
        [f"{name}, {unit}", *map(number.format, own), f"{max(own[1:] / own[:-1]):.1f}"]
        for unit, number, own in zip(("seconds", "MB"), ("{:.3f}", "{:,.1f}"), costs.T, strict=True)
    ]
    header = ["Task", "10⁴ rows", "10⁵ rows", "10⁶ rows", "Largest ratio"]
    publish_rows("evaluation", "scale", header, rows)


def scale_arm() -> None:
    _growth("One arm", lambda log: partial(pb.evaluate, 0, log))


def scale_agent() -> None:
    agent, first = pb.Agent(pb.families.LinearGaussian(), 3, sampler="exact"), _linear_log(1000)
    agent.update_batch(first["arm"], first["reward"], first.iloc[:, :3])
    pb.evaluate(agent, _linear_log(500))
    _growth("An agent with 3 features", lambda log: partial(pb.evaluate, agent, log))


def scale_csv() -> None:
    def read(path: Path) -> None:
        table = read_table(path, ["arm", "reward"])
        table.labels("arm"), numbers(table, ["reward"])

    def task_for(log: pandas.DataFrame) -> Callable[[], None]:
        log[["arm", "reward"]].round(4).to_csv(path := Path(folder, "log.csv"))
        return partial(read, path)

    with TemporaryDirectory() as folder:
        _growth("Reading a CSV file", task_for)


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
        run_parts(coverage, troubles, power, scale_arm, scale_agent, scale_csv)
