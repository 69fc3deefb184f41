"""Rules that spend a fixed budget in phases, and drop the worst arms after each."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import select
from ppl_bandits.data.rows import MAX_ROWS
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.policies.exploring import Rule, View

type Array = jax.Array


def halving_phases(n_arms: Any) -> Any:
    """ceil(log2(n_arms)) in integers, for a number or an array."""
    return sum(n_arms > 2**power for power in range(31))


def halving_phase(budget: int, n_arms: Any, alive: Any) -> tuple[Any, Any]:
    """In the phase of Sequential Halving with `alive` arms: each one's pulls, and the arms kept."""
    return budget // (alive * halving_phases(n_arms)), (alive + 1) // 2


def rejects_pulls(budget: int, n_arms: Array, alive: Array, slots: int) -> Array:
    """Each arm's pulls so far, at the end of Successive Rejects' phase with `alive` arms."""
    ranks = jnp.arange(2, slots + 1)
    harmonic = 0.5 + jnp.sum(1 / ranks, where=ranks <= n_arms)
    # Rounding must not lift a whole quotient to the next number.
    quotient = (budget - n_arms) / (harmonic * alive) * (1 - 2 * jnp.finfo(harmonic.dtype).eps)
    return jnp.where(alive > n_arms, 0, jnp.ceil(quotient)).astype(jnp.int32)


class _Phase(NamedTuple):
    """Each arm's pulls and mean when the phase began, and how often it has been chosen in it."""

    begun: Array
    dropped: Array
    pulls: Array
    means: Array
    chosen: Array


@dataclass(frozen=True, kw_only=True)
class _Elimination(Rule):
    """A phase ends once its rewards have arrived. The last arm left is then always chosen."""

    budget: int | None = None
    _starts_with_each_arm: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is not None and _options.whole_number("budget", self.budget) > MAX_ROWS:
            raise InputError(f"budget is at most {MAX_ROWS:,}, not {self.budget:,}.")

    def _least_budget(self, n_arms: int) -> int:
        raise NotImplementedError

    def _plan(self, budget: int, n_arms: Array, alive: Array, slots: int) -> tuple[Array, Array]:
        """The pulls of each arm in this phase, and the arms kept after it."""
        raise NotImplementedError

    def _scores(self, phase: _Phase, view: View) -> Array:
        return view.belief.means

    def _check_arms(self, n_arms: int) -> None:
        if self.budget is not None and self.budget < (least := self._least_budget(n_arms)):
            raise InputError(
                f"{type(self).__name__} needs a budget of at least {least:,} for {n_arms:,} arms, "
                f"not {self.budget:,}."
            )

    def _start(self, n_arms: int, model: Any) -> _Phase:
        nobody, zeros = jnp.zeros(n_arms, bool), jnp.zeros(n_arms, jnp.int32)
        return _Phase(nobody, nobody, zeros, jnp.zeros(n_arms), zeros)

    def _settled(self, key: Array, phase: _Phase, view: View) -> _Phase:
        """The phase that is now due, after any that are complete."""
        if self.budget is None:
            name = type(self).__name__
            raise InputError(f"{name} needs a budget, as in pb.policies.{name}(budget=1000).")
        budget, eligible, pulls = self.budget, view.evidence.eligible, view.evidence.pulls
        now = _Phase(eligible, phase.dropped, pulls, view.belief.means, 0 * pulls)
        phase = select(eligible & ~phase.begun, now, phase)

        def plan(phase: _Phase) -> tuple[Array, Array]:
            n_arms, alive = jnp.maximum(eligible.sum(), 2), jnp.sum(eligible & ~phase.dropped)
            return self._plan(budget, n_arms, jnp.maximum(alive, 1), len(pulls))

        def complete(phase: _Phase) -> Array:
            alive = eligible & ~phase.dropped
            enough = (pulls - phase.pulls >= plan(phase)[0]) & (pulls > 0)
            return (alive.sum() > 1) & enough.all(where=alive)

        def drop(phase: _Phase) -> _Phase:
            alive = eligible & ~phase.dropped
            uniforms = jax.random.uniform(jax.random.fold_in(key, alive.sum()), alive.shape)
            order = jnp.lexsort((uniforms, -self._scores(phase, view), ~alive))
            beaten = alive & (jnp.argsort(order) >= plan(phase)[1])
            return now._replace(begun=phase.begun, dropped=phase.dropped | beaten)

        return jax.lax.while_loop(complete, drop, phase)

    def _step(self, key: Array, phase: _Phase, view: View) -> tuple[_Phase, Array]:
        phase = self._settled(key, phase, view)
        alive = view.evidence.eligible & ~phase.dropped
        # Choices count as well as rewards, so that a batch is spread over the arms.
        spent = jnp.maximum(phase.chosen, view.evidence.pulls - phase.pulls)
        scores = jnp.where(alive.any(), -spent, view.belief.means)
        arm = view.best(jax.random.uniform(key), scores, alive)
        return phase._replace(chosen=phase.chosen.at[arm].set(spent[arm] + 1)), arm

    def _finalists(self, key: Array, phase: _Phase, view: View) -> Array:
        return view.evidence.eligible & ~self._settled(key, phase, view).dropped


@dataclass(frozen=True, kw_only=True)
class SequentialHalving(_Elimination):
    """Keep the better half of the arms after each of log2(K) equal phases (Karnin et al. 2013).

    Parameters
    ----------
    budget
        The number of pulls. If it is None, `identify` fills it in.
    pooled
        Rank the arms on all their rewards. If False, on the phase's alone, as in the analysis.
    epsilon, draws
        As for `T3C`.
    """

    pooled: bool = True

    def _least_budget(self, n_arms: int) -> int:
        return n_arms * halving_phases(n_arms)

    def _plan(self, budget: int, n_arms: Array, alive: Array, slots: int) -> tuple[Array, Array]:
        pulls, kept = halving_phase(budget, n_arms, alive)
        return jnp.maximum(pulls, 1), kept

    def _scores(self, phase: _Phase, view: View) -> Array:
        if self.pooled:
            return view.belief.means
        if view.model is None or view.model.family == "linear":
            raise ModelError("pooled=False needs the family Gaussian, Bernoulli or Poisson.")
        pulls = view.evidence.pulls
        sums = view.belief.means * pulls - phase.means * phase.pulls
        # Counts are rounded back to whole numbers, so that their ties stay ties.
        sums = sums if view.model.family == "gaussian" else jnp.round(sums)
        return sums / (pulls - phase.pulls)


@dataclass(frozen=True, kw_only=True)
class SuccessiveRejects(_Elimination):
    """Drop the worst arm after each of K - 1 phases (Audibert and Bubeck 2010).

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    budget
        The number of pulls. If it is None, `identify` fills it in.
    """

    def _least_budget(self, n_arms: int) -> int:
        return n_arms + 1

    def _plan(self, budget: int, n_arms: Array, alive: Array, slots: int) -> tuple[Array, Array]:
        before, after = (rejects_pulls(budget, n_arms, size, slots) for size in (alive + 1, alive))
        return after - before, alive - 1
