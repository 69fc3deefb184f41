"""Long runs of NumPyro's NUTS on all rows, from dispersed starts."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ppl_bandits._utils import _progress
from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream, as_key, key_from
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import MAX_ROWS, Rows, capacity_for, stretch
from ppl_bandits.diagnostics.measures import mixing
from ppl_bandits.langevin import centring
from ppl_bandits.langevin.centring import Centring
from ppl_bandits.langevin.energy import starting_draws
from ppl_bandits.model.hierarchy import hierarchy_of
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import potential
from ppl_bandits.samplers.newton import MAX_PARAMETERS, fit_laplace
from ppl_bandits.samplers.whitening import Whitening

_WARMUP = 400
# With more parameters, the warm-up's draws are too few to improve on Laplace's correlations.
_MAX_DENSE = 20

CHAINS = 8
_MAX_R_HAT = 1.02
# Sound chains this far apart would still disagree after the longer run.
_HOPELESS_R_HAT = 1.1
_FITTED_TO = 256
# A draw of a very wide prior can lie too far out for any sampler to come back from.
_USABLE_ENERGY = 1e8


class Effort(NamedTuple):
    acceptance: float
    thinning: int


USUAL = Effort(0.8, 1)
_CAREFUL = Effort(0.97, 4)


class Checked(NamedTuple):
    """Unconstrained draws with leading axes (chain, draw), and the grounds for trusting them."""

    z: np.ndarray
    diverged: np.ndarray
    r_hat: float
    ess: float

    def doubts(self, least_effective_share: float = 0.1) -> list[str]:
        found = []
        if not self.r_hat <= _MAX_R_HAT:
            found.append(f"its chains disagree (R-hat {self.r_hat:.2f})")
        if not self.ess >= least_effective_share * self.diverged.size:
            found.append(f"its {self.diverged.size:,} draws are worth only {self.ess:,.0f}")
        # As in Stan, one is enough: it may be all that shows of a region that is missed.
        if self.diverged.any():
            found.append(f"{np.count_nonzero(self.diverged):,} of its draws diverged")
        return found


def checked_draws(stream: Stream, target: Target, rows: Rows, length: int) -> Checked:
    """Several chains on one posterior, run again with more care if there is doubt of them."""

    def attempt(effort: Effort, centres: Centring) -> Checked:
        runs = [
            chain(length, stream.take(), target, rows, effort, centres, number % 2 == 1)
            for number in _progress.each_of(range(CHAINS))
        ]
        z, diverged = (np.stack(part) for part in zip(*runs, strict=True))
        mixed = mixing(z)
        return Checked(z, diverged, mixed["r_hat"].max(), mixed["ess"].min())

    first = attempt(USUAL, {})
    if not first.doubts(0.25):
        return first
    if hierarchy_of(target) is not None:
        z = first.z.reshape(-1, target.dim)
        return attempt(_CAREFUL, _centring(target, rows, z[:: max(len(z) // _FITTED_TO, 1)]))
    hopeless = first.r_hat > _HOPELESS_R_HAT and first.diverged.mean() < 0.05
    return first if hopeless else attempt(_CAREFUL, {})


@compiled(static_argnums=(), runs_once=True)
def _centring(target: Target, rows: Rows, z: jax.Array) -> Centring:
    """Coordinates with no funnel, from the reference's own draws. They change no posterior."""
    gradients = jax.lax.map(lambda z: jax.grad(potential.total_energy)(z, target, rows), z)
    hierarchy = hierarchy_of(target)
    assert hierarchy is not None
    return centring.fit(hierarchy, target, z.T, gradients.T, jnp.full(len(z), 1 / len(z)))[0]


def distinct_rows(history: History) -> list[Rows]:
    """Each posterior's rows, with identical ones collapsed so that click data cost little."""
    parts = [_collapsed(*history.take(history.places(p))) for p in range(len(history.sizes))]
    starts = np.cumsum([0] + [len(own) for _, own in parts])
    # With room to spare, so that the same compiled code serves as the rows grow.
    spare = capacity_for(starts[-1], jax.tree.map(itemgetter(0), history.buffers.data)) - starts[-1]

    def joined(*columns: np.ndarray) -> np.ndarray:
        column = np.concatenate(columns)
        return np.concatenate([column, np.ones((spare, *column.shape[1:]), column.dtype)])

    data, counts = jax.device_put(jax.tree.map(joined, *parts))
    return [
        stretch(data, counts, int(start), len(own), min(int(own.sum()), MAX_ROWS))
        for start, (_, own) in zip(starts, parts, strict=False)
    ]


