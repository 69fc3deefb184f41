"""Decisions: a draw from every posterior, the arms' values under it, and the policy's choice."""

import math
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import key_from
from ppl_bandits.agent import health
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Bandit
from ppl_bandits.langevin.problems import FATAL, pack
from ppl_bandits.policies import choosing

# A pool that is due is moved between blocks, so a block is no longer than a pool is large.
_BLOCK = 256
# A decision for which no candidate meets the requirement is drawn again, up to so many times.
ATTEMPTS = 16


class Requests(NamedTuple):
    """The contexts that `size` decisions share, and those with an entry for each decision."""

    shared: dict[str, Tree]
    varying: dict[str, Tree]
    size: int

    def part(self, start: int, stop: int) -> "Requests":
        stop = min(stop, self.size)
        return Requests(self.shared, each(lambda x: x[start:stop], self.varying), stop - start)

    def at(self, decision: int) -> dict[str, Tree]:
        return self.shared | each(lambda x: x[decision], self.varying)

    def over_draws(self) -> dict[str, Tree]:
        """In a form that broadcasts with the axes (decision, draw, arm)."""
        axes = {"context": np.s_[:, None, None], "arm_context": np.s_[:, None]}
        own = {k: each(lambda x, k=k: x[axes[k]], v) for k, v in self.varying.items()}  # type: ignore[misc]
        return self.shared | own


class Drawn(NamedTuple):
    """`values` has the axes (decision, draw, arm).

    Under a requirement, `qualified` says which candidates meet it in each decision's first draw.
    """

    values: np.ndarray
    qualified: np.ndarray | None

    def eligible(self, candidates: np.ndarray) -> np.ndarray:
        """Where none has qualified, that is every candidate."""
        offered = np.zeros(self.values.shape[-1], bool)
        offered[candidates] = True
        if self.qualified is None:
            return offered
        return np.where(self.qualified.any(axis=1, keepdims=True), self.qualified, offered)


class Decided(NamedTuple):
    """A block of decisions: the arms served, and the bandit that they came from."""

    after: Experiment
    requests: Requests
    arms: np.ndarray
    bandit: Bandit


