"""Checks that the model, and a family's constants, suit the log."""

from collections.abc import Iterator

import numpy as np
import pandas
from scipy import stats

from ppl_bandits import families
from ppl_bandits._utils._digits import with_interval
from ppl_bandits.analysis.experiments.checks.study import Finding, Study
from ppl_bandits.analysis.experiments.fitting import averages
from ppl_bandits.analysis.experiments.log_rows import KNOWN_NOISE
from ppl_bandits.families.base import Family

# Noise that is a tenth larger than assumed leaves a 95% interval a coverage of 92.5%.
_MOST_NOISE, _LEAST_NOISE, _LEVEL = 1.1, 0.5, 0.001
_MOST_ROWS_REGRESSED = 5000


def requirement(study: Study) -> Iterator[Finding]:
    if "p_qualifies" not in study.table:
        return
    text = "An arm counts as best only where it meets the model's requirement."
    highest = int(study.table["mean"].argmax())
    if highest != study.leader:
        chance = study.table["p_qualifies"].iloc[highest]
        text += f" {study.name(highest)} has the highest value, and a {chance:.1%} chance of that."
    if study.fit.rows.contexts:
        text += " It does so if it meets it for most of the log's contexts."
        yield Finding(text, "no stopping rule allows for a requirement over many contexts")
    else:
        yield Finding(text)


def noise(study: Study) -> Iterator[Finding]:
    """Totals do not show the noise of one outcome, but their scatter is allowed for instead."""
    model, n_arms = study.given.model, study.given.n_arms
    if study.given.has_totals or not isinstance(model, KNOWN_NOISE | families.Poisson):
        return
    squares, freedom = _residual_squares(study)
    if isinstance(model, families.Poisson):
        assumed = np.nan_to_num(study.table["average"].to_numpy())
    else:
        assumed = np.broadcast_to(model.constants["noise_sd"], n_arms) ** 2
    has_spread = (freedom > 0) & (assumed > 0)
    if not has_spread.any():
        return
    # All arms together, and then each by itself.
    for own in [has_spread, *np.flatnonzero(has_spread)[:, None]]:
        spare, statistic = freedom[own].sum(), np.sum(squares[own] / assumed[own])
        law, ratio = stats.chi2(spare), np.sqrt(statistic / spare)
        is_whole = own is has_spread
        is_large = ratio > _MOST_NOISE and law.sf(statistic) < _LEVEL / (1 if is_whole else n_arms)
        is_small = is_whole and ratio < _LEAST_NOISE and law.cdf(statistic) < _LEVEL
        if is_large or is_small:
            where = "an arm" if is_whole else study.name(int(own[0]))
            observed = np.sqrt(squares[own].sum() / spare)
            yield Finding(
                f"Rewards have a standard deviation of {observed:.3g} within {where}, where the "
                f"model assumes {np.sqrt(assumed[own].mean()):.3g}, so the intervals and the "
                f"verdict are {'overconfident' if is_large else 'too cautious'}. Set a noise_sd "
                "that suits, or use normal-inverse-gamma, which learns it, or a model file.",
                "the rewards vary more than the model assumes" if is_large else None,
            )
            return


def _residual_squares(study: Study) -> tuple[np.ndarray, np.ndarray]:
    """Each arm's sum of them about its own mean or regression, and their degrees of freedom."""
    rows, rewards, n_arms = study.fit.rows, study.fit.rewards, study.given.n_arms
    if not rows.contexts:
        means = averages(rows.arms, rewards, rows.counts, n_arms)[rows.arms]
        pulls = np.bincount(rows.arms, minlength=n_arms)
        return np.bincount(rows.arms, (rewards - means) ** 2, n_arms), pulls - 1.0
    squares, freedom = np.zeros(n_arms), np.zeros(n_arms)
    for arm, own in pandas.Series(rewards).groupby(rows.arms).indices.items():
        own = own[:: len(own) // _MOST_ROWS_REGRESSED + 1]
        columns = pandas.DataFrame({name: x[own] for name, x in rows.contexts.items()})
        features = pandas.get_dummies(columns).to_numpy(float)
        features, centred = features - features.mean(axis=0), rewards[own] - rewards[own].mean()
        features /= abs(features).max(axis=0).clip(1e-300)
        slopes, _, rank, _ = np.linalg.lstsq(features, centred)
        squares[arm], freedom[arm] = np.sum((centred - features @ slopes) ** 2), len(own) - rank - 1
    return squares, freedom


def prior(study: Study) -> Iterator[Finding]:
    model, fit, table = study.given.model, study.fit, study.table
    if not isinstance(model, Family) or fit.rows.contexts:
        return
    learnt = averages(fit.rows.arms, fit.rewards, fit.rows.counts * fit.weights, len(table))
    is_outside = abs(learnt - table["mean"]) > table["upper"] - table["lower"]
    if is_outside.any():
        yield Finding(
            f"The prior holds the value of {study.name(int(is_outside.argmax()))} far from its "
            f"average. Set constants that suit the data. These are {model!r}.",
            "the prior is at odds with the rows",
        )


def thin_arms(study: Study) -> Iterator[Finding]:
    rows, table = study.fit.rows, study.table
    if not isinstance(study.given.model, families.Bernoulli) or len(table) < 3:
        return
    base = np.average(rows.rewards, weights=rows.counts)
    is_thin = (table["pulls"] * base < 2) & (table["mean"] > 2 * base)
    if (chance := table["p_best"][is_thin].sum()) >= 0.1:
        arm = int(table["p_best"].where(is_thin, -1).argmax())
        value = with_interval(*table[["mean", "lower", "upper"]].iloc[arm])
        yield Finding(
            f"Arms with few rows hold {chance:.0%} of the chance of being best. {study.name(arm)} "
            f"is valued at {value} after {table['pulls'].iloc[arm]:,} pulls, where the overall "
            f"rate is {base:.3g}. Use --model pooled-bernoulli, which learns what rates are likely."
        )
