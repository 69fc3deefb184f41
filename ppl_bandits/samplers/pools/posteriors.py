"""A stack of pools as `Posteriors`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.data.history import History
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.compiled_model import CompiledModel, Terms
from ppl_bandits.langevin.energy import Chains
from ppl_bandits.model import added_arms
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.samplers.chances import LONGEST_SLATE, chance_if_independent, chance_if_joint
from ppl_bandits.samplers.pools import discounting, items, replacing, saved, weighing, withdrawing
from ppl_bandits.samplers.pools.fresh_draws import fresh_chains, output_noise
from ppl_bandits.samplers.pools.item_chances import chances_of_slate
from ppl_bandits.samplers.posteriors import Change, Draws, Dropped, Replaced, Served, blocks
from ppl_bandits.samplers.protocol import chain_target
from ppl_bandits.smc import deferral, tempering
from ppl_bandits.smc.pool import Pool, Recipe
from ppl_bandits.smc.stack import Discounts, Stack
from ppl_bandits.smc.weights import resampled

if TYPE_CHECKING:
    from ppl_bandits.samplers.langevin import ULA

# Every decision ages every pool. Past so many arms it ages each by less, so that the moves for
# age cost no more with any number of arms.
_ARMS_AT_FULL_AGE = 32
# A pool whose moves are dear serves longer: a draw for so many gradients of one row at one chain.
_WORK_A_DRAW = 2**16
# Pools that would be due within so many decisions come along, so that moves are few and wide.
_NEARLY_DUE = 32
# So do those with under this effective share, when rows have made another due.
_NEARLY_UNEVEN = 0.4
# A move in a decision keeps its reference points for longer, since new ones read all rows.
_PATIENCE = 2.0
_EVERY_POOL = slice(None)


class Design(NamedTuple):
    """All that stays the same while a stack learns. Moves' random numbers follow from `entropy`."""

    sampler: "ULA"
    evaluator: Evaluator
    model: CompiledModel
    recipe: Recipe
    entropy: int
    redraws_effects: bool

    @classmethod
    def of(cls, sampler: "ULA", evaluator: Evaluator, entropy: int) -> "Design":
        targets, dim = (
            chain_target(evaluator.targets, sampler.output_noise),
            evaluator.model.density.dim,
        )
        model = CompiledModel(evaluator.programs, targets, sampler.chains(dim))
        recipe = Recipe.of(model, sampler, sampler._first_batch(dim))
        recipe = recipe._replace(allows_fixed_effort=sampler._allows_fixed_effort)
        redraws = recipe.regime.is_large and evaluator.model.joint and not sampler.output_noise
        return cls(sampler, evaluator, model, recipe, entropy, redraws)

    def with_effects(
        self, rng: np.random.Generator, history: History, posterior: int, pool: Pool
    ) -> Pool:
        if not self.redraws_effects:
            return pool
        given = rng, self.evaluator, self.model, history, posterior, pool
        return items.with_effects(*given, self.sampler.item_temperature)


