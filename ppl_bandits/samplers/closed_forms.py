"""A family's exact posteriors on the host, in float64."""

from collections.abc import Iterator, Sequence
from operator import add, itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils import _trees
from ppl_bandits._utils._numerics import RunningSum, Tree, each, spacing
from ppl_bandits._utils._streams import Stream
from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.history import History
from ppl_bandits.errors import ModelError
from ppl_bandits.families.base import Family, Posterior
from ppl_bandits.langevin import problems
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.target import Density
from ppl_bandits.samplers.chances import LONGEST_SLATE, chances_by_quadrature
from ppl_bandits.samplers.posteriors import Change, Draws, Dropped, Replaced, Served, blocks

_CHUNK = 2**14
# Taking away a reward that is so many times the sum of the rest would cost too many digits.
_OUTLYING = 1e4


class State(NamedTuple):
    """One posterior in compiled code: its sufficient statistics, and its hyper-parameters."""

    sums: RunningSum
    hyper: Tree


def find_family(density: Density) -> type[Family] | None:
    return Family.of(getattr(density.call, "function", None))


def family_of(density: Density) -> type[Family]:
    if family := find_family(density):
        return family
    raise ModelError(
        'sampler="exact" needs a model from pb.families, since a NumPyro function does not know '
        'its own posterior. Use a family, or the default sampler, or sampler="nuts".'
    )


def is_unresolved(posterior: Posterior) -> Any:
    centre, sd = posterior.extent()
    return (spacing(centre) > problems.MAX_GRAININESS * sd).any(axis=-1)


# A family's sums and hyper-parameters are an array, or a tuple of them.


def _sum(first: Tree, second: Tree) -> Tree:
    return tuple(map(add, first, second)) if type(first) is tuple else first + second


def _scaled(sums: Tree, factor: float) -> Tree:
    return tuple(factor * x for x in sums) if type(sums) is tuple else factor * sums


def _picked(hyper: Tree, posteriors: np.ndarray) -> Tree:
    return tuple(x[posteriors] for x in hyper) if type(hyper) is tuple else hyper[posteriors]


