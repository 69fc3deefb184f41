"""The weights of young decisions, from an estimate of each arm's delays. docs/method.md has more.

Ages and delays are shares of the timeout, and are counted in steps that grow by a quarter. The
*hazard* of a step is the share that falls in it of the delays that end by then. Only rewards whose
decisions are older than a step can show that, which is the estimator of Lynden-Bell (1971).
"""

from typing import NamedTuple

import numpy as np

# The steps' upper ends. The first holds the rewards that take no time at all.
_ENDS = np.append(0, 2.0 ** (np.arange(-63, 1) / 3))
STEPS = len(_ENDS)

# Weibull laws, cut off at the timeout, stand in for the steps that have few rewards or none. Those
# of shape 1 are exponential, and have most of the prior chance.
_SCALES, _SHAPES = 2.0 ** np.arange(-22, 2.1, 0.25), {0.5: 0.1, 1: 0.8, 2: 0.05, 5: 0.05}
_LAWS = np.vstack([-np.expm1(-((_ENDS / _SCALES[:, None]) ** shape)) for shape in _SHAPES])
_LAWS /= _LAWS[:, -1:]
_LAW_HAZARDS = 1 - _LAWS[:, 1:-1] / _LAWS[:, 2:]
_LOG_PRIORS = np.log(np.repeat(list(_SHAPES.values()), len(_SCALES)) / len(_SCALES))
# One reward counts for no more than this against a law.
_LEAST_CHANCE = 1e-4
# A law's hazard is worth so many rewards.
_STRENGTH = 10
# Matured decisions count for no more than these numbers, so that the estimates follow a change.
_MOST_REWARDS, _MOST_DECISIONS = 2000, 200
_LEAST_TRUST = 1e-3


def _logs(hazards: np.ndarray) -> np.ndarray:
    """Those (step, law) of the chances of falling in a step, and of falling before it."""
    chances = hazards.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE).T
    return np.log([chances, 1 - chances])


_LAW_LOGS = _logs(_LAW_HAZARDS)


class Delays(NamedTuple):
    """For each arm, its matured decisions, and their rewards by the step of their delay."""

    decisions: np.ndarray
    rewards: np.ndarray

    @classmethod
    def none(cls, arms: int) -> "Delays":
        return cls(np.zeros(arms), np.zeros((arms, STEPS)))

    def joined(self, arms: np.ndarray, delays: np.ndarray) -> "Delays":
        """With more decisions. The delay of one that got no reward is NaN."""
        size, came = len(self.decisions), ~np.isnan(delays)
        rewards = _by_step(arms[came], _ENDS.searchsorted(delays[came]), size)
        return Delays(self.decisions + np.bincount(arms, minlength=size), self.rewards + rewards)

    def faded(self) -> "Delays":
        kept = _MOST_REWARDS / self.rewards.sum(axis=1).clip(_MOST_REWARDS)
        return Delays(kept * self.decisions, kept[:, None] * self.rewards)


class Weights(NamedTuple):
    """`rows` has 1 for a decision that has its reward, and less for one that is silent.

    `trust` is for each decision too. It multiplies `rows` in summaries, so that their intervals
    allow for what is not known of the delays.
    """

    rows: np.ndarray
    trust: np.ndarray


def weights(
    matured: Delays, masses: np.ndarray, arms: np.ndarray, ages: np.ndarray, delays: np.ndarray
) -> Weights:
    """Those of young decisions. `masses` are the observations that each arm has besides."""
    used = np.bincount(arms).nonzero()[0]
    arms, size, came = used.searchsorted(arms), len(used), ~np.isnan(delays)
    earlier, masses = Delays(matured.decisions[used], matured.rewards[used]), masses[used]
    passed = _ENDS.searchsorted(ages, "right") - 1
    arrived, uncertainty = _arrived(earlier, arms, passed, delays)

    following = np.minimum(passed + 1, STEPS - 1)
    along = (ages - _ENDS[passed]) / (_ENDS[following] - _ENDS[passed]).clip(_ENDS[1] / 8)
    f = arrived[arms, passed] + along * (arrived[arms, following] - arrived[arms, passed])

    kept = _MOST_DECISIONS / earlier.decisions.clip(_MOST_DECISIONS)
    exposure = np.bincount(arms, f, size)
    rewards = np.bincount(arms, came, size) + kept * earlier.rewards.sum(axis=1)
    q = (rewards + 0.5) / (np.maximum(exposure + kept * earlier.decisions, rewards) + 1)
    silent = f * (1 - q[arms]) / (1 - q[arms] * f)

    # The observations whose variance is that of the estimate of q, given all that is unknown.
    informative = masses + np.bincount(arms, silent, size)
    worth = informative / (1 + informative * uncertainty * q / (1 - q))
    trust = (worth - masses + 1) / (exposure + 1)
    return Weights(np.where(came, 1.0, silent), trust.clip(_LEAST_TRUST, 1)[arms])


