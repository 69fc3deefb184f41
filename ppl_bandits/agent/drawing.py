"""What decisions are made from: a draw from every posterior, and the arms' values under it."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import guardrails, health
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.langevin.problems import BITS, FATAL
from ppl_bandits.model import overflow


class Requests(NamedTuple):
    """The contexts that `size` decisions share, and those with an entry for each decision.

    In a simulation, each decision is that of another of the `runs`. Each may be `allowed` only some
    arms, which then stand in for those that meet the requirement.
    """

    shared: dict[str, Tree]
    varying: dict[str, Tree]
    size: int
    runs: np.ndarray | None = None
    allowed: np.ndarray | None = None

    def part(self, start: int, stop: int) -> "Requests":
        stop = min(stop, self.size)
        return Requests(self.shared, each(lambda x: x[start:stop], self.varying), stop - start)

    def only(self, chosen: np.ndarray) -> "Requests":
        runs = None if self.runs is None else self.runs[chosen]
        return Requests(self.shared, each(itemgetter(chosen), self.varying), len(chosen), runs)

    def at(self, decision: int) -> dict[str, Tree]:
        return self.shared | each(lambda x: x[decision], self.varying)

    def over_draws(self) -> dict[str, Tree]:
        """In a form that broadcasts with the axes (decision, draw, arm)."""
        axes = {"context": np.s_[:, None, None], "arm_context": np.s_[:, None]}
        own = {k: each(lambda x, k=k: x[axes[k]], v) for k, v in self.varying.items()}  # type: ignore[misc]
        return self.shared | own


class Drawn(NamedTuple):
    """`values` has the axes (decision, draw, arm), and `z` has the first attempt's draws.

    Under a requirement, `qualified` says which candidates meet it in each decision's first draw.
    Where none does, it has those that come nearest.
    """

    values: np.ndarray
    qualified: np.ndarray | None
    z: np.ndarray | None = None

    def eligible(self, candidates: np.ndarray) -> np.ndarray:
        if self.qualified is not None:
            return self.qualified
        offered = np.zeros(self.values.shape[-1], bool)
        offered[candidates] = True
        return offered


def draw(
    now: Experiment,
    rng: np.random.Generator,
    requests: Requests,
    draws: int,
    candidates: np.ndarray,
) -> tuple[Experiment, Drawn]:
    """What some decisions are made from."""
    if now.setup.require is None:
        now, values, _, z = attempt(now, rng, requests, draws, candidates)
        return now, Drawn(values, None, z)
    offered = now.setup.arms.mask(candidates)
    now, values, first, z = attempt(now, rng, requests, max(draws, 1), candidates)
    values, margins = values.copy(), first[:, 0].copy()
    for number in range(1, guardrails.ATTEMPTS + 1):
        if not len(failed := (~(offered & (margins > 0)).any(axis=1)).nonzero()[0]):
            break
        own = requests.only(failed)
        if number == guardrails.ATTEMPTS:
            now = reported_unqualified(now, own, candidates)
        else:
            now, values[failed], again, _ = attempt(now, rng, own, max(draws, 1), candidates)
            margins[failed] = again[:, 0]
    return now, Drawn(values[:, :draws], guardrails.eligible(margins, offered), z)


def reported_unqualified(now: Experiment, failed: Requests, candidates: np.ndarray) -> Experiment:
    faults = np.full((failed.size, len(now.setup.arms)), BITS["unqualified"], np.int32)
    return reported(now, faults, candidates, failed.runs) if failed.size else now


@np.errstate(all="ignore")
def attempt(
    now: Experiment,
    rng: np.random.Generator,
    requests: Requests,
    draws: int,
    candidates: np.ndarray,
    are_shared: bool = False,
) -> tuple[Experiment, np.ndarray, Any, Any]:
    """One attempt: the values (decision, draw, arm), the margins of any requirement, and the draws.

    The first two are 0 for arms that have been removed. A live agent's decisions may share
    their draws.
    """
    (evaluator, history, posteriors, chooser), size, arms = (
        now.running,
        requests.size,
        now.setup.arms,
    )
    if not draws:
        return now, np.zeros((size, 0, len(arms))), None, None
    among = evaluator.model.posteriors_of(arms.present)
    if requests.runs is None:
        after, z, faults = posteriors.draw(
            rng, history, among, draws if are_shared else size * draws
        )
        z = np.broadcast_to(z.reshape(-1, draws, *z.shape[1:]), (size, draws, *z.shape[1:]))
    else:
        of_runs = (requests.runs[:, None] * len(among) + among).ravel()
        after, z, faults = posteriors.draw(rng, history, of_runs, draws)
        z = z.reshape(draws, size, len(among), -1).swapaxes(0, 1)
        faults = None if faults is None else faults.reshape(size, -1)
    request = requests.over_draws() if requests.varying else requests.shared
    present = arms.present if arms.removed else None
    values = evaluator.unguarded_values(z, request, (), present)
    if faults is not None or not np.isfinite(values).all():
        found = health.faults_of(z, values, faults, kept=int(requests.runs is not None))
        cause = partial(overflow.in_values, evaluator, z, request, present)
        now = reported(now, arms.spread(found), candidates, requests.runs, cause)
    if after is not posteriors:
        now = now.with_bandit(Bandit(evaluator, history, after, chooser))
    if (require := now.setup.require) is None:
        return now, arms.spread(values), None, z
    if requests.allowed is not None:
        return now, values, np.broadcast_to(1.0 * requests.allowed[:, None], values.shape), z
    margins = evaluator.margins(require, z, request, (), present)
    return now, arms.spread(values), arms.spread(margins), z


def reported(
    now: Experiment,
    faults: np.ndarray,
    candidates: np.ndarray,
    runs: np.ndarray | None = None,
    cause: Callable[[], str] = str,
) -> Experiment:
    """Raise for the candidates' fatal faults, and warn of those that are new.

    Those of a simulation's `runs`, which have a row each, are only recorded.
    """
    if runs is not None:
        warned = now.warned.copy()
        warned[runs] |= faults
        return now._replace(warned=warned)
    faults = np.bitwise_or.reduce(np.atleast_2d(faults))
    news = faults * now.setup.arms.mask(candidates) & ~now.warned
    if not news.any():
        return now
    advice = now.running.posteriors.advice
    health.report(
        news & FATAL if now.is_quiet else news, now.setup.arms, advice=advice, cause=cause
    )
    return now._replace(warned=now.warned | news & ~FATAL)
