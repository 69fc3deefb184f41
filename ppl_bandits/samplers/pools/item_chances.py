"""Propensities where each decision draws the arms' own effects afresh.

Take a table of draws with as many for each chain, of which the decision's is one. The decision
might as well have been any of them. Given all else in a draw, an arm stands at a position if its
own effect puts it between two rivals, and the effect's law gives the chance of that. The mean over
the table is the arm's chance given everything but its own effect. So its inverse is an unbiased
weight however rare the arm is, and with more draws it tends to the arm's share of all decisions.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.samplers.pools.regions import Curves, Region
from ppl_bandits.samplers.posteriors import Served
from ppl_bandits.smc.effects import Effects, quantiles
from ppl_bandits.smc.pool import Pool

# The table has about so many numbers, if that is more than one draw for each chain.
_TABLE_NUMBERS, _MOST_DRAWS = 2**16, 512
_TINY = 1e-12


@np.errstate(all="ignore")
def chances_of_slate(
    rng: np.random.Generator, evaluator: Evaluator, pool: Pool, served: Served
) -> list[float] | None:
    """None under a requirement that so few candidates meet that decisions may be drawn again."""
    assert pool.effects is not None
    own, request, candidates, slate, guard = served
    z, chains = _table(rng, pool, own[0])
    among = None if np.array_equal(candidates, np.arange(evaluator.model.n_arms)) else candidates
    arms, order = np.array(slate), candidates.argsort()
    columns = order[candidates.searchsorted(arms, sorter=order)]
    values = evaluator.values_of_many(z[:, None], request, among)
    if guard is not None:
        blocks = np.array_split(z[:, None], -(-len(z) // evaluator.draws_at_once(len(candidates))))
        holds = (
            np.vstack([evaluator.margins(guard.site, x, request, (), among) for x in blocks]) > 0
        )
        if holds.sum(axis=1).min() < 2:
            return None
        values = np.where(holds, values, -np.inf)
    bounds, ties = _rivals(values, columns)
    at_scores = _with_own_effects(evaluator, pool.effects, z, chains, request, arms)
    curves = Curves(lambda x: evaluator.values(at_scores(x), request, (), arms), bounds.shape[1:])
    if guard is None:
        chances = _between(curves, bounds, ties)
    else:
        margins = partial(evaluator.margins, guard.site, request=request, arms=arms)
        qualifying = Curves(lambda x: margins(at_scores(x)), bounds.shape[1:]).above(0)
        eligible = 1 + holds.sum(axis=1, keepdims=True) - holds[:, columns]
        floor = np.minimum(guard.floor, 1 / eligible)
        chances = floor * qualifying.chance() * (np.arange(len(arms)) < eligible)
        chances += (1 - floor * eligible) * _between(curves, bounds, ties, qualifying)
    return np.average(chances, 0, pool.weights[chains]).clip(_TINY, 1).tolist()


def _between(
    curves: Curves, bounds: np.ndarray, ties: np.ndarray, within: Region | None = None
) -> np.ndarray:
    """The chance that values lie between their `bounds`, with scores that lie `within` a region."""
    above_upper, above_lower = above = np.array([curves.above(x).chance(within) for x in bounds])
    at_upper = at_lower = 0
    if curves.has_met_a_bound:
        at_upper, at_lower = [curves.above(x, or_equal=True).chance(within) for x in bounds] - above
    # An arm that ties with some rivals takes each of their positions, or the next, equally often.
    between = above_lower - above_upper - at_upper + at_upper / (1 + ties[0])
    return np.where(bounds[0] > bounds[1], between, 0) + at_lower / (1 + ties[1])


def _table(rng: np.random.Generator, pool: Pool, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Draws (draw, parameter) that include `own`, and the chain of each."""
    assert pool.effects is not None
    positions, count = pool.z.T, len(pool.weights)
    repeats = max(min(_TABLE_NUMBERS // len(own), _MOST_DRAWS) // count, 1)
    z = np.tile(positions, (repeats, 1, 1))
    pool.effects.redraw(rng, z, slice(None))
    # A draw shows its chain by the parameters that it kept. Chains that agree in those are alike.
    is_kept = np.ones(len(own), bool)
    is_kept[pool.effects.places] = False
    weights = pool.weights * (positions[:, is_kept] == own[is_kept]).all(axis=1)
    z[0, rng.choice(count, p=weights / weights.sum())] = own
    return z.reshape(-1, len(own)), np.tile(np.arange(count), repeats)


def _rivals(values: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values between which each arm has to lie, and how many of its rivals have each.

    `values` are (draw, candidate), and `columns` are the slate's. Both results have the axes
    (upper or lower, draw, position).
    """
    count, length = values.shape[1], len(columns)
    kept, own = min(length + 1, count), values[:, columns]
    top = np.full((len(values), length + 2), -np.inf)
    top[:, 0] = np.inf
    top[:, 1 : 1 + kept] = np.sort(np.partition(values, count - kept)[:, count - kept :])[:, ::-1]
    # Without the arm itself, all that lay below it move up by one.
    upper = np.where(own >= top[:, :length], top[:, 1:-1], top[:, :length])
    lower = np.where(own >= top[:, 1:-1], top[:, 2:], top[:, 1:-1])
    bounds = np.array([upper, lower])
    ties = np.ones(bounds.shape)
    reach = (values >= top[:, kept, None]).sum(axis=1)
    for draw in ((reach > kept) | (top[:, 1:-1] == top[:, 2:]).any(axis=1)).nonzero()[0]:
        ordered, bound = np.sort(values[draw]), bounds[:, draw]
        equal = ordered.searchsorted(bound, "right") - ordered.searchsorted(bound)
        ties[:, draw] = equal - (own[draw] == bound)
    return bounds, ties


def _with_own_effects(
    evaluator: Evaluator,
    effects: Effects,
    z: np.ndarray,
    chains: np.ndarray,
    request: Tree,
    arms: np.ndarray,
) -> Callable[[np.ndarray], np.ndarray]:
    """The draws `z` as a function of the scores (draw, arm) of these arms' effects, in place."""
    owned = [(effects.arms == arm).nonzero()[0] for arm in evaluator.index_of(arms)]
    holders = np.array([len(x) > 0 for x in owned])
    chosen = np.array(
        [
            _most_telling(evaluator, effects, z[0], request, arm, own)
            for arm, own in zip(arms, owned, strict=True)
            if len(own)
        ],
        int,
    )
    places, laws = effects.places[chosen], effects.laws[..., chosen][:, chains]

    def at_scores(scores: np.ndarray) -> np.ndarray:
        z[:, places] = quantiles(laws, scores[:, holders])
        return z[:, None]

    return at_scores


def _most_telling(
    evaluator: Evaluator, effects: Effects, z: np.ndarray, request: Tree, arm: int, own: np.ndarray
) -> int:
    """Which of an arm's `own` effects matters most to this request, at the first chain."""
    if len(own) == 1:
        return own.item()
    places, (medians, scales) = effects.places[own], effects.laws[:2, 0, own]
    points = np.tile(z, (1 + len(own), 1))
    points[:, places] = medians + np.eye(1 + len(own), len(own), -1) * scales
    values = evaluator.values(points[:, None], request, (), np.array([arm]))[:, 0]
    return own.item(abs(values[1:] - values[0]).argmax())
