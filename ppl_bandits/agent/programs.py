"""The core's functions, compiled for use one call at a time.

They take a key as its two raw words, which cost nothing to make on the host.
"""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp

from ppl_bandits._compile import compiled
from ppl_bandits._numerics import Tree, zeros_like
from ppl_bandits.agent.core import Core, Draw, History, value_faults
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
def decide(
    core: Core,
    key: jax.Array,
    state: Tree,
    targets: Target,
    history: History,
    request: Tree,
    eligible: jax.Array,
) -> tuple[Tree, jax.Array]:
    """The next state, and one array (to fetch once) of the faults followed by the arm."""
    state, arm, faults = core.decide(as_key(key), state, targets, history, request, eligible)
    return state, jnp.append(faults, arm)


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


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _record(
    core: Core, buffers: Tree, ledger: History, arms: jax.Array, rows: Tree, counts: jax.Array
) -> History:
    def record_one(i: jax.Array, history: History) -> History:
        return core.record(history, arms[i], jax.tree.map(itemgetter(i), rows), counts[i])

    history = with_buffers(ledger, buffers)
    return jax.lax.fori_loop(0, jnp.count_nonzero(counts), record_one, history)


def record(core: Core, history: History, arms: Tree, rows: Tree, counts: Tree) -> History:
    """Append the rows that have a count, in place.

    This uses up the buffers of `history`, but only writes past its end: given the result's
    buffers, it is whole again.
    """
    ledger = with_buffers(history, (None, None, None))
    return _record(core, buffers_of(history), ledger, arms, rows, counts)


def buffers_of(history: History) -> Tree:
    return history.store.data, history.store.counts, history.store.slots


def with_buffers(history: History, buffers: Tree) -> History:
    data, counts, slots = buffers
    return history._replace(store=history.store._replace(data=data, counts=counts, slots=slots))


@compiled
def observe(
    core: Core,
    key: jax.Array,
    chains: Tree,
    targets: Target,
    store: Store,
    before: tuple[jax.Array, jax.Array],
) -> Tree:
    """Update every posterior whose sizes and totals have grown since `before`."""
    sizes, totals = store.sizes - before[0], store.totals - before[1]
    (changed,) = jnp.nonzero(sizes, size=core.n_posteriors)

    def update(i: jax.Array, chains: Tree) -> Tree:
        posterior = changed[i]
        added = sizes[posterior], totals[posterior]
        own_key = jax.random.fold_in(as_key(key), posterior)
        return core.observe(own_key, chains, targets, store, posterior, added)

    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), update, chains)


resize = jax.jit(Store.resized, static_argnums=1)
