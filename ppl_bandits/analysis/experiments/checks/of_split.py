"""Checks that like is compared with like, however the traffic was split."""

from collections.abc import Iterator

import numpy as np

from ppl_bandits.analysis.experiments import periods, splits
from ppl_bandits.analysis.experiments.checks.study import Finding, Study
from ppl_bandits.analysis.experiments.groups import crossed

# A column that the arms affect, such as a second outcome, also goes with their split, and within
# its values a true lead shrinks. It seldom costs this share of the comparison's weight.
_LEAST_LOSS_TO_A_COLUMN = 0.05
_LEAST_WEIGHT_LEFT = 0.05


def against_the_plan(study: Study) -> Iterator[Finding]:
    if (test := study.split) is None:
        return
    p_value, rest = test.p_value, ""
    if test.left_out:
        rest = f" Periods with one arm hold {test.left_out:.1%} of it, and are not checked."
    if p_value >= splits.LEVEL:
        yield Finding(f"The split of the traffic agrees with the plan (p = {p_value:.2g}).{rest}")
        return
    worst, total = int(abs(test.residuals).argmax()), test.observed.sum()
    yield Finding(
        f"The split is not as planned: {study.name(worst)} has {test.observed[worst] / total:.1%} "
        f"of the traffic, and should have {test.expected[worst] / total:.1%} (p = {p_value:.2g})."
        f"{rest} Rows may be lost or misassigned, which can bias every figure here.",
        "the split is not as planned",
    )


def within_periods(study: Study) -> Iterator[Finding]:
    """How the leader fares against the runner-up."""
    design, table, leader = study.design, study.table, study.leader
    if not design.is_within or len(table) == 1:
        return
    second = next(int(x) for x in table["expected_loss"].to_numpy().argsort() if x != leader)
    found = periods.contrasts(design.cells, leader, len(table))
    if not design.periods.any():
        yield Finding("All rows lie in one period, so --period corrects nothing.")
    elif found.periods[second]:
        text = (
            f"{study.name(leader)} is ahead of {study.name(second)} in "
            f"{int(found.periods_ahead[second]):,} of the {int(found.periods[second]):,} periods "
            f"of {design.period!r} that they share."
        )
        averages = table["average"].to_numpy()
        if averages[second] > averages[leader] and found.total[second] > 0:
            text += " The plain averages say the opposite, because the split changed."
        yield Finding(text)


def arms_apart(study: Study) -> Iterator[Finding]:
    design, arms = study.design, study.design.rows.arms
    if not design.is_within and splits.is_steady(design.periods, arms, design.assignments):
        return
    beside = arms[np.isin(design.periods, design.periods[arms == study.leader])]
    apart = study.table.index[np.setdiff1d(arms, beside)].tolist()
    if apart and len(beside):
        yield Finding(
            f"{study.name(study.leader)} shares no period of {design.period!r} with "
            f"{apart!r:.200}, so a change of the base rate would pass for "
            "a lead. Use longer periods, or leave those arms out of the log. If each period was "
            f"given its arm at random, pass --unit {design.period!r}.",
            "some arms never ran beside it",
        )


def along_other_columns(study: Study) -> Iterator[Finding]:
    design, given = study.design, study.given
    columns = {name: (own, 0.0) for name, own in design.by_column.items()}
    if design.is_within:
        del columns[design.period]
    if not given.period:
        for name, codes in given.layout.others.items():
            columns[name] = codes[design.rows.sources], _LEAST_LOSS_TO_A_COLUMN
    for name, (groups, least_loss) in columns.items():
        if effect := _lost_lead(study, groups, least_loss):
            advice = "If the arms themselves affect that column, leave it out of the log."
            if len(design.rows.outcomes) == 1:
                advice = f"Pass --period {name!r} to compare like with like. {advice}"
            yield Finding(
                f"The split changes with the column {name!r}, and within its values {effect}. "
                + advice,
                f"the split changes with the column {name!r}",
            )


def along_the_rows(study: Study) -> Iterator[Finding]:
    """Where no column has the time of day, the order of the rows may still show a ramp."""
    design, rows = study.design, study.design.rows
    has_clock = any(times.instants is not None for times in study.given.layout.times.values())
    if has_clock or study.given.has_totals:
        return
    for rewards in rows.outcomes:
        steps = np.diff(rewards)[np.diff(design.periods) == 0]
        if (steps >= 0).all() or (steps <= 0).all():
            return  # The rows were sorted by their rewards.
    stretches = splits.cut(design.periods, rows.sources, rows.arms, design.assignments)
    if stretches.max() > design.periods.max() and (effect := _lost_lead(study, stretches, 0.0)):
        yield Finding(
            f"The split changes along the rows, and within the stretches where it is steady "
            f"{effect}. Add a column with each row's time, and pass it as --period.",
            "the split changes along the rows",
        )


def _lost_lead(study: Study, groups: np.ndarray, least_loss: float) -> str | None:
    """What becomes of a clear lead within some groups of rows, if most of it goes."""
    design, rows = study.design, study.design.rows
    compared = design.periods if design.is_within else np.zeros_like(rows.arms)
    groups = crossed(compared, groups)
    if splits.is_steady(groups, rows.arms, design.assignments):
        return None
    for rewards in rows.outcomes:
        plain, within = (
            periods.contrasts(
                periods.Cells.of(rows.arms, own, rewards, rows.sizes),
                study.leader,
                len(study.table),
            )
            for own in (compared, groups)
        )
        left = within.weight / plain.weight.clip(1e-300)
        is_lost = (left > _LEAST_WEIGHT_LEFT) & (left < 1 - least_loss) & (within.variance > 0)
        is_lost &= (plain.scores > 2) & (within.leads < plain.leads / 2)
        # The two leads differ by chance with the difference of their variances (Hausman 1978).
        by_chance = (within.lead_variances - plain.lead_variances).clip(0) ** 0.5
        is_lost &= plain.leads - within.leads > 2 * by_chance
        if not is_lost.any():
            continue
        rival = int(np.where(is_lost, within.scores, np.inf).argmin())
        first, second = study.name(study.leader), study.name(rival)
        if within.scores[rival] >= -1:
            return f"{first} loses most of its lead over {second}"
        shared, ahead = int(within.periods[rival]), int(within.periods_ahead[rival])
        return (
            f"the answer is reversed: {second} is ahead of {first} in {shared - ahead:,} of "
            f"{shared:,} of them"
        )
    return None
