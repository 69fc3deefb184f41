"""A NumPyro model as pools use it. It is compiled once, for any number of rows and of pools."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import compile_ahead, compiled
from ppl_bandits._utils._numerics import Tree, aligned, each, zeros_like
from ppl_bandits._utils._streams import as_key
from ppl_bandits.langevin import centring, energy
from ppl_bandits.langevin.centring import Centred
from ppl_bandits.langevin.energy import Chains, Energy, Parts
from ppl_bandits.langevin.lanes import for_each_pool, in_lanes, lanes_for
from ppl_bandits.model.hierarchy import Hierarchy, hierarchy_of
from ppl_bandits.model.programs import Programs
from ppl_bandits.model.target import Target, params_of, row_log_likelihood

# A lane sums so many rows in the model's precision, and lanes are added up in float64.
_ROWS_IN_A_LANE, _FEWEST_TILES_IN_A_LANE = 1024, 4
_FULL_LANES_IN_A_CALL = 4
# The rows of more calls than this are gathered at each evaluation, so that none are held twice.
_CALLS_KEPT = 8


class Terms(NamedTuple):
    """One pool's energy: the rows at some places with their weights, and three powers.

    Those are the powers of the prior, the starting law, and the prior of a hierarchy's effects.
    """

    posterior: int
    places: np.ndarray
    weights: np.ndarray
    prior: float = 0.0
    base: float = 0.0
    effects: float = 0.0


class CompiledModel:
    """`targets` are stacked over one run's posteriors, and those of further runs repeat them."""

    def __init__(self, programs: Programs, targets: Target, chains: int) -> None:
        self.programs, self.targets, self.density = programs, targets, targets.density
        self.chains, self.dtype = chains, targets.gamma.dtype
        self.params_of = partial(params_of, targets)
        self.lanes = lanes_for(self.density.dim, chains)
        self._others: dict[int, CompiledModel] = {}
        self._is_compiled = False

    def __getstate__(self) -> dict[str, Any]:
        # A hierarchy holds a trace, which cannot be pickled. It is found again when it is needed.
        return {name: x for name, x in vars(self).items() if name != "_hierarchy"}

    def with_chains(self, chains: int) -> "CompiledModel":
        if chains not in self._others:
            self._others[chains] = CompiledModel(self.programs, self.targets, chains)
        return self._others[chains]

    def gamma(self, posterior: int) -> float:
        return self.targets.gamma.item(posterior % len(self.targets.gamma))

    def gammas(self, posteriors: np.ndarray) -> np.ndarray:
        return np.take(self.targets.gamma, posteriors % len(self.targets.gamma))

    def targets_of(self, posteriors: Any) -> Target:
        own = itemgetter(np.asarray(posteriors) % len(self.targets.gamma))
        return Target(self.density, each(own, self.targets.params), own(self.targets.gamma))

    def compile(self, data: Tree) -> None:
        def rehearsal() -> None:
            z = self.start(np.random.default_rng(0), [0])
            energy = self.energy(data, [Terms(0, np.zeros(0, int), np.zeros(0))])
            if centred := self.centred([0], energy, Chains(z, energy(z)), z[:, 0]):
                centred[0].placed(z)

        if not self._is_compiled:
            compile_ahead(rehearsal)
            self._is_compiled = True

    def start(self, rng: np.random.Generator, posteriors: Sequence[int]) -> np.ndarray:
        shape = len(posteriors), self.density.dim, self.chains
        return self.completed(rng, posteriors, np.full(shape, np.nan, self.dtype))

    def completed(
        self, rng: np.random.Generator, posteriors: Sequence[int], kept: np.ndarray
    ) -> np.ndarray:
        """These chains, with their NaN entries drawn from the prior given the others."""
        keys = rng.integers(2**32, size=(len(posteriors), 2), dtype=np.uint32)
        given = self.targets_of(posteriors).params, keys, kept
        return for_each_pool(_starting_draws, self.programs, given, self.lanes, runs_once=True)

    def log_likelihoods(self, posterior: int, z: np.ndarray, rows: Tree) -> np.ndarray:
        given = self.params_of(posterior), z.T.astype(self.dtype)[:, None], rows
        lanes = z.shape[1], len(jax.tree.leaves(rows)[0])
        return self.programs.log_likelihood(lanes, *given)[0].astype(float)

    def of_each_row(self, posteriors: np.ndarray, z: np.ndarray, rows: Tree) -> np.ndarray:
        """The log likelihoods (row, chain), where each row has its own posterior and positions.

        `z` has the axes (row, chain, parameter). The caller keeps NumPy from warning.
        """
        program = self.programs.log_likelihood
        if not program.is_translated:
            given = self.targets_of(posteriors).params, z, rows
            return for_each_pool(_of_one_row, self.programs, given, self.lanes)
        given = self.params_of(posteriors[:, None]), z, each(itemgetter(np.s_[:, None]), rows)
        return program.unguarded(z.shape[:2], *given)[0]

    def energy(self, data: Tree, terms: Sequence[Terms]) -> Energy:
        return _TiledEnergy(self, data, terms)

    @cached_property
    def _hierarchy(self) -> Hierarchy | None:
        return hierarchy_of(self.targets_of(0))

    @property
    def has_hierarchy(self) -> bool:
        return self._hierarchy is not None

    def centred(
        self, posteriors: Sequence[int], energy: Energy, chains: Chains, weights: np.ndarray
    ) -> tuple[Centred, Chains] | None:
        if self._hierarchy is None:
            return None
        targets = self.targets_of(posteriors)
        return centring.centred(self._hierarchy, targets, energy, chains, weights)


