"""Applies a rule for forgetting to a bandit's rows and posteriors. NumPy must not warn."""

import numpy as np

from ppl_bandits.bandit import Bandit
from ppl_bandits.data import ageing
from ppl_bandits.data.history import Age, History
from ppl_bandits.forgetting import schedule
from ppl_bandits.forgetting.rules import HalfLife, Rule, Window
from ppl_bandits.samplers.posteriors import Dropped


def _aged(bandit: Bandit, age: Age) -> Bandit:
    evaluator, before, posteriors, chooser = bandit
    if age is before.age or age == before.age:
        return bandit
    history, fade = ageing.aged(before, age)
    return Bandit(evaluator, history, posteriors.reweigh(history, before, fade), chooser)


def compacted(bandit: Bandit, factors: np.ndarray | None = None) -> Bandit:
    """Without the rows that no longer count, after any `factors` for their weights."""
    before, dropped = bandit.history, Dropped()
    history = ageing.compacted(before, 1.0 if factors is None else factors)
    if factors is not None:
        changed = before.buffers.arms[: before.size][factors != 1]
        dropped = Dropped(np.unique(before.posterior_of(changed)).tolist())
    posteriors = bandit.posteriors.reweigh(history, before, dropped)
    return bandit._replace(history=history, posteriors=posteriors)


def _tidied(bandit: Bandit) -> Bandit:
    return compacted(bandit) if ageing.needs_compacting(bandit.history) else bandit


def before_rows(bandit: Bandit, rule: Rule | None, observations: int) -> Bandit:
    """Ready for so many new observations."""
    history = bandit.history
    age = schedule.discounted(rule, history.age, history.total + observations)
    return bandit if age is history.age else _tidied(_aged(bandit, age))


def after_rows(bandit: Bandit, rule: Rule | None) -> Bandit:
    if rule is not None:
        bandit = _aged(bandit, schedule.windowed(rule, bandit.history))
    return _tidied(bandit)


def decayed(bandit: Bandit, factor: float) -> Bandit:
    age = bandit.history.age
    return _tidied(_aged(bandit, age._replace(scale=age.scale * factor)))


@np.errstate(all="ignore")
def up_to_date(bandit: Bandit, rule: Rule | None) -> Bandit:
    """With a half-life's weights exactly as they are due, for a read-only method."""
    history = bandit.history
    return _aged(bandit, schedule.discounted(rule, history.age, history.total, True))


def before_later_rows(
    history: History, rule: Rule | None, weights: np.ndarray
) -> tuple[History, np.ndarray]:
    """A copy that has aged by rows of these weights, and what the rule leaves of those in turn.

    Each of them advances the clock by its weight, and not by a whole observation.
    """
    history, later = history.weighted(), weights.sum().item()
    after_each = later - weights.cumsum()
    if isinstance(rule, HalfLife):
        halvings = (history.total - history.age.clock + later) / rule.observations
        return ageing.compacted(history, 2**-halvings), weights * 2 ** (
            -after_each / rule.observations
        )
    if isinstance(rule, Window):
        age = schedule.windowed(rule, history._replace(total=history.total + round(later)))
        is_inside = after_each < rule.observations
        return ageing.compacted(ageing.aged(history, age)[0]), weights * is_inside
    return history.copy(), weights
