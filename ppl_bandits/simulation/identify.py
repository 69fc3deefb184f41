"""Runs an agent until it can name the best arm."""

import warnings
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray

from ppl_bandits._utils import _options
from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._progress import progress_bar
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import best_arm, maturing
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.arms import Arms
from ppl_bandits.envs.delayed import delays_of
from ppl_bandits.envs.ordering import in_order
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.errors import InputError
from ppl_bandits.policies.exploring import Suited
from ppl_bandits.simulation import side_by_side, worlds
from ppl_bandits.simulation.compiled.core import Runnable
from ppl_bandits.simulation.compiled.queue import Queues
from ppl_bandits.simulation.hosted_search import HostedSearch
from ppl_bandits.simulation.plan import Plan
from ppl_bandits.simulation.results import Results, warn_of
from ppl_bandits.simulation.side_by_side import Start
from ppl_bandits.simulation.simulate import fit_together
from ppl_bandits.simulation.spread import spread
from ppl_bandits.stopping.thresholds import DEFAULT_DELTA

DEFAULT_MAX_ROUNDS = 100_000
# A verdict from draws costs as much as many rounds.
_DRAW_SPACING, _DRAW_GROWTH = 25, 0.08


def identify(
    agent: Agent,
    env: Environment,
    *,
    delta: float | None = None,
    budget: int | None = None,
    epsilon: float | None = None,
    threshold: str = "auto",
    rule: str = "chernoff",
    norm_bound: float | None = None,
    max_rounds: int | None = None,
    look_every: int | None = None,
    runs: int = 1,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> xarray.Dataset:
    """Play `runs` experiments, each from a copy of the agent, until they name the best arm.

    Parameters
    ----------
    agent, env, runs
        As for `simulate`. As with `Agent.best_arm`, if the agent forgets or has weights the verdict
        is unproven. Under a requirement, the answer is the best arm that meets it. Unless there is
        a budget, an arm is then played until it has been shown to fail, and a run gives up once
        all have.
    delta, epsilon, threshold, rule, norm_bound
        Stop when `Agent.best_arm` with these options would. `delta` is 0.05 by default, and
        `epsilon` the policy's or 0. Options of the policy that are None take these values.
    budget
        Instead of `delta`: stop after this many pulls, and answer with the recommended arm.
    max_rounds
        Give up on a run after this many pulls, by default 100,000.
    look_every
        Rounds between verdicts. By default 1, or for a model with no closed form 25,
        and later about 8% of the rounds so far.
    seed, progress, executor
        As for `simulate`.

    Returns
    -------
    xarray.Dataset
        For each run: `stopping_time`; `stopped`, false if it was given up; its `answer`; whether
        that is `correct`, or within `epsilon` of the best; its `simple_regret`; and `pulls(arm)`.
        Where contexts vary, the question is which arm is best in the context of the first round.

    Examples
    --------
    >>> agent = pb.Agent(pb.families.Gaussian(), ["a", "b"], sampler="exact", policy="eb-tci")
    >>> result = pb.identify(agent, pb.envs.Gaussian([0, 1]), delta=0.01, runs=20)
    >>> set(result.answer.values.tolist())
    {'b'}
    """
    goal = Goal(delta, budget, epsilon, max_rounds, look_every, threshold, rule, norm_bound)
    result = run(
        agent, env, goal, runs=runs, seed=seed, progress=progress, executor=executor
    ).result
    is_cut_short = ~result.stopped & (result.stopping_time >= DEFAULT_MAX_ROUNDS)
    if max_rounds is None and (unfinished := int(is_cut_short.sum())):
        warnings.warn(
            f"{unfinished:,} of {runs:,} runs had not stopped after {DEFAULT_MAX_ROUNDS:,} rounds. "
            "Raise max_rounds, or give an epsilon if the best arms may be tied.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


class Goal(NamedTuple):
    """The options of `identify` that say when to stop."""

    delta: float | None = None
    budget: int | None = None
    epsilon: float | None = None
    max_rounds: int | None = None
    look_every: int | None = None
    threshold: str = "auto"
    rule: str = "chernoff"
    norm_bound: float | None = None


class Identified(NamedTuple):
    """With the seconds spent compiling, and then playing."""

    result: xarray.Dataset
    compiling: float
    playing: float


@read_only
def run(
    agent: Agent,
    env: Environment,
    goal: Goal,
    *,
    runs: int,
    seed: int | None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Identified:
    runs, key = _options.whole_number("runs", runs), Stream.spawn(seed, 1)[0].key
    setup, bandit = fit_together(agent, env, maturing.for_verdicts)
    policy = bandit.chooser.policy
    if isinstance(policy, Suited):
        goal = _agreed(goal, policy.rule)
    plan = _plan(goal, bandit, setup.arms, setup.require is not None)
    if isinstance(policy, Suited):
        policy = policy.given(bandit.model.n_arms, **goal._asdict())
        bandit = bandit._replace(chooser=bandit.chooser._replace(static=Static(policy)))

    world, draws = worlds.as_argument(in_order(env, setup.arms.labels)), plan.needs_draws(policy)
    job: Any
    delays = delays_of(env, setup.arms.labels)
    if delays is not None or side_by_side.is_needed(setup, bandit, draws):
        given = runs, plan.last_round, 32 * (2 + len(setup.arms)), "max_rounds or budget"
        chunks = side_by_side.chunks(setup, bandit, *given, is_delayed=delays is not None)
        # A guardrail gives up an arm long before a verdict could rule it out.
        test_arms = setup.require is not None and not plan.fixed_budget
        job = HostedSearch(
            Start(setup, bandit, world, key, len(chunks[0]), delays, test_arms), plan
        )
    else:
        start = Runnable.of(setup, bandit, plan.last_round, draws)
        job = Queues(start, setup.arms, world, plan, key, runs)
        chunks = job.chunks
    with progress_bar(f"Identifying in {runs:,} runs", runs, progress) as tick:
        found, compiling, playing = zip(*spread(job, chunks, executor, tick), strict=True)
    results = jax.tree.map(lambda *parts: np.concatenate(parts), *found)
    warn_of(results.faults, setup.arms, bandit.posteriors.advice)
    uniforms = np.random.default_rng(key).random(results.truth.shape)
    result = _dataset(results, bandit, setup.arms.coordinate(), plan.stopping.epsilon, uniforms)
    if goal.budget is None:
        delta = DEFAULT_DELTA if goal.delta is None else float(goal.delta)
        result.attrs = {"delta": delta, "guarantee": best_arm.guarantee(bandit, plan.stopping)}
    result.attrs["epsilon"] = plan.stopping.epsilon
    return Identified(result, max(compiling), sum(playing))


def _agreed(goal: Goal, rule: Any) -> Goal:
    """What the call leaves open is taken from the policy."""
    names = ["epsilon"]
    if goal.budget is None and goal.delta is None:
        names += ["budget", "delta"]
    own = {name: getattr(rule, name, None) for name in names if getattr(goal, name) is None}
    return goal._replace(**own)  # type: ignore[arg-type]


def _plan(goal: Goal, bandit: Bandit, arms: Arms, is_guarded: bool) -> Plan:
    stopping = best_arm.stopping_rule(
        bandit,
        arms,
        is_guarded,
        delta=DEFAULT_DELTA if goal.delta is None else goal.delta,
        epsilon=0.0 if goal.epsilon is None else goal.epsilon,
        threshold=goal.threshold,
        rule=goal.rule,
        norm_bound=goal.norm_bound,
    )
    spacing, growth = (1, 0.0) if stopping.model else (_DRAW_SPACING, _DRAW_GROWTH)
    if goal.budget is None:
        rounds = DEFAULT_MAX_ROUNDS if goal.max_rounds is None else goal.max_rounds
        last_round = _options.whole_number("max_rounds", rounds)
        if goal.look_every is not None:
            spacing, growth = _options.whole_number("look_every", goal.look_every), 0.0
    elif (goal.delta, goal.max_rounds, goal.look_every) != (None, None, None):
        raise InputError(
            "A budget is spent in full, so it takes no delta, max_rounds or look_every. To stop "
            "early when the evidence allows, give delta and max_rounds instead."
        )
    else:
        last_round = spacing = _options.whole_number("budget", goal.budget)
    fixed_budget = goal.budget is not None
    return Plan(stopping, last_round, min(spacing, last_round), growth, fixed_budget)


def _dataset(
    results: Results, bandit: Bandit, labels: list[Any], epsilon: float, uniforms: np.ndarray
) -> xarray.Dataset:
    outcome, truth = results.outcome, results.truth
    standings = np.asarray(outcome.standings)
    answers = np.where(standings == standings.max(axis=1, keepdims=True), uniforms, -1).argmax(
        axis=1
    )
    runs = np.arange(len(answers))
    regret = (truth.max(axis=1) - truth[runs, answers]).astype(float)
    # A gap of exactly epsilon must not be lost to rounding.
    slack = epsilon and epsilon + 2 * np.spacing(np.abs(truth).max(axis=1))
    return xarray.Dataset(
        {
            "stopping_time": ("run", outcome.rounds.astype(int)),
            "stopped": ("run", outcome.stopped),
            "answer": ("run", np.array(labels)[answers]),
            "correct": ("run", regret <= slack),
            "simple_regret": ("run", regret),
            "pulls": (
                ("run", "arm"),
                (outcome.pulls - np.asarray(bandit.history.pulls)).astype(int),
            ),
        },
        coords={"run": runs, "arm": labels},
    )
