"""The compiled loop for runs of unknown length: a lane takes a new run when its own has ended."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree, select
from ppl_bandits.data.rows import Store
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.capabilities import capabilities
from ppl_bandits.simulation.compiled import loop
from ppl_bandits.simulation.compiled.core import Core, Record
from ppl_bandits.simulation.compiled.stopping_checks import (
    Lane,
    judge_by_draws,
    judge_by_rewards,
)
from ppl_bandits.simulation.plan import Plan
from ppl_bandits.simulation.results import Outcome

type Array = jax.Array

KEEP = -1


class Start(NamedTuple):
    """What every run begins from."""

    key: Tree
    state: Tree
    history: Record


def keeps_rows(core: Core, plan: Plan) -> bool:
    """The exact sampler reads only the newest row and each posterior's first. A verdict from draws
    reads them all.
    """
    if plan.stopping.model is None and not plan.fixed_budget:
        return True
    return plan.needs_draws(core.policy) and not capabilities(core.sampler).forgets_rows


def _fresh(env: Tree, plan: Plan, start: Start, index: Array) -> Lane:
    run = loop.fresh_run(1, env, start.key, start.state, start.history, index)
    truth = jnp.asarray(loop.first_round(env, run).means, float)
    no, zero = jnp.array(False), jnp.int32(0)
    outcome = Outcome(no, no, zero, plan.check_after(zero), run.history.pulls, 0 * truth)
    return Lane(run, zero, outcome, truth)


@compiled(static_argnums=(0, 1), runs_once=True)
def begin(width: int, capacity: int, first: int, env: Tree, plan: Plan, start: Start) -> Lane:
    history = start.history._replace(store=start.history.store.resized(capacity))
    fresh = partial(_fresh, env, plan, start._replace(history=history))
    return jax.vmap(fresh)(first + jnp.arange(width))


def _with_buffers(lane: Lane, buffers: Tree) -> Lane:
    history = lane.run.history.with_buffers(buffers)
    return lane._replace(run=lane.run._replace(history=history))


@compiled(donate_argnums=1)
def advance(
    core: Core,
    lanes: Lane,
    env: Tree,
    targets: Target,
    plan: Plan,
    start: Start,
    indices: Array,
    rounds: int,
) -> Lane:
    """Begin the runs `indices` in their lanes, where that is not `KEEP`, and play some rounds."""
    closed, nothing = plan.stopping.model is not None, (None, None, None)

    def refill(lane: Lane, index: Array) -> Lane:
        # A run only writes past the rows that it began with, so the buffers serve the next as is.
        fresh = _with_buffers(_fresh(env, plan, start, index), nothing)
        chosen = select(index == KEEP, _with_buffers(lane, nothing), fresh)
        return _with_buffers(chosen, lane.run.history.buffers)

    def step(lane: Lane) -> Lane:
        before, ended = lane.run, lane.outcome.ended
        run = loop.play(core, env, targets, lane.rounds, 0, before)
        run = run._replace(
            faults=jnp.where(ended, before.faults, run.faults),
            row_fault=jnp.where(ended, before.row_fault, run.row_fault),
        )
        if not plan.needs_draws(core.policy):
            # Nothing reads the rows, and with them dropped the compiler drops their updates too.
            run = run._replace(history=run.history._replace(store=before.history.store))
        elif not keeps_rows(core, plan):
            store = _without_newest(before.history.store, run.history.store)
            run = run._replace(history=run.history._replace(store=store))
        lane = lane._replace(run=run, rounds=lane.rounds + 1)
        return judge_by_rewards(core, plan, lane) if closed else lane

    def over_lanes(function: Tree, *stacked: Tree) -> Lane:
        if len(indices) > 1:
            return jax.vmap(function)(*stacked)
        # Without vmap, the sampler's loops stay simple loops.
        return jax.tree.map(itemgetter(None), function(*jax.tree.map(itemgetter(0), stacked)))

    def play(carry: tuple[Array, Lane]) -> tuple[Array, Lane]:
        return carry[0] + 1, over_lanes(step, carry[1])

    def wanted(carry: tuple[Array, Lane]) -> Array:
        return (carry[0] < rounds) & ~carry[1].outcome.ended.all()

    lanes = jax.lax.while_loop(wanted, play, (jnp.int32(0), over_lanes(refill, lanes, indices)))[1]
    return lanes if closed else judge_by_draws(core, env, targets, plan, lanes)


def _without_newest(before: Store, after: Store) -> Store:
    counters = ("sizes", "totals", "rows_used", "slots_used")
    was_first = jnp.any((before.sizes == 0) & (after.sizes > 0))
    return after._replace(
        **{k: jnp.where(was_first, getattr(after, k), getattr(before, k)) for k in counters}
    )
