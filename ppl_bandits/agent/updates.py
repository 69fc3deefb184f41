"""From the outcomes that a user reports to an experiment that has learnt them."""

from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import fading, reading, row_checks, watching
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Bandit
from ppl_bandits.data import arrays, limits
from ppl_bandits.data.history import MAX_OBSERVATIONS, History
from ppl_bandits.data.rows import MAX_ROWS
from ppl_bandits.forgetting import schedule
from ppl_bandits.forgetting.rules import Adaptive


@np.errstate(all="ignore")
def with_outcome(now: Experiment, arm: int, given: dict[str, Any], weight: float) -> Experiment:
    """`given` has one row's `reward`, `context` and `arm_context`."""
    row = reading.as_plain(now, given)
    if not (row and row_checks.is_plainly_valid(now.running.evaluator, arm, row)):
        # The general reader says what is wrong, and can judge a missing outcome.
        now, data = reading.one_row(now, **given)
        row = each(
            itemgetter(0), row_checks.checked_rows(now.running.evaluator, np.array([arm]), data)
        )
    if (rule := now.setup.forget) is None and not now.running.history.is_weighted:
        return _learn_one(now, arm, row, weight)
    alarms = None
    if type(rule) is Adaptive:
        rows = each(lambda x: np.asarray(x)[None], row)
        now, alarms = watching.watched(now, np.array([arm]), rows, np.ones(1, int))
    now = fading.before_rows(now, 1)
    history = now.running.history
    weight *= schedule.gains(rule, history.age, history.total, history.total + 1)
    now = fading.after_rows(_learn_one(now, arm, row, weight))
    return watching.after_alarms(now, alarms) if alarms else now


@np.errstate(all="ignore")
def with_outcomes(
    now: Experiment, arms: np.ndarray, given: dict[str, Any], counts: Any, weights: Any
) -> Experiment:
    """The same for many rows."""
    before = now
    now, data = reading.rows(now, len(arms), **given)
    if not len(arms):
        return before
    counts = arrays.as_counts(counts, len(arms))
    weights = None if weights is None else counts * arrays.as_weights(weights, len(arms))
    batch = arms, row_checks.checked_rows(now.running.evaluator, arms, data), counts, weights
    if not counts.any():
        return now
    if not counts.all():
        batch = jax.tree.map(itemgetter(counts > 0), batch)
    if not isinstance(now.setup.forget, Adaptive):
        return _learn(now, *batch)
    start, size = 0, len(batch[0])
    while start < size:
        stop = size if counts.max() > 1 else start + watching.stretches(now, batch[0][start:])
        part = jax.tree.map(itemgetter(slice(start, stop)), batch)
        now, alarms = watching.watched(now, *part[:3])
        now, start = _learn(now, *part), stop
        now = watching.after_alarms(now, alarms) if alarms else now
    return now


def _learn(
    now: Experiment, arms: np.ndarray, rows: Tree, counts: np.ndarray, weights: np.ndarray | None
) -> Experiment:
    """`rows` have been checked, and `weights` include their `counts`, which are above 0."""
    now, rule = fading.before_rows(now, int(counts.sum())), now.setup.forget
    evaluator, before, posteriors, chooser = bandit = now.running
    has_weights = weights is not None and (weights != counts).any()
    history, clocks = before.weighted() if has_weights else before, before.clocks_for(counts)
    stored = arms, rows, counts if weights is None else weights, clocks
    if rule is not None and clocks is not None:
        powers = stored[2] * schedule.gains(rule, before.age, *clocks)
        kept = schedule.ever_count(rule, powers, clocks[1])
        stored = jax.tree.map(itemgetter(kept), (arms, rows, powers, clocks))
    history = history.stored(*stored).counted(arms, counts)
    _check_totals(bandit, history)
    if np.count_nonzero(history.sizes) > np.count_nonzero(before.sizes):
        now.setup.check_state(evaluator, history.sizes)
    posteriors = posteriors.learnt(history, before)
    return fading.after_rows(now.with_bandit(Bandit(evaluator, history, posteriors, chooser)))


def _learn_one(now: Experiment, arm: int, row: Tree, weight: float) -> Experiment:
    evaluator, before, posteriors, chooser = bandit = now.running
    if before.size == len(before.buffers.weights):
        limits.check_rows(before.size + 1, evaluator.row)
    history, posterior = before.appended_one(arm, row, weight), 0 if before.joint else arm
    if before.total >= MAX_ROWS or weight > 2:
        _check_totals(bandit, history)
    if not before.sizes.item(posterior):
        now.setup.check_state(evaluator, history.sizes)
    posteriors = posteriors.learnt_one(history, before, posterior, row, weight)
    return now.with_bandit(Bandit(evaluator, history, posteriors, chooser))


def _check_totals(bandit: Bandit, history: History) -> None:
    # A compiled policy counts in 32 bits, as a compiled sampler does.
    most = bandit.posteriors.most_observations if bandit.chooser.scores else MAX_ROWS
    limits.check_observations(history.total, MAX_OBSERVATIONS if history.is_weighted else most)
    if history.is_weighted:
        limits.check_observations(float(history.observed.sum()), most)
