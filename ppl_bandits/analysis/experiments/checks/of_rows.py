"""Checks that the rows are all there, and that each tells something new."""

from collections.abc import Iterator

import numpy as np

from ppl_bandits.agent.best_arm import MOSTLY_MISSING
from ppl_bandits.analysis.experiments.checks.study import Finding, Study
from ppl_bandits.analysis.experiments.groups import crossed, one_of_each
from ppl_bandits.analysis.experiments.scatter import CLEAR

_FAR_WIDER = 1.5


def missing_rewards(study: Study) -> Iterator[Finding]:
    if study.is_mostly_missing:
        yield Finding(MOSTLY_MISSING, "most rewards are missing")


def running_totals(study: Study) -> Iterator[Finding]:
    if study.given.layout.latest is not None:
        yield Finding(
            "The rows look like running totals, since each arm's trials only ever rise. Their sum "
            "would count each trial many times, so the table uses only the last of them. Give each "
            "row just its own trials or, if it has those already, add them up for each arm.",
            "the rows look like running totals",
        )


def repeated_ids(study: Study) -> Iterator[Finding]:
    units, rows = study.design.units, study.design.rows
    if units is None or study.given.unit:
        return
    sizes = np.bincount(one_of_each(rows.sources, units.groups)[np.unique(rows.sources)])
    if sizes.max() == 1:
        return
    name = repr(units.column)
    text = f"Ids repeat in the column {name}, where one has {sizes.max():,} rows"
    advice = f"Pass --unit {name} to count each id once."
    if units.scatter.is_clear:
        yield Finding(
            f"{text}. An id's rows are alike, so the intervals are widened. {advice}",
            f"rows with the same {name} are not independent",
        )
    else:
        yield Finding(f"{text}, but an id's rows are not clearly alike. {advice}")


def too_few_units(study: Study) -> Iterator[Finding]:
    units, arms = study.design.units, study.design.rows.arms
    if units is None or not study.given.unit:
        return
    is_alone = np.bincount(one_of_each(crossed(units.groups, arms), arms)) == 1
    if is_alone.any():
        yield Finding(
            f"All rows of {study.name(int(is_alone.argmax()))} have one value of {units.column!r}, "
            "so nothing shows how those differ, and its interval may be far too narrow.",
            "an arm has only one unit",
        )


def scatter(study: Study) -> Iterator[Finding]:
    found = study.design.clear
    if found is not None and found.p_value < CLEAR and found.effects.max().round(1) > 1:
        yield Finding(
            f"The rewards scatter between {found.name}, which gives an arm's mean up to "
            f"{found.effects.max():,.1f} times the variance of independent outcomes. The intervals "
            "and the verdict allow for that."
        )
    elif found is not None and found.is_clear and found.p_value >= CLEAR:
        yield Finding(
            f"The rewards may scatter between {found.name}, which are too few to tell. The "
            "intervals and the verdict allow for that."
        )
    elif (hinted := study.design.hinted) is not None and hinted.widening.max() > _FAR_WIDER**2:
        yield Finding(
            f"The rewards may scatter between {hinted.name}, though chance could explain it. The "
            f"intervals allow for that, and are up to {hinted.widening.max() ** 0.5:,.1f} times as "
            "wide as plain ones."
        )
