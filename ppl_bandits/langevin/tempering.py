"""Brings a pool to the posterior of all its rows, by stages of weighing and moving."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._arrays import (
    Array,
    Random,
    branch,
    changed_if,
    fold_in,
    greatest,
    least,
    namespace,
    negation,
    uniform,
    where,
    while_loop,
)
from ppl_bandits.langevin import estimator, improper, problems
from ppl_bandits.langevin.energy import ENERGY, Source
from ppl_bandits.langevin.estimator import Anchor, Estimate
from ppl_bandits.langevin.move import Effort, move
from ppl_bandits.langevin.pool import (
    MOST_GROWTH,
    TEMPER_BELOW,
    Chains,
    Pool,
    can_be_weighed,
    even,
    reweighted,
    usual_life,
)
from ppl_bandits.langevin.settings import Settings, is_large

# A load comes in blocks, each of which makes the rows four times as many.
_FIRST_BLOCK, _BLOCK_GROWTH = 512, 4
# Modes are sought again until so many rows have weighed them.
_MOST_SEARCHED = 4096
# The anchor is renewed when the pool has drifted this many sd.
_MOST_DRIFT = 1.0
_DRIFT_BETWEEN_STAGES = 3.0
_FINAL_AUDITS = 3
# A large model's first rows triple their power at each stage, and its last stage begins here.
_LEAP, _LAST_LEAP = 2.0, 0.9
# A large model's move is routine if it takes in no more than one row for so many that it has.
_ROUTINE = 10
# Stages are forced to lengthen, so that none of a surprise takes more than about this many.
_MOST_STAGES = 200


class _Path(NamedTuple):
    """The pool has the likelihood of the rows up to `stop`, those past its own to the `power`.

    While `bridging`, the prior has that power too, and the starting law the rest.
    """

    pool: Pool
    stop: Any
    power: Any
    bridging: Any
    stages: Any
    lost: Any
    estimated: Any = False


def settle(
    random: Random,
    pool: Pool,
    source: Source,
    settings: Settings,
    first_batch: int | None,
    *,
    thorough: bool = False,
    patient: Any = False,
    first_block: int = _FIRST_BLOCK,
) -> Pool:
    """A freshly moved pool that has learnt all the rows of `source`.

    A `patient` one keeps an ageing anchor for longer, since a new one takes a pass over all rows.
    """
    xp, target = namespace(pool.weights), source.target
    starts_right = target.density.prior_can_be_drawn & (target.gamma == 1)
    slack = where(patient, 2.0, 1.0)

    def restarted(path: _Path) -> _Path:
        z = source.start(fold_in(random, 2 * path.stages), len(pool.weights))
        return _Path(
            Pool.unstarted(z, first_batch), 0, 0.0, negation(starts_right), path.stages, False
        )

    def is_stale(path: _Path, drift: Any) -> Any:
        pool, anchor = path.pool, path.pool.chains.anchor
        if anchor is None:
            return False

        def judged(_: Any) -> Any:
            grown = pool.rows > MOST_GROWTH * slack * anchor.since
            return grown | (estimator.drift(anchor, pool.chains.z, pool.weights) > slack * drift)

        batched = estimator.is_worthwhile(source, anchor._replace(batch=first_batch), 0, path.stop)
        return changed_if(batched, judged, False)

    def take_block(carry: tuple[_Path, Any, Any, Any]) -> tuple[_Path, Any, Any, Any]:
        path, restarts, audits, _ = carry
        path = changed_if(path.lost, restarted, path)
        first = path.pool.rows
        block = least(source.size, greatest(_BLOCK_GROWTH * least(first, 2**28), first_block))
        block = where((restarts > 0) & bool(target.density.flat_sites), source.size, block)
        path = path._replace(stop=where(path.power > 0, path.stop, block))

        def tempered(path: _Path) -> _Path:
            path, old, new = _estimates(path, source, first_batch, is_stale(path, _MOST_DRIFT))
            path = path._replace(estimated=old.corrected | new.corrected)

            def stage(carry: tuple[_Path, Any]) -> tuple[_Path, Any]:
                own = fold_in(random, 2 * carry[0].stages + 1)
                path = _stage(own, carry[0], source, old, new, settings, thorough)
                if xp is np and source.size:
                    learnt = path.pool.rows + path.power * (path.stop - path.pool.rows)
                    _progress.report(learnt / source.size)
                ended = path.lost | (path.power >= 1)
                left = changed_if(negation(ended), lambda _: _has_left(path), False)
                return path, ended | left

            return while_loop(xp, lambda carry: negation(carry[1]), stage, (path, False))[0]

        is_prior = (source.size == 0) & starts_right
        path = changed_if(negation(is_prior), tempered, path)
        complete = is_prior | (path.power >= 1)
        rows = where(complete, path.stop, path.pool.rows)
        path = path._replace(
            pool=path.pool._replace(rows=rows),
            power=where(complete, 0.0, path.power),
            bridging=path.bridging & negation(complete),
        )
        # The last move must end among the probes of the audit that it relied on.
        whole = complete & (rows == source.size)
        again = changed_if(
            whole & path.estimated & (audits < _FINAL_AUDITS),
            lambda _: is_stale(path, _MOST_DRIFT),
            False,
        )
        hopeless = path.lost & (restarts > 0)
        return path, restarts + path.lost, audits + whole, hopeless | (whole & negation(again))

    begins = (pool.rows == 0) | negation(can_be_weighed(pool, target.density))
    carry = _Path(pool, 0, 0.0, False, 0, begins), 0, 0, False
    path = while_loop(xp, lambda carry: negation(carry[3]), take_block, carry)[0]
    # At random, so that many pools do not fall due at once.
    life = usual_life(pool.chains.z, source.size) * (2 + 2 * uniform(fold_in(random, 2**30))) / 3
    chains = path.pool.chains._replace(moves=pool.chains.moves + 1)
    if target.density.flat_sites:
        checked = partial(_checked_for_propriety, fold_in(random, 2**30 + 1), source)
        chains = changed_if(begins & negation(path.lost), checked, chains)
    # No chain could have produced the rows, so none may serve.
    failed = chains.effort._replace(problems=problems.DRAW_NOT_FINITE)
    chains = changed_if(path.lost, lambda x: x._replace(z=xp.nan * x.z, effort=failed), chains)
    life = (int if xp is np else jnp.int32)(life)
    return path.pool._replace(chains=chains, rows=source.size, life=life)


def _checked_for_propriety(random: Random, source: Source, chains: Chains) -> Chains:
    density, everything = source.target.density, estimator.exact(source, 0, source.size)
    evaluate = estimator.energy_of(source, [(everything, source.target.gamma)], source.target.gamma)

    def flagged(chains: Chains) -> Chains:
        # The chains have run far off. While rows are few, the starting law explores as well.
        are_few = source.size <= 2 * density.dim + 2
        z = changed_if(are_few, lambda z: source.start(random, len(z)), chains.z)
        effort = Effort.none(z)._replace(problems=problems.pack({"improper": True}))
        return chains._replace(z=z, effort=effort)

    return changed_if(improper.is_improper(evaluate, density, chains.z), flagged, chains)


def _has_left(path: _Path) -> Any:
    (z, _, anchor, *_), weights = path.pool.chains, path.pool.weights
    if anchor is None:
        return False
    return changed_if(
        path.estimated,
        lambda _: estimator.drift(anchor, z, weights) > _DRIFT_BETWEEN_STAGES,
        False,
    )


def _estimates(
    path: _Path, source: Source, first_batch: int | None, stale: Any
) -> tuple[_Path, Estimate, Estimate]:
    """Of the energy of the pool's own rows, and of the block that follows them."""
    pool, stop = path.pool, path.stop
    anchor, rows, xp = pool.chains.anchor, pool.rows, namespace(pool.weights)
    if anchor is None or first_batch is None:
        return path, estimator.exact(source, 0, rows), estimator.exact(source, rows, stop)
    # A pool that still follows the prior is too wide for any quadratic.
    anchor = changed_if(
        stale & (rows > 0),
        lambda old: estimator.renewed(old, pool.chains.z, pool.weights, rows, first_batch),
        anchor,
    )

    def estimate(carry: tuple[Any, Anchor, Any, Any]) -> tuple[Any, Anchor, Any, Any]:
        part, anchor, _, previous = carry
        is_own = part == 0
        start, end = where(is_own, 0, rows), where(is_own, rows, stop)

        def audited() -> tuple[Anchor, Estimate]:
            truth = estimator.summed(source, anchor, where(is_own, anchor.rows, rows), end)
            truth = truth + where(is_own, anchor.exact, 0)
            found = estimator.audited(source, anchor, start, end, truth)
            extended = Anchor(anchor.probes, truth, rows, anchor.since, found.batch)
            return changed_if(is_own, lambda _: extended, anchor), found

        worthwhile = (rows > 0) & estimator.is_worthwhile(source, anchor, start, end)
        after, found = branch(
            worthwhile, audited, lambda: (anchor, estimator.exact(source, start, end, True))
        )
        return part + 1, after, previous, found

    blank = estimator.exact(source, 0, 0, True)
    _, anchor, old, new = while_loop(
        xp, lambda carry: carry[0] < 2, estimate, (0, anchor, blank, blank)
    )
    return path._replace(pool=pool._replace(chains=pool.chains._replace(anchor=anchor))), old, new


