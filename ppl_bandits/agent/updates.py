"""From the outcomes that a user reports to an experiment that has learnt them."""

from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import reading, rounding, row_checks
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import arrays, limits
from ppl_bandits.data.history import MAX_OBSERVATIONS, History
from ppl_bandits.data.rows import MAX_ROWS
from ppl_bandits.forgetting import fading, neglect, schedule, watching
from ppl_bandits.forgetting.rules import Adaptive
from ppl_bandits.forgetting.watching import MAX_CHANGES, Raised


@np.errstate(all="ignore")
def with_outcome(now: Experiment, arm: int, given: dict[str, Any], weight: float) -> Experiment:
    """`given` has one row's `reward`, `context` and `arm_context`."""
    now, row = checked_row(now, arm, given)
    return with_row(now, arm, row, weight)


def checked_row(now: Experiment, arm: int, given: dict[str, Any]) -> tuple[Experiment, Tree]:
    """An outcome with all its digits, and an experiment that is ready. NumPy must not warn."""
    row = reading.as_plain(now, given)
    if not (row and row_checks.is_plainly_valid(now.running.evaluator, arm, row)):
        # The general reader says what is wrong, and can judge a missing outcome.
        now, data = reading.one_row(now, **given)
        row = each(
            itemgetter(0), row_checks.checked_rows(now.running.evaluator, np.array([arm]), data)
        )
    return now, row


def with_row(now: Experiment, arm: int, row: Tree, weight: float) -> Experiment:
    bandit, rule = now.running, now.setup.forget
    if rule is None and bandit.history.masses is None:
        return now.with_bandit(_learn_one(now, bandit, arm, row, weight))
    alarms: list[Raised] = []
    if type(rule) is Adaptive:
        rows = each(lambda x: np.asarray(x)[None], row)
        now, alarms = _watched(now, rule, 1, np.array([arm]), rows, np.ones(1, int))
    bandit = fading.before_rows(bandit, rule, 1)
    age, total = bandit.history.age, bandit.history.total
    bandit = _learn_one(now, bandit, arm, row, weight * schedule.gains(rule, age, total, total + 1))
    return _after_alarms(now.with_bandit(fading.after_rows(bandit, rule)), alarms)


@np.errstate(all="ignore")
def with_outcomes(
    now: Experiment, arms: np.ndarray, given: dict[str, Any], counts: Any, weights: Any
) -> Experiment:
    """The same for many rows."""
    if len(arms) == 1 and counts is None and weights is None:
        row = reading.batch_of_one(now, given)
        if row and row_checks.is_plainly_valid(now.running.evaluator, arms.item(), row):
            return with_row(now, arms.item(), row, 1.0)
    now, batch = checked_batch(now, arms, given, counts, weights)
    return now if batch is None else with_rows(now, *batch)


@np.errstate(all="ignore")
def checked_batch(
    now: Experiment, arms: np.ndarray, given: dict[str, Any], counts: Any, weights: Any
) -> tuple[Experiment, Tree]:
    """The arguments of `with_rows`, or None if there is nothing to learn."""
    before = now
    now, data = reading.rows(now, len(arms), **given)
    if not len(arms):
        return before, None
    counts = arrays.as_counts(counts, len(arms))
    weights = None if weights is None else counts * arrays.as_weights(weights, len(arms))
    batch = arms, row_checks.checked_rows(now.running.evaluator, arms, data), counts, weights
    if not counts.any():
        return now, None
    return now, batch if counts.all() else jax.tree.map(itemgetter(counts > 0), batch)


def with_rows(
    now: Experiment,
    arms: np.ndarray,
    rows: Tree,
    counts: np.ndarray,
    weights: np.ndarray | None,
    are_watched: bool = True,
) -> Experiment:
    """`rows` have been checked, and `weights` include their `counts`, which are above 0.

    In a simulation they are one round's, with a row for each run. NumPy must not warn.
    """
    rule, batch = now.setup.forget, (arms, rows, counts, weights)
    if not (isinstance(rule, Adaptive) and are_watched):
        return now.with_bandit(_learn(now, *batch))
    start, is_unordered, size = 0, counts.max() > 1, now.running.history.duration(counts)
    while start < len(arms):
        stop = len(arms) if is_unordered else start + watching.stretches(now.running, arms[start:])
        part = jax.tree.map(itemgetter(slice(start, stop)), batch)
        now, alarms = _watched(now, rule, size, *part[:3])
        now, start = _after_alarms(now.with_bandit(_learn(now, *part)), alarms), stop
    return now


