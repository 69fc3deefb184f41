"""The seam between an agent and its sampler: all of its posteriors, as something to draw from."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.history import History
from ppl_bandits.model.evaluator import Evaluator

_BLOCK_NUMBERS = 2**24


class Draws(NamedTuple):
    """`z` and each of `info` have the axes (chain, draw, posterior). `faults` is by posterior."""

    z: np.ndarray
    info: dict[str, np.ndarray]
    faults: np.ndarray


class Posteriors(Protocol):
    """A snapshot: no method changes it, so any number of threads may read one."""

    @property
    def most_observations(self) -> int:
        """The most that it can learn."""

    @property
    def advice(self) -> str:
        """What to try on this model if its chains diverge or mix slowly."""

    def serve(
        self, rng: np.random.Generator, history: History, size: int
    ) -> tuple[Self, np.ndarray, np.ndarray | None]:
        """Its successor, draws (size, posterior, parameter) for decisions, and any faults."""

    def serve_one(
        self, rng: np.random.Generator, history: History
    ) -> tuple[Self, np.ndarray, np.ndarray | None]:
        """The same with no axis of size. The caller keeps NumPy from warning."""

    def sample(
        self, rng: np.random.Generator, history: History, posterior: int, size: int
    ) -> np.ndarray:
        """Draws (size, parameter) of one posterior as it stands, which may repeat."""

    def chance(self, request: Tree, candidates: np.ndarray, arm: int) -> float | None:
        """That `serve` makes `arm` the best of the candidates, if it is known without sampling."""

    def fresh_draws(
        self, rng: np.random.Generator, history: History, chains: int, size: int
    ) -> Iterator[Draws]:
        """Draws that do not repeat, in blocks. Each chain begins with one as `serve` gives it."""

    def learnt(self, history: History, before: History) -> Self:
        """With the rows by which `history` exceeds `before`."""

    def learnt_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> Self:
        """The same for one observation, which is `row`. The caller keeps NumPy from warning."""

    def faded(self, history: History, before: History, fade: Fade) -> Self:
        """With the lower weights that `fade` has given the same rows."""

    def compacted(self, history: History, before: History, afresh: Collection[int]) -> Self:
        """For a copy without the rows that no longer count. Those `afresh` have changed."""

    def merged(self, before: Self, latest: Self) -> Self:
        """This successor of `before`, with what serving has meanwhile made of that."""

    def regrouped(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> Self:
        """The posteriors `kept`, and new ones up to the number that `evaluator` has."""

    def warm_up(self, history: History) -> None:
        """Compile all that serving and learning can need."""

    def state(self) -> Tree:
        """The sampler's state, stacked over posteriors, as its compiled functions have it."""

    def resumed(self, state: Tree, history: History) -> Self:
        """With another such state, which has learnt the rows of `history`."""

    def saved(self, history: History) -> Tree:
        """As `state`, less what can be made again. Its shapes follow from the rows."""

    def loaded(self, saved: Tree, history: History) -> Self:
        """As `resumed`, for that."""


def blocks(size: int, numbers: int) -> list[int]:
    """The lengths in which to make `size` draws of so many numbers each."""
    most = max(_BLOCK_NUMBERS // numbers, min(256, 8 * _BLOCK_NUMBERS // numbers), 1)
    return [min(most, size - start) for start in range(0, size, most)]


def replaced(items: tuple[Any, ...], changes: dict[int, Any]) -> tuple[Any, ...]:
    listed = list(items)
    for index, item in changes.items():
        listed[index] = item
    return tuple(listed)
