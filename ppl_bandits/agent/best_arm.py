"""Whether a live experiment may stop, and with which arm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import compiled
from ppl_bandits.agent import guardrails
from ppl_bandits.agent.experiment import Answers, Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.errors import InputError
from ppl_bandits.stopping import discounts, requirement, thresholds
from ppl_bandits.stopping.beliefs import from_draws
from ppl_bandits.stopping.closed_form import ClosedForm
from ppl_bandits.stopping.discounts import Discounts, Influence
from ppl_bandits.stopping.requirement import Required
from ppl_bandits.stopping.rule import DRAWS, Judgement, Stopping

_AT_ONCE = 2**21
_UNLIKELY = 0.05
_BASIS = {
    "proven": "a proven threshold",
    "approximate": "an approximate threshold",
    "unproven": "an unproven, heuristic threshold",
}
_CONFLICT = (
    " The rows are at odds with the model's prior or its noise, so most of the posterior's "
    "evidence does not count. Check that the priors suit the scale of the rewards."
)
MOSTLY_MISSING = (
    "Most rewards are missing, since most decisions time out with none. If silence means failure, "
    "every arm looks too good: give the agent a default_reward."
)
_UNFAIR = (
    "Some of the latest decisions were learnt out of turn, or not at all, so the rows are no fair "
    "sample. Ask again once the decisions before those have expired."
)
_ALL_FAIL = "No arm is likely to meet the requirement."
UNGRADED = (
    "The requirement does not show by how much it holds. Write it as comparisons of real numbers, "
    "joined by & and |."
)


@dataclass(frozen=True)
class Verdict:
    """The arm that looks best, and whether there is evidence enough to name it.

    Attributes
    ----------
    arm
        The recommendation, whether or not the experiment may stop.
    stop
        Whether `statistic`, the evidence for that arm, is above `threshold`.
    guarantee
        "proven", "approximate" or "unproven": the standing of the claim that, however often you
        look, the chance of ever stopping on an arm over `epsilon` from the best is at most `delta`.
        Every stopping rule assumes steady arms, so with weights or forgetting it is "unproven".
    conflict
        Whether the posterior's evidence would do, but most of it was discounted because the rows
        are at odds with the model's prior or its noise.
    young
        The number of decisions by id that do not count yet, since they or earlier ones still wait.
    objection
        Why it gives no verdict, whatever the evidence. Otherwise it is None.
    require
        The agent's requirement, if it has one. The best arm is then the best that meets it.
    """

    arm: Label
    stop: bool
    statistic: float
    threshold: float
    guarantee: str
    delta: float
    epsilon: float
    conflict: bool = False
    young: int = 0
    objection: str | None = None
    require: str | None = None

    def __str__(self) -> str:
        if self.objection is not None:
            return f"No verdict: {self.objection}"
        young = f" The latest {self.young:,} decisions have not matured, and do not count yet."
        return self._sentence() + young * (self.young > 0)

    def _sentence(self) -> str:
        claim = f"within {self.epsilon:g} of the best" if self.epsilon else "the best"
        claim += "" if self.require is None else f" that meets {self.require!r}"
        basis = f"{_BASIS[self.guarantee]} for delta = {self.delta:g}"
        if self.stop and self.statistic == np.inf:
            return f"Stop: arm {self.arm!r} is {claim}, since no other arm can beat it."
        if self.stop:
            return (
                f"Stop: arm {self.arm!r} is {claim}, with evidence {self.statistic:.1f} "
                f"above the {self.threshold:.1f} needed ({basis})."
            )
        return (
            f"Keep going: arm {self.arm!r} leads, but the evidence that it is {claim} is "
            f"{self.statistic:.1f} of the {self.threshold:.1f} needed ({basis})."
        ) + _CONFLICT * self.conflict


class Draws(NamedTuple):
    """Makes the draws that a verdict reads, with a column for every arm.

    `paired(n)` gives parameters with the `values(n)`. If a `site` is required, `margins(site, z)`
    gives its margins under such parameters.
    """

    values: Callable[[int], np.ndarray]
    paired: Callable[[int], tuple[np.ndarray, np.ndarray]]
    site: str | None
    margins: Callable[[str, np.ndarray], Any]


class Weighed(NamedTuple):
    """The judgement, and what it would be if the rows were at ease with the model.

    `fails` marks the arms that have been shown not to meet a requirement.
    """

    found: Judgement
    hoped: Judgement
    fails: np.ndarray
    objection: str | None


def closed_form(bandit: Bandit) -> ClosedForm | None:
    model, params = bandit.model, bandit.evaluator.targets.params
    if model.joint:
        own = slice(None) if model.indices is None else list(model.indices)
        params = jax.tree.map(itemgetter((0, own)), params)
    return ClosedForm.of(model.density, params)


def stopping_rule(
    bandit: Bandit,
    arms: Arms,
    is_guarded: bool,
    *,
    delta: float,
    threshold: str,
    norm_bound: float | None,
    **options: Any,
) -> Stopping:
    """The rule that a user's options ask for, as far as the rows allow it."""
    model, rivals = closed_form(bandit), len(arms.present) - 1
    if is_guarded:
        # Besides a rival that seems better, any arm may seem on the wrong side of the requirement.
        delta = thresholds.check_delta(delta) * max(rivals, 1) / (2 * rivals + 1)
    if bandit.history.is_weighted:
        if threshold == "proven":
            raise InputError(
                "No threshold is proven for rows that have weights or are forgotten. "
                'threshold="auto" gives an unproven one.'
            )
        model = norm_bound = None
    given = model, arms.present, arms.labels
    return Stopping.of(*given, delta=delta, threshold=threshold, norm_bound=norm_bound, **options)


