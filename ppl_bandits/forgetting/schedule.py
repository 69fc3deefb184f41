"""What a rule makes of the rows' weights as observations are counted.

A row stands between two readings of a clock that counts the agent's observations. The rows of a
batch with counts have no order among them, so each stands for the whole batch's stretch.
"""

import math
from typing import Any

import numpy as np

from ppl_bandits.data.ageing import NEGLIGIBLE
from ppl_bandits.data.history import Age, History
from ppl_bandits.forgetting.rules import HalfLife, Rule, Window

# Decisions see a half-life's weights in steps of 3%, which makes a posterior at most 1.5% too
# narrow. Each step costs some work for every arm.
_STEP = math.log2(1.03)
# A batch with counts leaves a window in steps, so that a round changes this many rows on average.
_ROWS_A_ROUND = 64


def _window(rule: Rule) -> float:
    if isinstance(rule, HalfLife):
        return math.inf
    return rule.observations if isinstance(rule, Window) else rule.max_observations


def discounted(rule: Rule | None, age: Age, total: int, exactly: bool = False) -> Age:
    """The age that a half-life asks for after `total` observations, or `age` if that is close."""
    if not isinstance(rule, HalfLife):
        return age
    halvings = (total - age.clock) / rule.observations
    if halvings <= (0 if exactly else _STEP):
        return age
    return age._replace(scale=age.scale * 2.0**-halvings, clock=total)


def gains(rule: Rule | None, age: Age, begins: Any, ends: Any) -> Any:
    """What multiplies the weights of new rows, so that they are right beside those of `age`."""
    if not isinstance(rule, HalfLife):
        return 1.0
    rate, lengths = math.log(2) / rule.observations, ends - begins
    xp: Any = math if type(lengths) is int else np
    return (
        xp.exp(rate * (ends - age.clock)) * xp.expm1(-rate * lengths) / math.expm1(-rate) / lengths
    )


def ever_count(rule: Rule, weights: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Which rows of a batch are not already forgotten by its end."""
    return (weights >= NEGLIGIBLE) & (ends > ends[-1] - _window(rule))


def windowed(rule: Rule, history: History) -> Age:
    """The age at which only a window's observations count."""
    age, size, cutoff = history.age, history.size, history.total - _window(rule)
    assert history.buffers.clocks is not None
    begins, ends = history.buffers.clocks
    if age.first == size or begins.item(age.first) >= cutoff:
        return age
    first = int(ends[:size].searchsorted(cutoff, "right"))
    if first == size or begins.item(first) >= cutoff:
        return Age(age.scale, age.clock, first, first, 1.0)
    begin, end = begins.item(first), ends.item(first)
    whole = int(ends[:size].searchsorted(end, "right"))
    step = max((whole - first) // (_ROWS_A_ROUND * history.runs), 1)
    return Age(
        age.scale, age.clock, first, whole, 1 - (cutoff - begin) // step * step / (end - begin)
    )
