"""The verdict on a log whose rows are not independent draws from steady arms."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.analysis.experiments import periods
from ppl_bandits.analysis.experiments.design import Design
from ppl_bandits.analysis.experiments.scatter import Scatter
from ppl_bandits.stopping import thresholds
from ppl_bandits.stopping.discounts import student_costs

_OF_ONE_MEAN = (
    families.Bernoulli | families.Poisson | families.Gaussian | families.NormalInverseGamma
)


def goes_by_means(model: Any, design: Design) -> bool:
    """Whether the design needs more than the agent's own rule, and an arm's value is its mean."""
    is_plain = not design.is_within and design.clear is None
    return not is_plain and isinstance(model, _OF_ONE_MEAN)


def of_means(
    cells: periods.Cells,
    table: pandas.DataFrame,
    scatter: Scatter | None,
    delta: float,
    epsilon: float,
) -> Verdict:
    """From the leader's mean reward against each rival's, within the periods of the `cells`."""
    leader, epsilon = int(table["mean"].argmax()), thresholds.check_epsilon(epsilon)
    evidence = periods.evidence(periods.contrasts(cells, leader, len(table)), cells.reach, epsilon)
    if scatter is not None:
        shares = 1 / np.bincount(cells.arms, cells.sizes, len(table)).clip(1e-300)
        widened = shares * scatter.effects
        effects = (widened + widened[leader]) / (shares + shares[leader])
        freedom = np.minimum(scatter.freedom, scatter.freedom[leader])
        evidence = np.asarray(student_costs(evidence / effects, freedom), float)
    least = float(np.delete(evidence, leader).min(initial=np.inf))
    needed = float(thresholds.choose("approximate", delta, len(table), None).at(cells.sizes.sum()))
    return Verdict(
        table.index.tolist()[leader], least > needed, least, needed, "approximate", delta, epsilon
    )


def with_scatter(verdict: Verdict, scatter: Scatter | None) -> Verdict:
    """An agent's verdict on rows that it weighted by a scatter, which is itself uncertain."""
    if scatter is None:
        return verdict
    left = float(student_costs(np.asarray(verdict.statistic), scatter.freedom.min()))
    return replace(verdict, stop=left > verdict.threshold, statistic=left)
