"""What has been learnt: the model, its rows, their posteriors, and the policy's state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.history import History
from ppl_bandits.langevin import problems
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.policies.protocol import Policy
from ppl_bandits.samplers.posteriors import Draws, Posteriors

_DRAWS_BETWEEN_MOVES = 256


class Chooser(NamedTuple):
    """The policy as it runs on one model, with its form for NumPy if it has one.

    That either gives `scores`, of which the highest is chosen, or `chances` to draw an arm from.
    """

    static: Static
    n_draws: int
    scores: Callable[[np.ndarray], np.ndarray] | None
    state: Tree
    chances: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None

    @property
    def policy(self) -> Policy:
        return self.static.value

    @property
    def is_thompson(self) -> bool:
        return self.scores is not None and self.n_draws > 0

    @property
    def is_uniform(self) -> bool:
        return self.scores is not None and self.n_draws == 0


class Bandit(NamedTuple):
    """A bandit whose shapes are known. `posteriors` is None while they have yet to be fitted.

    In a simulation, the history, the posteriors and the policy's state are those of several runs.
    """

    evaluator: Evaluator
    history: History
    posteriors: Posteriors
    chooser: Chooser

    @property
    def model(self) -> BoundModel:
        return self.evaluator.model

    @property
    def observed_of_arms(self) -> np.ndarray:
        """The observations that bear on each arm: all, if the model cannot tell them apart."""
        observed = self.history.observed
        are_alike = self.history.joint and "arm" not in self.evaluator.row
        return np.full(len(observed), observed.sum()) if are_alike else observed

    @np.errstate(all="ignore")
    def served_draws(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Draws (size, posterior, parameter) such as its next decisions would use."""
        return self.posteriors.draw(rng, self.history, np.arange(len(self.history.sizes)), size)[1]

    def fresh_draws(
        self, rng: np.random.Generator, chains: int, size: int, arms: np.ndarray | None = None
    ) -> Iterator[Draws]:
        """Draws that do not repeat, in blocks, of the posteriors of some `arms` or of all."""
        everyone = np.arange(len(self.history.sizes))
        among = everyone if arms is None else self.model.posteriors_of(arms)
        return self.posteriors.sample(rng, self.history, among, chains, size)

    def policy_draws(
        self, rng: np.random.Generator, size: int, arms: np.ndarray
    ) -> Iterator[Draws]:
        """As `fresh_draws` of one chain, from the law that a long run of decisions would follow."""
        if not self.posteriors.is_sharpened:
            yield from self.fresh_draws(rng, 1, size, arms)
            return
        posteriors, among = self.posteriors, self.model.posteriors_of(arms)
        for start in range(0, size, _DRAWS_BETWEEN_MOVES):
            length = min(_DRAWS_BETWEEN_MOVES, size - start)
            with np.errstate(all="ignore"):
                posteriors, z, faults = posteriors.draw(rng, self.history, among, length)
            known = np.zeros(len(among), np.int32) if faults is None else faults
            yield Draws(z[None], {}, known & ~problems.NOT_OF_DECISIONS)
