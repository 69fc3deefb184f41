"""The chance that an arm has, or had, of being served."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import decisions, drawing, floors, health, posterior
from ppl_bandits.agent.decisions import Decided
from ppl_bandits.agent.drawing import Drawn, Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.model import overflow
from ppl_bandits.samplers.posteriors import Guard, Served

TRIALS, SLATE_TRIALS = 1024, 4096
_MOST_TRIALS_A_CANDIDATE = 8


def of_served(decided: Decided, candidates: np.ndarray) -> list[float]:
    """Known for Thompson sampling from pools or closed forms, and otherwise counted.

    Among the decisions that are counted, the policy's own choice is one, and the floor's share is
    added exactly. So no propensity is 0, and its inverse, which weights the row in an estimate, is
    unbiased. With no floor, that is but for a factor of 1 - (1 - p)^trials, so among many
    candidates the count goes on until the arm has won again.
    """
    now, requests, served, bandit, basis = decided
    if isinstance(basis, np.ndarray):
        return basis.tolist()
    chosen, drawn = basis
    is_guarded, floor = now.setup.require is not None, now.setup.floor
    if bandit.chooser.is_uniform and not is_guarded:
        return [1 / len(candidates)] * requests.size

    least = floors.of_arms(now, candidates)
    made: list[tuple[np.random.Generator, np.ndarray]] = []

    def trials() -> tuple[np.random.Generator, np.ndarray]:
        """All the decisions share them."""
        if not made:
            made.append(_trials(now, bandit))
        return made[0]

    def share(decision: int, arm: int) -> float:
        request, chooser = requests.at(decision), bandit.chooser
        # Under a requirement the posteriors can allow for a floor, but not for one arm's checks.
        if (chooser.is_thompson or chooser.is_uniform) and not (is_guarded and least.max() > floor):
            given = drawn, decision, request, candidates, [arm]
            if known := _known(now, bandit, *given, 1.0 if chooser.is_uniform else floor, least):
                return known[0]
        imagining = now.with_bandit(bandit), now.streams.read_only.generator(), request, candidates
        if is_guarded:
            own = _tally(chosen[[decision]], drawn.eligible(candidates)[[decision]] * least)
            wins = (_guarded_tally(*imagining, TRIALS, False) + own).item(arm)
        else:
            wins = np.count_nonzero(choices(now, bandit, *trials(), request, candidates) == arm)
            wins += chosen.item(decision) == arm
            wins = least.item(arm) * (TRIALS + 1) + max(1 - least.sum().item(), 0) * wins
        if wins == 1 and not least.any():
            return 1 / (TRIALS + _trials_to_a_win(*imagining, arm))
        return wins / (TRIALS + 1)

    if requests.size == 1:
        return [share(0, served.item())]
    found: dict[tuple[int, int], float] = {}
    keys = [(i if requests.varying else 0, arm) for i, arm in enumerate(served.tolist())]
    for decision, key in enumerate(keys):
        if key not in found:
            found[key] = share(decision, key[1])
    return [found[key] for key in keys]


def _known(
    now: Experiment,
    bandit: Bandit,
    drawn: Drawn,
    decision: int,
    request: Tree,
    candidates: np.ndarray,
    slate: list[int],
    floor: float,
    least: np.ndarray,
) -> Sequence[float] | None:
    """The chances of a slate under Thompson sampling with this floor, if they need no counting.

    With no requirement, each arm may have a floor of its own, in `least`.
    """
    assert drawn.z is not None
    guard = None if now.setup.require is None else Guard(now.setup.require, floor)
    served = Served(drawn.z[decision, 0], request, candidates, slate, guard)
    known = bandit.posteriors.chances(now.streams.read_only, served)
    if known is None or guard:
        return known
    left, pairs = max(1 - least.sum().item(), 0), zip(known, map(least.item, slate), strict=True)
    # Values that tie but for rounding can fall the other way in a call of another shape.
    return [own + left * (x if x or own else 1 / TRIALS) for x, own in pairs]


def _trials_to_a_win(
    now: Experiment, rng: np.random.Generator, request: Tree, candidates: np.ndarray, arm: int
) -> int:
    """The further ones that it takes, within a limit. Their mean is the inverse of its chance."""
    bandit, most, made = now.running, _MOST_TRIALS_A_CANDIDATE * len(candidates) - TRIALS, 0
    for drawn in _imagined(now, rng, request, candidates, most, bandit.chooser.n_draws, False):
        has_won = decisions.choose(now, bandit, rng, drawn, candidates)[1] == arm
        if has_won.any():
            return made + has_won.argmax().item() + 1
        made += len(has_won)
    return made + 1


def _tally(chosen: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Each arm's chance once the floors `least` have had their turn, summed over some decisions."""
    left = (1 - least.sum(axis=1)).clip(0)
    return least.sum(axis=0) + np.bincount(chosen, left, least.shape[1])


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
        after, drawn = drawing.draw(now, rng, requests, draws, candidates)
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
        total += _tally(chosen, drawn.eligible(candidates) * floors.of_arms(now, candidates))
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
    if drawn.qualified is None and floor * len(candidates) >= 1:
        return np.full(len(slate), 1 / len(candidates))
    given = drawn, 0, request, candidates, slate.tolist()
    if known := _known(now, now.running, *given, floor, floor * now.setup.arms.mask(candidates)):
        return np.array(known)

    def tally(drawn: Drawn, orders: np.ndarray) -> np.ndarray:
        eligible = np.broadcast_to(drawn.eligible(candidates), drawn.values[:, 0].shape)
        lengths = eligible.sum(axis=1, keepdims=True)
        # A floor of 1 stands for uniform play, among however many are eligible.
        least = np.minimum(floor, 1 / lengths)
        chances = least * eligible[:, slate] + (1 - least * lengths) * (
            orders[:, : len(slate)] == slate
        )
        return (chances * (np.arange(len(slate)) < lengths)).sum(axis=0)

    rng, total = now.streams.read_only.generator(), tally(drawn, order[None])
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
        given = arms, bandit, rng, request, size * draws, candidates
        values = posterior.value_draws(*given, as_served=True).reshape(size, draws, -1)
    chosen = decisions.choose(now, bandit, rng, Drawn(values, None), candidates)[1]
    tally = np.bincount(chosen, None, len(arms))
    return floors.beneath(floors.of_arms(now, candidates), tally / size)[candidates]