def _arrived(
    earlier: Delays, arms: np.ndarray, passed: np.ndarray, delays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each arm's share of rewards that arrive by the end of each step, and how unsure that is.

    The second is the variance of the logarithm of the arm's exposure, which is the sum of that
    share over its decisions. `passed` is the last step that each young decision has outlived.
    """
    size, steps = len(earlier.decisions), _ENDS.searchsorted(delays)
    is_seen = steps <= passed
    hits = earlier.rewards + _by_step(arms[is_seen], steps[is_seen], size)
    last = _by_step(arms[is_seen], passed[is_seen], size)
    at_risk = hits.cumsum(axis=1) - last.cumsum(axis=1) + last
    first_hazard = (hits[:, 1:2] + 1) / (at_risk[:, 1:2] + 1)
    hits, misses = hits[:, 2:], (at_risk - hits)[:, 2:]
    counts = _by_step(arms, passed, size)
    rewards = np.bincount(arms, ~np.isnan(delays), size)[:, None]

    def fits(logs: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihoods (arm, law) of the delays, and the exposures."""
        exposures = np.maximum(counts @ shares.T, rewards) + earlier.decisions[:, None] + 1
        return hits @ logs[0] + misses @ logs[1], exposures

    # Few rewards are likelier under long delays. Jeffreys' prior for their rate gives the root.
    fit, exposures = fits(_LAW_LOGS, _LAWS)
    of_all = _normalised(_LOG_PRIORS + fit.sum(axis=0) - np.log(exposures.sum(axis=0)) / 2)
    pooled = _shrunk(hits.sum(axis=0), misses.sum(axis=0), of_all @ _LAW_HAZARDS)[None]
    pooled_fit, pooled_exposure = fits(_logs(pooled), _shares(np.ones((1, 1)), pooled))
    # An arm is as likely to have the delays of all arms together as to have a law of its own.
    logs = np.hstack([_LOG_PRIORS + fit, pooled_fit])
    chances = _normalised(logs - np.log(np.hstack([exposures, pooled_exposure])) / 2)
    own, alike = chances[:, :-1], chances[:, -1:]
    hazards = _shrunk(hits, misses, own @ _LAW_HAZARDS + alike * pooled)

    chances, logs = own + alike * of_all, np.log(exposures)
    variance = np.vecdot(chances, np.square(logs - np.vecdot(chances, logs)[:, None]))
    return _shares(first_hazard, hazards), variance


def _by_step(arms: np.ndarray, steps: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(arms * STEPS + steps, minlength=size * STEPS).reshape(size, STEPS)


def _normalised(logs: np.ndarray) -> np.ndarray:
    chances = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return chances / chances.sum(axis=-1, keepdims=True)


def _shrunk(hits: np.ndarray, misses: np.ndarray, prior: np.ndarray) -> np.ndarray:
    return (hits + _STRENGTH * prior) / (hits + misses + _STRENGTH)


def _shares(first_hazard: np.ndarray, later_hazards: np.ndarray) -> np.ndarray:
    """A delay ends by some step if it falls in none of the later ones."""
    hazards = np.hstack([first_hazard, later_hazards, 0 * first_hazard])
    return (1 - hazards[:, ::-1]).cumprod(axis=1)[:, ::-1]
