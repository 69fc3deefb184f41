"""The checks of `analyze`. Each takes a `Study`, and yields what it finds."""

from ppl_bandits.analysis.experiments.checks import of_model, of_rows, of_split
from ppl_bandits.analysis.experiments.checks.study import Check, Finding, Study

# The verdict names the first objection, so the gravest come first.
CHECKS: list[Check] = [
    of_rows.missing_rewards,
    of_rows.running_totals,
    of_split.against_the_plan,
    of_rows.repeated_ids,
    of_rows.too_few_units,
    of_split.within_periods,
    of_split.arms_apart,
    of_split.along_other_columns,
    of_split.along_the_rows,
    of_rows.scatter,
    of_model.requirement,
    of_model.noise,
    of_model.prior,
    of_model.thin_arms,
]


def findings_of(study: Study) -> list[Finding]:
    return [finding for check in CHECKS for finding in check(study)]
