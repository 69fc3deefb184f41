"""The verdict on a log whose rows are not independent draws from steady arms."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits.agent import summary
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.analysis.experiments import periods
from ppl_bandits.analysis.experiments.design import Design
from ppl_bandits.analysis.experiments.fitting import Fit, averages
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
    leader, epsilon = summary.leader(table), thresholds.check_epsilon(epsilon)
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


def of_model(verdict: Verdict, design: Design, fit: Fit, table: pandas.DataFrame) -> Verdict:
    """From the verdict of an agent that learnt the rows with their design's weights."""
    statistic = verdict.statistic
    if design.clear is not None:
        statistic = float(student_costs(np.asarray(statistic), design.clear.freedom.min()))
    # Weights take the periods out of the arms' means, but not out of all that a model may learn.
    if design.is_within and (fit.rows.contexts or _values_are_means(fit, table)):
        within = of_means(design.cells, table, design.clear, verdict.delta, verdict.epsilon)
        statistic = min(statistic, within.statistic)
    return replace(verdict, stop=statistic > verdict.threshold, statistic=statistic)


def _values_are_means(fit: Fit, table: pandas.DataFrame) -> bool:
    """As far as the rows can tell. They are not if the model multiplies by a price, say."""
    arms, sizes = fit.rows.arms, fit.rows.counts * fit.weights
    means = averages(arms, fit.rewards, sizes, len(table))
    variances = averages(arms, (fit.rewards - means[arms]) ** 2, sizes, len(table))
    errors = np.sqrt(variances / np.bincount(arms, sizes, len(table)).clip(1e-300))
    return not (abs(table["mean"] - means) > 4 * errors + table["upper"] - table["lower"]).any()
