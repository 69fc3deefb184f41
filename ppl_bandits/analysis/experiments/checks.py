"""The checks of `analyze`: on labels, constants, the split, periods and the other columns."""

import re
from collections import defaultdict
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas
from scipy import stats

from ppl_bandits import families
from ppl_bandits.analysis.experiments import periods
from ppl_bandits.analysis.experiments.log_rows import Log, LogRows
from ppl_bandits.analysis.logs import dates
from ppl_bandits.analysis.logs.tables import matches
from ppl_bandits.errors import InputError
from ppl_bandits.families.base import Family

# The level of the check on the split. It is low because the check is made again and again.
BROKEN_SPLIT = 0.001
_MOST_COLUMNS_TRIED, _MOST_ROWS_TRIED = 30, 2_000_000


def of_labels(log: Log) -> list[str]:
    spellings = defaultdict(list)
    for label in log.labels:
        spellings[re.sub(r"\W+$", "", normalize("NFKC", label).casefold())].append(repr(label))
    return [
        f"{' and '.join(alike)} are spelt almost alike, but count as different arms."
        for alike in spellings.values()
        if len(alike) > 1
    ][:3]


def of_constants(model: Any, rows: LogRows, table: pandas.DataFrame, totals: bool) -> list[str]:
    """Signs that a family's constants do not suit the data."""
    if not isinstance(model, Family) or rows.contexts:
        return []
    notes = _of_thin_arms(rows, table) if isinstance(model, families.Bernoulli) else []
    outside = (table["average"] - table["mean"]).abs() > table["upper"] - table["lower"]
    if outside.any():
        notes.append(
            f"The prior holds the value of {outside.idxmax()!r} far from its average. Unless you "
            f"mean it to, set constants that suit the data. These are {model!r}."
        )
    means = table["average"].to_numpy()[rows.arms]
    spare = len(rows.arms) - np.count_nonzero(table["pulls"])
    if totals or spare < 30 or not isinstance(model, families.Gaussian | families.Poisson):
        return notes
    observed = np.sqrt(np.sum((rows.rewards - means) ** 2) / spare)
    is_poisson = isinstance(model, families.Poisson)
    assumed = np.sqrt(means.mean()) if is_poisson else model.constants["noise_sd"].mean()
    if observed > 1.3 * assumed or observed < assumed / 2:
        notes.append(
            f"Rewards have a standard deviation of {observed:.3g} within an arm, where the model "
            f"assumes {assumed:.3g}, so the intervals and the verdict are "
            f"{'overconfident' if observed > assumed else 'too cautious'}. "
            "Use normal-inverse-gamma, which learns it, or a model file."
        )
    return notes


def _of_thin_arms(rows: LogRows, table: pandas.DataFrame) -> list[str]:
    base = np.average(rows.rewards, weights=rows.counts)
    is_thin = (table["pulls"] * base < 2) & (table["mean"] > 2 * base)
    if len(table) < 3 or (traffic := table["p_best"][is_thin].sum()) < 0.1:
        return []
    arm = table["p_best"][is_thin].idxmax()
    return [
        f"Arms with few rows hold {traffic:.0%} of the chance of being best. {arm!r} is valued at "
        f"{table.loc[arm, 'mean']:.1%} after {table.loc[arm, 'pulls']:,} pulls, where the overall "
        f"rate is {base:.2%}. Use --model pooled-bernoulli, which learns what rates are likely."
    ]


def planned_shares(given: list[str], labels: list[Any]) -> np.ndarray:
    """From `--split`: "equal", or pairs such as A=90,B=10, in one option or several."""
    if [text.strip().lower() for text in given] == ["equal"]:
        return np.full(len(labels), 1 / len(labels))
    pair = r"\s*(.+?)\s*=\s*(\d*\.?\d+)%?\s*(?:,|$)"
    shares: dict[str, float] = {}
    for text in given:
        if re.sub(pair, "", text):
            raise InputError(f"--split must be equal, or shares such as A=90,B=10, not {text!r}.")
        shares |= {label: float(share) for label, share in re.findall(pair, text)}
    if set(shares) != set(map(str, labels)) or min(shares.values()) <= 0:
        raise InputError(
            f"--split needs a share above 0 for each of {labels!r:.200}, but has {shares!r:.200}."
        )
    return np.array([shares[str(label)] for label in labels]) / sum(shares.values())


