"""The chance that an arm has, or had, of being served."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import decisions, health, posterior
from ppl_bandits.agent.decisions import Decided, Drawn, Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.model import overflow
from ppl_bandits.policies import choosing

TRIALS, SLATE_TRIALS = 1024, 4096


def of_served(decided: Decided, candidates: np.ndarray) -> list[float]:
    """Known for Thompson sampling from pools or closed forms, and otherwise counted.

    Among the decisions that are counted, the policy's own choice is one, and the floor's share is
    added exactly. So no propensity is 0, and its inverse, which weights the row in an estimate, is
    unbiased. With no floor, that is but for a factor of 1 - (1 - p)^trials.
    """
    now, requests, served, bandit, basis = decided
    if isinstance(basis, np.ndarray):
        return basis.tolist()
    chosen, drawn = basis
    is_guarded, floor = now.setup.require is not None, now.setup.floor
    if bandit.chooser.is_uniform and not is_guarded:
        return [1 / len(candidates)] * requests.size

    made: list[tuple[np.random.Generator, np.ndarray]] = []

    def trials() -> tuple[np.random.Generator, np.ndarray]:
        """All the decisions share them."""
        if not made:
            made.append(_trials(now, bandit))
        return made[0]

    def share(decision: int, arm: int) -> float:
        request, stream, own = (
            requests.at(decision),
            now.streams.read_only,
            slice(decision, decision + 1),
        )
        if is_guarded:
            given = now.with_bandit(bandit), stream.generator(), request, candidates
            total = _guarded_tally(*given, TRIALS, False)
            total += _tally(chosen[own], drawn.eligible(candidates)[own], floor)
            return total.item(arm) / (TRIALS + 1)
        if bandit.chooser.is_thompson and drawn.z is not None:
            known = bandit.posteriors.chances(
                stream, drawn.z[decision, 0], request, candidates, [arm]
            )
            if known is not None:
                return _with_floor(known[0], floor, len(candidates))
        wins = np.count_nonzero(choices(now, bandit, *trials(), request, candidates) == arm)
        wins += chosen.item(decision) == arm
        return choosing.with_floor(wins / (TRIALS + 1), floor, len(candidates))

    if requests.size == 1:
        return [share(0, served.item())]
    found: dict[tuple[int, int], float] = {}
    keys = [(i if requests.varying else 0, arm) for i, arm in enumerate(served.tolist())]
    for decision, key in enumerate(keys):
        if key not in found:
            found[key] = share(decision, key[1])
    return [found[key] for key in keys]


def _with_floor(known: float, floor: float, candidates: int) -> float:
    # Values that tie but for rounding can fall the other way in a call of another shape.
    return choosing.with_floor(known if known or floor else 1 / TRIALS, floor, candidates)


def _tally(chosen: np.ndarray, eligible: np.ndarray, floor: float) -> np.ndarray:
    """Each arm's chance once the floor has had its turn, summed over some decisions."""
    left = (1 - floor * eligible.sum(axis=1)).clip(0)
    return floor * eligible.sum(axis=0) + np.bincount(chosen, left, eligible.shape[1])


def _trials(now: Experiment, bandit: Bandit) -> tuple[np.random.Generator, np.ndarray]:
    """Random numbers for imagined decisions, and their draws."""
    rng, draws = now.streams.read_only.generator(), bandit.chooser.n_draws
    among = bandit.model.posteriors_of(now.setup.arms.present)
    if not draws:
        return rng, np.zeros((TRIALS, 0, len(among), bandit.model.density.dim))
    with np.errstate(all="ignore"):
        z = bandit.posteriors.draw(rng, bandit.history, among, TRIALS * draws)[1]
    return rng, z.reshape(TRIALS, draws, *z.shape[1:])


def choices(
    now: Experiment,
    bandit: Bandit,
    rng: np.random.Generator,
    z: np.ndarray,
    request: Tree,
    candidates: np.ndarray,
) -> np.ndarray:
    """The policy's, for the present arms' draws with the leading axes (decision, draw)."""
    arms = now.setup.arms
    values = np.zeros((*z.shape[:2], len(arms.present)))
    if z.size:
        values = bandit.evaluator.values_of_many(z, request, arms.present)
        faults = arms.spread(health.faults_of(z, values)) * arms.mask(candidates)
        cause = partial(overflow.in_values, bandit.evaluator, z, request, arms.present)
        health.report(faults, arms, cause=cause)
    return decisions.choose(now, bandit, rng, Drawn(arms.spread(values), None), candidates)[1]


