"""Decisions: the policy's choice among the arms' drawn values, and any floor under it."""

import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import key_from
from ppl_bandits.agent import drawing, floors, guardrails, health
from ppl_bandits.agent.drawing import Drawn, Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.history import History
from ppl_bandits.model import overflow
from ppl_bandits.policies import choosing

# A pool that is due is moved between blocks, so a block is no longer than a pool is large.
_BLOCK = 256
_NO_VALUES = np.zeros((1, 0, 0))


class Choices(NamedTuple):
    """The policy's own `arms`, before any floor, and what it chose them from."""

    arms: np.ndarray
    drawn: Drawn


class Decided(NamedTuple):
    """A block of decisions: the arms served, and the bandit that they came from.

    `basis` is what the policy chose, or if it works out its chances, those of the arms.
    """

    after: Experiment
    requests: Requests
    arms: np.ndarray
    bandit: Bandit
    basis: Choices | np.ndarray


def blocks(now: Experiment, requests: Requests) -> list[Requests]:
    if requests.size == 1:
        return [requests]
    bandit = now.running
    # Each choice changes a policy that has a state, and with it the chances of the next.
    if jax.tree.leaves(bandit.chooser.state):
        length = 1
    elif bandit.chooser.chances:
        # Its decisions share their draws.
        lanes = len(now.setup.arms.present) * bandit.chooser.n_draws
        length = bandit.evaluator.block(lanes) if requests.varying else _BLOCK
    else:
        most = min(_BLOCK, bandit.evaluator.block(len(now.setup.arms.present)))
        length = max(most // max(bandit.chooser.n_draws, 1), 1)
    return [requests.part(start, start + length) for start in range(0, requests.size, length)]


def decide(now: Experiment, requests: Requests, candidates: np.ndarray) -> Decided:
    """One block of decisions, with no update between them."""
    if requests.size == 1 and requests.runs is None and _is_plain(now):
        return _by_thompson(now, requests, candidates)
    rng = now.streams.acting
    if now.running.chooser.chances:
        # The posteriors move on as for one draw, however many the chances then read.
        one = requests if requests.runs is not None else requests.part(0, 1)
        now = drawing.attempt(now, rng, one, 1, candidates)[0]
        return from_chances(*stated_chances(now, requests, candidates), requests)
    now, drawn = drawing.draw(now, rng, requests, now.running.chooser.n_draws, candidates)
    bandit = now.running
    state, arms = choose(now, bandit, rng, drawn, candidates, requests.runs)
    if state is not bandit.chooser.state:
        now = now.with_bandit(bandit._replace(chooser=bandit.chooser._replace(state=state)))
    served = floored(now, rng, arms, drawn, candidates, requests.runs)
    return Decided(now, requests, served, bandit, Choices(arms, drawn))


def from_chances(now: Experiment, chances: np.ndarray, requests: Requests) -> Decided:
    """Decisions that are drawn from these `chances` (decision, arm), and so know their own."""
    totals = chances.cumsum(axis=1)
    arms = (totals > now.streams.acting.random((len(chances), 1)) * totals[:, -1:]).argmax(axis=1)
    return Decided(
        now, requests, arms, now.running, chances[np.arange(len(arms)), arms].clip(max=1)
    )


def stated_chances(
    now: Experiment, requests: Requests, candidates: np.ndarray
) -> tuple[Experiment, np.ndarray]:
    """Those (decision, arm) of a policy that works them out, floor and all.

    The draws follow from what has been learnt, so the same request gets the same chances until the
    posteriors change. The experiment gains only the faults that were met.
    """
    bandit, offered = now.running, now.setup.arms.mask(candidates)
    assert bandit.chooser.chances is not None
    rng = np.random.default_rng([now.streams.entropy, 2**34, bandit.history.total])
    own = requests if requests.varying or requests.runs is not None else requests.part(0, 1)
    now, values, margins, _ = drawing.attempt(
        now, rng, own, bandit.chooser.n_draws, candidates, True
    )
    eligible = np.tile(offered * 1.0, (own.size, 1))
    if margins is not None:
        qualified = offered & (margins > 0)
        failed = own.only((~qualified.any(axis=(1, 2))).nonzero()[0])
        now = drawing.reported_unqualified(now, failed, candidates)
        weights = guardrails.weights_as_served(qualified)[..., None]
        eligible = (weights * guardrails.eligible(margins, offered)).mean(axis=1)
        values = values.copy()
        values[..., candidates] = guardrails.worth(
            values[..., candidates], margins[..., candidates]
        )
    least = floors.of_arms(now, candidates, own.runs) * eligible
    chances = floors.beneath(least, bandit.chooser.chances(values, eligible > 0))
    return now.with_bandit(bandit), np.broadcast_to(chances, (requests.size, len(offered)))


def floored(
    now: Experiment,
    rng: np.random.Generator,
    arms: np.ndarray,
    drawn: Drawn,
    candidates: np.ndarray,
    runs: np.ndarray | None = None,
) -> np.ndarray:
    if not floors.are_any(now):
        return arms
    least = floors.of_arms(now, candidates, runs) * drawn.eligible(candidates)
    return choosing.floored(arms, rng.random(len(arms)), least)


def _is_plain(now: Experiment) -> bool:
    return now.setup.require is None and now.running.chooser.is_thompson


@np.errstate(all="ignore")
def _by_thompson(now: Experiment, requests: Requests, candidates: np.ndarray) -> Decided:
    """One decision in plain numbers, which cost less than arrays."""
    evaluator, history, posteriors, chooser = bandit = now.running
    rng, arms = now.streams.acting, now.setup.arms
    present = arms.present if arms.removed else None
    request = requests.at(0) if requests.varying else requests.shared
    after, z, faults = posteriors.draw(rng, history, evaluator.model.posteriors_of(arms.present), 1)
    values = evaluator.unguarded_values(z[0], request, (), present)
    scores = values.tolist()
    if faults is not None or not math.isfinite(sum(scores)):
        cause = partial(overflow.in_values, evaluator, z, request, present)
        now = drawing.reported(
            now, arms.spread(health.faults_of(z, values, faults)), candidates, None, cause
        )
    if after is not posteriors:
        now = now.with_bandit(bandit := Bandit(evaluator, history, after, chooser))
    if candidates is not arms.present:
        scores = arms.spread(values)[candidates].tolist()
    if scores.count(highest := max(scores)) == 1:
        arm = candidates.item(scores.index(highest))
    else:
        arm = candidates.item(_highest(rng, np.array([scores])).item())
    served = chosen = np.array([arm])
    if floors.are_any(now):
        served = choosing.floored(chosen, rng.random(1), floors.of_arms(now, candidates))
    # The values are not read again, and to lay them out by arm would cost time.
    return Decided(now, requests, served, bandit, Choices(chosen, Drawn(_NO_VALUES, None, z[None])))


def orders(
    rng: np.random.Generator, drawn: Drawn, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each decision's candidates, best first with ties at random, and how many are eligible."""
    scores, eligible = drawn.values[:, 0, candidates], drawn.eligible(candidates)[..., candidates]
    if drawn.qualified is not None:
        scores = np.where(drawn.qualified[:, candidates], scores, -np.inf)
    order = np.lexsort((rng.random(scores.shape), -scores))
    return candidates[order], np.broadcast_to(eligible.sum(axis=-1), len(order))


def choose(
    now: Experiment,
    bandit: Bandit,
    rng: np.random.Generator,
    drawn: Drawn,
    candidates: np.ndarray,
    runs: np.ndarray | None = None,
) -> tuple[Tree, np.ndarray]:
    """The policy's state after the first decision, and its choice in each, from one state.

    Each of a simulation's `runs` has a state of its own instead.
    """
    chooser, (values, qualified, _) = bandit.chooser, drawn
    if chooser.scores is None and runs is not None:
        state, arms = _choices_in_runs(now, rng, values, drawn.eligible(candidates), runs)
    elif chooser.scores is None:
        state, arms = _compiled_choices(now, bandit, rng, values, drawn.eligible(candidates))
    else:
        scores = chooser.scores(values)
        scores = scores if qualified is None else np.where(qualified, scores, -np.inf)
        state, arms = chooser.state, candidates[_highest(rng, scores.take(candidates, 1))]
    return state, arms


def _compiled_choices(
    now: Experiment,
    bandit: Bandit,
    rng: np.random.Generator,
    values: np.ndarray,
    eligible: np.ndarray,
) -> tuple[Tree, np.ndarray]:
    chooser, history, size, found = bandit.chooser, bandit.history, len(values), []
    pulls = counted_pulls(history)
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


def _choices_in_runs(
    now: Experiment,
    rng: np.random.Generator,
    values: np.ndarray,
    eligible: np.ndarray,
    runs: np.ndarray,
) -> tuple[Tree, np.ndarray]:
    chooser, history = now.running.chooser, now.running.history
    # Runs that have ended borrow another's draws, so that the call keeps its shape.
    places = np.zeros(history.runs, int)
    places[runs] = np.arange(len(runs))
    eligible = np.broadcast_to(eligible, (len(runs), values.shape[2]))[places]
    known = (
        x if x is None else x.reshape(history.runs, -1)
        for x in (counted_pulls(history), history.mean_rewards)
    )
    given = key_from(rng), chooser.state, values[places], eligible, *known
    state, choices = choosing.choose_in_runs(chooser.static, *given)
    arms, faults = np.asarray(choices)[:, runs]
    if faults.any():
        health.report(faults.max() * eligible.any(axis=0), now.setup.arms)
    return state, arms


def counted_pulls(history: History) -> np.ndarray:
    """Each arm's observations, as a compiled policy takes them."""
    return history.observed.astype(np.float32 if history.is_weighted else np.int32)


def _highest(rng: np.random.Generator, scores: np.ndarray) -> np.ndarray:
    """The place of each row's highest score, with ties at random."""
    first, last = scores.argmax(axis=1), scores[:, ::-1].argmax(axis=1)
    if not np.count_nonzero(first + last - (scores.shape[1] - 1)):
        return first
    tied = scores == scores.max(axis=1, keepdims=True)
    return (tied * (1 + rng.random(scores.shape))).argmax(axis=1)
