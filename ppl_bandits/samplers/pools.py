"""A live agent's pools of Langevin chains, steered from the host."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.distinct import every_row
from ppl_bandits.data.history import MAX_OBSERVATIONS, Age, History, Selection
from ppl_bandits.langevin import centring, pool, problems, tempering
from ppl_bandits.langevin.energy import ENERGY, Chains
from ppl_bandits.langevin.host_source import WINDOW, HostSource
from ppl_bandits.langevin.move import pick
from ppl_bandits.langevin.pool import Pool
from ppl_bandits.model import added_arms
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import pool_fading
from ppl_bandits.samplers.chances import chance_if_independent, chances_of_best
from ppl_bandits.samplers.pool_draws import Recipe, chain_target, fresh_chains, output_noise
from ppl_bandits.samplers.posteriors import Draws, blocks, replaced

# A large joint model moves at once if so many waiting rows have doubled those of one arm.
_FEW_OF_AN_ARM = 32
_AT_ONCE = 2**22


def _is_urgent(state: Pool, history: History, before: History, posterior: int) -> bool:
    """Whether waiting rows, however few, could tell much: by their counts, or of one arm."""
    if not (waiting := history.sizes.item(posterior) - state.rows):
        return False
    if history.mass(posterior) - before.mass(posterior) > 1.1 * (history.size - before.size):
        return True
    if not history.joint or waiting < _FEW_OF_AN_ARM:
        return False
    new = np.bincount(history.buffers.arms[state.rows : history.size], None, len(history.pulls))
    return bool(((new >= _FEW_OF_AN_ARM) & (2 * new > history.observed)).any())


class Pools(NamedTuple):
    """`Posteriors` that weigh and move pools.

    `clock` counts the draws that each pool has served, and `due` has the count at which each will
    next be moved. A move's random numbers follow from `entropy` and from the moves before it.
    Posteriors that have no rows, and are `alike` in the evaluator, are one pool.
    """

    recipe: Recipe
    evaluator: Evaluator
    entropy: int
    pools: tuple[Pool, ...]
    due: np.ndarray
    faults: np.ndarray | None
    first_due: int
    clock: int

    @property
    def most_observations(self) -> int:
        return MAX_OBSERVATIONS

    @property
    def advice(self) -> str:
        return problems.POOL_ADVICE

    @classmethod
    def begin(cls, recipe: Recipe, evaluator: Evaluator, history: History, entropy: int) -> "Pools":
        nothing = cls(recipe, evaluator, entropy, (), np.zeros(0, int), None, 0, 0)
        return nothing.regrouped(evaluator, history, np.zeros(0, int))

    def _unstarted(self) -> Pool:
        dim = self.evaluator.model.density.dim
        z = np.zeros((self.recipe.settings.chains(dim), dim), self.evaluator.targets.gamma.dtype)
        return Pool.unstarted(z, self.recipe.first_batch)

    def _source_of(self, history: History, posterior: int) -> HostSource:
        evaluator = self.evaluator
        gamma = evaluator.targets.gamma[posterior]
        target = Target(evaluator.model.density, evaluator.params_of(posterior), gamma)
        target = chain_target(target, self.recipe.output_noise)
        return HostSource(evaluator.programs, target, history, posterior)

    @np.errstate(all="ignore")
    def _settled(
        self, state: Pool, history: History, posterior: int, patient: bool = False
    ) -> Pool:
        own = (
            posterior if history.sizes[posterior] else 2**31 + self.evaluator.alike.item(posterior)
        )
        rng = np.random.default_rng([self.entropy, own, state.chains.moves])
        source, (settings, first_batch, _) = self._source_of(history, posterior), self.recipe
        state = pool_fading.with_anchor_aged(state, source, history, posterior)
        settled = tempering.settle(rng, state, source, settings, first_batch, patient=patient)
        settled = tempering.with_modes_sought(rng, settled, source, settings, first_batch)
        return tempering.caught_up(settled, source)

    def _aged(self, state: Pool, history: History, posterior: int) -> Pool:
        if state.fading is None:
            return state
        source = self._source_of(history, posterior)
        return pool_fading.with_anchor_aged(state, source, history, posterior)

    def _with_moved(self, moved: dict[int, Pool]) -> "Pools":
        due = self.due.copy()
        faults = np.zeros(len(due), np.int32) if self.faults is None else self.faults.copy()
        for posterior, state in moved.items():
            due[posterior], faults[posterior] = (
                self.clock + state.life,
                state.chains.effort.problems,
            )
        pools, found = replaced(self.pools, moved), faults if faults.any() else None
        return self._replace(pools=pools, due=due, faults=found, first_due=int(due.min()))

    def _with_spent_moved(self, history: History) -> "Pools":
        spent = np.flatnonzero(self.due <= self.clock).tolist()
        return self._with_moved(
            self._each_settled({p: self.pools[p] for p in spent}, history, True)
        )

    def _each_settled(
        self, states: dict[int, Pool], history: History, patient: bool = False
    ) -> dict[int, Pool]:
        settled: dict[int, Pool] = {}
        shared: dict[int, Pool] = {}
        for posterior, state in _progress.each_of(list(states.items())):
            key = posterior if history.sizes[posterior] else -1 - self.evaluator.alike[posterior]
            if key not in shared:
                shared[key] = self._settled(state, history, posterior, patient)
            settled[posterior] = shared[key]
        return settled

    def serve(
        self, rng: np.random.Generator, history: History, size: int
    ) -> tuple["Pools", np.ndarray, np.ndarray | None]:
        now = self if self.clock < self.first_due else self._with_spent_moved(history)
        pairs = zip(now.pools, rng.random((len(now.pools), size)), strict=True)
        z = np.array(
            [x.chains.z.take(x.cumulative.searchsorted(uniforms), 0) for x, uniforms in pairs]
        )
        if self.recipe.output_noise:
            z += [now._noise(rng, p, size) for p in range(len(z))]
        return Pools(*now[:-1], now.clock + size), z.swapaxes(0, 1), now.faults

    def serve_one(
        self, rng: np.random.Generator, history: History
    ) -> tuple["Pools", np.ndarray, np.ndarray | None]:
        recipe, evaluator, entropy, pools, due, faults, first_due, clock = self
        if clock >= first_due or recipe.output_noise:
            now, z, faults = self.serve(rng, history, 1)
            return now, z[0], faults
        pairs = zip(pools, rng.random(len(pools)).tolist(), strict=True)
        z = np.array(
            [x.chains.z[bisect_left(x.cumulative.data, uniforms)] for x, uniforms in pairs]
        )
        return (
            Pools(recipe, evaluator, entropy, pools, due, faults, first_due, clock + 1),
            z,
            faults,
        )

    def sample(
        self, rng: np.random.Generator, history: History, posterior: int, size: int
    ) -> np.ndarray:
        state = self.pools[posterior]
        return state.chains.z[pick(state.cumulative, (rng.permutation(size) + rng.random()) / size)]

    def _noise(self, rng: np.random.Generator, posterior: int, size: int) -> np.ndarray:
        gamma = self.evaluator.targets.gamma[posterior]
        return output_noise(rng, self.pools[posterior], size) / gamma**0.5

    def chance(self, request: Tree, candidates: np.ndarray, arm: int) -> float | None:
        if self.recipe.output_noise:
            return None
        parts, block = [], max(_AT_ONCE // (len(self.pools) * self.evaluator.model.density.dim), 1)
        for start in range(0, len(self.pools[0].weights), block):
            z = np.array([x.chains.z[start : start + block] for x in self.pools]).swapaxes(0, 1)
            parts.append(self.evaluator.values_of_many(z, request))
        values = np.concatenate(parts)[:, candidates]
        place = candidates.tolist().index(arm)
        if self.evaluator.model.joint:
            return chances_of_best(values, self.pools[0].weights)[place].item()
        weights = np.array([self.pools[p].weights for p in candidates.tolist()])
        return chance_if_independent(values, weights.T, place)

    def fresh_draws(
        self, rng: np.random.Generator, history: History, chains: int, size: int
    ) -> Iterator[Draws]:
        # Rows that are waiting are learnt first.
        pools = [
            self._settled(x, history, p) if x.rows < history.sizes[p] else self._aged(x, history, p)
            for p, x in enumerate(self.pools)
        ]
        numbers, each_of = chains * len(pools) * self.evaluator.model.density.dim, _progress.each_of
        gamma = self.evaluator.targets.gamma
        for length in each_of(blocks(size, numbers)):
            found = [
                fresh_chains(
                    rng,
                    self.recipe,
                    pools[p],
                    self._source_of(history, p),
                    gamma.item(p),
                    chains,
                    length,
                )
                for p in each_of(range(len(pools)))
            ]
            z, info = jax.tree.map(lambda *x: np.stack(x, axis=2), *(x[:2] for x in found))
            yield Draws(z, info, np.array([x.faults for x in found], np.int32))

    @np.errstate(all="ignore")
    def learnt(self, history: History, before: History) -> "Pools":
        weighed, due = {}, {}
        for posterior in history.changed_since(before):
            state, rows = self.pools[posterior], history.sizes.item(posterior)
            source = self._source_of(history, posterior)
            is_few = state.rows == before.sizes[posterior] and rows - state.rows <= WINDOW
            if is_few and pool.can_be_weighed(state, source.target.density):
                new = every_row(history, posterior, state.rows, rows), source.target.gamma
                state = pool.weighed(state, -source.energy([new])(state.chains.z)[:, ENERGY], rows)
            if pool.needs_settling(state, rows) or _is_urgent(state, history, before, posterior):
                due[posterior] = state
            else:
                weighed[posterior] = state
        return self._with(weighed, due, history)

    def _with(self, weighed: dict[int, Pool], due: dict[int, Pool], history: History) -> "Pools":
        now = self._replace(pools=replaced(self.pools, weighed))
        return now._with_moved(self._each_settled(due, history)) if due else now

    def _of_row(self, posterior: int, row: Tree, weight: float) -> np.ndarray:
        """The log likelihood of one row at each chain."""
        evaluator, z = self.evaluator, self.pools[posterior].chains.z
        given = evaluator.params_of(posterior), z, row
        terms = evaluator.programs.log_likelihood.unguarded((len(z),), *given)[0].astype(float)
        if not self.recipe.output_noise:
            weight *= evaluator.targets.gamma.item(posterior)
        return terms if weight == 1 else weight * terms

    def learnt_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> "Pools":
        recipe, evaluator, entropy, pools, due, faults, first_due, clock = self
        state, rows = pools[posterior], history.sizes.item(posterior)
        if state.rows == rows - 1 and pool.can_be_weighed(state, evaluator.model.density):
            state = pool.weighed(state, self._of_row(posterior, row, weight), rows)
        if pool.needs_settling(state, rows) or _is_urgent(state, history, before, posterior):
            return self._with_moved({posterior: self._settled(state, history, posterior)})
        pools = (*pools[:posterior], state, *pools[posterior + 1 :])
        return Pools(recipe, evaluator, entropy, pools, due, faults, first_due, clock)

    def faded(self, history: History, before: History, fade: Fade) -> "Pools":
        weighed: dict[int, Pool] = {}
        due: dict[int, Pool] = {}
        for posterior in fade.posteriors(history):
            state = self._faded(history, before, fade, posterior)
            if state is None:
                state = pool_fading.restarted(self.pools[posterior], self.recipe.first_batch)
            (weighed if state.life > 0 else due)[posterior] = state
        return self._with(weighed, due, history)

    def _faded(self, history: History, before: History, fade: Fade, posterior: int) -> Pool | None:
        state, changed = self.pools[posterior], fade.rows.get(posterior)
        if not pool.can_be_weighed(state, self.evaluator.model.density):
            return None

        def of_all_rows() -> np.ndarray:
            given = self._aged(state, before, posterior), self._source_of(before, posterior)
            return pool_fading.log_likelihood(*given, self.recipe.first_batch)

        def of_changes() -> np.ndarray | float:
            if changed is None:
                return 0.0
            if len(changed.places) == 1:
                row = each(itemgetter(changed.places.item()), history.buffers.data)
                return self._of_row(posterior, row, changed.weights.item())
            source = self._source_of(history, posterior)
            return -source.energy([(changed, source.target.gamma)])(state.chains.z)[:, ENERGY]

        kept = history.mass(posterior) / (before.mass(posterior) or 1)
        return pool_fading.faded(state, before.age, kept, fade.factor, of_all_rows, of_changes)

    def compacted(self, history: History, before: History, afresh: Collection[int]) -> "Pools":
        kept, due, blank = {}, {}, self._unstarted().chains.anchor
        for p in np.flatnonzero(before.sizes).tolist():
            state = self.pools[p]
            rows = state.rows - before.sizes.item(p) + history.sizes.item(p)
            if p in afresh or rows <= 0:
                due[p] = pool_fading.restarted(state, self.recipe.first_batch)
                continue
            fading, anchor = state.fading, state.chains.anchor
            kept[p] = state._replace(rows=rows, fading=fading and fading._replace(age=history.age))
            if anchor is not None and anchor.since:
                # A new anchor takes a pass over all rows, which no decision should wait for.
                due[p] = kept[p]._replace(chains=state.chains._replace(anchor=blank))
        return self._with(kept, due, history)

    def merged(self, before: "Pools", latest: "Pools") -> "Pools":
        learnt = {p: x for p, x in enumerate(self.pools) if x is not before.pools[p]}
        moved = {p: x for p, x in learnt.items() if x.chains is not before.pools[p].chains}
        now = latest._with_moved(moved)
        return now._replace(pools=replaced(now.pools, learnt))

    def regrouped(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> "Pools":
        size, now = evaluator.model.n_posteriors, self._replace(evaluator=evaluator)
        pools = [self.pools[p]._replace(life=self.due.item(p) - self.clock) for p in kept.tolist()]
        idle = {evaluator.alike[p]: x for p, x in enumerate(pools) if not history.sizes[p]}
        new = {
            p: None if history.sizes[p] else idle.get(evaluator.alike[p])
            for p in range(len(kept), size)
        }
        unstarted = now._unstarted()
        begun = now._each_settled({p: unstarted for p, x in new.items() if x is None}, history)
        return now._of([*pools, *(x or begun[p] for p, x in new.items())])

    def carried(self, recipe: Recipe, evaluator: Evaluator, history: History, arms: int) -> "Pools":
        (state,), now = self.pools, self._replace(recipe=recipe, evaluator=evaluator)
        blank, chains = now._unstarted(), state.chains
        rng = np.random.default_rng([self.entropy, 2**32 + arms, chains.moves])
        if len(blank.weights) != len(state.weights):
            chosen = pick(
                state.cumulative, (rng.random() + np.arange(size := len(blank.weights))) / size
            )
            effort = chains.effort._replace(diverged=chains.effort.diverged[chosen])
            chains = chains._replace(z=chains.z[chosen], effort=effort)
            state = blank._replace(rows=state.rows)
        z = now._source_of(history, 0).completed(
            rng, added_arms.carried(chains.z, self.evaluator, evaluator, arms)
        )
        anchor = chains.anchor if z.shape == chains.z.shape else blank.chains.anchor
        life = self.due.item(0) - self.clock
        fading = state.fading and state.fading._replace(base=np.full(len(z), np.nan))
        chains = chains._replace(z=z, anchor=anchor)
        return now._of([state._replace(chains=chains, life=life, fading=fading)])

    def _of(self, pools: list[Pool]) -> "Pools":
        blank = self._replace(pools=tuple(pools), due=np.zeros(len(pools), int), faults=None)
        return blank._with_moved(dict(enumerate(pools)))

    def warm_up(self, history: History) -> None:
        source, z = self._source_of(history, 0), self.pools[0].chains.z
        source.start(np.random.default_rng(0), len(z))
        # With a row, since XLA finishes a loop's code when it first runs it.
        evaluate = source.energy([(Selection(np.zeros(1, int), np.ones(1)), 1.0)], 1.0)
        with np.errstate(all="ignore"):
            chains = Chains(z.astype(float), evaluate(z))
            centres, chains = centring.fitted(source.target, chains, self.pools[0].weights)
            centring.placed(source.target, centres, chains.z)
        given = source.target.params, z, history.first(0)
        self.evaluator.programs.log_likelihood((len(z),), *given)

    def _blank(self, is_fading: bool) -> Pool:
        blank = self._unstarted()
        return blank._replace(fading=pool_fading.unfaded(blank, Age())) if is_fading else blank

    def _stacked(self, pools: Sequence[Pool], is_fading: bool = False) -> Pool:
        def stacked(like: Any, *leaves: Any) -> np.ndarray:
            return np.array(leaves, np.result_type(like)).reshape(len(leaves), *np.shape(like))

        return jax.tree.map(stacked, self._blank(is_fading), *pools)

    def _unstacked(self, stacked: Pool, place: int) -> Pool:
        def leaf(like: Any, column: np.ndarray) -> Any:
            own = np.asarray(column[place], np.result_type(like))
            return own if own.ndim else own.item()

        own = jax.tree.map(leaf, self._blank(stacked.fading is not None), stacked)
        return own._replace(cumulative=own.cumulative / own.cumulative[-1])

    def state(self) -> Tree:
        return self._stacked(self.pools)._replace(life=self.due - self.clock)

    def resumed(self, state: Tree, history: History) -> "Pools":
        def of(posterior: int) -> Pool:
            own = self._unstacked(state, posterior)
            # In a simulation, a pool puts off tempering until its next draw.
            is_behind = pool.is_behind(own, history.sizes.item(posterior)) or not own.chains.moves
            return self._settled(own, history, posterior) if is_behind else own

        return self._of([of(p) for p in range(len(self.pools))])

    def saved(self, history: History) -> Tree:
        """A pool with no rows follows from its number of moves."""
        used = [self.pools[p] for p in np.flatnonzero(history.sizes)]
        if history.is_weighted:
            used = [
                x._replace(fading=x.fading or pool_fading.unfaded(x, history.age)) for x in used
            ]
        return {
            "pools": self._stacked(used, history.is_weighted),
            "moves": np.array([x.chains.moves for x in self.pools], np.int64),
            "life": self.due - self.clock,
        }

    def loaded(self, saved: Tree, history: History) -> "Pools":
        blank, used = self._unstarted(), np.flatnonzero(history.sizes).tolist()
        idle = {
            p: blank._replace(
                chains=blank.chains._replace(moves=max(saved["moves"].item(p) - 1, 0))
            )
            for p in np.flatnonzero(history.sizes == 0).tolist()
        }
        pools = self._each_settled(idle, history)
        pools |= {p: self._unstacked(saved["pools"], place) for place, p in enumerate(used)}
        return self._of([pools[p]._replace(life=x) for p, x in enumerate(saved["life"].tolist())])