def guarantee(bandit: Bandit, stopping: Stopping) -> str:
    return "unproven" if bandit.history.is_weighted else stopping.threshold.guarantee


def judge(bandit: Bandit, arms: Arms, draws: Draws, *, delta: float, **options: Any) -> Verdict:
    """The options are those of `Agent.best_arm`."""
    stopping = stopping_rule(bandit, arms, draws.site is not None, delta=delta, **options)
    found, hoped, _, objection = weighed_evidence(bandit, arms, stopping, draws)
    return Verdict(
        arm=arms.labels[int(found.arm)],
        stop=bool(found.stop),
        statistic=float(found.statistic),
        threshold=float(found.threshold),
        guarantee=guarantee(bandit, stopping),
        delta=float(delta),
        epsilon=stopping.epsilon,
        conflict=bool(not found.stop and 2 * found.statistic < hoped.statistic),
        objection=objection,
        require=draws.site,
    )


def with_decisions(verdict: Verdict, now: Experiment, overdue: int) -> Verdict:
    """With what the decisions by id have to say. So many are `overdue`, and have yet to expire."""
    if now.young is None:
        reported, missing = now.answers
        objection = (
            MOSTLY_MISSING if Answers(reported, missing + overdue).are_mostly_missing else None
        )
    else:
        objection = _UNFAIR if now.young.has_gaps else None
        verdict = replace(verdict, young=now.young.stop - now.young.first)
    return verdict if objection is None else replace(verdict, stop=False, objection=objection)


def weighed_evidence(bandit: Bandit, arms: Arms, stopping: Stopping, draws: Draws) -> Weighed:
    if draws.site is not None:
        return _under_requirement(bandit, arms, stopping, draws, draws.site)
    judged, none_fails = partial(_judged, bandit, arms, stopping), np.zeros(len(arms), bool)
    if stopping.model is not None:
        if (means := bandit.history.mean_rewards) is None:
            raise InputError("A family's verdict needs each reward to be one number.")
        found = judged(means)
        return Weighed(found, found, none_fails, None)
    values = draws.values(DRAWS)
    found = hoped = judged(values, _of_pulls(bandit))
    # The rows can only lessen the evidence, so they are read only when it would otherwise do.
    if hoped.stop and len(arms.present) > 1:
        z, paired = draws.paired(discounts.draws_for(bandit.model.density.dim))
        found = judged(values, _measured(bandit, arms, z, paired, int(hoped.arm)))
    return Weighed(found, hoped, none_fails, None)


