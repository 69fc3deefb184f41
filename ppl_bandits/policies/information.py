"""Information-directed sampling, from joint draws of the arms' values."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits.policies.protocol import Evidence

# The logarithm of an arm's information ratio has a Monte Carlo error of a few times
# 1 / sqrt(draws). Arms within so many times that count as tied.
_TIED = 16.0
_TINY = 1e-150


@dataclass(frozen=True, kw_only=True)
class InformationDirected:
    """Pay the least regret for what is learnt of the best arm (Russo and Van Roy 2018).

    This is `policy="ids"`. From joint draws of the values it takes each arm's expected regret, and
    its information: the variance of its mean given which arm is best. It then draws an arm from the
    chances that minimise the squared regret over the information, so a propensity is exact.

    At most two arms are needed for that minimum. Each shares its chance with those that the draws
    cannot tell from it. All others get none, so give the agent a `floor` if its log is to be
    evaluated.

    Parameters
    ----------
    draws
        The posterior draws behind each decision.

    Examples
    --------
    >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b", "c"], sampler="exact", policy="ids")
    >>> agent.update_batch(["c"], [0], counts=[100])
    >>> agent.probabilities()["c"]
    0.0
    """

    draws: int = 256

    def __post_init__(self) -> None:
        _options.whole_number("draws", self.draws, 16)

    @property
    def n_draws(self) -> int:
        """The same as `draws`. See `pb.Policy`."""
        return self.draws

    def init(self, n_arms: int) -> None:
        """It has no state. See `pb.Policy`."""
        return None

    def choose(self, key: jax.Array, state: None, evidence: Evidence) -> tuple[None, jax.Array]:
        """An arm drawn from its chances. See `pb.Policy`."""

        def on_host(draws: jax.Array, eligible: jax.Array) -> np.ndarray:
            found = self._chances(np.asarray(draws)[None], np.asarray(eligible)[None])
            return found[0].astype(np.float32)

        like = jax.ShapeDtypeStruct(evidence.eligible.shape, np.float32)
        given = evidence.draws, evidence.eligible
        chances = jax.pure_callback(on_host, like, *given, vmap_method="sequential")
        return state, jax.random.categorical(key, jnp.log(chances))

    def _chances(self, draws: np.ndarray, eligible: np.ndarray) -> np.ndarray:
        """Those (decision, arm) of `draws` (decision, draw, arm), among the `eligible` arms."""
        regret, information = _regret_and_information(draws, eligible)
        first, second, share = _best_pair(regret, information, eligible)
        logs = np.stack([2 * np.log(abs(regret) + _TINY), np.log(information)])

        def shared_with(arms: np.ndarray) -> np.ndarray:
            distances = abs(logs - np.take_along_axis(logs, arms[None], 2)).sum(axis=0)
            are_tied = eligible & (distances <= _TIED / draws.shape[1] ** 0.5)
            return are_tied / are_tied.sum(axis=1, keepdims=True)

        return (1 - share) * shared_with(first) + share * shared_with(second)


def _regret_and_information(draws: np.ndarray, eligible: np.ndarray) -> tuple[np.ndarray, ...]:
    size, n_draws, n_arms = draws.shape
    draws = np.where(eligible[:, None], draws, np.float64(0))
    best = np.where(eligible[:, None], draws, -np.inf).argmax(axis=2)
    regret = (np.take_along_axis(draws, best[..., None], 2) - draws).mean(axis=1)
    # A group is the draws of one decision that have the same best arm.
    groups = (best + n_arms * np.arange(size)[:, None]).ravel()
    order = groups.argsort()
    names, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    deviations = (draws - draws.mean(axis=1, keepdims=True)).reshape(-1, n_arms)
    squares = np.add.reduceat(deviations[order], starts) ** 2 / counts[:, None]
    information = np.add.reduceat(squares, names.searchsorted(n_arms * np.arange(size))) / n_draws
    return regret, information + _TINY


@np.errstate(all="ignore")
def _best_pair(
    regret: np.ndarray, information: np.ndarray, eligible: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two arms and the second's share, each as a column with an entry for every decision.

    The ratio is convex, so a pair is best once neither arm has a better partner. That takes a few
    passes over the arms, and not one for each.
    """
    first = second = np.where(eligible, regret, np.inf).argmin(axis=1, keepdims=True)
    share, least = np.zeros(first.shape), np.full(first.shape, np.inf)
    while True:
        own_regret, own_information = (
            np.take_along_axis(x, second, 1) for x in (regret, information)
        )
        more_regret, more_information = regret - own_regret, information - own_information
        # Where one arm has both less regret and more information, it takes everything.
        shares = np.where(
            more_regret * more_information > 0,
            (own_regret / more_regret - 2 * own_information / more_information).clip(0, 1),
            (more_regret < 0) | (more_information > 0),
        )
        ratios = ((1 - shares) * own_regret + shares * regret) ** 2
        ratios /= (1 - shares) * own_information + shares * information
        partner = np.where(eligible, ratios, np.inf).argmin(axis=1, keepdims=True)
        ratio, its_share = (np.take_along_axis(x, partner, 1) for x in (ratios, shares))
        if not (is_better := ratio < least * (1 - 1e-9)).any():
            return first, second, share
        # A partner that adds nothing is not kept, or the next pass would start from it.
        partner = np.where(its_share > 0, partner, second)
        first, second = np.where(is_better, second, first), np.where(is_better, partner, second)
        share, least = np.where(is_better, its_share, share), np.where(is_better, ratio, least)
