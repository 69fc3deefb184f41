"""False winners, coverage and delay of `ppl-bandits analyze`.

python -m benchmarks.analysis [troubles] [early] [clean] [ramps]
python -m benchmarks.analysis PATH

PATH is the file of Upworthy's counts, as for `benchmarks.upworthy`.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from scipy import stats

import ppl_bandits as pb
from benchmarks import experiment_logs as logs
from benchmarks import upworthy
from benchmarks.report import publish, run_parts
from ppl_bandits.analysis.experiments import periods, verdicts
from ppl_bandits.analysis.experiments.analyze import Analysis, Options, analyze
from ppl_bandits.analysis.experiments.log_rows import Columns, Source
from ppl_bandits.analysis.log_model import LogModel

LOGS, CLEAN_LOGS, RAMPED_LOGS, DELTA = 100, 100, 200, 0.05
TROUBLES = {
    "Repeated users": (logs.repeated_users, {"unit": "user_id"}),
    "One heavy customer": (logs.heavy_customer, {"unit": "user_id"}),
    "Scattered days, as totals": (logs.scattered_days, {"period": "date"}),
    "Slightly scattered days, as totals": (logs.slightly_scattered_days, {"period": "date"}),
    "Scattered days, a row for each visit": (logs.scattered_visits, {"period": "date"}),
    "Drift": (logs.drift, {"period": "date"}),
    "Drift during a ramp": (logs.ramp_and_drift, {"period": "date"}),
    "A ramp inside a day": (logs.ramp_inside_a_day, {"period": "time"}),
    "Late rewards, in an agent's log": (logs.late_rewards, {"period": "time"}),
    "Late rewards during a ramp": (logs.late_rewards_in_a_ramp, {"period": "date"}),
}
_publish = partial(publish, "analysis")


def analysed(log: pandas.DataFrame, **options: Any) -> Analysis:
    """As by `ppl-bandits analyze --model bernoulli`."""
    columns = Columns("arm", ["reward"], "trials" if "trials" in log else None, [])
    source = Source(log.drop(columns="truth", errors="ignore"), columns)
    model = LogModel(pb.families.Bernoulli(), {}, None)
    # The default sampler, which by its name would be looked up among the plug-ins each time.
    return analyze(source, model, Options(pb.samplers.Exact(), 0.0, DELTA, 0.0, 0, **options))


@cache
def _coins(n_arms: int) -> pb.Agent:
    return pb.Agent(pb.families.Bernoulli(), n_arms, sampler="exact", example={"reward": 1})


def _plainly_stops(rewards: np.ndarray, trials: np.ndarray) -> bool:
    """Whether an agent would that took each arm's outcomes for independent."""
    agent = copy.copy(_coins(len(trials)))
    outcomes = np.repeat([1, 0], len(trials))
    agent.update_batch(agent.arms * 2, outcomes, counts=np.append(rewards, trials - rewards))
    return agent.best_arm(DELTA).stop


def _stops_within_days(rewards: np.ndarray, trials: np.ndarray) -> bool:
    """Whether the comparison within days would that ignored their scatter. Axes: (day, arm)."""
    counts = np.stack([rewards, trials - rewards])
    misses, day, arm = (x.ravel() for x in np.indices(counts.shape))
    cells = periods.Cells.of(arm, day, 1 - misses, counts.ravel())
    table = pandas.DataFrame({"mean": periods.adjusted(cells, 2, True).means})
    return verdicts.of_means(cells, table, None, DELTA, 0).stop


def _sums(log: pandas.DataFrame, *keys: str) -> tuple[np.ndarray, np.ndarray]:
    """The rewards and the trials, with an axis for each key."""
    sums = log.assign(trials=log.get("trials", 1)).groupby(list(keys))[["reward", "trials"]].sum()
    shape = [log[key].nunique() for key in keys]
    return tuple(sums[name].to_numpy(int).reshape(shape) for name in sums)


def _plain(log: pandas.DataFrame) -> tuple[bool, np.ndarray, np.ndarray]:
    rewards, trials = _sums(log, "arm")
    return _plainly_stops(rewards, trials), *stats.beta.interval(
        0.95, 1 + rewards, 1 + trials - rewards
    )


def _real(log: pandas.DataFrame, **options: Any) -> tuple[bool, np.ndarray, np.ndarray]:
    found = analysed(log, **options)
    return found.verdict.stop, *found.table[["lower", "upper"]].to_numpy().T


