"""Independent draws from a family's closed-form posterior."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import add, itemgetter
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import RunningSum, Tree, each, spacing
from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.history import MAX_OBSERVATIONS, History
from ppl_bandits.data.rows import Rows
from ppl_bandits.errors import ModelError
from ppl_bandits.families.base import Family, Posterior
from ppl_bandits.langevin import problems
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.target import Density, Target
from ppl_bandits.samplers.chances import chance_by_quadrature
from ppl_bandits.samplers.posteriors import Draws, blocks
from ppl_bandits.samplers.protocol import Gamma, Info

_CHUNK = 2**14
# Taking away a reward that is so many times the sum of the rest would cost too many digits.
_OUTLYING = 1e4


class _State(NamedTuple):
    sums: RunningSum
    hyper: Tree


def find_family(density: Density) -> type[Family] | None:
    return Family.of(getattr(density.call, "function", None))


def _family_of(density: Density) -> type[Family]:
    if family := find_family(density):
        return family
    raise ModelError(
        'sampler="exact" needs a model from pb.families, since a NumPyro function does not know '
        'its own posterior. Use a family, or the default sampler, or sampler="nuts".'
    )


def _is_unresolved(posterior: Posterior) -> Any:
    centre, sd = posterior.extent()
    return (spacing(centre) > problems.MAX_GRAININESS * sd).any(axis=-1)


@dataclass(frozen=True, kw_only=True)
class Exact:
    """The exact posterior of a family. A live agent computes it in NumPy, in float64.

    Parameters
    ----------
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    """

    gamma: Gamma = field(default=1.0, compare=False)

    _host_precision: ClassVar[type] = np.float64
    # Besides new rows, it reads only a posterior's first.
    _forgets_rows: ClassVar[bool] = True

    def _on_host(self, evaluator: Evaluator, history: History, entropy: int) -> "ClosedForms":
        return ClosedForms.begin(evaluator, history)

    def init(self, key: jax.Array, target: Target) -> _State:
        """The prior's hyper-parameters. See `pb.Sampler`."""
        family, row = _family_of(target.density), target.density.placeholder()
        one_row = jax.tree.map(itemgetter(None), row)
        sums = RunningSum.like(family.statistics(target.params, one_row, jnp.zeros(1), row))
        return _State(sums, family.update(target.params, sums.value, row, target.gamma))

    def observe(
        self, key: jax.Array, state: _State, target: Target, rows: Rows, new: Rows
    ) -> _State:
        """With the sufficient statistics of `new` added. See `pb.Sampler`."""
        family = _family_of(target.density)
        first = jax.tree.map(itemgetter(0), rows.take(jnp.zeros(1, jnp.int32))[0])
        sums = state.sums.add(new.sum(partial(family.statistics, target.params, first=first), 16))
        return _State(sums, family.update(target.params, sums.value, first, target.gamma))

    def draw(
        self, key: jax.Array, state: _State, target: Target, rows: Rows
    ) -> tuple[_State, jax.Array, Info]:
        """An independent draw. See `pb.Sampler`."""
        posterior = _family_of(target.density).posterior(state.hyper)
        return state, posterior.sample(key), {"unresolved": _is_unresolved(posterior)}


def _sum(first: Tree, second: Tree) -> Tree:
    """A family's sums and hyper-parameters are an array, or a tuple of them."""
    return tuple(map(add, first, second)) if type(first) is tuple else first + second


def _scaled(sums: Tree, factor: float) -> Tree:
    return tuple(factor * x for x in sums) if type(sums) is tuple else factor * sums


