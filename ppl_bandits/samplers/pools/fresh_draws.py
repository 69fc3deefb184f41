"""What is drawn from pools besides their own chains: output noise, and draws that never repeat."""

from typing import Any

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits.data.history import History
from ppl_bandits.langevin import problems
from ppl_bandits.samplers.posteriors import Draws
from ppl_bandits.smc import tempering
from ppl_bandits.smc.pool import Pool, Recipe
from ppl_bandits.smc.weights import picked


def output_noise(rng: np.random.Generator, z: np.ndarray, weights: np.ndarray, size: int) -> Any:
    """Normal draws (size, pool, parameter), with the covariance of each pool's chains."""
    deviations = z - weights[:, None] @ z
    noise = rng.standard_normal((len(z), size, z.shape[1])) * np.sqrt(weights)[:, None]
    return (noise @ deviations).swapaxes(0, 1)


def fresh_chains(
    rng: np.random.Generator,
    recipe: Recipe,
    history: History,
    served: dict[int, Pool],
    chains: int,
    size: int,
) -> Draws:
    """Each chain of the result strings together the paths of several of a pool's own.

    Neighbouring draws are then mostly from one chain, so they show how well the kernel mixes.
    """
    width, later, states = recipe.model.chains, chains * (size - 1), [served]
    for _ in _progress.each_of(range(-(-later // width))):
        states.append(tempering.temper(rng, recipe, history, states[-1], thorough=True))

    def field(read: Any) -> np.ndarray:
        """With the axes (state, pool)."""
        return np.array([[read(pool) for pool in state.values()] for state in states])

    order = rng.permuted(np.tile(np.arange(chains), (len(served), 1)), axis=1)
    uniforms = (order + rng.random((len(served), 1))) / chains
    firsts = picked(np.array([pool.weights for pool in served.values()]), uniforms)
    paths, steps = np.divmod(np.arange(later).reshape(chains, -1), max(len(states) - 1, 1))
    shuffled = rng.permuted(np.tile(np.arange(width), (len(served), 1)), axis=1).T
    # These three index a field, and broadcast to the axes (chain, draw, pool).
    state = np.column_stack([np.zeros(chains, int), 1 + steps])[..., None]
    pool = np.arange(len(served))
    chain = np.concatenate([firsts.T[:, None], shuffled[paths]], axis=1)

    faults = field(lambda x: x.stats.problems).astype(np.int32)
    info = {
        "acceptance_rate": field(lambda x: x.stats.accept_prob)[state, pool],
        "n_steps": field(lambda x: x.stats.gradients)[state, pool],
        "diverged": field(lambda x: x.stats.diverged)[state, pool, chain],
    }
    info |= {name: problems.has(faults, name)[state, pool] for name in _flags(recipe)}
    return Draws(field(lambda x: x.z.T)[state, pool, chain], info, np.bitwise_or.reduce(faults))


def _flags(recipe: Recipe) -> list[str]:
    """The problems that `sample_stats` shows."""
    if recipe.settings.takes_plain_steps:
        return ["diverging", "unresolved", "not_gaussian"]
    shown = ["diverging", "unresolved", "slow_mixing", "rough"]
    return shown if recipe.first_batch is None else [*shown, "inexact_batch"]
