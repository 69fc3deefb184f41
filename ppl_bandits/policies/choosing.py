"""A policy's choice with its check, and the floor."""

import jax
import jax.numpy as jnp

from ppl_bandits._utils._arrays import Array, namespace
from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._numerics import Tree, firm_types
from ppl_bandits._utils._streams import as_key
from ppl_bandits.langevin.problems import INELIGIBLE_CHOICE
from ppl_bandits.policies.protocol import Evidence, Policy


def choose(
    policy: Policy, key: jax.Array, state: Tree, evidence: Evidence
) -> tuple[Tree, jax.Array, jax.Array]:
    """The policy's next state, its choice, and any fault in that."""
    state, arm = policy.choose(key, state, evidence)
    allowed = jnp.any(evidence.eligible & (jnp.arange(len(evidence.eligible)) == arm))
    return firm_types(state), jnp.asarray(arm, jnp.int32), jnp.where(allowed, 0, INELIGIBLE_CHOICE)


@compiled
def choose_each(
    policy: Static, key: jax.Array, state: Tree, draws: jax.Array, eligible: jax.Array, *known: Tree
) -> tuple[Tree, jax.Array, jax.Array]:
    """A choice from the same state for each of `draws`. The state returned is the first's."""

    def one(key: jax.Array, draws: jax.Array, own: jax.Array) -> tuple[Tree, jax.Array, jax.Array]:
        return choose(policy.value, key, state, Evidence(draws, known[0], known[1], own))

    keys, axes = jax.random.split(as_key(key), len(draws)), (0, 0, 0 if eligible.ndim > 1 else None)
    states, arms, faults = jax.vmap(one, axes)(keys, draws, eligible)
    return jax.tree.map(lambda x: x[0], states), arms, faults


@compiled
def choose_in_runs(
    policy: Static, key: jax.Array, states: Tree, *evidence: Tree
) -> tuple[Tree, jax.Array]:
    """Each run's next state, and the runs' choices above their faults.

    `evidence` is each run's draws, eligible arms, pulls and mean rewards.
    """

    def one(
        key: jax.Array, state: Tree, draws: jax.Array, eligible: jax.Array, *known: Tree
    ) -> Tree:
        return choose(policy.value, key, state, Evidence(draws, known[0], known[1], eligible))

    keys = jax.random.split(as_key(key), len(evidence[0]))
    states, arms, faults = jax.vmap(one)(keys, states, *evidence)
    return states, jnp.stack([arms, faults])


def first_state(policy: Policy, n_arms: int) -> Tree:
    return firm_types(policy.init(n_arms))


def floored(arms: Array, uniforms: Array, floors: Array) -> Array:
    """Each arm with the chance that it has in `floors`, and otherwise `arms`, given `uniforms`."""
    reached = floors.cumsum(axis=-1) > uniforms[..., None]
    return namespace(uniforms).where(reached.any(axis=-1), reached.argmax(axis=-1), arms)
