"""Runs an agent against an environment."""

import math
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._precision import ask_for_float64
from ppl_bandits._utils._progress import progress_bar
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import maturing
from ppl_bandits.agent.access import experiment_of, require_agent, snapshot
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import View, read_only
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import arrays
from ppl_bandits.envs.delayed import delays_of, without_delays
from ppl_bandits.envs.margins import warn_if_unknown
from ppl_bandits.envs.ordering import in_order
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.forgetting.rules import Adaptive
from ppl_bandits.langevin.problems import OF_PRECISION
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.simulation import side_by_side, worlds
from ppl_bandits.simulation.compiled.core import Runnable, as_live
from ppl_bandits.simulation.compiled.lockstep import Final, Lockstep
from ppl_bandits.simulation.hosted import Hosted
from ppl_bandits.simulation.results import Ending, warn_of
from ppl_bandits.simulation.side_by_side import Start
from ppl_bandits.simulation.spread import spread

MAX_RECORDS = 1000
MAX_ROUNDS = 10**11


@read_only
def simulate(
    agent: Agent,
    env: Environment,
    *,
    horizon: int,
    runs: int = 1,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> xarray.Dataset:
    """Play independent experiments in a simulated world, and measure their regret.

    Parameters
    ----------
    agent
        Each run starts from a copy, with whatever it has learnt.
    env
        A member of `pb.envs`, or your own `pb.Environment`. In a `Delayed` one, the agent decides
        by id, and its runs are played one at a time.
    horizon, runs
        The rounds in each run, and the number of runs.
    seed
        Fixes the random numbers of both agent and environment. Agents that are given one seed meet
        the same contexts.
    progress
        Whether to show a progress bar. By default there is one in a terminal or a notebook.
    executor
        A `concurrent.futures` executor whose workers play the runs, with the same results. By
        default they are played on all of JAX's local devices.

    Returns
    -------
    xarray.Dataset
        `regret(run, round)`: the cumulative gap between the best and the chosen arm's true mean,
        at up to 1,000 evenly spaced rounds and the last. `pulls(run, arm)`: choices in the run.
        With `forget="auto"`, `changes(run)` counts the changes that the agent found.
        Under a requirement, the best arm is the best that meets it, and one that fails loses the
        whole range of the arms' means. `violations(run)` counts such pulls.

    Examples
    --------
    >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b"], sampler="exact")
    >>> result = pb.simulate(agent, pb.envs.Bernoulli([0.2, 0.8]), horizon=200, runs=5)
    >>> result.pulls.sum("run").idxmax().item()
    'b'
    """
    setup, bandit = fit_together(agent, env)
    sizes = {"horizon": horizon, "runs": runs, "keep": 0}
    played = play(setup, bandit, env, **sizes, seed=seed, progress=progress, executor=executor)
    played.warn()
    return played.result


class Played(NamedTuple):
    """Finished runs from `bandit`, and the seconds spent compiling and then playing them.

    `endings` are the first runs as they finished.
    """

    setup: Setup
    bandit: Bandit
    endings: list[Ending]
    faults: np.ndarray
    result: xarray.Dataset
    compiling: float
    playing: float

    def next_request(self, env: Environment, run: int) -> Tree:
        """A new request from one run's world."""
        (key, world, _), rounds = self.endings[run], self.result["round"][-1].item()
        if not set(CONTEXTS) & set(self.bandit.model.density.row):
            return {}
        argument = worlds.as_argument(in_order(env, self.setup.arms.labels))
        return jax.device_get(worlds.request_after(self.bandit.model, argument, key, world, rounds))

    def warn(self) -> None:
        warn_of(self.faults, self.setup.arms, self.bandit.posteriors.advice)


def play(
    setup: Setup,
    bandit: Bandit,
    env: Environment,
    *,
    horizon: int,
    runs: int,
    seed: int | None,
    progress: bool | None,
    keep: int = 1,
    executor: Executor | None = None,
) -> Played:
    """`keep` is the number of runs whose endings are wanted."""
    horizon, runs = _options.whole_number("horizon", horizon), _options.whole_number("runs", runs)
    stride = math.ceil(horizon / MAX_RECORDS)
    rounds = np.minimum(np.arange(stride, horizon + stride, stride), horizon)
    if runs * horizon > MAX_ROUNDS:
        raise InputError(
            f"One call plays at most {MAX_ROUNDS:,} rounds. At this horizon "
            f"{MAX_ROUNDS // horizon:,} runs fit; make several calls with different seeds."
        )
    key, world = Stream.spawn(seed, 1)[0].key, worlds.as_argument(in_order(env, setup.arms.labels))
    job: Any
    draws = keep > 0 or bandit.chooser.n_draws > 0
    delays = delays_of(env, setup.arms.labels)
    if delays is not None or side_by_side.is_needed(setup, bandit, draws):
        result_bytes = 16 * (len(rounds) + len(setup.arms))
        given = runs, horizon, result_bytes, "horizon", keep, delays is not None
        chunks = side_by_side.chunks(setup, bandit, *given)
        job = Hosted(Start(setup, bandit, world, key, len(chunks[0]), delays), rounds, keep)
    else:
        runnable = Runnable.of(setup, bandit, horizon, draws)
        job = Lockstep(runnable, setup.arms, world, key, horizon, stride, keep)
        job = job._replace(width=len((chunks := job.chunks(runs))[0]))
    with progress_bar(f"Simulating {runs:,} x {horizon:,} rounds", runs, progress) as tick:
        parts = spread(job, chunks, executor, tick)

    regret, pulls, faults, changes = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("regret", "pulls", "faults", "changes")
    )
    if (faults & OF_PRECISION).any():
        ask_for_float64()
    result = xarray.Dataset(
        {
            "regret": (("run", "round"), regret.astype(float)),
            "pulls": (("run", "arm"), pulls - bandit.history.pulls),
        },
        coords={"run": np.arange(runs), "round": rounds, "arm": setup.arms.coordinate()},
    )
    if isinstance(setup.forget, Adaptive):
        result["changes"] = "run", changes
    if setup.require is not None:
        result["violations"] = "run", np.concatenate([part.violations for part in parts])
    endings = [_ending(bandit, x) for part in parts for x in part.endings]
    seconds = max(part.compiling for part in parts), sum(part.playing for part in parts)
    return Played(setup, bandit, endings, faults, result, *seconds)