def troubles() -> None:
    rows = []
    for name, (make, options) in TROUBLES.items():
        ways, results = [_plain, _real, partial(_real, **options)], []
        for seed in range(LOGS):
            log = make(np.random.default_rng(seed))
            truth = np.average(log["truth"], weights=log.get("trials"))
            for way in ways:
                stop, lower, upper = way(log)
                stop = stop or way(log[: len(log) // 4 * 2])[0]
                results.append([stop, np.mean((lower <= truth) & (truth <= upper))])
        shares = np.reshape(results, (LOGS, len(ways), 2)).mean(axis=0)
        ((option, column),) = options.items()
        cells = [f"{winners:.1%}, {covered:.1%}" for winners, covered in shares]
        rows.append([name, *cells, f"`--{option} {column}`"])
        print(rows[-1], flush=True)
    header = ["Trouble", "Rows taken as independent", "No options", "With the option", "Option"]
    _publish("troubles", header, rows)


def early() -> None:
    stops = []
    for seed in range(CLEAN_LOGS):
        log = logs.scattered_days(np.random.default_rng(seed))
        stops.append([analysed(log[: 2 * day + 2]).verdict.stop for day in range(logs.DAYS)])
    firsts = [1, 2, 3, 7]
    shares = [np.array(stops)[:, first - 1 :].any(axis=1).mean() for first in firsts]
    header = ["First asked on", *(f"Day {first}" for first in firsts)]
    _publish("early", header, [["False winners", *map("{:.1%}".format, shares)]])


def _clean_totals(rng: np.random.Generator) -> pandas.DataFrame:
    return logs.daily_totals(rng, 4000, np.full(60, 0.5), np.array([0.05, 0.06]))


def _clean_visits(rng: np.random.Generator, users: int | None = None) -> pandas.DataFrame:
    """Users come once, or else there are so many, who all have the same rate."""
    size = 60 * 300
    ids = np.arange(size) if users is None else rng.integers(users, size=size)
    arms, dates = rng.integers(2, size=size)[ids], (logs.START + np.arange(size) // 300).astype(str)
    return logs.visits(rng, arms, 0.1 + 0.05 * arms, date=dates, user_id=ids)


def _first_day(stops: Callable[[int], bool], start: int, last: int) -> int:
    """The first number of days at which it stops, or one more than the `last`."""
    return next((days for days in range(start, last + 1) if stops(days)), last + 1)


def _days_to_stop(log: pandas.DataFrame, **options: Any) -> tuple[int, int]:
    """With no allowance for scatter, and for `analyze`, which is asked from that day on."""
    rewards, trials = _sums(log, "date", "arm")
    daily = len(log) // len(trials)

    def stops_plainly(days: int) -> bool:
        if "period" in options:
            return _stops_within_days(rewards[:days], trials[:days])
        return _plainly_stops(rewards[:days].sum(axis=0), trials[:days].sum(axis=0))

    def stops(days: int) -> bool:
        return analysed(log[: days * daily], **options).verdict.stop

    plain = _first_day(stops_plainly, 1, len(trials))
    return plain, _first_day(stops, plain, len(trials))


def clean() -> None:
    kinds = [
        ("Daily totals", _clean_totals, {}),
        ("Daily totals, with `--period`", _clean_totals, {"period": "date"}),
        ("Visits, with dates and ids", _clean_visits, {}),
        ("Visits by 3,000 users who are all alike", partial(_clean_visits, users=3000), {}),
    ]
    rows = []
    for name, make, options in kinds:
        made = (make(np.random.default_rng(seed)) for seed in range(CLEAN_LOGS))
        plain, real = np.transpose([_days_to_stop(log, **options) for log in made])
        error = (real - plain).std(ddof=1) / np.sqrt(CLEAN_LOGS) / plain.mean()
        growth = f"{real.mean() / plain.mean() - 1:.1%} ± {error:.1%}"
        rows.append([name, f"{plain.mean():.1f}", f"{real.mean():.1f}", growth])
    _publish("clean", ["Log", "Days with no checks", "Days for `analyze`", "Growth"], rows)


def _ramped(rng: np.random.Generator, size: int, base: float, lift: float) -> tuple[bool, bool]:
    """Whether a winner is ever named in 14 days, asking daily: within days, and from totals."""
    drift = np.exp(np.linspace(-0.4, 0.4, logs.DAYS) + rng.normal(0, 0.1, logs.DAYS))
    log = logs.daily_totals(rng, size, logs.RAMP, base * drift[:, None] * [1, 1 + lift])
    rewards, trials = (x.cumsum(axis=0) for x in _sums(log, "date", "arm"))
    within = _days_to_stop(log, period="date")[1] <= logs.DAYS
    return within, any(map(_plainly_stops, rewards, trials))


def ramps() -> None:
    rng, rows = np.random.default_rng(0), []
    for size, base, lift in [(10_000, 0.03, 0), (200, 0.02, 0), (200, 0.4, 0), (10_000, 0.03, 0.2)]:
        shares = np.mean([_ramped(rng, size, base, lift) for _ in range(RAMPED_LOGS)], axis=0)
        rows.append([size, f"{base:.0%}", f"{lift:.0%}", *map("{:.1%}".format, shares)])
    _publish(
        "ramps", ["Visitors a day", "Base rate", "Lift", "With `--period`", "From totals"], rows
    )


def headlines(path: Path) -> None:
    plain, real = [], []
    for trials, rewards in upworthy.chosen_tests(path):
        log = pandas.DataFrame({"arm": range(len(trials)), "trials": trials, "reward": rewards})
        plain.append(_plainly_stops(rewards, trials))
        real.append(analysed(log.assign(date="2014-06-01")).verdict.stop)
    row = [len(real), sum(plain), sum(real), int(np.not_equal(plain, real).sum())]
    _publish("upworthy", ["Tests", "`best_arm` stops", "`analyze` stops", "They differ"], [row])


if __name__ == "__main__":
    if sys.argv[1:] and Path(sys.argv[1]).is_file():
        headlines(Path(sys.argv[1]))
    else:
        run_parts(troubles, early, clean, ramps)
