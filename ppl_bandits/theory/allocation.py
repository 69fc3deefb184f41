"""The proportions of pulls that separate independent arms soonest (Garivier and Kaufmann 2016)."""

import jax
import jax.numpy as jnp

from ppl_bandits.stopping.costs import divergences

type Array = jax.Array


def optimal_weights(
    family: str,
    means: Array,
    precisions: Array,
    best: Array,
    rivals: Array,
    epsilon: float,
    beta: float | None = None,
    *,
    coarsely: bool = False,
) -> Array:
    """The weights that maximise the least cost from `best` to its `rivals`, a mask.

    `precisions` turn pulls into sizes. With `beta`, that is the best arm's weight. `coarsely` stops
    at about three digits, for a policy that solves this in every round.
    """
    reach, halvings, newton_steps = (12.0, 14, 4) if coarsely else (40.0, 60, 40)
    margins = means[best] - means + epsilon
    nearest = jnp.argmin(jnp.where(rivals, margins, jnp.inf))

    def slopes(ratios: Array) -> tuple[Array, Array]:
        """Each cost's derivatives in the best arm's weight, which is 1, and the rival's."""
        sizes = precisions[best], precisions * ratios
        fall, rise = divergences(family, (means[best], means), sizes, epsilon)
        return precisions[best] * fall, precisions * rise

    def level(log_ratio: Array) -> Array:
        """The ratios at which every rival costs as much as the nearest does at this one."""

        def newton(_: Array, ratios: Array) -> Array:
            fall, rise = slopes(ratios)
            cost = (fall + ratios * rise)[nearest]
            # Costs are concave, so a step from above may overshoot, but never one from below.
            stepped = jnp.where(
                rise > 0, jnp.maximum((cost - fall) / rise, ratios / 16), ratios / 2
            )
            return jnp.where(margins == margins[nearest], start, stepped)

        start = jnp.exp(log_ratio) * (margins[nearest] / margins) ** 2
        start *= precisions[nearest] / precisions
        return jnp.where(rivals, jax.lax.fori_loop(0, newton_steps, newton, start), 0)

    def halve(step: Array, log_ratio: Array) -> Array:
        ratios = level(log_ratio)
        if beta is None:
            too_large = jnp.sum(jnp.divide(*slopes(ratios)), where=rivals) > 1
        else:
            too_large = ratios.sum() > (1 - beta) / beta
        return log_ratio + jnp.where(too_large, -reach, reach) * 0.5 ** (step + 1.0)

    ratios = level(jax.lax.fori_loop(0, halvings, halve, jnp.zeros((), means.dtype)))
    ratios = ratios.at[best].set(1)
    return ratios / ratios.sum()