def _stage(
    random: Random,
    path: _Path,
    source: Source,
    old: Estimate,
    new: Estimate,
    settings: Settings,
    thorough: bool,
) -> _Path:
    """Take in as much of the block as the weights can bear, and move."""
    pool, gamma, bridging = path.pool, source.target.gamma, 1.0 * path.bridging
    xp, z = namespace(pool.weights), pool.chains.z

    def weigh(_: Any) -> tuple[Array, Any]:
        energies = estimator.energy_of(source, [(new, gamma)], gamma * bridging, -bridging)(z)
        gains = -energies[:, ENERGY]
        gains = xp.where(xp.isfinite(gains) & (pool.weights > 0), gains, -xp.inf)
        forced = path.power * (path.stages / _MOST_STAGES) ** 2 / z.shape[1] ** 0.5
        weighed = increment = greatest(_increment(pool.weights, gains, 1 - path.power), forced)
        if is_large(z):
            increment = _leap(path, increment, source.size)
        power = where(increment >= 1 - path.power, 1.0, path.power + increment)
        return reweighted(pool.weights, least(weighed, power - path.power) * gains)[0], power

    has_news = path.bridging | (path.stop > pool.rows)
    weights, power = changed_if(has_news, weigh, (pool.weights, 1.0))
    lost = negation(weights.sum() > 0)

    def moved(chains: Chains) -> Chains:
        prior, base = gamma * where(path.bridging, power, 1.0), bridging * (1 - power)
        evaluate = estimator.energy_of(source, [(old, gamma), (new, gamma * power)], prior, base)
        last = (power >= 1) & (path.stop == source.size)
        given = source.target, z, weights, chains.effort.step, settings, last, last & thorough
        is_near = (pool.rows > 0) & (source.size - pool.rows <= 1 + pool.rows // _ROUTINE)
        routine = is_large(z) and not thorough and is_near
        position, effort = move(random, evaluate, *given, routine)
        # One stage's modes may be only a heavy tail's stragglers.
        is_first = (effort.modes > 1) & (last | (chains.effort.modes > 1)) & (chains.searched == 0)
        searched = where(is_first, where(pool.rows == 0, path.stop, 1), chains.searched)
        return chains._replace(z=position, effort=effort, searched=searched)

    chains = changed_if(negation(lost), moved, pool.chains)
    pool = Pool(chains, *even(z), pool.rows, pool.life)
    if source.target.density.flat_sites:
        # The posterior of these rows is improper. That of all rows may not be.
        has_run_off = path.bridging & improper.has_run_off(chains.z)
        lost, power = (
            lost | (has_run_off & (path.stop < source.size)),
            where(has_run_off, 1.0, power),
        )
    return path._replace(
        pool=pool, power=where(lost, 0.0, power), stages=path.stages + 1, lost=lost
    )


def _leap(path: _Path, bearable: Any, size: Any) -> Any:
    """A large model's stage, which is longer than its weights can bear.

    Those stages would number some multiple of sqrt(parameters). So the weights only weed out chains
    that are stuck, and the move does the rest. The last stage is short, so that it starts near.
    """
    rows, leap = path.pool.rows, bearable * 2 * path.pool.chains.z.shape[1] ** 0.5
    leap = where(rows > 0, leap, least(leap, greatest(bearable, _LEAP * path.power)))
    # Chains that mix slowly cannot make up for a leap.
    leap = where(problems.has(path.pool.chains.effort.problems, "slow_mixing"), bearable, leap)
    is_much = (path.stop == size) & (size - rows > 4 + rows // 4) & (path.power < _LAST_LEAP - 1e-3)
    return where(is_much & (bearable < 1 - path.power), least(leap, _LAST_LEAP - path.power), leap)


def _increment(weights: Array, gains: Array, remaining: Any) -> Any:
    """All the `remaining` power if the weights can bear it, or else what halves their worth."""
    xp = namespace(weights)
    bearable = reweighted(weights, remaining * gains)[2] >= TEMPER_BELOW

    def bisected(_: Any) -> Any:
        # Chains that the rows rule out are lost at any power.
        wanted = reweighted(weights, xp.where(gains > -xp.inf, 0.0, gains))[2] / 2

        def halve(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            exponent, width = carry
            share = reweighted(weights, remaining * 2.0 ** (exponent + width) * gains)[2]
            return where(share >= wanted, exponent + width, exponent), width / 2

        exponent, _ = while_loop(xp, lambda carry: carry[1] > 0.1, halve, (-96.0, 48.0))
        return remaining * 2.0**exponent

    return changed_if(negation(bearable), bisected, remaining)


def estimate_of(pool: Pool, source: Source, first_batch: int | None) -> Estimate:
    """The audited energy of a settled pool's rows."""
    return _estimates(_Path(pool, pool.rows, 0.0, False, 0, False), source, first_batch, False)[1]


def with_modes_sought(
    random: Random, pool: Pool, source: Source, settings: Settings, first_batch: int | None
) -> Pool:
    """On the host: a settled pool, begun again if it has met modes and its rows have doubled.

    A mode that early rows spoke against has no chains left, though later ones may favour it.
    Tempering all rows together weighs the modes by all of them from the start.
    """
    searched, size = pool.chains.searched, min(source.size, _MOST_SEARCHED)
    if not 0 < 2 * searched <= size or is_large(pool.chains.z):
        return pool
    unstarted = Pool.unstarted(pool.chains.z, first_batch)
    fresh = settle(random, unstarted, source, settings, first_batch, first_block=size)
    searched = fresh.chains.searched and size
    return fresh._replace(chains=fresh.chains._replace(moves=pool.chains.moves, searched=searched))


def caught_up(pool: Pool, source: Source) -> Pool:
    """On the host: with an anchor that has summed a load's last block, so that no decision must."""
    anchor = pool.chains.anchor
    if anchor is None or not anchor.rows or anchor.rows == pool.rows:
        return pool
    if not estimator.is_worthwhile(source, anchor, 0, pool.rows):
        return pool
    exact = anchor.exact + estimator.summed(source, anchor, anchor.rows, pool.rows)
    return pool._replace(
        chains=pool.chains._replace(anchor=anchor._replace(exact=exact, rows=pool.rows))
    )