class Pools(NamedTuple):
    """Posteriors of one run that have no rows, and are `alike` in the evaluator, are one pool."""

    design: Design
    stack: Stack

    @property
    def advice(self) -> str:
        return problems.POOL_ADVICE

    @property
    def is_large(self) -> bool:
        return self.design.recipe.regime.is_large

    @property
    def is_sharpened(self) -> bool:
        design, stack = self
        if design.redraws_effects and design.sampler.item_temperature != 1:
            return True
        faults = stack.moved.faults
        rough = [] if faults is None else problems.has(faults, "rough").nonzero()[0].tolist()
        return any(stack.pool(pool).stepping is not None for pool in rough)

    @classmethod
    def begin(cls, sampler: "ULA", evaluator: Evaluator, history: History, entropy: int) -> "Pools":
        design, everyone = Design.of(sampler, evaluator, entropy), np.arange(len(history.sizes))
        blank = cls(design, Stack.of([design.recipe.unstarted()], 0 * everyone))
        # A prior that has to be tempered to is left until it is needed, which it may never be.
        is_drawn = design.model.density.prior_can_be_drawn & (design.model.gammas(everyone) == 1)
        return blank._moved(history, everyone[is_drawn | (history.sizes > 0)])

    def _moved(
        self,
        history: History,
        due: np.ndarray,
        lost: np.ndarray | None = None,
        patience: float = 1.0,
        thorough: bool = False,
    ) -> "Pools":
        """With the pools that are `due` moved together, and any that are `lost` begun again."""
        recipe, stack = self.design.recipe, self.stack
        if len(due) and self.is_large and deferral.is_deciding():
            # A pool with no chains that are fit to serve has to be moved all the same.
            can_wait = stack.moved.row_limits[due] >= 0
            stack, due = stack.left_due(due[can_wait]), due[~can_wait]
        pools = due if lost is None else np.concatenate([due, lost])
        if not len(pools):
            return self if stack is self.stack else Pools(self.design, stack)
        firsts, which = self._distinct(history, pools)
        given = {
            pool: stack.pool(pool) if place < len(due) else recipe.unstarted()
            for place, pool in zip(firsts.tolist(), pools[firsts].tolist(), strict=True)
        }
        first = pools.item(0)
        rng = np.random.default_rng([self.design.entropy, first, stack.moved.moves.item(first)])
        moved = tempering.temper(rng, recipe, history, given, thorough=thorough, patience=patience)
        moved = {p: self.design.with_effects(rng, history, p, x) for p, x in moved.items()}
        work = np.array([x.stats.gradients * x.stats.rows_read for x in moved.values()])
        draws = np.maximum(
            recipe.regime.draws_between_moves(history.sizes[pools[firsts]]),
            work * (recipe.model.chains / _WORK_A_DRAW),
        )
        # At random, so that the pools of a load do not all fall due at once.
        draws *= rng.uniform(2 / 3, 4 / 3, len(draws))
        return Pools(self.design, stack.with_moved(pools, list(moved.values()), which, draws))

    def _distinct(self, history: History, pools: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places in `pools` of those with a move of their own, and which move each takes."""
        is_idle = history.sizes[pools] == 0
        if len(pools) == 1 or not is_idle.any():
            return (places := np.arange(len(pools))), places
        alike = self.design.evaluator.alike
        own = pools % len(alike)
        kinds = np.where(is_idle, -1 - (pools - own + alike[own]), pools)
        return np.unique(kinds, return_index=True, return_inverse=True)[1:]

    def draw(
        self, rng: np.random.Generator, history: History, among: np.ndarray, size: int
    ) -> tuple["Pools", np.ndarray, np.ndarray | None]:
        design, stack = self
        ageing = min(1.0, _ARMS_AT_FULL_AGE / min(len(among), len(design.model.targets.gamma)))
        # A slice costs less than a list of every pool.
        chosen = _EVERY_POOL if len(among) == len(stack.rows) else among
        left = stack.draws_left[chosen]
        if left.item(left.argmin()) <= 0:
            stack = self._moved(
                history, among[left <= _NEARLY_DUE * ageing], patience=_PATIENCE
            ).stack
        uniforms, faults = rng.random((size, len(among))), stack.moved.faults
        z = stack.draws(chosen, uniforms, rng if design.redraws_effects else None)
        if design.sampler.output_noise:
            z += self._noise(rng, stack, among, size)
        after = Pools(design, stack.served(chosen, size * ageing))
        return after, z, None if faults is None else faults[among]

    def _noise(self, rng: np.random.Generator, stack: Stack, among: np.ndarray, size: int) -> Tree:
        gamma = self.design.evaluator.targets.gamma
        noise = output_noise(rng, stack.positions(among), stack.weights_of(among), size)
        return noise / np.sqrt(gamma[among % len(gamma), None])

    def sample(
        self, rng: np.random.Generator, history: History, among: np.ndarray, chains: int, size: int
    ) -> Iterator[Draws]:
        # Rows that are waiting are learnt first, and a pool that was cut short catches up.
        now = self._moved(history, among[self.stack.rows[among] < history.sizes[among]])
        if (faults := now.stack.moved.faults) is not None:
            now = now._moved(history, among[faults[among] & problems.BEHIND != 0], thorough=True)
        design, stack = now
        pools = {pool: stack.pool(pool) for pool in among.tolist()}
        for length in _progress.each_of(
            blocks(size, chains * len(among) * design.model.density.dim)
        ):
            drawn = fresh_chains(rng, design.recipe, history, pools, chains, length)
            if design.sampler.output_noise:
                drawn.z[...] += self._noise(rng, stack, among, chains * length).reshape(
                    drawn.z.shape
                )
            yield drawn

    def chances(self, stream: Stream, served: Served) -> Sequence[float] | None:
        (sampler, evaluator, model, *_), stack = self.design, self.stack
        if self.design.redraws_effects and (pool := stack.pool(0)).effects is not None:
            return chances_of_slate(stream.generator(), evaluator, pool, served)
        _, request, candidates, slate, guard = served
        is_too_long = len(slate) > LONGEST_SLATE and not evaluator.model.joint
        if guard or sampler.output_noise or is_too_long:
            return None
        pools, listed = evaluator.model.posteriors_of(candidates), candidates.tolist()
        chains, block, parts = stack.moved.chains, evaluator.draws_at_once(len(candidates)), []
        among = None if listed == list(range(evaluator.model.n_arms)) else candidates
        for start in range(0, model.chains, block):
            z = chains.columns[0][chains.places[pools], start : start + block]
            parts.append(evaluator.values(z.swapaxes(0, 1), request, (), among))
        values, weights = np.concatenate(parts), stack.weights_of(pools)
        if evaluator.model.joint:
            chance = partial(chance_if_joint, values, weights[0])
        else:
            chance = partial(chance_if_independent, np.ascontiguousarray(values.T), weights)
        return [chance(listed.index(arm), position) for position, arm in enumerate(slate)]

    def observe(self, history: History, before: History) -> "Pools":
        design, stack = self
        if history is before:
            return self._renewed(history)
        stack, due = weighing.with_rows(design.model, design.recipe.regime, stack, history, before)
        return Pools(design, stack)._moved_in_company(history, due)._renewed(history)

    def observe_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> "Pools":
        design, stack = self
        stack, is_due = weighing.with_row(
            design.model, design.recipe.regime, stack, history, before, posterior, row, weight
        )
        now = Pools(design, stack)
        if is_due:
            now = now._moved_in_company(history, np.array([posterior]))
        return now._renewed(history)

    def _renewed(self, history: History) -> "Pools":
        """With any moves made that a large model's decisions have left."""
        if not self.design.recipe.regime.is_large:
            return self
        is_due = (self.stack.draws_left <= 0) & (self.stack.moved.row_limits >= 0)
        return self._moved(history, is_due.nonzero()[0], patience=_PATIENCE)

    def _moved_in_company(
        self, history: History, due: np.ndarray, lost: np.ndarray | None = None
    ) -> "Pools":
        """As `_moved`, with the free lanes given to the pools whose weights are the most uneven."""
        pools = due if lost is None else np.concatenate([due, lost])
        if not (free := -len(pools) % self.design.model.lanes):
            return self._moved(history, due, lost)
        shares = self.stack.shares()
        shares[pools] = 1
        worst = shares.argsort()[:free]
        company = worst[shares[worst] < _NEARLY_UNEVEN]
        return self._moved(history, np.concatenate([due, company]), lost)

    def reweigh(self, history: History, before: History, change: Change) -> "Pools":
        design = self.design
        if isinstance(change, Dropped) and change.arm is not None:
            return self._without_arm(history, before, change.arm)
        if isinstance(change, Dropped):
            return self._without_dropped(history, before, change)
        if isinstance(change, Replaced):
            return self._with_replaced(history, before, change)
        found = discounting.discounted(
            design.model, design.recipe, self.stack, history, before, change
        )
        return Pools(design, found.stack)._moved_in_company(history, found.due, found.lost)

    def _with_replaced(self, history: History, before: History, change: Replaced) -> "Pools":
        if not len(pools := change.posteriors(history, before)):
            return self
        given = self.design.recipe, self.stack, history, before, pools, change.shared[pools]
        found = replacing.carried(*given)
        now = Pools(self.design, found.stack)._moved(history, found.behind, thorough=True)
        return now._moved_in_company(history, found.due, found.lost)

    def _without_dropped(self, history: History, before: History, dropped: Dropped) -> "Pools":
        stack, used = self.stack, before.sizes.nonzero()[0]
        rows = stack.rows - before.sizes + history.sizes
        is_lost = np.isin(used, list(dropped.changed)) | (rows[used] <= 0)
        # New reference points take a pass over all rows, which no decision should wait for.
        had_reference = np.array([stack.pool(p).reference is not None for p in used.tolist()], bool)
        stack = stack.without_references()
        # Each counts as moved, so that `merge` takes no pool that knows the rows' old places.
        moved = stack.moved._replace(moves=stack.moved.moves + (before.sizes > 0))
        now = Pools(self.design, stack._replace(moved=moved, rows=rows))
        return now._moved(history, used[had_reference & ~is_lost], used[is_lost])

    def _without_arm(self, history: History, before: History, arm: int) -> "Pools":
        design, pools = self.design, np.zeros(1, int)
        rng = np.random.default_rng([design.entropy, 2**34 + arm, self.stack.moved.moves.item()])
        given = design.evaluator, design.model, design.recipe, self.stack, history, before
        found = withdrawing.without_arm(rng, *given, arm)
        if found is None:
            return self._moved(history, pools[:0], pools)
        stack, is_due = found
        return Pools(design, stack)._moved(history, pools if is_due else pools[:0])

    def regroup(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> "Pools":
        design, stack = Design.of(self.design.sampler, evaluator, self.design.entropy), self.stack
        new = np.arange(len(kept), len(history.sizes))
        if not len(new):
            is_one_of_several_runs = len(stack.rows) > len(self.design.model.targets.gamma)
            stack = stack.picked(kept)
            is_renumbered = is_one_of_several_runs and history.is_weighted
            return Pools(design, stack.without_references() if is_renumbered else stack)
        # A new posterior with no rows shares the pool of any other that is like it.
        sources, idle = (
            np.full(len(history.sizes), -1),
            (history.sizes[: len(kept)] == 0).nonzero()[0],
        )
        sources[evaluator.alike[idle]] = kept[idle]
        sources = np.where(history.sizes[new] == 0, sources[evaluator.alike[new]], -1)
        stack = stack.picked(np.concatenate([kept, sources.clip(0)]))
        return Pools(design, stack)._moved(history, new[:0], new[sources < 0])

    def fork(self, history: History, entropy: int) -> "Pools":
        stack = self.stack.without_references() if history.is_weighted else self.stack
        stack = stack.picked(np.tile(np.arange(len(stack.rows)), history.runs))
        # Otherwise all runs would share the chains, and so the luck, of one pool.
        stack = stack._replace(draws_left=np.zeros(len(stack.rows)))
        return Pools(self.design._replace(entropy=entropy), stack)

    def merge(self, before: "Pools", latest: "Pools") -> "Pools":
        ours, first, theirs = self.stack, before.stack, latest.stack
        we_moved = ours.moved.moves != first.moved.moves
        ours = ours._replace(draws_left=np.where(we_moved, ours.draws_left, theirs.draws_left))
        is_untouched = ~we_moved & (ours.rows == first.rows)
        if ours.discounts is not None:
            is_untouched &= ours.discounts.kept == (first.discounts.kept if first.discounts else 1)
        if len(pools := (is_untouched & (theirs.moved.moves != first.moved.moves)).nonzero()[0]):
            _, firsts, which = np.unique(
                theirs.moved.chains.places[pools], return_index=True, return_inverse=True
            )
            moved = [theirs.pool(pool) for pool in pools[firsts].tolist()]
            ours = ours.with_moved(pools, moved, which, theirs.draws_left[pools[firsts]])
            moves = np.maximum(ours.moved.moves, theirs.moved.moves)
            ours = ours._replace(moved=ours.moved._replace(moves=moves))
        return Pools(self.design, ours)

    def save(self) -> dict[str, np.ndarray]:
        return saved.arrays_of(self.stack)

    def load(self, arrays: dict[str, np.ndarray], history: History) -> "Pools | None":
        if (found := saved.stack_of(arrays, self.design.recipe, len(history.sizes))) is None:
            return None
        stack, unstarted = found
        if self.design.redraws_effects and not len(unstarted) and not saved.tells_effects(arrays):
            rng = np.random.default_rng([self.design.entropy, 2**33])
            stack = stack.with_effects(0, self.design.with_effects(rng, history, 0, stack.pool(0)))
        return Pools(self.design, stack)._moved(history, unstarted)

    def with_arms_added(self, evaluator: Evaluator, history: History, arms: np.ndarray) -> "Pools":
        """For a joint model whose first arms are as these `arms` of the pool's own."""
        design, old = Design.of(self.design.sampler, evaluator, self.design.entropy), self.stack
        pool, chains = old.pool(0), design.model.chains
        rng = np.random.default_rng([design.entropy, 2**32 + len(arms), old.moved.moves.item()])
        if chains != len(pool.weights):
            (chosen,) = resampled(rng, pool.weights[None], chains)
            stats = pool.stats._replace(diverged=pool.stats.diverged[chosen])
            pool = pool._replace(
                z=pool.z[:, chosen], weights=np.full(chains, 1 / chains), stats=stats
            )
        kept = added_arms.carried(pool.z.T, self.design.evaluator, evaluator, arms)
        (z,) = design.model.completed(rng, [0], kept.T[None])
        if z.shape != old.pool(0).z.shape or len(arms) < self.design.evaluator.model.n_arms:
            # These know the parameters by their places.
            pool = pool._replace(reference=None, stepping=None, effects=None)
        pool = pool._replace(z=z)
        if pool.effects is not None:
            new = evaluator.index_of(slice(self.design.evaluator.model.n_arms, None))
            pool = items.with_new_arms(
                design.model, history, pool, new, design.sampler.item_temperature
            )
        else:
            pool = design.with_effects(rng, history, 0, pool)
        stack = Stack.of([pool], np.zeros(1, int))
        stack = stack._replace(
            moved=stack.moved._replace(moves=old.moved.moves),
            draws_left=old.draws_left,
            discounts=old.discounts and Discounts.none(1, chains)._replace(kept=old.discounts.kept),
        )
        return Pools(design, stack)

    def warm_up(self, history: History) -> None:
        """Compile all that drawing and learning can need."""
        model, pool = self.design.model, self.stack.pool(0)
        z, weights = pool.z[None].astype(float), pool.weights[None]
        model.start(np.random.default_rng(0), [0])
        # With a row, since XLA finishes a loop's code when it first runs it.
        energy = model.energy(history.buffers.data, [Terms(0, np.zeros(1, int), np.ones(1), 1.0)])
        if centred := model.centred([0], energy, Chains(z, energy(z)), weights):
            centred[0].placed(centred[1].z)
        given = model.params_of(0), self.stack.positions(0), history.first(0)
        model.programs.log_likelihood((model.chains,), *given)
        with np.errstate(all="ignore"):
            first = np.zeros(1, int)
            model.of_each_row(first, self.stack.positions(first), history.take(first)[0])