def _learn(
    now: Experiment, arms: np.ndarray, rows: Tree, counts: np.ndarray, weights: np.ndarray | None
) -> Bandit:
    bandit, rule = now.running, now.setup.forget
    evaluator, before, posteriors, chooser = fading.before_rows(
        bandit, rule, bandit.history.duration(counts)
    )
    has_weights = weights is not None and (weights != counts).any()
    history, clocks = before.weighted() if has_weights else before, before.clocks_for(counts)
    stored = arms, rows, counts if weights is None else weights, clocks
    if rule is not None and clocks is not None:
        powers = stored[2] * schedule.gains(rule, before.age, *clocks)
        stored = arms, rows, powers, clocks
        if not (kept := schedule.ever_count(rule, powers, clocks[1])).all():
            stored = jax.tree.map(itemgetter(kept), stored)
    history = history.stored(*stored).counted(arms, counts)
    # A simulation has checked its limits beforehand.
    if history.runs == 1:
        _check_totals(now, history)
        if np.count_nonzero(history.sizes) > np.count_nonzero(before.sizes):
            now.setup.check_state(evaluator, history.sizes)
    bandit = Bandit(evaluator, history, posteriors.observe(history, before), chooser)
    rounding.check(now.setup, now.streams.entropy, bandit, before)
    return fading.after_rows(bandit, rule)


def _learn_one(now: Experiment, bandit: Bandit, arm: int, row: Tree, weight: float) -> Bandit:
    evaluator, before, posteriors, chooser = bandit
    if before.size == len(before.buffers.weights):
        limits.check_rows(before.size + 1, evaluator.row)
    history, posterior = before.appended_one(arm, row, weight), 0 if before.joint else arm
    if before.total >= MAX_ROWS or weight > 2:
        _check_totals(now, history)
    if not before.sizes.item(posterior):
        now.setup.check_state(evaluator, history.sizes)
    posteriors = posteriors.observe_one(history, before, posterior, evaluator.rounded(row), weight)
    bandit = Bandit(evaluator, history, posteriors, chooser)
    if weight > 2 or rounding.is_due(history.sizes.item(posterior)):
        rounding.check(now.setup, now.streams.entropy, bandit, before)
    return bandit


def check_room(now: Experiment, counts: np.ndarray, weights: np.ndarray | None) -> None:
    """Refuse rows that would pass the limits on observations, without learning them."""
    history, weights = now.running.history, counts if weights is None else weights
    if (weights != counts).any() or history.is_weighted:
        history = history._replace(masses=np.append(history.observed, weights.sum()))
    _check_totals(now, history._replace(total=history.total + int(counts.sum())))


def _check_totals(now: Experiment, history: History) -> None:
    # A compiled policy counts in 32 bits, as a compiled sampler does.
    chooser, most = now.running.chooser, now.setup.capabilities.most_observations
    most = most if chooser.scores or chooser.chances else MAX_ROWS
    limits.check_observations(history.total, MAX_OBSERVATIONS if history.is_weighted else most)
    if history.is_weighted:
        limits.check_observations(float(history.observed.sum()), most)


def _watched(
    now: Experiment, rule: Adaptive, batch: int, arms: np.ndarray, rows: Tree, counts: np.ndarray
) -> tuple[Experiment, list[Raised]]:
    """The rows are some of a `batch` of so many observations."""
    given = now.running, rule, now.watches, now.streams.entropy
    watches, alarms, prospects = watching.watched(
        *given, arms, now.running.evaluator.rounded(rows), counts
    )
    known = now.suspicions._replace(batch=batch), now.running.history, len(now.setup.arms.present)
    suspicions = neglect.after_rows(*known, arms, counts, prospects)
    return now._replace(watches=watches, suspicions=suspicions), alarms


def _after_alarms(now: Experiment, alarms: list[Raised]) -> Experiment:
    if not alarms:
        return now
    bandit, fired = now.running, {x.posterior for x in alarms}
    confirmed = [x for x in alarms if watching.is_confirmed(bandit, now.watches[x.posterior], x)]
    now = now._replace(watches={p: x for p, x in now.watches.items() if p not in fired})
    if not confirmed:
        return now
    bandit, changes = watching.after_changes(bandit, now.setup.arms.labels, confirmed)
    listed, count = (*now.changes, *changes)[-MAX_CHANGES:], now.n_changes + len(changes)
    suspicions = neglect.cleared(now.suspicions, [x.arm for x in confirmed])
    return now._replace(bandit=bandit, suspicions=suspicions, changes=listed, n_changes=count)
