"""What an environment knows of an agent's requirement."""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.envs.protocol import Environment, Round
from ppl_bandits.errors import InputError


def true_margins(env: Environment, site: str, world: Tree, now: Round) -> jax.Array | None:
    """For each arm, a number that is above 0 if it meets the requirement; None if not known."""
    if not hasattr(env, "margins") or (found := env.margins(site, world, now)) is None:
        return None
    if jnp.shape(found) != jnp.shape(now.means):
        raise InputError(
            f"The environment's margins must have an entry for each arm, not {jnp.shape(found)}."
        )
    return jnp.asarray(found, float)


def warn_if_unknown(env: Environment, site: str) -> None:
    def first(key: jax.Array) -> jax.Array | None:
        world = env.init(key)
        return true_margins(env, site, world, env.round(key, world, jnp.int32(0)))

    if jax.eval_shape(first, jax.random.key(0)) is None:
        warnings.warn(
            f"The environment does not say which arms meet the requirement {site!r}, so they are "
            "all taken to. Use pb.envs.FromModel, or give yours a method margins.",
            RuntimeWarning,
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )
