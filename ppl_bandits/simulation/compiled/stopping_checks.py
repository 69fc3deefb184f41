"""The checks of their evidence that runs make inside the compiled loop."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree, when
from ppl_bandits.data.rows import Store
from ppl_bandits.model.target import Target
from ppl_bandits.simulation.compiled import loop
from ppl_bandits.simulation.compiled.core import Core
from ppl_bandits.simulation.plan import Plan, Progress, judged, judged_by_rewards
from ppl_bandits.simulation.results import Outcome
from ppl_bandits.stopping import discounts
from ppl_bandits.stopping.beliefs import Belief, from_draws
from ppl_bandits.stopping.discounts import Discounts, Influence
from ppl_bandits.stopping.rule import DRAWS

type Array = jax.Array

_DRAWS_AT_A_TIME = 16


class Lane(NamedTuple):
    """A run plays on after it has ended, which costs less than holding it still, and is ignored."""

    run: loop.Run
    rounds: Array
    outcome: Outcome
    truth: Array


def _is_due(lane: Lane) -> Array:
    return ~lane.outcome.ended & (lane.rounds == lane.outcome.next_check)


def _progress(lane: Lane) -> Progress:
    run = lane.run
    return Progress(run.key, run.state[1], lane.rounds, run.history.pulls, run.history.mean_rewards)


def judge_by_rewards(core: Core, plan: Plan, lane: Lane) -> Lane:
    def check(_: Outcome) -> Outcome:
        return judged_by_rewards(core.policy, plan, _progress(lane))

    return lane._replace(outcome=when(_is_due(lane), check, lane.outcome))


def judge_by_draws(core: Core, env: Tree, targets: Target, plan: Plan, lanes: Lane) -> Lane:
    """One lane at a time, since few are due and they need very different numbers of draws."""

    def check(index: Array) -> Tree:
        lane = jax.tree.map(itemgetter(index), lanes)
        chains, faults, belief, stop = _draw_until_clear(core, env, targets, plan, lane)
        return chains, faults, judged(core.policy, plan, _progress(lane), belief, stop)

    def maybe(index: Array) -> Tree:
        kept = jax.tree.map(
            itemgetter(index), (lanes.run.state[0], lanes.run.faults, lanes.outcome)
        )
        return jax.lax.cond(_is_due(lanes)[index], lambda: check(index), lambda: kept)

    chains, faults, outcome = jax.lax.map(maybe, jnp.arange(len(lanes.rounds)))
    run = lanes.run._replace(state=(chains, lanes.run.state[1]), faults=faults)
    return lanes._replace(run=run, outcome=outcome)


def _draw_until_clear(
    core: Core, env: Tree, targets: Target, plan: Plan, lane: Lane
) -> tuple[Tree, Array, Belief, Array]:
    """As many draws as `best_arm` takes, unless the first few show that it is too soon to stop."""
    type Carry = tuple[Array, Tree, Array, Array, Array]
    run, everyone = lane.run, jnp.ones(core.model.n_arms, bool)
    request = core.model.request(loop.first_round(env, run))
    # Rounds fold their own number into the key, so checks take the complement.
    key = jax.random.fold_in(run.key, (~lane.rounds).astype(jnp.uint32))

    model, pulls = core.model, run.history.pulls
    known = Discounts.of_pulls(pulls, model.joint)

    def belief(count: Array, values: Array) -> Belief:
        return from_draws(values, 1.0 * (jnp.arange(DRAWS)[:, None] < count))

    def draw(_: Array, carry: Carry) -> Carry:
        count, chains, faults, values, kept = carry
        own_key = jax.random.fold_in(key, count)
        chains, z, drawn, found = core.draw(own_key, chains, targets, run.history.store, request)
        kept = kept.at[count].set(z, mode="drop")
        return count + 1, chains, faults | found, values.at[count].set(drawn), kept

    def unclear(carry: Carry) -> Array:
        count = carry[0]
        found = plan.stopping.judge(belief(count, carry[3]), everyone, pulls.sum(), known)
        # Two standard errors of an estimated variance.
        hopeful = found.statistic * (1 + 2 * jnp.sqrt(2 / count)) > found.threshold
        return (count == 0) | (count < DRAWS) & (hopeful | (lane.rounds >= plan.last_round))

    kept = jnp.zeros(
        (discounts.draws_for(model.density.dim), model.n_posteriors, model.density.dim)
    )
    first = jnp.int32(0), run.state[0], run.faults, jnp.zeros((DRAWS, model.n_arms)), kept
    count, chains, faults, values, kept = jax.lax.while_loop(
        unclear, partial(jax.lax.fori_loop, 0, _DRAWS_AT_A_TIME, draw), first
    )
    believed = belief(count, values)
    if plan.fixed_budget:
        return chains, faults, believed, jnp.array(False)
    hoped = plan.stopping.judge(believed, everyone, pulls.sum(), known)

    def confirmed() -> Array:
        influences = partial(_influences, core, targets, run.history.store, kept)
        found = discounts.measured(known, values[: len(kept)], hoped.arm, model.joint, influences)
        return plan.stopping.judge(believed, everyone, pulls.sum(), found).stop

    return chains, faults, believed, jax.lax.cond(hoped.stop, confirmed, lambda: hoped.stop)


def _influences(core: Core, targets: Target, store: Store, z: Array, gaps: Array) -> Influence:
    def of_posterior(target: Target, posterior: Array, z: Array, gaps: Array) -> Influence:
        def term(data: Tree, counts: Array) -> Influence:
            terms = jax.vmap(target.log_likelihood, (0, None))(z, data)
            return Influence.of(gaps, terms, 1.0 * counts)

        return store.view(posterior).sum(term, 64)

    given = targets, jnp.arange(len(gaps)), z.swapaxes(0, 1), gaps
    return core.model.over_posteriors(of_posterior, *given)
