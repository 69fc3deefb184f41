"""What an Optuna study's trials say of their configurations."""

import math
from bisect import insort
from collections import defaultdict
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

# A range that changes more often than once in so many uses depends on other suggestions.
_USES_FOR_A_CHANGE = 4


class Point(dict[str, Any]):
    """A configuration that can be a key, although a choice may be a list or a dict."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(item for item in self.items() if isinstance(item[1], str | Real)))


class Outcome(NamedTuple):
    """A finished trial. It has a `score`, or an `error` that counts against its configuration."""

    number: int
    point: Point
    space: dict[str, BaseDistribution]
    score: float | None
    error: str | None


def allows(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    kinds = int if isinstance(distribution, IntDistribution) else int | float
    if not isinstance(value, kinds) or not distribution.low <= value <= distribution.high:
        return False
    steps = (value - distribution.low) / distribution.step if distribution.step else 0
    return abs(steps - round(steps)) < 1e-8


def _todays_space(trials: list[FrozenTrial]) -> dict[str, BaseDistribution]:
    """The latest distribution of each parameter that has been given another for good."""
    uses, found = defaultdict(list), {}
    for trial in trials:
        for name, distribution in trial.distributions.items():
            uses[name].append(distribution)
    for name, listed in uses.items():
        spells = [distribution for distribution, _ in groupby(listed)]
        is_rare = 1 < len(spells) <= max(len(listed) // _USES_FOR_A_CHANGE, 2)
        if is_rare and not any(x in spells[:place] for place, x in enumerate(spells)):
            found[name] = spells[-1]
    return found


def outcomes(trials: list[FrozenTrial], sign: int) -> list[Outcome]:
    """Those of the finished trials, in the order in which they finished."""
    space, finished = _todays_space(trials), [x for x in trials if x.state.is_finished()]
    finished.sort(key=lambda trial: (trial.datetime_complete, trial.number))
    points = [Point(sorted(trial.params.items())) for trial in finished]
    barred = {
        point: "It violates a constraint."
        for point, trial in zip(points, finished, strict=True)
        if any(value > 0 for value in trial.constraints.values())
    }
    for point in points:
        if not all(allows(space[name], value) for name, value in point.items() if name in space):
            barred[point] = "It lies outside the study's present space."

    found, everyones, own = [], [], defaultdict(list)  # type: ignore[var-annotated]
    for point, trial in zip(points, finished, strict=True):
        score, error = None, barred.get(point)
        value = trial.value if trial.state == TrialState.COMPLETE else None
        if not error and value is not None and math.isfinite(value):
            score = value
            insort(everyones, sign * score)
            own[point].append(sign * score)
        elif not error and trial.state == TrialState.PRUNED and own[point]:
            # All that is known is that it was doing worse than others.
            low = everyones[len(everyones) // 4]
            score = sign * min(low, sum(own[point]) / len(own[point]))
        elif not error:
            is_complete = trial.state == TrialState.COMPLETE
            error = (
                f"The score was {trial.value}."
                if is_complete
                else f"Optuna's state is {trial.state.name}."
            )
        found.append(Outcome(trial.number, point, trial.distributions, score, error))
    return found
