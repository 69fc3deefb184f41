"""Finds out whether float32 is too coarse for a bandit, by computing a little of it in float64.

At a few draws from a posterior, the model is evaluated as the bandit does it, and again in float64
on the numbers as they were given. That shows the rounding of the data, of the constants and of the
model's own arithmetic alike. A difference matters only if it is large beside the draws' spread.
"""

from collections.abc import Callable

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._precision import ask_for_float64, can_widen, computed
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.history import History
from ppl_bandits.langevin import problems
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.programs import as_request

# A posterior is checked when its rows reach a power of 4, and then after each so many more.
_PERIOD = 1024
_FIRST_CHECKS = (1, 4, 16, 64, 256)
_DRAWS, _FEWEST_ROWS, _ROWS_FOR_EACH_READ = 8, 128, 256
# The error that is allowed, in posterior sd. Over the draws, that is also so many nats.
_TOLERANCE = 0.05
# The last digit of a long sum is noise and not bias, and a sampler can bear so many nats of that.
_MOST_NOISE = 0.5
_EPS = float(np.finfo(np.float32).eps)


def is_due(size: int) -> bool:
    """Whether a posterior is to be checked on gaining a row that makes so many."""
    return not size % _PERIOD or size in _FIRST_CHECKS


def _checks_by(sizes: np.ndarray) -> np.ndarray:
    return np.searchsorted(_FIRST_CHECKS, sizes, "right") + sizes // _PERIOD


def check(setup: Setup, entropy: int, bandit: Bandit, before: History | None = None) -> None:
    """Ask for float64 if a posterior needs it, of those that have grown enough since `before`."""
    if not _could_widen(bandit.evaluator) or bandit.posteriors is None:
        return
    history = bandit.history
    if before is None:
        # Pools can show a prior that is unresolved, and need compile nothing for that.
        is_drawn = bandit.model.density.prior_can_be_drawn and (setup.gamma == 1).all()
        is_grown = (history.sizes > 0) | bool(setup.capabilities.begin and is_drawn)
    else:
        is_grown = _checks_by(history.sizes) > _checks_by(before.sizes)
        is_grown |= history.posterior_masses > 2 * before.posterior_masses + 1
    # A simulation's first run stands for the others.
    if not len(due := is_grown[: bandit.model.n_posteriors].nonzero()[0]):
        return
    with np.errstate(all="ignore"):
        z, faults = _draws(setup, entropy, bandit, due)
        # The draws of an improper posterior are arbitrary, and tell nothing of its precision.
        is_judged = (history.sizes[due] > 0) & ~problems.has(faults, "improper")
        for place in is_judged.nonzero()[0].tolist():
            posterior = due.item(place)
            if _is_coarse(bandit.evaluator, posterior, z[:, place], *_sample(history, posterior)):
                ask_for_float64()


@np.errstate(all="ignore")
def check_request(setup: Setup, entropy: int, bandit: Bandit, rows: Tree) -> None:
    """The same for one request, as `rows` with all their digits, if it would lose whole units."""
    is_blurred = any((abs(x - x.astype(np.float32)) >= 1).any() for x in jax.tree.leaves(rows))
    if is_blurred and _could_widen(evaluator := bandit.evaluator):
        z = _draws(setup, entropy, bandit, np.zeros(1, int))[0][:, 0]
        rows = rows | ({"arm": evaluator.index_of([0])} if "arm" in evaluator.row else {})
        if (found := _both_ways(evaluator, "value", 0, z, rows)) and _values_differ(*found):
            ask_for_float64()


@np.errstate(all="ignore")
def check_refused(evaluator: Evaluator, arms: np.ndarray, rows: Tree) -> None:
    """Ask for float64 if rows that have failed their checks would pass in it."""
    if _could_widen(evaluator):
        found = _in_float64(evaluator, lambda wide: wide.faults(arms, wide.rounded(rows))[1])
        if found is not None and np.isfinite(found).all():
            ask_for_float64()


@np.errstate(all="ignore")
def warm_up(bandit: Bandit) -> None:
    """Compile what a check needs."""
    if _could_widen(evaluator := bandit.evaluator):
        _is_coarse(evaluator, 0, evaluator.centres[:1], bandit.history.take([0])[0], np.ones(1))


def _could_widen(evaluator: Evaluator) -> bool:
    # Closed forms are in float64 in any case.
    return can_widen() and evaluator.targets.gamma.dtype == np.float32