class ClosedForms(NamedTuple):
    """`Posteriors` with each one's sufficient statistics, and their stacked hyper-parameters."""

    family: type[Family]
    evaluator: Evaluator
    sums: list[Tree]
    hyper: Tree

    @property
    def is_large(self) -> bool:
        return False

    @property
    def is_sharpened(self) -> bool:
        return False

    @property
    def advice(self) -> str:
        return ""

    @classmethod
    def begin(cls, evaluator: Evaluator, history: History, entropy: int) -> "ClosedForms":
        nothing = cls(family_of(evaluator.model.density), evaluator, [], None)
        return nothing.regroup(evaluator, history, np.zeros(0, int))

    def _law(self, among: np.ndarray) -> Posterior:
        is_everyone = len(among) == len(self.sums)
        return self.family.posterior(self.hyper if is_everyone else _picked(self.hyper, among))

    def draw(
        self, rng: np.random.Generator, history: History, among: np.ndarray, size: int
    ) -> tuple["ClosedForms", np.ndarray, None]:
        # NumPy's generators take longer to broadcast than to draw a few numbers.
        law = self._law(among)
        return self, law.sample(rng)[None] if size == 1 else law.sample(rng, (size,)), None

    def sample(
        self, rng: np.random.Generator, history: History, among: np.ndarray, chains: int, size: int
    ) -> Iterator[Draws]:
        for length in blocks(size, chains * len(among) * self.evaluator.model.density.dim):
            with np.errstate(all="ignore"):
                law = self._law(among)
                z, unresolved = law.sample(rng, (chains, length)), is_unresolved(law)
            faults = unresolved * problems.BITS["unresolved"]
            yield Draws(z, {"unresolved": np.broadcast_to(unresolved, z.shape[:3])}, faults)

    @np.errstate(all="ignore")
    def chances(self, stream: Stream, served: Served) -> Sequence[float] | None:
        _, request, candidates, slate, guard = served
        if guard or self.evaluator.model.joint or len(slate) > LONGEST_SLATE:
            return None
        hyper = self.hyper
        if len(candidates) < len(self.sums):
            hyper, slate = _picked(hyper, candidates), list(map(candidates.tolist().index, slate))
        laws = self.family.value_laws(hyper, request)
        return laws and chances_by_quadrature(laws, slate)

    def _with(self, history: History, changed: dict[int, Tree]) -> "ClosedForms":
        """With other sums for some posteriors."""
        family, evaluator, sums, old = self
        sums, gamma = sums.copy(), evaluator.targets.gamma
        hyper: Tree = tuple(x.copy() for x in old) if type(old) is tuple else old.copy()
        for posterior, total in changed.items():
            sums[posterior], first = total, family.reads_first and history.first(posterior)
            power = gamma.item(posterior % len(gamma))
            own = family.update(evaluator.params_of(posterior), total, first, power)
            if type(hyper) is tuple:
                for column, entry in zip(hyper, own, strict=True):
                    column[posterior] = entry
            else:
                hyper[posterior] = own
        return ClosedForms(family, evaluator, sums, hyper)

    def _of_rows(self, history: History, posterior: int, rows: Tree, weights: Any) -> Tree:
        """The statistics of some rows, or with no `weights` those of one."""
        first = self.family.reads_first and history.first(posterior)
        return self.family.statistics(self.evaluator.params_of(posterior), rows, weights, first)

    def _added(self, sums: Tree, history: History, posterior: int, start: int) -> Tree:
        """A posterior's sums with its rows from `start` on."""
        stop = history.sizes.item(posterior)
        for chunk in range(start, stop, _CHUNK):
            rows = history.take(history.places(posterior, chunk, min(chunk + _CHUNK, stop)))
            sums = _sum(sums, self._of_rows(history, posterior, *rows))
        return sums

    def _summed(self, history: History, posterior: int) -> Tree:
        zero = self._of_rows(history, posterior, *history.take(slice(0)))
        return self._added(zero, history, posterior, 0)

    def observe(self, history: History, before: History) -> "ClosedForms":
        changed = history.changed_since(before).tolist()
        if len(changed) < history.size - before.size:
            sums = {p: self._added(self.sums[p], history, p, before.sizes.item(p)) for p in changed}
            return self._with(history, sums)
        # One row for each, as in a simulated round.
        places, sums = np.arange(before.size, history.size), {}
        owners, weights = (
            history.posterior_of(history.buffers.arms[places]),
            history.weights_at(places),
        )
        for place, p, weight in zip(
            places.tolist(), owners.tolist(), weights.tolist(), strict=True
        ):
            sums[p] = self._plus_row(self.sums[p], history, p, history.row(place), weight)
        return self._with(history, sums)

    def _plus_row(
        self, sums: Tree, history: History, posterior: int, row: Tree, weight: float
    ) -> Tree:
        added = self._of_rows(history, posterior, row, None)
        return _sum(sums, added if weight == 1 else _scaled(added, weight))

    def observe_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> "ClosedForms":
        total = self._plus_row(self.sums[posterior], history, posterior, row, weight)
        return self._with(history, {posterior: total})

    def reweigh(self, history: History, before: History, change: Change) -> "ClosedForms":
        if isinstance(change, Replaced):
            changed = change.posteriors(history, before).tolist()
            return self._with(history, {p: self._summed(history, p) for p in changed})
        if isinstance(change, Dropped):
            # All of them, since sums may be measured from a first row that has gone.
            used = before.sizes.nonzero()[0].tolist()
            return self._with(history, {p: self._summed(history, p) for p in used})
        faded = change.posteriors(history).tolist()
        return self._with(history, {p: self._faded(history, change, p) for p in faded})

    def _faded(self, history: History, fade: Fade, posterior: int) -> Tree:
        total = self.sums[posterior]
        total = total if fade.factor == 1 else _scaled(total, fade.factor)
        if not len(fade.owners) or not len((changed := fade.rows_of(posterior)).places):
            return total
        assert history.reward_sums is not None
        rest = history.reward_sums.reshape(len(self.sums), -1)[posterior].tolist()
        outlying = _OUTLYING * (abs(sum(rest)) or 1)
        if len(changed.places) == 1:
            row, weight = history.row(changed.places.item()), changed.weights.item()
            if abs(weight * row["reward"]) < outlying:
                return self._plus_row(total, history, posterior, row, weight)
        rows = each(itemgetter(changed.places), history.buffers.data)
        if abs(changed.weights * rows["reward"]).max() < outlying:
            return _sum(total, self._of_rows(history, posterior, rows, changed.weights))
        return self._summed(history, posterior)

    @np.errstate(all="ignore")
    def regroup(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> "ClosedForms":
        now, gamma = self._replace(evaluator=evaluator), evaluator.targets.gamma
        sums = [self.sums[p] for p in kept.tolist()]
        parts, added = [_picked(self.hyper, kept)] if len(kept) else [], []
        for p in range(len(kept), len(history.sizes)):
            sums.append(now._summed(history, p))
            added.append(
                self.family.update(evaluator.params_of(p), sums[p], history.first(p), gamma[p])
            )
        if added:
            parts.append(jax.tree.map(lambda *x: np.array(x, float), *added))
        return now._replace(sums=sums, hyper=jax.tree.map(lambda *x: np.concatenate(x), *parts))

    def fork(self, history: History, entropy: int) -> "ClosedForms":
        copies = np.tile(np.arange(len(self.sums)), history.runs)
        return self.regroup(self.evaluator, history, copies)

    def merge(self, before: "ClosedForms", latest: "ClosedForms") -> "ClosedForms":
        return self

    def save(self) -> dict[str, np.ndarray]:
        return _trees.named_arrays(self.state())

    def load(self, saved: dict[str, np.ndarray], history: History) -> "ClosedForms | None":
        found = _trees.from_named_arrays(saved, self.state())
        return found and self.resumed(found[0])

    def state(self) -> Tree:
        sums = jax.tree.map(lambda *leaves: np.array(leaves, float), *self.sums)
        return State(RunningSum(sums, jax.tree.map(np.zeros_like, sums)), self.hyper)

    def resumed(self, state: Tree) -> "ClosedForms":
        (value, lost), hyper = jax.tree.map(lambda x: np.array(x, float), state)
        total = jax.tree.map(np.add, value, lost)
        sums = [jax.tree.map(itemgetter(p), total) for p in range(len(self.sums))]
        return self._replace(sums=sums, hyper=hyper)
