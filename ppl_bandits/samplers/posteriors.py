"""The seam between a bandit and its sampler: all of its posteriors, as something to draw from."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.history import History
from ppl_bandits.model.evaluator import Evaluator

_BLOCK_NUMBERS = 2**24


class Draws(NamedTuple):
    """`z` and each of `info` have the axes (chain, draw, posterior). `faults` is by posterior."""

    z: np.ndarray
    info: dict[str, np.ndarray]
    faults: np.ndarray


class Guard(NamedTuple):
    """The `site` of a requirement, and the `floor` that applies among the arms that meet it."""

    site: str
    floor: float


class Served(NamedTuple):
    """A decision by Thompson sampling: its draw `z` (posterior, parameter), and its arms in order.

    Its chances include a floor only under a `guard`, where that depends on the draws.
    """

    z: np.ndarray
    request: Tree
    candidates: np.ndarray
    slate: Sequence[int]
    guard: Guard | None = None


class Posteriors(Protocol):
    """A snapshot: no method changes it, so any number of threads may read one.

    It has as many posteriors as the history that it is given, which may be those of several runs.
    `among` lists some of them, and only those cost anything. The caller keeps NumPy from warning.
    """

    @property
    def advice(self) -> str:
        """What to try on this model if its chains diverge or mix slowly."""

    @property
    def is_large(self) -> bool:
        """Whether its decisions leave their moves to `observe`, which needs no new rows for it."""

    @property
    def is_sharpened(self) -> bool:
        """Whether its decisions are drawn from a narrower law than `sample` gives."""

    def draw(
        self, rng: np.random.Generator, history: History, among: np.ndarray, size: int
    ) -> tuple[Self, np.ndarray, np.ndarray | None]:
        """Its successor, draws (size, posterior, parameter) for decisions, and any faults."""

    def sample(
        self, rng: np.random.Generator, history: History, among: np.ndarray, chains: int, size: int
    ) -> Iterator[Draws]:
        """Draws that do not repeat, in blocks. Each chain begins with one as `draw` gives it."""

    def chances(self, stream: Stream, served: Served) -> Sequence[float] | None:
        """That `draw` puts each arm of a slate at its position, if they need no counting."""

    def observe(self, history: History, before: History) -> Self:
        """With the rows by which `history` exceeds `before`."""

    def observe_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> Self:
        """The same for one observation, which is `row`, in the plain numbers that cost least."""

    def reweigh(self, history: History, before: History, change: "Change") -> Self:
        """With the lower weights that the same rows now have, or with fewer rows, or others."""

    def regroup(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> Self:
        """The posteriors `kept`, and new ones up to the number that `history` has."""

    def fork(self, history: History, entropy: int) -> Self:
        """A copy for each run of `history`, with random numbers of its own."""

    def merge(self, before: Self, latest: Self) -> Self:
        """This successor of `before`, with what decisions have meanwhile made of that."""

    def save(self) -> dict[str, np.ndarray]:
        """Its state, as named arrays."""

    def load(self, saved: dict[str, np.ndarray], history: History) -> Self | None:
        """With a state that has learnt the rows of `history`, or None if it does not fit."""


class Dropped(NamedTuple):
    """The history is a copy without the rows that no longer count.

    The rows of the posteriors `changed` also have other weights. If the only change is that a
    joint model has lost all the rows of one arm, that is `arm`.
    """

    changed: Collection[int] = ()
    arm: int | None = None


class Replaced(NamedTuple):
    """The history is another, with nearly the same posteriors.

    Each posterior's first `shared` rows are the same in both, with the same weights.
    """

    shared: np.ndarray

    def posteriors(self, history: History, before: History) -> np.ndarray:
        """Those that it changes."""
        return (self.shared < np.maximum(history.sizes, before.sizes)).nonzero()[0]


type Change = Fade | Dropped | Replaced


@runtime_checkable
class Traceable(Protocol):
    """The posteriors of a sampler that a compiled loop can carry on from."""

    def state(self) -> Tree:
        """The sampler's state, stacked over posteriors, as its JAX functions have it."""

    def resumed(self, state: Tree) -> Posteriors:
        """With another such state."""


def blocks(size: int, numbers: int) -> list[int]:
    """The lengths in which to make `size` draws of so many numbers each."""
    most = max(_BLOCK_NUMBERS // numbers, min(256, 8 * _BLOCK_NUMBERS // numbers), 1)
    return [min(most, size - start) for start in range(0, size, most)]
