"""Applies an agent's rule for forgetting to its rows and posteriors."""

import numpy as np

from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Bandit
from ppl_bandits.data import ageing
from ppl_bandits.data.history import Age
from ppl_bandits.forgetting import schedule


def _aged(now: Experiment, age: Age) -> Experiment:
    evaluator, before, posteriors, chooser = now.running
    if age is not before.age and age != before.age:
        history, fade = ageing.aged(before, age)
        posteriors = posteriors.faded(history, before, fade)
        now = now.with_bandit(Bandit(evaluator, history, posteriors, chooser))
    return now


def compacted(now: Experiment, factors: np.ndarray | None = None) -> Experiment:
    """Without the rows that no longer count, after any `factors` for their weights."""
    bandit = now.running
    before, afresh = bandit.history, []
    history = ageing.compacted(before, 1.0 if factors is None else factors)
    if factors is not None:
        changed = before.buffers.arms[: before.size][factors != 1]
        afresh = np.unique(bandit.model.posterior_of(changed)).tolist()
    posteriors = bandit.posteriors.compacted(history, before, afresh)
    return now.with_bandit(bandit._replace(history=history, posteriors=posteriors))


def _tidied(now: Experiment) -> Experiment:
    return compacted(now) if ageing.needs_compacting(now.running.history) else now


def before_rows(now: Experiment, observations: int) -> Experiment:
    """Ready for so many new observations. NumPy must not warn, here or in the next two."""
    history = now.running.history
    age = schedule.discounted(now.setup.forget, history.age, history.total + observations)
    return now if age is history.age else _tidied(_aged(now, age))


def after_rows(now: Experiment) -> Experiment:
    if (rule := now.setup.forget) is not None:
        now = _aged(now, schedule.windowed(rule, now.running.history))
    return _tidied(now)


def decayed(now: Experiment, factor: float) -> Experiment:
    age = now.running.history.age
    return _tidied(_aged(now, age._replace(scale=age.scale * factor)))


def up_to_date(now: Experiment) -> Experiment:
    """With a half-life's weights exactly as they are due, for a read-only method."""
    if now.setup.forget is None or now.bandit is None or now.bandit.posteriors is None:
        return now
    history = now.bandit.history
    with np.errstate(all="ignore"):
        return _aged(now, schedule.discounted(now.setup.forget, history.age, history.total, True))
