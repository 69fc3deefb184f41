"""Makes a live pool follow rows whose weights fall, by the same reweighting as for new rows.

Forgetting widens a posterior, and weights cannot put chains where there are none. So a pool is
moved once it has lost most of what it knew, and begun again if it loses half at once.
"""

from collections.abc import Callable

import numpy as np

from ppl_bandits.data import ageing
from ppl_bandits.data.history import Age, History
from ppl_bandits.langevin import estimator, pool, tempering
from ppl_bandits.langevin.energy import ENERGY
from ppl_bandits.langevin.host_source import HostSource
from ppl_bandits.langevin.pool import Fading, Pool
from ppl_bandits.langevin.settings import is_large

# The shares of a pool's observations that must be left after one step, and since its last move. A
# large model's chains are not reweighted, and lag by no more than they do behind new rows.
_LEAST_AT_ONCE, _LEAST_IN_ALL, _LEAST_IF_LARGE = 0.5, 1 / 3, 0.95


def restarted(state: Pool, first_batch: int | None) -> Pool:
    """A pool that its next move begins from the prior, with new random numbers."""
    blank = Pool.unstarted(state.chains.z, first_batch)
    return blank._replace(chains=blank.chains._replace(moves=state.chains.moves))


def unfaded(state: Pool, age: Age) -> Fading:
    """What stands for a pool that has forgotten nothing since its move."""
    return Fading(np.full(len(state.weights), np.nan), 1.0, age)


def with_anchor_aged(state: Pool, source: HostSource, history: History, posterior: int) -> Pool:
    """With an anchor whose sum has the present weights, as a move needs."""
    fading, anchor = state.fading, state.chains.anchor
    if fading is None or anchor is None or not anchor.rows or fading.age == history.age:
        return state
    exact = anchor.exact * (history.age.scale / fading.age.scale)
    if len((changed := ageing.changes_in(history, posterior, anchor.rows, fading.age)).places):
        exact = exact + source.energy([(changed, 1.0)])(anchor.probes)
    chains = state.chains._replace(anchor=anchor._replace(exact=exact))
    return state._replace(chains=chains, fading=fading._replace(age=history.age))


def log_likelihood(state: Pool, source: HostSource, first_batch: int | None) -> np.ndarray:
    """That of all the pool's rows at each chain. Its anchor must be of the source's age."""
    anchor = state.chains.anchor
    if anchor is None or not anchor.rows:
        found = estimator.exact(source, 0, state.rows)
    else:
        found = tempering.estimate_of(state, source, first_batch)
    evaluate = estimator.energy_of(source, [(found, source.target.gamma)], None)
    return -evaluate(state.chains.z)[:, ENERGY]


def faded(
    state: Pool,
    age: Age,
    kept: float,
    factor: float,
    of_all_rows: Callable[[], np.ndarray],
    of_changes: Callable[[], np.ndarray | float],
) -> Pool | None:
    """A pool of that `age` once its observations are down to the share `kept`.

    Its life is 0 if it needs a move, and it is None if it must begin again. The functions give
    each chain's log likelihood of all rows as they were, and of the changes that follow `factor`.
    """
    if kept < _LEAST_AT_ONCE:
        return None
    base, before, age = state.fading or unfaded(state, age)
    if is_large(state.chains.z):
        life = state.life if before * kept >= _LEAST_IF_LARGE else 0
        return state._replace(life=life, fading=Fading(base, before * kept, age))
    gains = of_changes()
    if factor != 1:
        # The weights hold all that has changed since the move, so the rows are read only once.
        log_weights = np.log(state.weights.clip(1e-300))
        base = of_all_rows() - log_weights if np.isnan(base[0]) else base
        gains = gains + (factor - 1) * (base + log_weights)
    weights, cumulative, share = pool.reweighted(state.weights, gains)  # type: ignore[arg-type]
    if not share >= pool.TEMPER_BELOW:
        return None
    life = state.life if share >= pool.MOVE_BELOW and before * kept >= _LEAST_IN_ALL else 0
    return Pool(
        state.chains, weights, cumulative, state.rows, life, Fading(base, before * kept, age)
    )
