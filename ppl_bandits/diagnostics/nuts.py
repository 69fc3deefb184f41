"""Long runs of NumPyro's NUTS on all rows, from dispersed starts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from ppl_bandits._utils import _progress
from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream, as_key
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import MAX_ROWS, Rows, stretch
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


@jax.jit
def _centring(target: Target, rows: Rows, z: jax.Array) -> Centring:
    """Coordinates with no funnel, from the reference's own draws. They change no posterior."""
    gradients = jax.lax.map(lambda z: jax.grad(potential.total_energy)(z, target, rows), z)
    hierarchy = hierarchy_of(target)
    assert hierarchy is not None
    return centring.fit(hierarchy, target, z.T, gradients.T, jnp.full(len(z), 1 / len(z)))[0]


def distinct_rows(history: History) -> list[Rows]:
    """Each posterior's rows, with identical ones collapsed so that click data cost little."""
    parts = [_collapsed(*history.take(history.places(p))) for p in range(len(history.sizes))]

    def joined(*columns: np.ndarray) -> np.ndarray:
        # As long as the store, so that the same compiled code serves as the rows grow.
        column = np.concatenate(columns)
        filler = np.ones(
            (len(history.buffers.weights) - len(column), *column.shape[1:]), column.dtype
        )
        return np.concatenate([column, filler])

    data, counts = jax.device_put(jax.tree.map(joined, *parts))
    starts = np.cumsum([0] + [len(own) for _, own in parts])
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


@compiled
def chain(
    length: int,
    key: jax.Array,
    target: Target,
    rows: Rows,
    effort: Effort,
    centres: Centring,
    from_the_prior: bool,
) -> tuple[jax.Array, jax.Array]:
    """`length` unconstrained draws, and the share of transitions behind each that diverged.

    The chain finds its way from a draw of the prior, or else from around the prior's middle.
    """
    start_key, prior_key, offset_key, chain_key = jax.random.split(as_key(key), 4)
    scatter = partial(jax.random.uniform, shape=(target.dim,), minval=-2, maxval=2)
    start, whitening = target.prior_centre() + scatter(start_key), None
    if centres:
        own = np.isin(np.arange(target.dim), target.density.places_of(centres))
        u = jnp.where(own, scatter(offset_key), start)
    else:
        drawn = starting_draws(target, prior_key, 1)[0]
        is_usable = abs(potential.total_energy(drawn, target, rows)) < _USABLE_ENERGY
        u = start = jnp.where(from_the_prior & is_usable, drawn, start)
    if not centres and target.dim <= MAX_PARAMETERS:
        # Coordinates change how fast NUTS mixes, and not what it converges to.
        whitening, _ = fit_laplace(
            target, potential.posterior_of(target, rows), Whitening.unit(start)
        )
        u = scatter(offset_key) / 2

    def place(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return centring.with_log_jacobian(
            target, centres, u if whitening is None else whitening.at(u)
        )

    def energy(u: jax.Array) -> jax.Array:
        z, log_jacobian = place(u)
        return potential.total_energy(z, target, rows) - log_jacobian

    kernel = numpyro.infer.NUTS(
        potential_fn=energy,
        dense_mass=target.dim <= _MAX_DENSE,
        target_accept_prob=effort.acceptance,
    )

    def step(i: jax.Array, carry: Tree) -> Tree:
        state, draws, diverged = carry
        state = kernel.sample(state, (), {})
        slot = jnp.maximum(i, 0) // effort.thinning
        share = ((i >= 0) & state.diverging) / effort.thinning
        return state, draws.at[slot].set(place(state.z)[0]), diverged.at[slot].add(share)

    empty = jnp.zeros((length, target.dim)), jnp.zeros(length)
    state = kernel.init(chain_key, _WARMUP, u, (), {})
    return jax.lax.fori_loop(-_WARMUP, length * effort.thinning, step, (state, *empty))[1:]
