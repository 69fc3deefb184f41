"""When a run of `identify` checks its evidence, and what it concludes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._arrays import Array, namespace
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.policies.exploring import Suited
from ppl_bandits.policies.protocol import Evidence, Policy
from ppl_bandits.simulation.results import Outcome
from ppl_bandits.stopping.beliefs import Belief
from ppl_bandits.stopping.rule import Stopping, standings


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """Checks are `spacing` rounds apart, or the multiple of that which adds `growth`."""

    stopping: Stopping
    last_round: int
    spacing: int
    growth: float
    fixed_budget: bool = field(metadata={"static": True})

    def needs_draws(self, policy: Policy) -> bool:
        return self.stopping.model is None or policy.n_draws > 0

    def check_after(self, rounds: Array) -> Array:
        xp = namespace(self.spacing)
        steps = xp.maximum(rounds * self.growth // self.spacing, 1).astype(xp.int32)
        return xp.minimum(rounds + steps * self.spacing, self.last_round)


class Progress(NamedTuple):
    """A run after so many rounds."""

    key: jax.Array
    policy_state: Tree
    rounds: Array
    pulls: Array
    mean_rewards: Array


def judged(policy: Policy, plan: Plan, run: Progress, belief: Belief, stop: Array) -> Outcome:
    """In compiled code. `stop` is the stopping rule's verdict, which a fixed budget ignores."""
    competing = jnp.ones(len(run.pulls), bool)
    if plan.fixed_budget:
        stop = run.rounds >= plan.last_round
        if isinstance(policy, Suited):
            evidence = Evidence(belief.means[None], run.pulls, run.mean_rewards, competing)
            competing = policy.finalists(run.key, run.policy_state, evidence, belief)
    return Outcome(
        ended=stop | (run.rounds >= plan.last_round),
        stopped=stop,
        rounds=run.rounds,
        next_check=plan.check_after(run.rounds),
        pulls=run.pulls,
        standings=standings(belief, competing),
    )


def judged_by_rewards(policy: Policy, plan: Plan, run: Progress) -> Outcome:
    """The same for a closed form."""
    belief = plan.stopping.belief(run.pulls, run.mean_rewards)
    verdict = plan.stopping.judge(belief, jnp.ones(len(run.pulls), bool), run.pulls.sum())
    return judged(policy, plan, run, belief, verdict.stop)
