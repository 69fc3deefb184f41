"""Methods that draw a bracket of configurations, and drop the worst of them rung by rung."""

import math
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits.policies.budget import halving_phase, halving_phases
from ppl_bandits.tuning.search import Batches, Method, Next, Plan, Search
from ppl_bandits.tuning.trial_log import TrialLog

# Each rung's number of arms, and the further evaluations that each of them gets.
type Bracket = list[tuple[int, int]]


def _cost(bracket: Bracket) -> int:
    return sum(arms * pulls for arms, pulls in bracket)


def _ranked(trial_log: TrialLog, arms: list[int]) -> list[int]:
    # The arms came in random order, so ties are broken at random.
    means, failed = trial_log.tallies["mean"][arms], trial_log.failed[arms]
    return [arms[i] for i in np.lexsort((-means, failed)) if not failed[i]]


def _play(trial_log: TrialLog, brackets: list[Bracket]) -> Plan:
    winners = []
    for (size, pulls), *rungs in brackets:
        arms = [evaluation.arm for evaluation in (yield [Next.NEW] * size)]
        for kept, more in [(size, pulls - 1), *rungs]:
            arms = _ranked(trial_log, list(dict.fromkeys(arms)))[:kept]
            yield [*arms] * more
        winners += arms
    return _ranked(trial_log, winners)


@dataclass(frozen=True)
class ISHA(Method):
    """Sequential Halving on the most configurations that the budget allows (Aziz 2019)."""

    def _begin(self, trial_log: TrialLog, budget: int, dimensions: int, seed: int) -> Search:
        size = alive = most_to_halve(budget)
        bracket: Bracket = []
        while alive > 1:
            pulls, kept = halving_phase(budget, size, alive)
            bracket.append((alive, pulls))
            alive = kept
        return Batches(trial_log, _play(trial_log, [bracket or [(1, budget)]]))


def most_to_halve(budget: int) -> int:
    """The largest K with K ceil(log2 K) within the budget."""
    sizes = (min(2**phases, budget // phases) for phases in range(1, budget.bit_length() + 1))
    return max(size for size in sizes if size * halving_phases(size) <= budget)


@dataclass(frozen=True, kw_only=True)
class Hyperband(Method):
    """Brackets from many configurations tried once to a few tried often (Li et al. 2017).

    The resource is the number of evaluations.

    Parameters
    ----------
    eta
        Each rung keeps one configuration in so many.
    """

    eta: int = 3

    def __post_init__(self) -> None:
        _options.whole_number("eta", self.eta, 2)

    def _begin(self, trial_log: TrialLog, budget: int, dimensions: int, seed: int) -> Search:
        return Batches(trial_log, _play(trial_log, hyperband_brackets(budget, self.eta)))


def hyperband_brackets(budget: int, eta: int) -> list[Bracket]:
    """The deepest round of brackets that fits the budget, repeated until one does not."""

    def one_round(depth: int) -> list[Bracket]:
        brackets = []
        for rungs in range(depth, -1, -1):
            size = math.ceil((depth + 1) * eta**rungs / (rungs + 1))
            totals = [0] + [eta ** (depth - rungs + i) for i in range(rungs + 1)]
            brackets.append([(size // eta**i, totals[i + 1] - totals[i]) for i in range(rungs + 1)])
        return brackets

    depth = 0
    while sum(map(_cost, one_round(depth + 1))) <= budget:
        depth += 1
    chosen = []
    for bracket in cycle(one_round(depth)):
        if (budget := budget - _cost(bracket)) < 0:
            break
        chosen.append(bracket)
    return chosen