def of_split(pulls: pandas.Series, planned: np.ndarray) -> tuple[float, str]:
    """The p-value of a chi-squared test of the arms' pulls, and what it says."""
    expected = planned * pulls.sum()
    p_value = float(stats.chisquare(pulls, expected).pvalue) if len(pulls) > 1 else 1.0
    if p_value >= BROKEN_SPLIT:
        return p_value, f"The split of the traffic agrees with the plan (p = {p_value:.2g})."
    worst = int((abs(pulls - expected) / expected**0.5).argmax())
    return p_value, (
        f"The split is not as planned: {pulls.index[worst]!r} has "
        f"{pulls.iloc[worst] / pulls.sum():.1%} of the traffic, and should have "
        f"{planned[worst]:.1%} "
        f"(p = {p_value:.2g}). Rows may be lost or misassigned, which can bias every figure here."
    )


def of_periods(cells: periods.Cells, table: pandas.DataFrame) -> list[str]:
    """How the leader fares against the runner-up, and which arms it cannot be compared with."""
    labels, leader = table.index.tolist(), int(table["mean"].argmax())
    rivals = [arm for arm in np.argsort(-table["mean"].to_numpy()) if arm != leader]
    found = periods.contrasts(cells, leader, len(table))
    notes = []
    if rivals and found.periods[rivals[0]]:
        second = rivals[0]
        note = (
            f"{labels[leader]!r} is ahead of {labels[second]!r} in "
            f"{int(found.periods_ahead[second]):,} of the {int(found.periods[second]):,} periods "
            "that they share."
        )
        averages = table["average"].to_numpy()
        if averages[second] > averages[leader] and found.total[second] > 0:
            note += " The plain averages say the opposite, because the split changed."
        notes.append(note)
    if apart := [labels[arm] for arm in rivals if not found.periods[arm]]:
        notes.append(
            f"{labels[leader]!r} shares no period with {apart!r:.200}, so it cannot be shown to "
            "beat them. Use longer periods, or leave those arms out of the log."
        )
    if len(np.unique(cells.periods)) == 1:
        notes.append("All rows lie in one period, so --period corrects nothing.")
    return notes


def of_other_columns(
    log: Log, rows: LogRows, used: list[str], table: pandas.DataFrame
) -> tuple[list[str], bool]:
    """The columns within whose values a clear lead goes, and whether any turns it round."""
    leader, n_arms = int(table["mean"].argmax()), len(table)
    if isinstance(rows.rewards, dict) or table["p_best"].iloc[leader] < 0.9:
        return [], False
    # An odd step, since a total has a row for its successes and then one for its failures.
    step = len(rows.arms) // _MOST_ROWS_TRIED + 1
    if step % 2 == 0:
        step += 1
    rows = rows.only(np.s_[::step])

    def contrasts(groups: np.ndarray) -> periods.Contrasts:
        cells = periods.Cells.of(rows.arms, groups[rows.sources], rows.rewards, rows.counts)
        return periods.contrasts(cells, leader, n_arms)

    header, plain = log.table.header, contrasts(np.zeros_like(log.arms))
    others = [x for x in header if len(matches(header, x)) == 1 and not matches(used, x)]
    notes, is_reversed = [], False
    for name in others[:_MOST_COLUMNS_TRIED]:
        try:
            within = contrasts(dates.periods_of(log.table, name, log.arms))
        except (InputError, TypeError):
            continue  # It has empty or nested cells, and is no column of periods.
        # Only a column along which the split changes can mislead.
        is_uneven = (within.variance > 0) & (within.weight < 0.95 * plain.weight)
        is_lost = is_uneven & (within.weight > 0.05 * plain.weight) & (plain.scores > 2)
        is_lost &= within.total * plain.weight < plain.total * within.weight / 2
        if is_lost.any():
            rival = int(np.where(is_lost, within.scores, np.inf).argmin())
            first, second = (repr(table.index[arm]) for arm in (leader, rival))
            turns = bool(within.scores[rival] < -1)
            behind = int(within.periods[rival] - within.periods_ahead[rival])
            effect = f"{first} loses most of its lead over {second}"
            if turns:
                effect = f"the answer is reversed: {second} is ahead of {first}"
                effect += f" in {behind:,} of {int(within.periods[rival]):,} of them"
            notes.append(
                f"The split changes with the column {name!r}, and within its values {effect}. "
                f"Pass --period {name!r} to compare like with like."
            )
            is_reversed |= turns
    return notes, is_reversed
