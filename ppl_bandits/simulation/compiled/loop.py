"""The compiled loop: the core's round against an environment, for many runs at once."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import RunningSum, Tree, all_finite
from ppl_bandits.envs.protocol import Round
from ppl_bandits.model import support
from ppl_bandits.model.programs import programs_of
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.capabilities import capabilities
from ppl_bandits.simulation.compiled.core import Core, Record
from ppl_bandits.simulation.worlds import environment, keys_of_round, world_of

NO_FAULT = support.VALID
NOT_STORABLE, STRAY_INDEX = -2, -3


class Run(NamedTuple):
    """One run's progress. `row_fault` says what was wrong with its first bad row, if any."""

    key: jax.Array
    world: Tree
    state: tuple[Tree, Tree]
    history: Record
    regret: RunningSum
    recorded_regret: jax.Array
    faults: jax.Array
    row_fault: jax.Array


@compiled(static_argnums=(0, 1, 2), runs_once=True)
def begin(
    runs: int,
    records: int,
    capacity: int,
    first: int,
    env: Tree,
    key: jax.Array,
    state: Tree,
    history: Record,
) -> Run:
    history = history._replace(store=history.store.resized(capacity))
    fresh = partial(fresh_run, records, env, key, state, history)
    return jax.vmap(fresh)(first + jnp.arange(runs))


def fresh_run(
    records: int, env: Tree, key: jax.Array, state: Tree, history: Record, index: jax.Array
) -> Run:
    run_key, world = world_of(env, key, index)
    return Run(
        key=run_key,
        world=world,
        state=state,
        history=history,
        regret=RunningSum.like(jnp.zeros(())),
        recorded_regret=jnp.zeros(records),
        faults=jnp.zeros_like(history.pulls),
        row_fault=jnp.int32(NO_FAULT),
    )


def first_round(env: Tree, run: Run) -> Round:
    return environment(env).round(keys_of_round(run.key, jnp.int32(0))[0], run.world, jnp.int32(0))


@compiled(donate_argnums=2)
def advance(
    core: Core, env: Tree, runs: Run, targets: Target, start: int, stop: int, stride: int
) -> Run:
    """Play rounds `start` to `stop`, keeping the regret at the end of every `stride` rounds."""

    def step(t: jax.Array, run: Run) -> Run:
        return play(core, env, targets, t, t // stride, run)

    if len(runs.key) == 1:
        return jax.lax.map(partial(jax.lax.fori_loop, start, stop, step), runs)
    return jax.lax.fori_loop(start, stop, jax.vmap(step, (None, 0)), runs)


def effort_is_uneven(core: Core) -> bool:
    """Whether runs should take turns: side by side, each one's warm-ups would hold up the rest."""
    return capabilities(core.sampler).effort_is_uneven


def play(
    core: Core, argument: Tree, targets: Target, t: jax.Array, slot: jax.Array | int, run: Run
) -> Run:
    """Round `t` of one run, whose regret so far is recorded in `slot`."""
    env, keys = environment(argument), keys_of_round(run.key, t)
    now = env.round(keys[0], run.world, t)
    request = core.model.request(now)
    (states, policy_state), arm, faults = core.decide(
        keys[1], run.state, targets, run.history, request
    )
    reward = env.reward(keys[2], run.world, now, arm)
    row = core.model.row(request, arm, reward)
    posterior = core.model.posterior_of(arm)
    target = core.model.target_of(targets, posterior)
    fault, columns = (
        support.check_row(target, row),
        programs_of(target.density, target.params).of_rows,
    )
    if columns.lookups:
        point = target.prior_centre() + support.offsets(target.dim)[0]
        fault = jnp.where(columns.matters(target.params, point, row), STRAY_INDEX, fault)
    fault = jnp.where(_storable(core, now.means, request, reward), fault, NOT_STORABLE)

    one = jnp.int32(1)
    history = core.recorded(run.history, arm, row)
    states = core.mapped.observe(keys[3], states, targets, history.store, posterior, (one, one))
    means = jnp.asarray(now.means, float)
    regret = run.regret.add(means.max() - means[arm])
    return run._replace(
        state=(states, policy_state),
        history=history,
        regret=regret,
        recorded_regret=run.recorded_regret.at[slot].set(regret.value),
        faults=run.faults | faults,
        row_fault=jnp.where(run.row_fault == NO_FAULT, fault, run.row_fault).astype(jnp.int32),
    )


def _storable(core: Core, means: jax.Array, request: Tree, reward: Tree) -> jax.Array:
    """Whether the means and contexts are finite, and no value changes by being made an integer."""
    given = request | {"reward": reward}
    kept = jax.tree.map(
        lambda x, leaf: (
            jnp.issubdtype(leaf.dtype, jnp.floating) or jnp.all(jnp.asarray(x, leaf.dtype) == x)
        ),
        given,
        {name: core.model.density.row[name] for name in given},
    )
    return all_finite((means, request)) & jnp.array(jax.tree.leaves(kept)).all()