class ClosedForms(NamedTuple):
    """`Posteriors` with each one's sufficient statistics, and their stacked hyper-parameters."""

    family: type[Family]
    evaluator: Evaluator
    sums: tuple[Tree, ...]
    hyper: Tree

    @property
    def most_observations(self) -> int:
        return MAX_OBSERVATIONS

    @property
    def advice(self) -> str:
        return ""

    @classmethod
    def begin(cls, evaluator: Evaluator, history: History) -> "ClosedForms":
        nothing = cls(_family_of(evaluator.model.density), evaluator, (), None)
        return nothing.regrouped(evaluator, history, np.zeros(0, int))

    def serve(
        self, rng: np.random.Generator, history: History, size: int
    ) -> tuple["ClosedForms", np.ndarray, None]:
        with np.errstate(all="ignore"):
            return self, self.family.posterior(self.hyper).sample(rng, (size,)), None

    def serve_one(
        self, rng: np.random.Generator, history: History
    ) -> tuple["ClosedForms", np.ndarray, None]:
        return self, self.family.posterior(self.hyper).sample(rng), None

    def sample(
        self, rng: np.random.Generator, history: History, posterior: int, size: int
    ) -> np.ndarray:
        own = jax.tree.map(itemgetter(slice(posterior, posterior + 1)), self.hyper)
        return self.family.posterior(own).sample(rng, (size,))[:, 0]

    @np.errstate(all="ignore")
    def chance(self, request: Tree, candidates: np.ndarray, arm: int) -> float | None:
        laws = self.family.value_laws(self.hyper, request)
        return (
            None if laws is None else chance_by_quadrature(laws, arm, candidates[candidates != arm])
        )

    def fresh_draws(
        self, rng: np.random.Generator, history: History, chains: int, size: int
    ) -> Iterator[Draws]:
        for length in blocks(size, chains * len(self.sums) * self.evaluator.model.density.dim):
            with np.errstate(all="ignore"):
                posterior = self.family.posterior(self.hyper)
                z, unresolved = posterior.sample(rng, (chains, length)), _is_unresolved(posterior)
            faults = unresolved * problems.pack({"unresolved": True})
            yield Draws(z, {"unresolved": np.broadcast_to(unresolved, z.shape[:3])}, faults)

    def _added(self, sums: Tree, history: History, posterior: int, start: int) -> tuple[Tree, Tree]:
        """A posterior's sums with its rows from `start` on, and the hyper-parameters of those."""
        params, stop = self.evaluator.params_of(posterior), history.sizes.item(posterior)
        first = history.first(posterior)
        for chunk in range(start, stop, _CHUNK):
            rows = history.take(history.places(posterior, chunk, min(chunk + _CHUNK, stop)))
            sums = _sum(sums, self.family.statistics(params, *rows, first))
        return sums, self.family.update(
            params, sums, first, self.evaluator.targets.gamma[posterior]
        )

    def _with(self, changed: dict[int, tuple[Tree, Tree]]) -> "ClosedForms":
        family, evaluator, before, old = self
        sums = list(before)
        hyper: Tree = tuple(x.copy() for x in old) if type(old) is tuple else old.copy()
        for posterior, (sums[posterior], own) in changed.items():
            if type(hyper) is tuple:
                for column, entry in zip(hyper, own, strict=True):
                    column[posterior] = entry
            else:
                hyper[posterior] = own
        return ClosedForms(family, evaluator, tuple(sums), hyper)

    @np.errstate(all="ignore")
    def learnt(self, history: History, before: History) -> "ClosedForms":
        changed = history.changed_since(before)
        return self._with(
            {p: self._added(self.sums[p], history, p, before.sizes.item(p)) for p in changed}
        )

    def learnt_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> "ClosedForms":
        return self._with({posterior: self._with_row(history, posterior, row, weight)})

    def _with_row(
        self, history: History, posterior: int, row: Tree, weight: float, factor: float = 1
    ) -> tuple[Tree, Tree]:
        """A posterior's sums times `factor` with any new row, and their hyper-parameters."""
        family, evaluator, sums, _ = self
        params, first = (
            evaluator.params_of(posterior),
            family.reads_first and history.first(posterior),
        )
        total = sums[posterior] if factor == 1 else _scaled(sums[posterior], factor)
        if row is not None:
            added = family.statistics(params, row, None, first)
            total = _sum(total, added if weight == 1 else _scaled(added, weight))
        return total, family.update(params, total, first, evaluator.targets.gamma.item(posterior))

    def _summed(self, history: History, posterior: int) -> tuple[Tree, Tree]:
        return self._added(self._zero(history), history, posterior, 0)

    def _zero(self, history: History) -> Tree:
        given = *history.take(slice(0)), history.first(0)
        return self.family.statistics(self.evaluator.params_of(0), *given)

    def faded(self, history: History, before: History, fade: Fade) -> "ClosedForms":
        return self._with({p: self._faded(history, fade, p) for p in fade.posteriors(history)})

    def _faded(self, history: History, fade: Fade, posterior: int) -> tuple[Tree, Tree]:
        if (changed := fade.rows.get(posterior)) is None:
            return self._with_row(history, posterior, None, 0, fade.factor)
        (places, weights), data, sums = changed, history.buffers.data, history.reward_sums
        assert sums is not None
        outlying = _OUTLYING * (abs(sums.sum() if history.joint else sums.item(posterior)) or 1)
        if len(places) == 1:
            row, weight = each(itemgetter(places.item()), data), weights.item()
            if abs(weight * row["reward"]) < outlying:
                return self._with_row(history, posterior, row, weight, fade.factor)
        elif abs(weights * (rows := each(itemgetter(places), data))["reward"]).max() < outlying:
            given = self.evaluator.params_of(posterior), rows, weights, history.first(posterior)
            total = _sum(_scaled(self.sums[posterior], fade.factor), self.family.statistics(*given))
            return self._added(total, history, posterior, history.sizes.item(posterior))
        return self._summed(history, posterior)

    def compacted(
        self, history: History, before: History, afresh: Collection[int]
    ) -> "ClosedForms":
        # All of them, since sums may be measured from a first row that has gone.
        used = np.flatnonzero(before.sizes).tolist()
        return self._with({p: self._summed(history, p) for p in used})

    def merged(self, before: "ClosedForms", latest: "ClosedForms") -> "ClosedForms":
        return self

    @np.errstate(all="ignore")
    def regrouped(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> "ClosedForms":
        zero = (now := self._replace(evaluator=evaluator))._zero(history)
        new = [now._added(zero, history, p, 0) for p in range(len(kept), len(history.sizes))]
        parts = [jax.tree.map(itemgetter(kept), self.hyper)] if len(kept) else []
        parts += [jax.tree.map(lambda *x: np.array(x, float), *(x[1] for x in new))] if new else []
        sums = *(self.sums[p] for p in kept.tolist()), *(x[0] for x in new)
        return now._replace(sums=sums, hyper=jax.tree.map(lambda *x: np.concatenate(x), *parts))

    def warm_up(self, history: History) -> None:
        return None

    def saved(self, history: History) -> Tree:
        return self.state()

    def loaded(self, saved: Tree, history: History) -> Self:
        return self.resumed(saved, history)  # type: ignore[return-value]

    def state(self) -> Tree:
        sums = jax.tree.map(lambda *leaves: np.array(leaves, float), *self.sums)
        return _State(RunningSum(sums, jax.tree.map(np.zeros_like, sums)), self.hyper)

    def resumed(self, state: Tree, history: History) -> "ClosedForms":
        (value, lost), hyper = jax.tree.map(lambda x: np.array(x, float), state)
        total = jax.tree.map(np.add, value, lost)
        sums = tuple(jax.tree.map(itemgetter(p), total) for p in range(len(self.sums)))
        return self._replace(sums=sums, hyper=hyper)
