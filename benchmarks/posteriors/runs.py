"""One way of getting one posterior, timed from a process that has compiled nothing."""

import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import arviz  # noqa: F401 (so that importing it is not timed)
import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

import ppl_bandits as pb
from benchmarks.posteriors import cases, truths
from benchmarks.posteriors.cases import Case
from benchmarks.report import counting_warnings

EFFECTIVE_SIZE = 400
# A flat prior needs a few rows before its posterior is proper.
_FIRST_ROWS, _SINGLY, _BATCH = 8, 5000, 100


class Run(NamedTuple):
    """Draws by site, the seconds before the first and for all the rest, and the slowest round's."""

    draws: dict[str, np.ndarray]
    learning: float
    drawing: float
    slowest: float = 0.0


class Result(NamedTuple):
    """The worst errors, beyond Monte Carlo error and with it; and the time to `EFFECTIVE_SIZE`."""

    mean: float
    sd: float
    raw_mean: float
    raw_sd: float
    warned: bool
    seconds: float
    learning: float
    slowest: float


def size_of(case: Case) -> int:
    return 512 if len(case.arms) > 100_000 else 4000


def _by_agent(case: Case, head: int) -> Run:
    def rows(part: Any) -> Any:
        return jax.tree.map(itemgetter(part), (case.arms, case.rewards, case.contexts))

    began, agent, size = (
        time.perf_counter(),
        pb.Agent(case.model, case.n_arms, seed=0),
        len(case.arms),
    )
    agent.update_batch(*rows(slice(head)))
    ends = [began, time.perf_counter()]
    for arm, reward, context in map(rows, range(head, min(size, _SINGLY))):
        agent.select(context)
        agent.update(arm, reward, context)
        ends.append(time.perf_counter())
    for start in range(max(head, _SINGLY), size, _BATCH):
        arms, rewards, contexts = rows(slice(start, start + _BATCH))
        agent.select_batch(contexts, size=len(arms))
        agent.update_batch(arms, rewards, contexts)
        ends.append(time.perf_counter())
    agent.posterior(1, 1, seed=1)
    learnt = time.perf_counter()
    posterior = agent.posterior(size_of(case), 1, seed=0).posterior
    draws = {str(name): site.values[0] for name, site in posterior.items()}
    return Run(draws, learnt - began, time.perf_counter() - learnt, np.diff(ends).max())


def at_once(case: Case) -> Run:
    return _by_agent(case, len(case.arms))


def streamed(case: Case) -> Run:
    return _by_agent(case, min(_FIRST_ROWS, len(case.arms) // 2))


def _by_mcmc(kind: Any, warmup: int, case: Case) -> Run:
    warmed = []

    class Timed(kind):
        def sample(self, *given: Any) -> Any:
            state = super().sample(*given)
            note = partial(
                jax.debug.callback, lambda _: warmed.append(time.perf_counter()), state.z
            )
            jax.lax.cond(state.i == warmup, note, lambda: None)
            return state

    arguments, began = case.arguments, time.perf_counter()
    mcmc = MCMC(Timed(case.model), num_warmup=warmup, num_samples=size_of(case), progress_bar=False)
    mcmc.run(jax.random.key(0), **arguments)
    draws = jax.device_get(mcmc.get_samples())
    return Run(draws, warmed[0] - began, time.perf_counter() - warmed[0])


kernel = partial(_by_mcmc, pb.SGLD, 10)
nuts = partial(_by_mcmc, NUTS, 500)


def measured(way: Callable[[Case], Run], folder: Path, name: str) -> Result:
    case, warned = cases.load(folder, name), []
    with counting_warnings(warned):
        run = way(case)
    truth = truths.truth(folder, name, case, run.draws)
    right = truths.Moments(*map(np.concatenate, zip(*truth.values(), strict=True)))
    sites = [run.draws[name] for name in truth]
    ours = truths.moments(np.hstack([x.reshape(len(x), -1) for x in sites]))
    means, sds = abs(ours.mean - right.mean) / right.sd, abs(ours.sd / right.sd - 1)
    # About the most standard errors that chance gives among so many entries.
    allowed = np.sqrt(2 * np.log(2 * len(means)))
    mean = (means - allowed * np.hypot(ours.mean_error, right.mean_error)).max(initial=0)
    sd = (sds - allowed * np.hypot(ours.sd_error, right.sd_error)).max(initial=0)
    effective = min(map(truths.worst_effective_size, sites))
    seconds = run.learning + run.drawing * EFFECTIVE_SIZE / effective
    print(name, run[1:], effective, ours.mean_error.max() ** -2, set(warned), flush=True)
    return Result(
        mean, sd, means.max(), sds.max(), bool(warned), seconds, run.learning, run.slowest
    )