def _imagined(
    now: Experiment,
    rng: np.random.Generator,
    request: Tree,
    candidates: np.ndarray,
    size: int,
    draws: int,
    moving: bool,
) -> Iterator[Drawn]:
    """The draws behind further decisions, in blocks: from the pools as they stand, or `moving`."""
    bandit, now = now.running, now._replace(is_quiet=True)
    block = bandit.evaluator.draws_at_once(len(now.setup.arms.present) * max(draws, 1))
    block = min(block, 256) if moving else block
    for start in range(0, size, block):
        requests = Requests(request, {}, min(block, size - start))
        after, drawn = decisions.draw(now, rng, requests, draws, candidates)
        now = after if moving else now
        yield drawn


def _guarded_tally(
    now: Experiment,
    rng: np.random.Generator,
    request: Tree,
    candidates: np.ndarray,
    size: int,
    moving: bool,
) -> np.ndarray:
    """How often each arm is served in imagined decisions, floor and all."""
    bandit, total = now.running, np.zeros(len(now.setup.arms))
    for drawn in _imagined(now, rng, request, candidates, size, bandit.chooser.n_draws, moving):
        chosen = decisions.choose(now, bandit, rng, drawn, candidates)[1]
        total += _tally(chosen, drawn.eligible(candidates), now.setup.floor)
    return total


def of_slate(
    now: Experiment,
    request: Tree,
    candidates: np.ndarray,
    slate: np.ndarray,
    floor: float,
    drawn: Drawn,
    order: np.ndarray,
) -> np.ndarray:
    """Each arm's chance of standing where it does, as in `of_served`.

    `order` is that of the values that were `drawn`, which the `floor` may have set aside.
    """
    stream = now.streams.read_only
    if drawn.qualified is None and drawn.z is not None:
        if floor * len(candidates) >= 1:
            return np.full(len(slate), 1 / len(candidates))
        given = stream, drawn.z[0, 0], request, candidates, slate.tolist()
        if (known := now.running.posteriors.chances(*given)) is not None:
            return np.array([_with_floor(x, floor, len(candidates)) for x in known])

    def tally(drawn: Drawn, orders: np.ndarray) -> np.ndarray:
        eligible = np.broadcast_to(drawn.eligible(candidates), drawn.values[:, 0].shape)
        lengths = eligible.sum(axis=1, keepdims=True)
        # A floor of 1 stands for uniform play, among however many are eligible.
        least = np.minimum(floor, 1 / lengths)
        chances = least * eligible[:, slate] + (1 - least * lengths) * (
            orders[:, : len(slate)] == slate
        )
        return (chances * (np.arange(len(slate)) < lengths)).sum(axis=0)

    rng, total = stream.generator(), tally(drawn, order[None])
    for other in _imagined(now, rng, request, candidates, SLATE_TRIALS, 1, False):
        total += tally(other, decisions.orders(rng, other, candidates)[0])
    return total / (SLATE_TRIALS + 1)


def of_candidates(
    now: Experiment, rng: np.random.Generator, request: Tree, candidates: np.ndarray, size: int
) -> np.ndarray:
    """Each one's chance of being served, from `size` imagined decisions on fresh draws."""
    bandit, arms = now.running, now.setup.arms
    if bandit.chooser.chances:
        return decisions.stated_chances(now, Requests(request, {}, 1), candidates)[1][0, candidates]
    if now.setup.require is not None:
        return _guarded_tally(now, rng, request, candidates, size, True)[candidates] / size
    if bandit.chooser.is_uniform:
        return np.full(len(candidates), 1 / len(candidates))
    values = np.zeros((size, 0, len(arms)))
    if draws := bandit.chooser.n_draws:
        values = posterior.value_draws(arms, bandit, rng, request, size * draws, candidates)
        values = values.reshape(size, draws, -1)
    chosen = decisions.choose(now, bandit, rng, Drawn(values, None), candidates)[1]
    tally = np.bincount(chosen, None, len(arms))
    return choosing.with_floor(tally[candidates] / size, now.setup.floor, len(candidates))