def _starting_draws(programs: Programs, params: Tree, key: jax.Array, kept: jax.Array) -> jax.Array:
    target = Target(programs.density, params, jnp.ones(()))
    return energy.starting_draws(target, as_key(key), kept.shape[1], kept.T).T


def _of_one_row(programs: Programs, params: Tree, z: jax.Array, row: Tree) -> jax.Array:
    return jax.vmap(lambda z: row_log_likelihood(programs.density, params, z, row))(z)


@compiled
def _energies(
    programs: Programs, z: jax.Array, params: Tree, tiles: Tree, weights: jax.Array, plan: jax.Array
) -> jax.Array:
    """`plan` has a column for each lane: whether it is filled, its tiles' range, and its powers."""
    (is_filled, firsts, stops), powers = plan[:3], plan[3:]

    def fill(lane: jax.Array, results: jax.Array) -> jax.Array:
        target = Target(programs.density, jax.tree.map(itemgetter(lane), params), jnp.ones(()))
        own = energy.by_site(programs.density, z[lane])

        def add(tile: jax.Array, total: Parts) -> Parts:
            data = jax.tree.map(itemgetter(tile), tiles)
            return total.plus(energy.of_rows(target, own, data, weights[tile]))

        nothing = zeros_like(Parts(z[0, 0], z[0, 0], own))
        of_prior = partial(energy.of_prior, target, own, *powers[:, lane])
        total = jax.lax.cond(powers[:, lane].any(), of_prior, lambda: nothing)
        total = jax.lax.fori_loop(firsts[lane].astype(int), stops[lane].astype(int), add, total)
        return results.at[lane].set(total.joined(programs.density))

    blank = jnp.zeros((len(z), 2 + z.shape[1], z.shape[2]), z.dtype)
    return jax.lax.fori_loop(0, is_filled.sum().astype(int), fill, blank)


class _Lane(NamedTuple):
    """The rows from `start` to `stop` of one pool's terms."""

    pool: int
    start: int
    stop: int


class _TiledEnergy:
    """Each pool's rows are cut into tiles of one length, and its last tile is padded."""

    def __init__(self, model: CompiledModel, data: Tree, terms: Sequence[Terms]) -> None:
        self._model, self._data, self._terms = model, data, terms
        self._tile = energy.tile_length(model.density)
        self._lane_rows = max(_ROWS_IN_A_LANE, _FEWEST_TILES_IN_A_LANE * self._tile)
        self._tiles = min(_FULL_LANES_IN_A_CALL, model.lanes) * self._lane_rows // self._tile
        self._calls = list(self._planned_calls())
        self._positions = aligned((model.lanes, model.density.dim, model.chains), model.dtype)
        self._kept = [self._arguments(lanes) for lanes in self._calls[:_CALLS_KEPT]]

    def only(self, pools: list[int]) -> "_TiledEnergy":
        return _TiledEnergy(self._model, self._data, [self._terms[pool] for pool in pools])

    def _planned_calls(self) -> Iterator[list[_Lane]]:
        lanes: list[_Lane] = []
        room = self._tiles
        for pool, terms in enumerate(self._terms):
            # A pool with no rows still needs a lane for its prior.
            for start in range(0, len(terms.places) or 1, self._lane_rows):
                stop = min(start + self._lane_rows, len(terms.places))
                tiles = -((start - stop) // self._tile)
                if tiles > room or len(lanes) == self._model.lanes:
                    yield lanes
                    lanes, room = [], self._tiles
                lanes.append(_Lane(pool, start, stop))
                room -= tiles
        yield lanes

    def _arguments(self, lanes: list[_Lane]) -> tuple[Tree, ...]:
        model, tile, used = self._model, self._tile, 0
        places, weights = (
            np.empty(self._tiles * tile, int),
            aligned((self._tiles * tile,), model.dtype),
        )
        plan = []
        for pool, start, stop in lanes:
            terms, filled = self._terms[pool], used + stop - start
            end = filled + (start - stop) % tile
            if filled > used:
                places[used:filled], places[filled:end] = (
                    terms.places[start:stop],
                    terms.places[start],
                )
                weights[used:filled], weights[filled:end] = terms.weights[start:stop], 0
            powers = (0, 0, 0) if start else (terms.prior, terms.base, terms.effects)
            plan.append((1, used // tile, end // tile, *powers))
            used = end

        def tiled(column: np.ndarray) -> np.ndarray:
            room = aligned((self._tiles * tile, *column.shape[1:]), column.dtype)
            column.take(places[:used], 0, room[:used], "clip")
            return room.reshape(self._tiles, tile, *column.shape[1:])

        table = np.zeros((6, model.lanes), model.dtype)
        table.T[: len(plan)] = plan
        if params := model.targets.params:
            own = model.targets_of([self._terms[x.pool].posterior for x in lanes])
            params = each(partial(in_lanes, lanes=model.lanes), own.params)
        return params, each(tiled, self._data), weights.reshape(-1, tile), table

    def __call__(self, z: np.ndarray) -> np.ndarray:
        model, positions = self._model, self._positions
        total = np.zeros((len(z), 2 + z.shape[1], z.shape[2]))
        for number, lanes in enumerate(self._calls):
            arguments = self._kept[number] if number < _CALLS_KEPT else self._arguments(lanes)
            pools = slice(lanes[0].pool, lanes[-1].pool + 1)
            is_a_lane_each = pools.stop - pools.start == len(lanes)
            positions[: len(lanes)] = z[pools] if is_a_lane_each else z[[x.pool for x in lanes]]
            found = np.asarray(_energies(model.programs, positions, *arguments))
            if is_a_lane_each:
                total[pools] += found[: len(lanes)]
            else:
                for lane, part in zip(lanes, found, strict=False):
                    total[lane.pool] += part
        return total