def _ending(start: Bandit, found: Ending | Final) -> Ending:
    """With this process's own model, whose code is compiled, wherever the run was played."""
    if isinstance(found, Final):
        return Ending(found.key, found.world, as_live(start, found.state, found.history))
    if found.bandit.evaluator is start.evaluator:
        return found
    _, history, posteriors, chooser = found.bandit
    posteriors = posteriors.regroup(start.evaluator, history, np.arange(len(history.sizes)))
    return found._replace(bandit=Bandit(start.evaluator, history, posteriors, chooser))


def fit_together(
    agent: Agent, env: Environment, view: View = maturing.for_decisions
) -> tuple[Setup, Bandit]:
    """The agent's parts, once a trial round shows that the environment suits it."""
    require_agent(agent)
    if not isinstance(env, Environment):
        raise InputTypeError(f"env must have the methods init, round and reward, not {env!r}.")
    now, reward = jax.device_get(worlds.trial_round(worlds.as_argument(without_delays(env))))
    model, n_arms = experiment_of(agent).setup.model, len(agent.arms)
    if np.shape(now.means) != (n_arms,):
        raise InputError(
            f"The agent has {n_arms} arms, but the environment's means have shape "
            f"{np.shape(now.means)}."
        )
    offered = {name: getattr(now, name) for name in CONTEXTS if name in model.data_arguments}
    for name, value in offered.items():
        if value is None and name not in model.optional:
            raise InputError(f"The model takes {name!r}, but the environment has none.")
    seen = arrays.first_rows(arrays.gather(model, reward=reward, **offered), n_arms)
    setup, bandit = snapshot(agent, seen, view)
    arrays.check_contexts(seen, bandit.evaluator)
    arrays.conform("reward", seen["reward"], bandit.evaluator.row["reward"], missing_ok=True)
    if setup.require is not None:
        warn_if_unknown(without_delays(env), setup.require)
    return setup, bandit