def blocks(now: Experiment, requests: Requests) -> list[Requests]:
    bandit = now.running
    # Each choice changes a policy that has a state, and with it the chances of the next.
    if jax.tree.leaves(bandit.chooser.state):
        length = 1
    else:
        most = min(_BLOCK, bandit.evaluator.block(bandit.model.n_arms))
        length = max(most // max(bandit.chooser.n_draws, 1), 1)
    return [requests.part(start, start + length) for start in range(0, requests.size, length)]


def decide(now: Experiment, requests: Requests, candidates: np.ndarray) -> Decided:
    """One block of decisions, with no update between them."""
    rng = now.streams.acting
    now, drawn = draw(now, rng, requests, now.running.chooser.n_draws, candidates)
    bandit = now.running
    state, arms = choose(now, bandit, rng, drawn, candidates)
    if state is not bandit.chooser.state:
        now = now.with_bandit(bandit._replace(chooser=bandit.chooser._replace(state=state)))
    return Decided(now, requests, floored(now, rng, arms, drawn, candidates), bandit)


def floored(
    now: Experiment,
    rng: np.random.Generator,
    arms: np.ndarray,
    drawn: Drawn,
    candidates: np.ndarray,
) -> np.ndarray:
    if not (floor := now.setup.floor):
        return arms
    return choosing.floored(arms, rng.random(len(arms)), floor, drawn.eligible(candidates))


@np.errstate(all="ignore")
def decide_one(
    now: Experiment, request: Tree, candidates: np.ndarray
) -> tuple[Experiment, Bandit, int]:
    """The decision of a block of one, in plain numbers under Thompson sampling."""
    evaluator, history, posteriors, chooser = bandit = now.running
    if not chooser.is_thompson or now.setup.require is not None:
        now, _, arms, bandit = decide(now, Requests(request, {}, 1), candidates)
        return now, bandit, arms.item()
    rng, setup = now.streams.acting, now.setup
    after, z, faults = posteriors.serve_one(rng, history)
    values = evaluator.values_of_one(z, request)
    scores = values.tolist()
    if faults is not None or not math.isfinite(sum(scores)):
        now = _reported(now, z, values, faults, candidates)
    if after is not posteriors:
        now = now.with_bandit(bandit := Bandit(evaluator, history, after, chooser))
    if candidates is not setup.arms.present or setup.arms.removed:
        scores = values[candidates].tolist()
    if scores.count(highest := max(scores)) == 1:
        arm = candidates.item(scores.index(highest))
    else:
        arm = candidates.item(_highest(rng, np.array([scores])).item())
    if setup.floor:
        arm = choosing.floored(arm, rng.random(1), setup.floor, setup.arms.mask(candidates)).item()
    return now, bandit, arm


def rank(now: Experiment, request: Tree, candidates: np.ndarray) -> tuple[Experiment, np.ndarray]:
    """The eligible candidates in the order of one draw."""
    now, drawn = draw(now, now.streams.acting, Requests(request, {}, 1), 1, candidates)
    (order,), (length,) = orders(now.streams.acting, drawn, candidates)
    return now, order[:length]


def orders(
    rng: np.random.Generator, drawn: Drawn, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each decision's candidates, best first with ties at random, and how many are eligible."""
    scores, eligible = drawn.values[:, 0, candidates], drawn.eligible(candidates)[..., candidates]
    if drawn.qualified is not None:
        scores = np.where(drawn.qualified[:, candidates], scores, -np.inf)
    order = np.lexsort((rng.random(scores.shape), -scores))
    return candidates[order], np.broadcast_to(eligible.sum(axis=-1), len(order))


def draw(
    now: Experiment,
    rng: np.random.Generator,
    requests: Requests,
    draws: int,
    candidates: np.ndarray,
) -> tuple[Experiment, Drawn]:
    """What some decisions are made from."""
    if (require := now.setup.require) is None:
        now, values, _ = _draw(now, rng, requests, draws, candidates)
        return now, Drawn(values, None)
    evaluator, offered = now.running.evaluator, now.setup.arms.mask(candidates)
    values = np.zeros((requests.size, max(draws, 1), len(offered)))
    qualified, open_ = np.zeros((requests.size, len(offered)), bool), np.arange(requests.size)
    for _ in range(ATTEMPTS):
        own = Requests(requests.shared, each(itemgetter(open_), requests.varying), len(open_))
        now, values[open_], z = _draw(now, rng, own, max(draws, 1), candidates)
        holds = evaluator.qualifies(require, z[:, :1], own.over_draws())
        qualified[open_] = holds[:, 0] & offered
        if not len(open_ := open_[~qualified[open_].any(axis=1)]):
            break
    else:
        now = _reported(now, z, values, np.int32(pack({"unqualified": True})), candidates)
    return now, Drawn(values[:, :draws].astype(z.dtype), qualified)


def _draw(
    now: Experiment,
    rng: np.random.Generator,
    requests: Requests,
    draws: int,
    candidates: np.ndarray,
) -> tuple[Experiment, np.ndarray, Any]:
    """The values and parameters of some draws, with the leading axes (decision, draw)."""
    (evaluator, history, posteriors, chooser), size = now.running, requests.size
    if not draws:
        return now, np.zeros((size, 0, evaluator.model.n_arms)), None
    after, z, faults = posteriors.serve(rng, history, size * draws)
    z = z.reshape(size, draws, *z.shape[1:])
    values = evaluator.values(z, requests.over_draws() if requests.varying else requests.shared)
    if faults is not None or not np.isfinite(values).all():
        now = _reported(now, z, values, faults, candidates)
    if after is not posteriors:
        now = now.with_bandit(Bandit(evaluator, history, after, chooser))
    return now, values, z


def _reported(
    now: Experiment, z: np.ndarray, values: np.ndarray, faults: Any, candidates: np.ndarray
) -> Experiment:
    """Raise for the candidates' fatal faults, and warn of those that are new."""
    news = health.faults_of(z, values, faults) * now.setup.arms.mask(candidates) & ~now.warned
    if not news.any():
        return now
    health.report(
        news & FATAL if now.is_quiet else news, now.setup.arms, advice=now.running.posteriors.advice
    )
    return now._replace(warned=now.warned | news & ~FATAL)


def choose(
    now: Experiment,
    bandit: Bandit,
    rng: np.random.Generator,
    drawn: Drawn,
    candidates: np.ndarray,
) -> tuple[Tree, np.ndarray]:
    """The policy's state after the first decision, and its choice in each, from one state."""
    chooser, (values, qualified) = bandit.chooser, drawn
    if chooser.scores is None:
        state, arms = _compiled_choices(now, bandit, rng, values, drawn.eligible(candidates))
    else:
        scores = chooser.scores(values)
        scores = scores if qualified is None else np.where(qualified, scores, -np.inf)
        state, arms = chooser.state, candidates[_highest(rng, scores.take(candidates, 1))]
    if qualified is not None:
        arms = np.where(qualified.any(axis=1), arms, rng.choice(candidates, len(arms)))
    return state, arms


def _compiled_choices(
    now: Experiment,
    bandit: Bandit,
    rng: np.random.Generator,
    values: np.ndarray,
    eligible: np.ndarray,
) -> tuple[Tree, np.ndarray]:
    chooser, history, size, found = bandit.chooser, bandit.history, len(values), []
    pulls = history.observed.astype(np.float32 if history.is_weighted else np.int32)
    # Two shapes, so that no number of decisions compiles more.
    room = 1 if size == 1 else _BLOCK
    for start in range(0, size, room):
        block = np.minimum(np.arange(start, start + room), size - 1)
        own = eligible[block] if eligible.ndim > 1 else eligible
        given = key_from(rng), chooser.state, values[block], own, pulls, history.mean_rewards
        state, arms, faults = choosing.choose_each(chooser.static, *given)
        if fault := np.asarray(faults).max():
            health.report(fault * np.atleast_2d(own).any(axis=0), now.setup.arms)
        found.append(np.asarray(arms))
    return state, np.concatenate(found)[:size]


def _highest(rng: np.random.Generator, scores: np.ndarray) -> np.ndarray:
    """The place of each row's highest score, with ties at random."""
    first, last = scores.argmax(axis=1), scores[:, ::-1].argmax(axis=1)
    if not np.count_nonzero(first + last - (scores.shape[1] - 1)):
        return first
    tied = scores == scores.max(axis=1, keepdims=True)
    return (tied * (1 + rng.random(scores.shape))).argmax(axis=1)
