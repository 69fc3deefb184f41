"""Three ways to turn scores into posteriors of the configurations' means, for top-two sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import log_ndtr

from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import padded
from ppl_bandits.agent.agent import Agent
from ppl_bandits.errors import InputError
from ppl_bandits.families.base import Family
from ppl_bandits.policies.challengers import conjugate_challenger, normal_challenger
from ppl_bandits.stopping.beliefs import Normal
from ppl_bandits.tuning.search import cautious_best, generator, noise_of
from ppl_bandits.tuning.trial_log import TrialLog

# The challenger's law is worked out among this many arms, so that it compiles once.
_SHORTLIST = 16
_MODEL_DRAWS = 128


class Law(NamedTuple):
    """The posterior of some arms, and of a pseudo-arm in a last column if one was asked for.

    `challenger(leader)` follows the law of the best arm in a draw that the leader loses.
    """

    draw: Callable[[int], np.ndarray]
    challenger: Callable[[int], int]


@compiled(static_argnums=0)
def _challenger(is_beta: bool, seed: int, first: Any, second: Any, rivals: Any) -> jax.Array:
    key, leader = jax.random.key(seed), jax.numpy.int32(0)
    if is_beta:
        return conjugate_challenger(key, "bernoulli", first, second, leader, rivals)
    return normal_challenger(key, Normal(first, second), leader, rivals)


def _among_likeliest(
    rng: np.random.Generator, means: np.ndarray, sds: np.ndarray, shapes: Any, leader: int
) -> int:
    """The challenger among the leader's likeliest rivals. `shapes` are a Beta's, or else None."""
    gaps, unit = means - means[leader], sds[leader] or 1.0
    chances = log_ndtr(gaps / np.hypot(sds, unit)) + rng.gumbel(size=len(means))
    chances[leader] = np.inf
    listed = np.resize(np.argsort(-chances)[:_SHORTLIST], _SHORTLIST)
    rivals = (np.arange(_SHORTLIST) < len(means)) & (listed != leader)
    # In units of the leader's sd, so that float32 serves scores of any scale.
    pair = shapes or (np.clip(gaps / unit, -1e6, 1e6), np.clip(sds / unit, 1e-6, 1e6))
    found = _challenger(bool(shapes), rng.integers(2**31), *(x[listed] for x in pair), rivals)
    return int(listed[int(found)])


def _with_pseudo_arm(rng: np.random.Generator, law: Law, tried: int, untried: int) -> Law:
    """Of `tried + untried` draws from one reservoir, each is the best with the same chance."""

    def draw(size: int) -> np.ndarray:
        wins = rng.random(size) * (tried + untried) < untried
        return np.column_stack([law.draw(size), np.where(wins, np.inf, -np.inf)])

    def challenger(leader: int) -> int:
        values = law.draw(1)[0]
        if leader == len(values):
            return int(values.argmax())
        return law.challenger(leader) if len(values) > 1 else len(values)

    return Law(draw, challenger) if untried else law


class Pooled:
    """Normal scores, whose noise is shared and is learnt from the repeats."""

    def __init__(self, trial_log: TrialLog) -> None:
        self.trial_log = trial_log

    def learn(self, number: int, score: float) -> None:
        pass

    def law(self, rng: np.random.Generator, arms: np.ndarray, untried: int) -> Law:
        tallies = self.trial_log.tallies[arms]
        means = tallies["mean"] - tallies["mean"].max()
        # Evaluations in flight count as done, so that workers spread out. Ties need some spread.
        sds = (noise_of(self.trial_log)[0] or 1e-150) / np.sqrt(
            tallies["scores"] + tallies["pending"]
        )
        law = Law(
            lambda size: means + sds * rng.standard_normal((size, len(arms))),
            partial(_among_likeliest, rng, means, sds, None),
        )
        return _with_pseudo_arm(rng, law, len(arms), untried)

    def best(self) -> int:
        return cautious_best(self.trial_log)


class Binarized:
    """A score r in [0, 1] counts as a success with chance r, under a uniform prior."""

    def __init__(self, trial_log: TrialLog, seed: int) -> None:
        self.trial_log, self._seed, self._successes = trial_log, seed, np.zeros(0)

    def learn(self, number: int, score: float) -> None:
        if not 0 <= score <= 1:
            raise InputError(
                f'model="binarized" needs scores from 0 to 1, not {score}. The default takes any.'
            )
        reward = score if self.trial_log.sign > 0 else 1 - score
        if (arm := self.trial_log.evaluations[number].arm) >= len(self._successes):
            self._successes = padded(self._successes, 2 * arm + 1)
        self._successes[arm] += generator(self._seed, "coin", number).random() < reward

    def law(self, rng: np.random.Generator, arms: np.ndarray, untried: int) -> Law:
        first = 1 + self._successes[arms]
        second = 2 + self.trial_log.tallies["scores"][arms] - first
        if untried:
            # The largest of that many uniform draws.
            first, second = np.append(first, untried), np.append(second, 1)
        means = first / (first + second)
        sds = np.sqrt(means * (1 - means) / (first + second + 1))
        return Law(
            lambda size: rng.beta(first, second, (size, len(first))),
            partial(_among_likeliest, rng, means, sds, (first, second)),
        )

    def best(self) -> int:
        """The highest posterior mean, from the scores themselves and not their coins."""
        arms = self.trial_log.contenders
        tallies = self.trial_log.tallies[arms]
        rewards = tallies["scores"] * (tallies["mean"] + (self.trial_log.sign < 0))
        return int(arms[np.argmax((1 + rewards) / (2 + tallies["scores"]))])


class Modelled:
    """An agent on a family or a NumPyro model, with an arm for each configuration that scores."""

    def __init__(self, trial_log: TrialLog, model: Any, places: int, seed: int) -> None:
        sampler = "exact" if isinstance(model, Family) else "sgld"
        self.trial_log, self._seed = trial_log, seed
        self._agent = Agent(model, places, sampler=sampler, example={"reward": 1.0}, seed=seed)
        self._places: dict[int, int] = {}

    def learn(self, number: int, score: float) -> None:
        arm = self.trial_log.evaluations[number].arm
        if (place := self._places.get(arm, len(self._places))) == len(self._agent.arms):
            self._agent.add_arm(place)
        self._agent.update(place, score)
        self._places[arm] = place

    def _values(self, arms: np.ndarray, size: int, seed: int) -> np.ndarray:
        drawn = self._agent.draw(size=size, seed=seed).astype(float)
        return self.trial_log.sign * drawn[:, [self._places[arm] for arm in arms]]

    def law(self, rng: np.random.Generator, arms: np.ndarray, untried: int) -> Law:
        def draw(size: int) -> np.ndarray:
            return self._values(arms, size, int(rng.integers(2**31)))

        def challenger(leader: int) -> int:
            values = draw(_MODEL_DRAWS)
            return _among_likeliest(rng, values.mean(axis=0), values.std(axis=0), None, leader)

        # Only decisions make a pool fall due, and one that stands still has no tail.
        self._agent.select()
        return _with_pseudo_arm(rng, Law(draw, challenger), len(arms), untried)

    def best(self) -> int:
        arms = self.trial_log.contenders
        return int(arms[self._values(arms, 16 * _MODEL_DRAWS, self._seed).mean(axis=0).argmax()])


type Belief = Pooled | Binarized | Modelled
