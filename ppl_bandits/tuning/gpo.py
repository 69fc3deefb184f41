"""General parallel optimisation (Shang, Kaufmann and Valko 2019) over HCT (Azar et al. 2014)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError
from ppl_bandits.tuning.search import Batches, Method, Plan, Search, generator
from ppl_bandits.tuning.trial_log import Evaluation, TrialLog


@dataclass
class Cell:
    """A box of the unit cube, with the scores at its centre."""

    low: np.ndarray
    high: np.ndarray
    depth: int = 0
    pulls: int = 0
    total: float = 0.0
    children: list["Cell"] = field(default_factory=list)

    @property
    def centre(self) -> np.ndarray:
        return (self.low + self.high) / 2

    def split(self, rng: np.random.Generator) -> None:
        sides = self.high - self.low
        is_cut = np.arange(len(sides)) == rng.choice(np.flatnonzero(sides == sides.max()))
        self.children = [
            Cell(self.low, np.where(is_cut, self.centre, self.high), self.depth + 1),
            Cell(np.where(is_cut, self.centre, self.low), self.high, self.depth + 1),
        ]


class Tree:
    """The high confidence tree, for a function that falls by at most `nu rho^depth` in a cell."""

    def __init__(
        self,
        dimensions: int,
        nu: float,
        rho: float,
        c: float,
        budget: int,
        rng: np.random.Generator,
    ) -> None:
        self.nu, self.rho, self.c, self.budget, self.rng = nu, rho, c, budget, rng
        self.root, self.round = Cell(np.zeros(dimensions), np.ones(dimensions)), 1
        self.root.split(rng)

    @property
    def _log_term(self) -> float:
        next_power = 1 << (self.round - 1).bit_length()
        return -math.log(min((self.rho / (3 * self.nu)) ** (1 / 8) / self.budget / next_power, 0.5))

    def _is_known(self, cell: Cell) -> bool:
        """Whether its centre's uncertainty is down to the cell's own spread."""
        return cell.pulls * (self.nu * self.rho**cell.depth) ** 2 >= self.c**2 * self._log_term

    def choose(self, span: float) -> Cell:
        """The cell to evaluate next, for scores that range over `span`."""
        log_term = self._log_term
        bounds: dict[int, float] = {}
        for cell in reversed(list(self._cells())):
            own = math.inf
            if cell.pulls:
                slack = self.nu * self.rho**cell.depth + self.c * math.sqrt(log_term / cell.pulls)
                own = cell.total / cell.pulls + span * slack
            bounds[id(cell)] = min(own, max((bounds[id(x)] for x in cell.children), default=own))
        cell = self.root
        while cell is self.root or (cell.children and self._is_known(cell)):
            cell = max(cell.children[:: self.rng.choice([1, -1])], key=lambda x: bounds[id(x)])
        return cell

    def _cells(self) -> Iterator[Cell]:
        """Parents before their children."""
        queue = [self.root]
        for cell in queue:
            queue += cell.children
            yield cell

    def record(self, cell: Cell, score: float) -> None:
        cell.pulls, cell.total = cell.pulls + 1, cell.total + score
        if not cell.children and self._is_known(cell):
            cell.split(self.rng)
        self.round += 1


@dataclass(frozen=True, kw_only=True)
class GPO(Method):
    """Runs HCT at several smoothnesses, and spends half the budget on comparing their answers.

    Each prior is searched by its quantiles, so a log-uniform one is split on the log scale.

    Parameters
    ----------
    nu, rho
        The largest smoothness constants that are tried.
    c
        The width of HCT's confidence terms. The proof's, 2 / sqrt(1 - rho), barely grows a tree.
    span
        The range of the scores, which those constants take as 1. By default, the range seen so far.
    """

    nu: float = 1.0
    rho: float = 0.9
    c: float = 0.1
    span: float | None = None

    def __post_init__(self) -> None:
        for name in ("nu", "rho", "c"):
            _options.positive(name, getattr(self, name))
        if self.rho >= 1:
            raise InputError(f"rho must be below 1, not {self.rho}.")
        if self.span is not None:
            _options.positive("span", self.span)

    def _begin(self, trial_log: TrialLog, budget: int, dimensions: int, seed: int) -> Search:
        half = max(budget, 4) / 2
        count = math.ceil(math.log(2) / -math.log(self.rho) / 2 * math.log(half / math.log(half)))
        if (each := budget // (2 * count)) < 1:
            raise InputError(
                f"At a budget of {budget}, GPO runs {count} trees, and each needs two evaluations. "
                "Raise the budget, or lower rho."
            )
        rng = generator(seed, "trees")
        rhos = (self.rho ** (2 * count / (2 * i + 1)) for i in range(1, count + 1))
        trees = [Tree(dimensions, self.nu, rho, self.c, each, rng) for rho in rhos]
        return Batches(trial_log, self._play(trial_log, trees, each, rng))

    def _play(
        self, trial_log: TrialLog, trees: list[Tree], each: int, rng: np.random.Generator
    ) -> Plan:
        def gain(evaluation: Evaluation) -> float:
            return trial_log.sign * float(evaluation.score or 0)

        rounds: list[list[Evaluation]] = []
        low, high = math.inf, -math.inf
        for _ in range(each):
            cells = [tree.choose(self.span or (high - low if high > low else 1)) for tree in trees]
            rounds.append((yield [cell.centre for cell in cells]))
            scores = [x for x in map(gain, rounds[-1]) if not math.isnan(x)]
            low, high = min([low, *scores]), max([high, *scores])
            for tree, cell, score in zip(trees, cells, map(gain, rounds[-1]), strict=True):
                # A failure counts as the worst score so far: the rest of its cell may be fine.
                tree.record(cell, (low if low <= high else 0) if math.isnan(score) else score)

        failed = trial_log.failed
        usable = ([x.arm for x in own if not failed[x.arm]] for own in zip(*rounds, strict=True))
        answers = [int(rng.choice(arms)) for arms in usable if arms]
        checks = yield [*answers] * each
        fresh = np.ma.masked_invalid(np.reshape([gain(x) for x in checks], (each, len(answers))))
        return [answers[i] for i in np.argsort(-fresh.mean(axis=0).filled(-np.inf), kind="stable")]