def _under_requirement(
    bandit: Bandit, arms: Arms, stopping: Stopping, draws: Draws, site: str
) -> Weighed:
    (z, values), known, present = draws.paired(DRAWS), _of_pulls(bandit), arms.present
    margins, judged = draws.margins(site, z), partial(_judged, bandit, arms, stopping, values)
    losses = guardrails.shortfalls(values[:, present], margins[:, present]).mean(axis=0)
    leader, of_margins = present.item(losses.argmin()), known
    found = hoped = judged(known, requirement.required(margins, leader, known))
    if hoped.stop:
        z, paired = draws.paired(discounts.draws_for(bandit.model.density.dim))
        of_margins = _measured(bandit, arms, z, requirement.finite(draws.margins(site, z)), None)
        of_values = _measured(bandit, arms, z, paired, leader)
        found = judged(of_values, requirement.required(margins, leader, of_margins))
    fails = requirement.evidence(-margins, of_margins) > found.threshold
    if (abs(margins[:, leader]) < requirement.LEAST_MARGIN).all():
        return Weighed(found, hoped, fails, UNGRADED)
    do_all_fail = (margins[:, present] > 0).any(axis=1).mean() < _UNLIKELY
    return Weighed(found, hoped, fails, _ALL_FAIL if do_all_fail else None)


def _judged(
    bandit: Bandit,
    arms: Arms,
    stopping: Stopping,
    seen: np.ndarray,
    found: Discounts | None = None,
    required: Required | None = None,
) -> Judgement:
    pulls, competing = bandit.history.observed.astype(float), arms.mask(arms.present)
    # The arrays are small, and millions of pulls need more digits than float32 has.
    with jax.enable_x64(True):
        seen = seen if stopping.model is not None else np.where(competing, seen, 0)
        given = seen.astype(float), pulls, competing, found, required
        return jax.device_get(_judgement(stopping, *given))


def _of_pulls(bandit: Bandit) -> Discounts:
    return Discounts.of_pulls(bandit.history.observed.astype(float), bandit.model.joint)


def _measured(
    bandit: Bandit, arms: Arms, z: np.ndarray, values: np.ndarray, leader: int | None
) -> Discounts:
    values = np.where(arms.mask(arms.present), values, 0).astype(float)
    influences = partial(_influences, bandit, z)
    return discounts.measured(_of_pulls(bandit), values, leader, bandit.model.joint, influences)


@np.errstate(all="ignore")
def _influences(bandit: Bandit, z: np.ndarray, gaps: np.ndarray) -> Influence:
    evaluator, history = bandit.evaluator, bandit.history
    block = max(_AT_ONCE // (len(z) * min(z.shape[-1], len(z))), 16)

    def of_rows(posterior: int, places: np.ndarray) -> Influence:
        rows, weights = history.take(places)
        given = evaluator.params_of(posterior), z[:, posterior, None], rows
        (terms,) = evaluator.programs.log_likelihood((len(z), len(places)), *given)
        return Influence.of(gaps[posterior], terms.astype(float), weights)

    def of_posterior(posterior: int) -> Influence:
        total, places = Influence.of(gaps[posterior], z[:, 0, :0], np.zeros(0)), history.places
        for start in range(0, size := history.sizes.item(posterior), block):
            part = of_rows(posterior, places(posterior, start, min(start + block, size)))
            total = Influence(*map(np.add, total, part))
        return total

    return Influence(*map(np.array, zip(*map(of_posterior, range(len(gaps))), strict=True)))


@compiled(static_argnums=(), runs_once=True)
def _judgement(
    stopping: Stopping,
    seen: jax.Array,
    pulls: jax.Array,
    competing: jax.Array,
    found: Discounts | None,
    required: Required | None,
) -> Judgement:
    """`seen` is the mean rewards of a closed form, and otherwise draws."""
    if stopping.model is None:
        return stopping.judge(
            from_draws(seen, jnp.ones_like(seen)), competing, pulls.sum(), found, required
        )
    return stopping.judge(stopping.belief(pulls, seen), competing, pulls.sum())