def _collapsed(data: Tree, counts: np.ndarray) -> tuple[Tree, np.ndarray]:
    if not len(counts):
        return data, counts
    table = np.hstack([column.reshape(len(counts), -1) for column in jax.tree.leaves(data)])
    _, firsts, kinds = np.unique(table, axis=0, return_index=True, return_inverse=True)
    totals = np.bincount(kinds.ravel(), counts).astype(counts.dtype)
    return jax.tree.map(lambda column: column[firsts], data), totals


class _Coordinates(NamedTuple):
    """They change how fast NUTS mixes, and not what it converges to.

    A hierarchy has both kinds at hand, so that NUTS is compiled once for both attempts.
    """

    whitening: Whitening | None
    centres: Centring
    are_centred: bool

    def place(self, target: Target, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The point in the model's own coordinates, and the log Jacobian up to a constant."""

        def whitened(u: jax.Array) -> tuple[jax.Array, jax.Array]:
            return u if self.whitening is None else self.whitening.at(u), jnp.zeros(())

        if not self.centres:
            return whitened(u)
        centred = partial(centring.with_log_jacobian, target, self.centres)
        return jax.lax.cond(self.are_centred, centred, whitened, u)


def chain(
    length: int,
    key: np.ndarray,
    target: Target,
    rows: Rows,
    effort: Effort,
    centres: Centring,
    from_the_prior: bool,
) -> tuple[jax.Array, jax.Array]:
    """`length` unconstrained draws, and the share of transitions behind each that diverged.

    The chain finds its way from a draw of the prior, or else from around the prior's middle.
    """
    rng, dim = np.random.default_rng(key), target.dim
    u = np.asarray(target.prior_centre()) + rng.uniform(-2, 2, dim)
    if centres:
        own = target.density.places_of(centres)
        u[own] = rng.uniform(-2, 2, len(own))
    elif from_the_prior:
        drawn, energy = jax.device_get(_prior_draw(key_from(rng), target, rows))
        if abs(energy) < _USABLE_ENERGY:
            u = drawn

    whitening = Whitening(u, np.eye(dim)) if dim <= MAX_PARAMETERS else None  # type: ignore[arg-type]
    if whitening is not None and not centres:
        whitening, u = _laplace(target, rows, whitening), rng.uniform(-1, 1, dim)
    coordinates = _Coordinates(whitening, centres or centring.unfitted(target), bool(centres))
    return _draws(length, key_from(rng), target, rows, effort, coordinates, u)


@compiled(static_argnums=(), runs_once=True)
def _prior_draw(key: jax.Array, target: Target, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """A draw of the prior, and the posterior's energy there."""
    z = starting_draws(target, as_key(key), 1)[0]
    return z, potential.total_energy(z, target, rows)


@compiled(static_argnums=())
def _laplace(target: Target, rows: Rows, start: Whitening) -> Whitening:
    return fit_laplace(target, potential.posterior_of(target, rows), start)[0]


@compiled
def _draws(
    length: int,
    key: jax.Array,
    target: Target,
    rows: Rows,
    effort: Effort,
    coordinates: _Coordinates,
    start: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    def energy(u: jax.Array) -> jax.Array:
        z, log_jacobian = coordinates.place(target, u)
        return potential.total_energy(z, target, rows) - log_jacobian

    kernel = numpyro.infer.NUTS(
        potential_fn=energy,
        dense_mass=target.dim <= _MAX_DENSE,
        target_accept_prob=effort.acceptance,
    )

    def step(i: jax.Array, carry: Tree) -> Tree:
        state, draws, diverged = carry
        state = kernel.sample(state, (), {})
        z, _ = coordinates.place(target, state.z)
        slot = jnp.maximum(i, 0) // effort.thinning
        share = ((i >= 0) & state.diverging) / effort.thinning
        return state, draws.at[slot].set(z), diverged.at[slot].add(share)

    empty = jnp.zeros((length, target.dim)), jnp.zeros(length)
    state = kernel.init(as_key(key), _WARMUP, start, (), {})
    return jax.lax.fori_loop(-_WARMUP, length * effort.thinning, step, (state, *empty))[1:]
