"""Decisions, one at a time or in a batch, and the chance that each arm has of being served."""

from collections.abc import Iterator

import jax
import numpy as np

from ppl_bandits._numerics import Tree
from ppl_bandits.agent import health, limits, looking, programs
from ppl_bandits.agent.core import FATAL, VALUE_NOT_FINITE, Bandit
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.live import Packed
from ppl_bandits.agent.streams import Stream
from ppl_bandits.policies.regret import Uniform

PROPENSITY_TRIALS = 1024
_BLOCK = programs.DRAW_BLOCK


def _acted(
    now: Experiment, bandit: Bandit | Packed, acting: Stream, faults: np.ndarray
) -> Experiment:
    if np.count_nonzero(faults) and (news := faults & ~now.warned).any():
        health.report(news, now.setup.arms)
        now = now._replace(warned=now.warned | news & ~FATAL)
    return now._replace(held=bandit, acting=acting)


def decide(now: Experiment, request: Tree, eligible: np.ndarray) -> tuple[Experiment, int]:
    acting = now.acting.copy()
    bandit, arm, faults = now.packed.decided(acting.take(), request, eligible)
    return _acted(now, bandit, acting, faults), arm


def rank(now: Experiment, request: Tree, candidates: np.ndarray) -> tuple[Experiment, np.ndarray]:
    """The candidates in the order of one draw, with ties at random."""
    acting = now.acting.copy()
    bandit, drawn = looking.moved_by_draws(now.running, acting, request, 1)
    shuffled = np.random.default_rng(acting.take()).permutation(candidates)
    order = shuffled[np.argsort(-drawn.values[0, shuffled], kind="stable")]
    return _acted(now, bandit, acting, drawn.faults[0] * now.setup.arms.mask(candidates)), order


def _pick(requests: Tree, rows: int | np.ndarray) -> Tree:
    return jax.tree.map(lambda x: x.take(rows, axis=0, mode="clip"), requests)


def _draws_for_decisions(
    bandit: Bandit, stream: Stream, requests: Tree, size: int
) -> Iterator[tuple[Bandit, np.ndarray, np.ndarray, np.ndarray]]:
    """By blocks: the bandit, the decisions' numbers, their draws (padded), and any faults."""
    core, request = bandit.core, _pick(requests, 0)
    each = core.policy.n_draws
    for start in range(0, size, _BLOCK):
        real = min(_BLOCK, size - start)
        z = np.zeros(
            (_BLOCK, each, core.n_posteriors, core.density.dim), bandit.targets.gamma.dtype
        )
        faults = np.zeros(core.n_arms, np.int32)
        if each:
            bandit, drawn = looking.moved_by_draws(bandit, stream, request, real * each)
            z[:real] = drawn.z.reshape(real, *z.shape[1:])
            # These values are of the first request, and each draw will be judged at its own.
            faults = np.bitwise_or.reduce(drawn.faults) & ~VALUE_NOT_FINITE
        yield bandit, np.arange(start, start + real), z, faults


def _choose(
    bandit: Bandit, stream: Stream, z: Tree, requests: Tree, rows: np.ndarray, eligible: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The policy's choices and the arms served for these rows of `requests`, and any faults."""
    core, targets, (_, policy_state), history = bandit
    block = _pick(requests, np.resize(rows, _BLOCK))
    found = programs.choose_block(
        core, stream.take(), policy_state, targets, history, z, block, eligible
    )
    chosen, served, faults = (np.asarray(x)[: len(rows)] for x in found)
    return chosen, served, np.bitwise_or.reduce(faults)


def serve(
    now: Experiment, requests: Tree, size: int, eligible: np.ndarray, with_propensities: bool
) -> tuple[Experiment, np.ndarray, np.ndarray]:
    """`size` decisions with no update between them, and their propensities if wanted."""
    served, propensities = np.zeros(size, int), np.zeros(size)
    if jax.tree.leaves(now.running.state[1]):
        # Each choice changes such a policy, and with it the chances of the next.
        for row in range(size):
            before, request = now, _pick(requests, row)
            now, served[row] = decide(now, request, eligible)
            if with_propensities:
                propensities[row] = propensity(before, request, eligible, served[row])
        return now, served, propensities

    acting, faults, bandit = now.acting.copy(), np.zeros(len(eligible), np.int32), now.running
    for bandit, rows, z, of_draws in _draws_for_decisions(now.running, acting, requests, size):
        _, served[rows], of_choices = _choose(bandit, acting, z, requests, rows, eligible)
        faults |= of_draws | of_choices
    after = _acted(now, bandit, acting, faults * eligible)
    if with_propensities:
        propensities = _propensities(now, requests, eligible, served)
    return after, served, propensities


def propensity(now: Experiment, request: Tree, eligible: np.ndarray, served: int) -> float:
    requests = jax.tree.map(lambda x: x[None], request)
    return _propensities(now, requests, eligible, np.array([served])).item()


def _propensities(
    now: Experiment, requests: Tree, eligible: np.ndarray, served: np.ndarray
) -> np.ndarray:
    shares, _ = _shares(now, now.looking, requests, eligible, PROPENSITY_TRIALS)
    shares = shares[np.minimum(np.arange(len(served)), len(shares) - 1), served]
    if not now.setup.floor and not isinstance(now.setup.policy, Uniform):
        # The decision itself is one more trial. So no propensity is 0, and its inverse, which
        # weights the row in an estimate, is unbiased but for a factor 1 - (1 - p)^trials.
        return (shares * PROPENSITY_TRIALS + 1) / (PROPENSITY_TRIALS + 1)
    return with_floor(shares, now.setup.floor, eligible)


def probabilities(
    now: Experiment, stream: Stream, requests: Tree, eligible: np.ndarray, trials: int
) -> np.ndarray:
    """Each arm's chance of being served, averaged over the requests."""
    shares, faults = _shares(now, stream, requests, eligible, trials)
    health.report(faults, now.setup.arms)
    return eligible * with_floor(shares.mean(axis=0), now.setup.floor, eligible)


def with_floor(shares: np.ndarray, floor: float, eligible: np.ndarray) -> np.ndarray:
    return floor + max(1 - floor * np.count_nonzero(eligible), 0) * shares


def _shares(
    now: Experiment, stream: Stream, requests: Tree, eligible: np.ndarray, trials: int
) -> tuple[np.ndarray, np.ndarray]:
    """How often the policy chooses each arm, for each distinct request; and the faults met."""
    faults = np.zeros(len(eligible), np.int32)
    if isinstance(now.setup.policy, Uniform):
        return eligible[None] / np.count_nonzero(eligible), faults
    distinct = max(map(len, jax.tree.leaves(requests)), default=1)
    limits.check_draws(distinct, len(eligible), "requests")
    tally = np.zeros((distinct, len(eligible)), np.int32)
    for bandit, rows, z, of_draws in _draws_for_decisions(now.running, stream, requests, trials):
        z = jax.device_put(z)
        for request in range(distinct):
            same = np.full(len(rows), request)
            chosen, _, of_choices = _choose(bandit, stream, z, requests, same, eligible)
            faults |= (of_draws | of_choices) * eligible
            health.report(faults & FATAL, now.setup.arms)
            tally[request] += np.bincount(chosen, minlength=len(eligible))
    return tally / trials, faults