def _draws(
    setup: Setup, entropy: int, bandit: Bandit, among: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draws (draw, posterior, parameter), and any faults of pools, which may ask for float64."""
    _, history, posteriors, _ = bandit
    rng = np.random.default_rng([entropy, 2**34, history.total])
    no_faults = np.zeros(len(among), int)
    if setup.capabilities.begin:
        _, z, faults = posteriors.draw(rng, history, among, _DRAWS)
        _heed(faults)
        # A pool looks for this itself only when it moves.
        if (
            _EPS * abs(z.mean(axis=0)) > problems.MAX_GRAININESS * z.std(axis=0, dtype=float)
        ).any():
            ask_for_float64()
        return z, no_faults if faults is None else faults
    # As a decision draws, so that a compiled sampler needs no other program.
    draws, everyone = [], np.arange(len(history.sizes))
    for _ in range(_DRAWS):
        posteriors, z, faults = posteriors.draw(rng, history, everyone, 1)
        _heed(faults)
        draws.append(z[0, among])
    return np.array(draws), no_faults


def _heed(faults: np.ndarray | None) -> None:
    if faults is not None and (faults & problems.OF_PRECISION).any():
        ask_for_float64()


def _sample(history: History, posterior: int) -> tuple[Tree, np.ndarray]:
    """Evenly spaced rows up to the latest, and the weights by which they stand for all."""
    size = history.sizes.item(posterior)
    count = min(size, max(_FEWEST_ROWS, size // _ROWS_FOR_EACH_READ))
    places = history.places_at(posterior, size - 1 - np.arange(count) * size // count)
    weights = history.weights_at(places)
    return history.as_given(places), weights * (history.mass(posterior) / (weights.sum() or 1))


def _is_coarse(
    evaluator: Evaluator, posterior: int, z: np.ndarray, rows: Tree, weights: np.ndarray
) -> bool:
    terms = _both_ways(evaluator, "log_likelihood", posterior, z, rows)
    values = terms and _both_ways(evaluator, "value", posterior, z, as_request(rows))
    if terms is None or values is None:
        return any(map(_has_lost_its_spread, jax.tree.leaves(rows)))
    return _likelihoods_differ(*terms, weights) or _values_differ(*values)


def _in_float64[T](evaluator: Evaluator, work: Callable[[Evaluator], T]) -> T | None:
    try:
        return computed(True, lambda: work(evaluator.in_float64))
    except Exception:
        return None  # The model is the user's, and need not run in float64.


def _both_ways(
    evaluator: Evaluator, program: str, posterior: int, z: np.ndarray, rows: Tree
) -> tuple[np.ndarray, np.ndarray] | None:
    """A program's results (draw, row) in float32 and in float64, if the model runs in both."""
    lanes = len(z), max(map(len, jax.tree.leaves(rows)), default=1)

    def results(own: Evaluator) -> np.ndarray:
        points = z[:, None].astype(own.targets.gamma.dtype)
        given = own.params_of(posterior), points, own.rounded(rows)
        return getattr(own.programs, program).unguarded(lanes, *given)[0].astype(float)

    if (exact := _in_float64(evaluator, results)) is None:
        return None
    return results(evaluator), exact


def _errors(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """What is not finite even in float64 is no fault of float32."""
    return np.where(np.isfinite(exact), found - exact, 0)


def _likelihoods_differ(found: np.ndarray, exact: np.ndarray, weights: np.ndarray) -> bool:
    """An error that is the same at every draw does no harm. A stray draw or two are left out."""
    terms = np.where(np.isfinite(exact), exact, 0) * weights
    likeliest = terms.sum(axis=1).argsort()[len(terms) // 4 :]
    spread, sizes = (_errors(found, exact)[likeliest] @ weights).std(), abs(terms[likeliest[-1]])
    # A term with a huge count moves in steps, and so few draws may all lie on one.
    error = np.maximum(spread, _EPS * sizes.max() / 2)
    return not error <= _TOLERANCE + min(_EPS * sizes.sum(), _MOST_NOISE)


def _values_differ(found: np.ndarray, exact: np.ndarray) -> bool:
    """A value that is the same at every draw has no spread to be judged by."""
    spread = np.ptp(np.where(np.isfinite(exact), exact, 0), axis=0).mean() / 2
    error = np.median(abs(_errors(found, exact)).mean(axis=1))
    return spread > 0 and not error <= _TOLERANCE * spread


def _has_lost_its_spread(column: np.ndarray) -> bool:
    """All that can be said without the model: whether rounding blurs the rows together."""
    blur = abs(column - column.astype(np.float32)).max(axis=0)
    spread = column.std(axis=0)
    return bool(((spread > 1e-3 * blur) & (blur > _TOLERANCE * spread)).any())
