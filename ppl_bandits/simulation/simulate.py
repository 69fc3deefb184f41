"""Runs an agent against an environment."""

import math
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
import xarray

from ppl_bandits import _options
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import health, inputs
from ppl_bandits.agent.agent import Agent, require_agent
from ppl_bandits.agent.arms import Arms
from ppl_bandits.agent.core import FATAL, Bandit
from ppl_bandits.agent.setup import Setup
from ppl_bandits.agent.streams import Stream
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.model import support
from ppl_bandits.model.rows import MAX_ROWS
from ppl_bandits.simulation import loop
from ppl_bandits.simulation.progress import progress_bar

MAX_RECORDS = 1000
MAX_BYTES = 8 * 2**30
_SECONDS_PER_CHUNK = 0.25


def simulate(
    agent: Agent,
    env: Environment,
    *,
    horizon: int,
    runs: int = 1,
    seed: int | None = 0,
    progress: bool | None = None,
) -> xarray.Dataset:
    """Play `runs` independent experiments of `horizon` rounds, each from a copy of the agent.

    Parameters
    ----------
    seed
        Sets the luck of both agent and environment. Agents given one seed meet the same contexts.
    progress
        Whether to show a progress bar. By default there is one in a terminal or a notebook.

    Returns
    -------
    xarray.Dataset
        `regret(run, round)`: the cumulative gap between the best and the chosen arm's true mean,
        at up to 1,000 evenly spaced rounds and the last. `pulls(run, arm)`: choices in the run.
    """
    setup, bandit = fit_together(agent, env)
    played = play(setup, bandit, env, horizon=horizon, runs=runs, seed=seed, progress=progress)
    played.warn()
    return played.result


class Played(NamedTuple):
    """Finished runs from `bandit`, and the seconds spent compiling and then playing them."""

    setup: Setup
    bandit: Bandit
    runs: loop.Run
    result: xarray.Dataset
    compiling: float
    playing: float

    def ending(self, run: int) -> Bandit:
        """The bandit as one run left it."""
        state, history = _pick((self.runs.state, self.runs.history), run)
        return self.bandit._replace(state=state, history=history)

    def next_request(self, env: Environment, run: int) -> Tree:
        """A new request from one run's world."""
        key, world = _pick((self.runs.key, self.runs.world), run)
        rounds = self.result["round"][-1].item()
        return loop.request_after(self.bandit.core, loop.as_argument(env), key, world, rounds)

    def warn(self) -> None:
        warn_of(np.asarray(self.runs.faults), self.setup.arms)


@jax.jit
def _pick(stacked: Tree, index: int) -> Tree:
    return jax.tree.map(itemgetter(index), stacked)


def play(
    setup: Setup,
    bandit: Bandit,
    env: Environment,
    *,
    horizon: int,
    runs: int,
    seed: int | None,
    progress: bool | None,
) -> Played:
    horizon, runs = _options.whole_number("horizon", horizon), _options.whole_number("runs", runs)
    stride = math.ceil(horizon / MAX_RECORDS)
    rounds = np.minimum(np.arange(stride, horizon + stride, stride), horizon)
    earlier_pulls = np.asarray(bandit.history.pulls)
    if int(earlier_pulls.sum()) + horizon > MAX_ROWS:
        raise ValueError(f"A run holds at most {MAX_ROWS:,} observations; lower the horizon.")
    capacity = int(bandit.history.store.rows_used) + horizon
    world = jax.device_put(loop.as_argument(env))
    begin = partial(loop.begin, runs, len(rounds), capacity, world)
    start = (Stream.spawn(seed, 1)[0].key, bandit.state, bandit.history)
    _check_memory(jax.eval_shape(begin, *start), runs)

    def advance(state: loop.Run, start: int, stop: int) -> tuple[loop.Run, float]:
        began = time.perf_counter()
        state = loop.advance(bandit.core, world, state, bandit.targets, start, stop, stride)
        row_faults, faults = jax.device_get((state.row_fault, state.faults))
        stop_on_fault(row_faults, faults, bandit, setup.arms, lambda run: (run, stop))
        return state, time.perf_counter() - began

    with progress_bar(f"Simulating {runs:,} x {horizon:,} rounds", horizon, progress) as tick:
        state, compiling = advance(begin(*start), 0, 0)
        played, chunk, playing = 0, 1, 0.0
        while played < horizon:
            length = min(chunk, horizon - played)
            state, seconds = advance(state, played, played + length)
            played, playing = played + length, playing + seconds
            tick(length)
            if seconds < _SECONDS_PER_CHUNK:
                chunk *= 2

    result = xarray.Dataset(
        {
            "regret": (("run", "round"), np.asarray(state.recorded_regret, float)),
            "pulls": (("run", "arm"), np.asarray(state.history.pulls) - earlier_pulls),
        },
        coords={"run": np.arange(runs), "round": rounds, "arm": setup.arms.coordinate()},
    )
    return Played(setup, bandit, state, result, compiling, playing)


def fit_together(agent: Agent, env: Environment) -> tuple[Setup, Bandit]:
    """The agent's parts, once a trial round shows that the environment suits it."""
    require_agent(agent)
    if not isinstance(env, Environment):
        raise TypeError(f"env must have the methods init, round and reward, not {env!r}.")
    now, reward = jax.device_get(loop.trial_round(loop.as_argument(env)))
    model, n_arms = agent._now.setup.model, len(agent.arms)
    if np.shape(now.means) != (n_arms,):
        raise ValueError(
            f"The agent has {n_arms} arms, but the environment's means have shape "
            f"{np.shape(now.means)}."
        )
    offered = {name: getattr(now, name) for name in inputs.CONTEXTS if name in model.data_arguments}
    for name, value in offered.items():
        if value is None and name not in model.optional:
            raise ValueError(f"The model takes {name!r}, but the environment has none.")
    seen = inputs.first_rows(inputs.gather(model, reward=reward, **offered), n_arms)
    setup, bandit = agent._snapshot(seen)
    stored = bandit.core.density.row
    inputs.check_contexts(seen, stored)
    inputs.conform("reward", seen["reward"], stored["reward"], missing_ok=True)
    return setup, bandit


def _check_memory(state: loop.Run, runs: int) -> None:
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    if needed > MAX_BYTES:
        raise ValueError(
            f"These runs would hold {needed / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. At this horizon {MAX_BYTES * runs // needed} runs fit in "
            "one call; make several calls with different seeds, or lower the horizon."
        )


def stop_on_fault(
    row_faults: np.ndarray,
    faults: np.ndarray,
    bandit: Bandit,
    arms: Arms,
    where: Callable[[int], tuple[int, int]],
) -> None:
    """`where` turns a place in the arrays into that run's number and the rounds it has played."""
    for place in np.flatnonzero(row_faults != loop.NO_FAULT)[:1]:
        fault, (run, played) = int(row_faults[place]), where(place)
        cause = (
            "a value that is not finite, or not a whole number where the model needs one"
            if fault == loop.NOT_STORABLE
            else f"a reward that {support.describe_fault(bandit.targets, fault)}"
        )
        raise ValueError(f"In run {run}, by round {played}, the environment gave {cause}.")
    for place in np.flatnonzero((faults & FATAL).any(axis=1))[:1]:
        health.report(faults[place], arms, ", in run {} by round {}".format(*where(place)))


def warn_of(faults: np.ndarray, arms: Arms) -> None:
    where = f", in {np.count_nonzero(faults.any(axis=1))} of {len(faults)} runs"
    health.report(np.bitwise_or.reduce(faults), arms, where)
