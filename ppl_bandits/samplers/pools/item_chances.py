"""Propensities where each decision draws the arms' own effects afresh.

Take a table of draws with as many for each chain, of which the decision's is one. The decision
might as well have been any of them. Given all else in a draw, an arm stands at a position if its
own effect puts it between two rivals, and the effect's law gives the chance of that. The mean over
the table is the arm's chance given everything but its own effect. So its inverse is an unbiased
weight however rare the arm is, and with more draws it tends to the arm's share of all decisions.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.smc.effects import Effects, quantiles
from ppl_bandits.smc.pool import Pool

# The table has about so many numbers, if that is more than one draw for each chain.
_TABLE_NUMBERS, _MOST_DRAWS = 2**16, 512
# An arm's value is followed over these normal scores of its effect, and then by halving a step.
_SCORES, _HALVINGS = np.arange(-6.0, 7.0), 3
_TINY = 1e-12


@np.errstate(all="ignore")
def chances_of_slate(
    rng: np.random.Generator,
    evaluator: Evaluator,
    pool: Pool,
    own: np.ndarray,
    request: Tree,
    candidates: np.ndarray,
    slate: Sequence[int],
) -> np.ndarray:
    """Each arm's chance of standing where it does in the `slate`. `own` is the decision's draw."""
    assert pool.effects is not None
    z, chains = _table(rng, pool, own)
    among = None if np.array_equal(candidates, np.arange(evaluator.model.n_arms)) else candidates
    values = evaluator.values_of_many(z[:, None], request, among)
    arms = np.array(slate)
    order = candidates.argsort()
    bounds, ties = _rivals(values, order[candidates.searchsorted(arms, sorter=order)])
    values_at = _along_own_effects(evaluator, pool.effects, z, chains, request, arms)
    on_grid = np.array([values_at(np.full(bounds.shape[1:], score)) for score in _SCORES])

    def above_and_at(bound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        above, may_tie = _chance_above(values_at, on_grid, bound, np.greater)
        at_least = (
            _chance_above(values_at, on_grid, bound, np.greater_equal)[0] if may_tie else above
        )
        return above, at_least - above

    (above_upper, at_upper), (above_lower, at_lower) = map(above_and_at, bounds)
    # An arm that ties with some rivals takes each of their positions, or the next, equally often.
    between = above_lower - above_upper - at_upper + at_upper / (1 + ties[0])
    chances = np.where(bounds[0] > bounds[1], between, 0) + at_lower / (1 + ties[1])
    return np.average(chances, 0, pool.weights[chains]).clip(_TINY, 1)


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


def _along_own_effects(
    evaluator: Evaluator,
    effects: Effects,
    z: np.ndarray,
    chains: np.ndarray,
    request: Tree,
    arms: np.ndarray,
) -> Callable[[np.ndarray], np.ndarray]:
    """The arms' values (draw, arm) as a function of their effects' scores. It writes into `z`."""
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

    def values_at(scores: np.ndarray) -> np.ndarray:
        z[:, places] = quantiles(laws, scores[:, holders])
        return evaluator.values(z[:, None], request, (), arms)

    return values_at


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


def _chance_above(
    values_at: Callable[[np.ndarray], np.ndarray],
    on_grid: np.ndarray,
    bound: np.ndarray,
    exceeds: np.ufunc,
) -> tuple[np.ndarray, bool]:
    """The normal mass of the scores at which a value `exceeds` a bound, and whether any met it."""
    is_above, has_met = exceeds(on_grid, bound), (on_grid == bound).any()
    chance, is_crossed = is_above[0].astype(float), is_above[1:] != is_above[:-1]
    # A value that is monotone in the effect crosses at most once.
    while (crosses := is_crossed.any(axis=0)).any():
        step = is_crossed.argmax(axis=0)[None]
        np.put_along_axis(is_crossed, step, False, 0)
        left, right = (np.take_along_axis(on_grid, step + side, 0)[0] for side in (0, 1))
        start, width, falls = _SCORES[step[0]], _SCORES[1] - _SCORES[0], exceeds(left, bound)
        for _ in range(_HALVINGS):
            width /= 2
            middle = values_at(start + width)
            has_met |= (middle == bound).any()
            is_before = exceeds(middle, bound) == falls
            start = start + width * is_before
            left, right = np.where(is_before, middle, left), np.where(is_before, right, middle)
        beyond = special.ndtr(-start - width * (bound - left) / (right - left))
        chance += np.where(crosses, np.where(falls, -beyond, beyond), 0)
    return chance, bool(has_met)
