"""What is drawn from a pool besides its own chains: output noise, and draws that never repeat."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._arrays import Array, Random, normal
from ppl_bandits.langevin import problems, tempering
from ppl_bandits.langevin.host_source import HostSource
from ppl_bandits.langevin.move import Effort, pick
from ppl_bandits.langevin.pool import Pool
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.posteriors import Draws


class Recipe(NamedTuple):
    """A sampler's options for one model."""

    settings: Settings
    first_batch: int | None
    output_noise: bool

    def info(self, effort: Effort) -> dict[str, Any]:
        """What `sample_stats` shows, given the effort behind each draw."""
        plain, flags = self.settings.takes_plain_steps, problems.unpack(effort.problems)
        shown = ["diverging", "unresolved", "not_gaussian" if plain else "slow_mixing"]
        shown += ["inexact_batch"] * (self.first_batch is not None and not plain)
        return {
            "acceptance_rate": effort.accept_prob,
            "n_steps": effort.gradients,
            "diverged": effort.diverged,
        } | {name: flags[name] for name in shown}


def chain_target(target: Target, output_noise: bool) -> Target:
    """With output noise, gamma sets that noise and the chains follow the posterior itself."""
    return replace(target, gamma=target.gamma**0) if output_noise else target


def output_noise(random: Random, state: Pool, size: int) -> Array:
    """Normal noise with the pool's covariance."""
    z, weights = state.chains.z, state.weights
    return (normal(random, (size, len(z))) * weights**0.5) @ (z - weights @ z)


@np.errstate(all="ignore")
def fresh_chains(
    rng: np.random.Generator,
    recipe: Recipe,
    served: Pool,
    source: HostSource,
    gamma: float,
    chains: int,
    size: int,
) -> Draws:
    """Each chain of the result strings together the paths of several of the pool's own.

    Neighbouring draws are then mostly from one chain, so they show how well the kernel mixes.
    """
    (settings, first_batch, _), width = recipe, len(served.weights)
    states, later = [served], chains * (size - 1)
    for _ in _progress.each_of(range(-(-later // width))):
        states.append(
            tempering.settle(rng, states[-1], source, settings, first_batch, thorough=True)
        )

    firsts = pick(served.cumulative, (rng.permutation(chains) + rng.random()) / chains)
    paths, steps = np.divmod(np.arange(later).reshape(chains, -1), max(len(states) - 1, 1))
    chain = np.column_stack([firsts, rng.permutation(width)[paths]])
    step = np.column_stack([0 * firsts, 1 + steps])
    z, efforts = np.array([x.chains.z for x in states]), [x.chains.effort for x in states]
    stacked = Effort(*map(np.array, zip(*efforts, strict=True)))
    drawn = Effort(*(x[step, chain] if x.ndim > 1 else x[step] for x in stacked))
    info = recipe.info(drawn)
    z = z[step, chain]
    if recipe.output_noise:
        z += output_noise(rng, served, chains * size).reshape(z.shape) / gamma**0.5
    return Draws(z, info, np.bitwise_or.reduce([x.problems for x in efforts]))
