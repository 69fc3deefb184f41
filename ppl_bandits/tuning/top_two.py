"""Top-two Thompson sampling on a reservoir of configurations (Shang, Kaufmann and Valko 2019)."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np
from scipy.special import ndtr

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError
from ppl_bandits.tuning.halving import hyperband_brackets, most_to_halve
from ppl_bandits.tuning.score_models import Belief, Binarized, Law, Modelled, Pooled
from ppl_bandits.tuning.search import Method, Next, Proposal, Search, noise_of
from ppl_bandits.tuning.trial_log import TrialLog

_REDRAWS = (4, 60)
_SETTLED_REPEATS = 3
_SETTLED_DOUBT = 0.05
_BLIND_START, _BLIND_SHARE = 8, 0.2


def top_two(rng: np.random.Generator, law: Law, beta: float) -> int:
    """The leader with chance `beta`, and otherwise its challenger."""
    values = law.draw(1)[0]
    leader = int(values.argmax())
    if rng.random() < beta or len(values) == 1:
        return leader
    for size in _REDRAWS:
        winners = law.draw(size).argmax(axis=1)
        if (lost := winners != leader).any():
            return int(winners[lost.argmax()])
    return law.challenger(leader)


@dataclass(frozen=True, kw_only=True)
class _TopTwo(Method):
    model: Any = "pooled"
    beta: float = 0.5

    def __post_init__(self) -> None:
        if not callable(self.model) and self.model not in ("pooled", "binarized"):
            raise InputError(
                f'model must be "pooled", "binarized", a family or a NumPyro model, '
                f"not {self.model!r}."
            )
        if not isinstance(self.beta, Real) or not 0 < float(self.beta) < 1:
            raise InputError(f"beta must be between 0 and 1, not {self.beta!r}.")

    def _belief(self, trial_log: TrialLog, arms: int, seed: int) -> Belief:
        if callable(self.model):
            return Modelled(trial_log, self.model, arms, seed)
        return Pooled(trial_log) if self.model == "pooled" else Binarized(trial_log, seed)


@dataclass(frozen=True, kw_only=True)
class DTTTS(_TopTwo):
    """Dynamic top-two Thompson sampling: a pseudo-arm stands for the best untried configuration.

    Parameters
    ----------
    model
        "pooled" for scores of any scale, "binarized" for the published rule on scores from 0 to 1,
        or a family or NumPyro model of one configuration's scores.
    cap
        The number of configurations after which the pseudo-arm is removed. "auto" takes it from the
        budget, and None is the rule as published.
    guided
        Whether most new configurations are chosen to be like those that score well, and not drawn
        blindly. By default, only for "pooled".
    beta
        The leader's chance of being evaluated.
    """

    cap: int | Literal["auto"] | None = "auto"
    guided: bool | None = None
    _extensible: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cap not in ("auto", None):
            _options.whole_number("cap", self.cap)

    def _begin(self, trial_log: TrialLog, budget: int, dimensions: int, seed: int) -> Search:
        if isinstance(self.cap, str):
            cap = max(budget // 2, 2) if self.model == "pooled" else most_to_halve(budget)
        else:
            cap = self.cap or budget
        belief = self._belief(trial_log, min(cap, budget), seed)
        is_pooled = self.model == "pooled"
        guided = is_pooled if self.guided is None else bool(self.guided)
        return _Dynamic(belief, self.beta, cap, is_pooled and self.cap == "auto", guided)


class _Believing(Search):
    def __init__(self, belief: Belief, beta: float) -> None:
        super().__init__(belief.trial_log)
        self._belief, self._beta = belief, beta

    def learn(self, number: int, score: float) -> None:
        self._belief.learn(number, score)

    def recommend(self) -> int:
        return self._belief.best()

    def _step(self, rng: np.random.Generator, arms: np.ndarray, untried: int) -> Proposal:
        if not len(arms):
            return Next.NEW
        chosen = top_two(rng, self._belief.law(rng, arms, untried), self._beta)
        return int(arms[chosen]) if chosen < len(arms) else Next.NEW


class _Dynamic(_Believing):
    def __init__(self, belief: Belief, beta: float, cap: int, moves_on: bool, guided: bool) -> None:
        super().__init__(belief, beta)
        self._cap, self._moves_on, self._guided = cap, moves_on, guided

    def propose(self, rng: np.random.Generator) -> Proposal:
        proposal = self._repeat_or_new(rng)
        may_guide = self._guided and len(self.trial_log.contenders) >= _BLIND_START
        if proposal is Next.NEW and may_guide and rng.random() >= _BLIND_SHARE:
            return Next.GUIDED
        return proposal

    def _repeat_or_new(self, rng: np.random.Generator) -> Proposal:
        trial_log, arms = self.trial_log, self.trial_log.contenders
        if self._moves_on and len(arms) and _is_settled(trial_log, self._belief.best()):
            return Next.NEW
        is_full = np.count_nonzero(~trial_log.failed) >= self._cap
        untried = len(trial_log.evaluations) + 1 - len(trial_log.points)
        return self._step(rng, arms, 0 if is_full else untried)


def _is_settled(trial_log: TrialLog, best: int) -> bool:
    """Whether more repeats would hardly change the winner, as when there is little noise."""
    noise, repeats = noise_of(trial_log)
    own, rivals = (
        trial_log.tallies[best],
        trial_log.tallies[np.setdiff1d(trial_log.contenders, best)],
    )
    if repeats < _SETTLED_REPEATS or own["scores"] < 2:
        return False
    # The sums behind a mean round, so equal scores can show a trace of noise.
    if noise <= 1e-12 * abs(own["mean"]):
        return True
    sds = noise * np.sqrt(1 / own["scores"] + 1 / rivals["scores"])
    return bool(ndtr((rivals["mean"] - own["mean"]) / sds).sum() < _SETTLED_DOUBT)


@dataclass(frozen=True, kw_only=True)
class HTTTS(_TopTwo):
    """Hyperband's brackets, each run by top-two Thompson sampling (Shang 2021).

    Every bracket gets an equal share of the budget.

    Parameters
    ----------
    model, beta
        As for `DTTTS`.
    eta
        As for `Hyperband`.
    """

    eta: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        _options.whole_number("eta", self.eta, 2)

    def _begin(self, trial_log: TrialLog, budget: int, dimensions: int, seed: int) -> Search:
        sizes = [bracket[0][0] for bracket in hyperband_brackets(budget, self.eta)]
        belief = self._belief(trial_log, sum(sizes), seed)
        return _Bracketed(belief, self.beta, sizes, budget // len(sizes))


class _Bracketed(_Believing):
    def __init__(self, belief: Belief, beta: float, sizes: list[int], share: int) -> None:
        super().__init__(belief, beta)
        self._sizes, self._share = sizes, share

    def propose(self, rng: np.random.Generator) -> Proposal:
        evaluations = self.trial_log.evaluations
        bracket, spent = divmod(len(evaluations), self._share)
        if bracket >= len(self._sizes):
            return Next.DONE
        if spent < self._sizes[bracket]:
            return Next.NEW
        members = [evaluation.arm for evaluation in evaluations[-spent:]]
        return self._step(rng, np.intersect1d(members, self.trial_log.contenders), 0)
