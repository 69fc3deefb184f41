"""Logs of Bernoulli bandits with exact chances, made in NumPy alone. The tests use these too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

RATES = np.array([0.5, 0.45, 0.2])
DAYS = 14

# A log of two arms, and the mean chance of a reward that arm 1 had on its rows.
type Troubled = tuple[dict[str, Any], float]


class Logs(NamedTuple):
    """Each has the axes (log, row)."""

    arm: np.ndarray
    reward: np.ndarray
    probability: np.ndarray

    def at(self, log: int) -> dict[str, np.ndarray]:
        return {name: column[log] for name, column in self._asdict().items()}


def _chances(wins: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Thompson sampling's, by the midpoint rule, which leaves every chance above 0."""
    grid = (np.arange(400) + 0.5) / 400
    logs = wins[..., None] * np.log(grid) + losses[..., None] * np.log1p(-grid)
    density = np.exp(logs - logs.max(axis=-1, keepdims=True)) + 1e-200
    density /= density.sum(axis=-1, keepdims=True)
    below = density.cumsum(axis=-1) - density / 2
    found = np.exp(np.log(density) + np.log(below).sum(1, keepdims=True) - np.log(below)).sum(-1)
    return found / found.sum(axis=1, keepdims=True)


def logs(count: int, size: int, floor: float, rates: np.ndarray = RATES, seed: int = 0) -> Logs:
    """Thompson sampling that learns every ten rows. The highest floor makes it uniform play.

    `rates` has one for each arm, or a row of them for each row of the log.
    """
    rng, each, parts = np.random.default_rng(seed), np.arange(count)[:, None], []
    n_arms = rates.shape[-1]
    tallies, rates = np.zeros((2, count, n_arms)), np.broadcast_to(rates, (size, n_arms))
    for start in range(0, size, 10):
        chances = floor + (1 - floor * n_arms) * _chances(*tallies)
        arms = (rng.random((count, 10, 1)) > chances.cumsum(axis=1)[:, None, :-1]).sum(axis=2)
        rewards = 1 * (rng.random(arms.shape) < rates[start + np.arange(10), arms])
        np.add.at(tallies, (1 - rewards, each, arms), 1)
        parts.append((arms, rewards, chances[each, arms]))
    return Logs(*map(np.hstack, zip(*parts, strict=True)))


def two_arms(
    rng: np.random.Generator, size: int, rates: Any, share: Any = 0.5, arms: Any = None, **more: Any
) -> Troubled:
    """`rates` broadcasts to (row, arm), and `share` is the chance of arm 1."""
    rates = np.broadcast_to(rates, (size, 2))
    arms = 1 * (rng.random(size) < share) if arms is None else arms
    rewards = 1 * (rng.random(size) < rates[np.arange(size), arms])
    chances = np.where(arms, share, 1 - share)
    return {"arm": arms, "reward": rewards, "probability": chances, **more}, rates[:, 1].mean()


def _steady(rng: np.random.Generator, size: int) -> Troubled:
    return two_arms(rng, size, 0.1)


def _of_users(rng: np.random.Generator, users: np.ndarray, rates: np.ndarray) -> Troubled:
    """Each user keeps one arm."""
    arms = rng.integers(2, size=len(rates))[users]
    return two_arms(rng, len(users), rates[users, None], arms=arms, user_id=users)


def _returning_users(rng: np.random.Generator, size: int) -> Troubled:
    habits = rng.lognormal(size=size // 10)
    users = rng.choice(len(habits), size, p=habits / habits.sum())
    return _of_users(rng, users, rng.beta(0.5, 4.5, len(habits)))


def _one_heavy_customer(rng: np.random.Generator, size: int) -> Troubled:
    users = rng.permutation(np.arange(-149, size - 149).clip(0))
    return _of_users(rng, users, np.append(1, np.full(users.max(), 0.1)))


def _scattered_days(rng: np.random.Generator, size: int, times: float, is_dated: bool) -> Troubled:
    """Each arm's daily mean has so many `times` its binomial variance."""
    days = np.arange(size) * DAYS // size
    count = size / DAYS / 2 / (times - 1)
    rates = rng.beta(0.1 * count, 0.9 * count, (DAYS, 2))[days]
    return two_arms(rng, size, rates, **({"day": days} if is_dated else {}))


def _drift(rng: np.random.Generator, size: int) -> Troubled:
    return two_arms(rng, size, np.linspace(0.05, 0.15, size)[:, None])


def _falling_share(rng: np.random.Generator, size: int) -> Troubled:
    is_late = np.arange(size) >= size // 2
    rates, share = np.where(is_late, 0.08, 0.12), np.where(is_late, 0.05, 0.5)
    return two_arms(rng, size, rates[:, None], share)


def _ramp(rng: np.random.Generator, size: int) -> Troubled:
    return two_arms(
        rng, size, np.linspace(0.05, 0.15, size)[:, None], np.geomspace(0.02, 0.9, size)
    )


def _late_rewards(rng: np.random.Generator, size: int) -> Troubled:
    """As an agent logs them whose timeout is a quarter of the log. Arm 1's come 20 times later."""
    log, truth = _steady(rng, size)
    ages, timeout = size - np.arange(size), size // 4
    delays = rng.random(size) * timeout * np.where(log["arm"], 1, 0.05)
    is_reported, has_matured = (log["reward"] == 1) & (delays < ages), ages > timeout
    log |= {"matured": has_matured, "status": np.where(is_reported, "reported", "expired")}
    return {name: column[is_reported | has_matured] for name, column in log.items()}, truth


# In each of these, the two arms are the same.
TROUBLES: dict[str, Callable[[np.random.Generator, int], Troubled]] = {
    "None": _steady,
    "Users return, and keep their arm": _returning_users,
    "One customer adds 150 orders": _one_heavy_customer,
    "Days scatter 2 times too much": partial(_scattered_days, times=2, is_dated=True),
    "Days scatter 10 times too much": partial(_scattered_days, times=10, is_dated=True),
    "2 times, with no column of days": partial(_scattered_days, times=2, is_dated=False),
    "10 times, with no column of days": partial(_scattered_days, times=10, is_dated=False),
    "Rates drift from 5% to 15%": _drift,
    "The same, as the share grows from 2% to 90%": _ramp,
    "Half way, the share falls from 50% to 5%, and rates from 12% to 8%": _falling_share,
    "One arm's rewards come late": _late_rewards,
}
