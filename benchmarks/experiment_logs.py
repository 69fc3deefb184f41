"""Simulated logs of two equal arms, each with a trouble that makes one of them look better.

The rows are in order of time. The column `truth` has the rate that each row's arm really has then.
"""

import numpy as np
import pandas

DAYS, DAY = 14, 86_400
START = np.datetime64("2026-03-02")
LABELS = np.array(["a", "b"])
RAMP = np.geomspace(0.02, 0.9, DAYS)


def _dates(days: np.ndarray) -> np.ndarray:
    return (START + days.astype(int)).astype(str)


def _times(days: np.ndarray) -> np.ndarray:
    return (START + (days * DAY).astype("timedelta64[s]")).astype(str)


def _days(rng: np.random.Generator, size: int, span: float = DAYS) -> np.ndarray:
    return np.sort(rng.uniform(0, span, size))


def daily_totals(
    rng: np.random.Generator, size: int, shares: np.ndarray, rates: np.ndarray
) -> pandas.DataFrame:
    """`shares` has the second arm's for each day, and `rates` the axes (day, arm)."""
    second = rng.binomial(size, shares)
    trials = np.column_stack([size - second, second])
    days, arms = np.indices(trials.shape).reshape(2, -1)
    rates = np.broadcast_to(rates, trials.shape).ravel()
    found = {"date": _dates(days), "arm": LABELS[arms], "trials": trials.ravel()}
    return pandas.DataFrame(found | {"reward": rng.binomial(trials.ravel(), rates), "truth": rates})


def visits(
    rng: np.random.Generator, arms: np.ndarray, rates: np.ndarray | float, **columns: np.ndarray
) -> pandas.DataFrame:
    rewards = (rng.random(len(arms)) < rates).astype(int)
    return pandas.DataFrame(columns | {"arm": LABELS[arms], "reward": rewards, "truth": rates})


def repeated_users(rng: np.random.Generator, lift: float = 0) -> pandas.DataFrame:
    """500 users come 10 times on average, and each has a rate of their own."""
    arms = rng.integers(2, size=500)
    means = 0.3 + lift * arms
    rates = rng.beta(means, 1 - means)
    users = rng.permutation(np.arange(500).repeat(rng.geometric(0.1, 500)))
    dates = _dates(_days(rng, len(users)))
    log = visits(rng, arms[users], rates[users], date=dates, user_id=users)
    return log.assign(truth=means[users])


def heavy_customer(rng: np.random.Generator, lift: float = 0) -> pandas.DataFrame:
    """4,000 users come once, and one more adds 150 orders."""
    users = rng.permutation(np.append(np.arange(4000), [4000] * 150))
    arms = rng.integers(2, size=4001)[users]
    log = visits(rng, arms, np.where(users == 4000, 1, 0.05 + lift * arms), user_id=users)
    return log.assign(truth=0.05 + lift * arms)


def scattered_days(
    rng: np.random.Generator, sd: float = 0.15, lift: float = 0, days: int = DAYS
) -> pandas.DataFrame:
    """Each arm's rate is off by a share of its own each day."""
    means = 0.05 + np.array([0, lift])
    rates = means * rng.lognormal(-(sd**2) / 2, sd, (days, 2))
    return daily_totals(rng, 40_000, np.full(days, 0.5), rates).assign(truth=np.tile(means, days))


def slightly_scattered_days(rng: np.random.Generator) -> pandas.DataFrame:
    """The days have twice the binomial variance, which is too little for a test to be sure of."""
    return scattered_days(rng, sd=(0.95 / 0.05 / 20_000) ** 0.5)


def scattered_visits(rng: np.random.Generator) -> pandas.DataFrame:
    days, arms = _days(rng, 5000).astype(int), rng.integers(2, size=5000)
    rates = rng.beta(3, 7, (DAYS, 2))[days, arms]
    return visits(rng, arms, rates, date=_dates(days)).assign(truth=0.3)


def drift(rng: np.random.Generator, shares: np.ndarray | None = None) -> pandas.DataFrame:
    """The base rate about doubles."""
    rates = 0.03 * np.exp(np.linspace(-0.4, 0.4, DAYS) + rng.normal(0, 0.1, DAYS))
    return daily_totals(
        rng, 10_000, np.full(DAYS, 0.5) if shares is None else shares, rates[:, None]
    )


def ramp_and_drift(rng: np.random.Generator) -> pandas.DataFrame:
    return drift(rng, RAMP)


def ramp_inside_a_day(
    rng: np.random.Generator, size: int = 6000, lift: float = 0
) -> pandas.DataFrame:
    """Of three days, the second's noon takes the split from 10% to 90%. Afternoons do better."""
    days = _days(rng, size, 3)
    arms = (rng.random(size) < np.where(days < 1.5, 0.1, 0.9)).astype(int)
    rates = np.where(days % 1 < 0.5, 0.2, 0.6) * (1 + lift * arms)
    return visits(rng, arms, rates, time=_times(days))


def late_rewards(rng: np.random.Generator) -> pandas.DataFrame:
    """An agent's log with a timeout of a week. Rewards take an hour, or up to that week."""
    days, arms = _days(rng, 6000), rng.integers(2, size=6000)
    log = visits(rng, arms, 0.3, id=np.arange(6000), time=np.round(days * DAY))
    has_come = (log["reward"] == 1) & (days + rng.uniform(0, np.where(arms, 7, 1 / 12)) < DAYS)
    matured = days < DAYS - 7
    status = np.select([has_come, matured], ["reported", "expired"], "waiting")
    rewards = np.select([has_come, matured], [1, 0], np.nan)
    return log.assign(reward=rewards, probability=0.5, matured=matured, status=status)


def late_rewards_in_a_ramp(rng: np.random.Generator) -> pandas.DataFrame:
    """A plain export, in which a reward that has yet to come is 0. They take 4 days on average."""
    days = _days(rng, 5000)
    arms = (rng.random(5000) < RAMP[days.astype(int)]).astype(int)
    return visits(rng, arms, -0.3 * np.expm1((days - DAYS) / 4), date=_dates(days))
