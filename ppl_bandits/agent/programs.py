"""The core's functions, compiled for use one call at a time.

They take a key as its two raw words, which cost nothing to make on the host.
"""

from functools import partial

import jax
import jax.numpy as jnp

from ppl_bandits._compile import compiled
from ppl_bandits._numerics import Tree, zeros_like
from ppl_bandits.agent.core import Bandit, Core, Draw, History, value_faults
from ppl_bandits.model.rows import Store
from ppl_bandits.model.target import Target

DRAW_BLOCK = 256


def as_key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@compiled(runs_once=True)
def examine(core: Core, targets: Target, request: Tree) -> tuple[jax.Array, jax.Array]:
    """Each posterior's log prior and each arm's value, in the middle of the prior."""
    centres = core.over_posteriors(Target.prior_centre, targets)
    log_priors = core.over_posteriors(Target.log_prior, targets, centres + 0.01)
    return log_priors, core.values(targets, centres + 0.01, request)


@compiled(static_argnums=(0, 1), runs_once=True)
def begin(core: Core, capacity: int, key: jax.Array, targets: Target) -> tuple[Tree, History]:
    policy_state = jax.tree.map(jnp.asarray, core.policy.init(core.n_arms))
    return (core.init(as_key(key), targets), policy_state), core.empty_history(capacity)


@compiled
def draw_block(
    core: Core,
    key: jax.Array,
    chains: Tree,
    targets: Target,
    store: Store,
    request: Tree,
    size: int,
) -> tuple[Tree, Draw]:
    """Up to `DRAW_BLOCK` successive draws, so that one compilation serves every size."""
    draw = jax.jit(
        lambda i, chains: core.draw(
            jax.random.fold_in(as_key(key), i), chains, targets, store, request
        )
    )

    def fill(i: jax.Array, carry: tuple[Tree, Draw]) -> tuple[Tree, Draw]:
        chains, drawn = draw(i, carry[0])
        return chains, jax.tree.map(lambda block, x: block.at[i].set(x), carry[1], drawn)

    one = zeros_like(draw.eval_shape(jnp.int32(0), chains)[1])
    blocks = jax.tree.map(lambda x: jnp.broadcast_to(x, (DRAW_BLOCK, *x.shape)), one)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(size), fill, (chains, blocks))


@compiled
def values_of(core: Core, targets: Target, z: jax.Array, request: Tree) -> jax.Array:
    """The arms' values for draws with two leading axes."""
    return jax.vmap(jax.vmap(partial(core.values, targets, request=request)))(z)


@compiled
def choose_block(
    core: Core,
    key: jax.Array,
    policy_state: Tree,
    targets: Target,
    history: History,
    z: jax.Array,
    requests: Tree,
    eligible: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each request and its draws: the policy's choice, the arm served, and the faults."""

    def one(key: jax.Array, z: jax.Array, request: Tree) -> Tree:
        values = jax.vmap(partial(core.values, targets, request=request))(z)
        _, arm, fault = core.choose(key, policy_state, history, values, eligible)
        faults = jnp.bitwise_or.reduce(value_faults(values), initial=0) | fault
        return arm, core.floored(key, arm, eligible), faults

    return jax.vmap(one)(jax.random.split(as_key(key), len(z)), z, requests)


@compiled
def check(core: Core, targets: Target, arms: jax.Array, rows: Tree) -> jax.Array:
    """Each row's fault and log likelihood, as the two rows of one array."""
    return jnp.stack(jax.vmap(partial(core.check, targets))(arms, rows))


_observe = compiled(Core.observe_all)


def observed(key: Tree, bandit: Bandit, history: History) -> Bandit:
    """The bandit once its samplers have seen the rows by which `history` exceeds its own."""
    core, targets, (chains, policy_state), known = bandit
    chains = _observe(core, as_key(key), chains, targets, history.store, known.ledger.store)
    return bandit._replace(state=(chains, policy_state), history=history)


resize = jax.jit(Store.resized, static_argnums=1)
