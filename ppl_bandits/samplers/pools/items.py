"""Finds the parameters that are each arm's own in a large joint model, and fits their laws."""

import jax
import numpy as np

from ppl_bandits.data.history import History, Selection
from ppl_bandits.langevin.compiled_model import CompiledModel, Terms
from ppl_bandits.langevin.energy import Energy
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.smc import effects
from ppl_bandits.smc.pool import Pool
from ppl_bandits.smc.source import NO_ROWS, Source

# Fewer arms are served well enough by the chains themselves.
_FEWEST_ARMS = 16
# Each of an arm's entries in a site costs a gradient of all rows, so wider sites are passed over.
_MOST_ENTRIES = 16
_PROBED_CHAINS = 8
# A change in another arm's value is put down to rounding below this share of an arm's own.
_ROUNDING = 1e-3


@np.errstate(all="ignore")
def with_effects(
    rng: np.random.Generator,
    evaluator: Evaluator,
    model: CompiledModel,
    history: History,
    posterior: int,
    pool: Pool,
    temperature: float,
) -> Pool:
    """With those that the model has, given the rows that the pool has learnt."""
    if pool.stepping is not None or not (offered := _own_places(rng, evaluator, pool.z.T)):
        return pool._replace(effects=None)
    rows = Source(model, history, posterior).every_row(0, pool.rows)
    energy = _energy(model, history, posterior, rows)
    found = effects.found(rng, energy, pool.z, offered)
    return pool._replace(effects=found and found.at_temperature(temperature))


@np.errstate(all="ignore")
def with_new_arms(
    model: CompiledModel, history: History, pool: Pool, arms: np.ndarray, temperature: float
) -> Pool:
    """With the laws of some arms that have no rows, by the model's numbers. This reads no rows."""
    assert pool.effects is not None
    new, laws = np.isin(pool.effects.arms, arms), pool.effects.laws.copy()
    energy = _energy(model, history, 0, NO_ROWS)
    laws[..., new] = effects.laws_at(energy, pool.z, pool.effects.places[new])
    return pool._replace(effects=pool.effects._replace(laws=laws).at_temperature(temperature, new))


def _energy(model: CompiledModel, history: History, posterior: int, rows: Selection) -> Energy:
    gamma = model.gamma(posterior)
    terms = Terms(posterior, rows.places, gamma * rows.weights, gamma)
    return model.energy(history.buffers.data, [terms])


def _own_places(rng: np.random.Generator, evaluator: Evaluator, z: np.ndarray) -> list[np.ndarray]:
    """Lists of one place in `z` for each arm, on which only that arm's value depends.

    Sites with fewer entries come first, as an intercept does before slopes, and then by influence.
    """
    model, found = evaluator.model, []
    if "arm" not in evaluator.row or model.n_arms < _FEWEST_ARMS:
        return []
    arms = evaluator.index_of(slice(None))
    for site in model.density.unflatten(np.arange(model.density.dim)).values():  # type: ignore[arg-type]
        for axis, length in enumerate(site.shape):
            if length > arms.max() and site.size <= _MOST_ENTRIES * length:
                places = np.moveaxis(np.asarray(site), axis, -1).reshape(-1, length)
                if influence := _own_influence(rng, evaluator, z, places[:, arms]):
                    found.append((len(places), -influence, places))
                    break
    return [places for *_, site in sorted(found, key=lambda x: x[:2]) for places in site]


def _own_influence(
    rng: np.random.Generator, evaluator: Evaluator, z: np.ndarray, places: np.ndarray
) -> float:
    """How much shifting arms' `places` (entry, arm) changes their values, or 0 if others' too."""
    arms, request = evaluator.model.n_arms, evaluator.model.density.blank()
    request = {name: request[name] for name in ("context", "arm_context") if name in request}
    if "arm_context" in request:
        request["arm_context"] = jax.tree.map(
            lambda x: np.broadcast_to(x, (arms, *x.shape)), request["arm_context"]
        )
    is_shifted, shifted = rng.random((_PROBED_CHAINS, arms)) < 0.5, z[:_PROBED_CHAINS].copy()
    shifted[:, places] += is_shifted[:, None] * z[:, places].std(axis=0)
    before, after = (
        evaluator.values_of_many(x[:, None], request) for x in (z[:_PROBED_CHAINS], shifted)
    )
    change = abs(after - before)
    influence = change[is_shifted].mean().item()
    return influence if change[~is_shifted].max(initial=0) < _ROUNDING * influence else 0.0
