"""From a log's columns to the rows that an agent learns."""

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from ppl_bandits import families
from ppl_bandits._utils._numerics import each
from ppl_bandits.analysis.logs.decisions import read_decisions
from ppl_bandits.analysis.logs.numbers import is_text, numbers
from ppl_bandits.analysis.logs.sources import Reading, table_of
from ppl_bandits.analysis.logs.tables import Table
from ppl_bandits.analysis.logs.totals import refuse_totals
from ppl_bandits.data.arrays import RowError, as_counts
from ppl_bandits.data.spelling import spelt_as
from ppl_bandits.errors import InputError

KNOWN_NOISE = families.Gaussian | families.LinearGaussian | families.LinearArms
_INTERCEPT = "(intercept)"


class Columns(NamedTuple):
    arm: str
    rewards: list[str]
    trials: str | None
    contexts: list[str]


class Log(NamedTuple):
    """`arms` has each row's place among the `labels`. `columns` has numbers, or else text."""

    table: Table
    labels: list[str]
    arms: np.ndarray
    columns: dict[str, np.ndarray]
    levels: dict[str, list[str]]
    is_mostly_missing: bool


class Source(NamedTuple):
    log: str
    columns: Columns
    decimal: Literal[".", ","] | None = None
    reading: Reading = Reading()

    def read(self, as_text: Collection[str] = (), others: Sequence[str] = ()) -> Log:
        """The columns `as_text` hold levels, whatever they look like. `others` must exist."""
        arm, rewards, trials, contexts = self.columns
        names = [arm, *rewards, *([trials] if trials else []), *contexts]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"The column {repeated[0]!r} is named twice.")
        if trials and len(rewards) > 1:
            raise InputError("--trials goes with one --reward, which is the total over them.")
        decisions = read_decisions(
            table_of(self.log, [*names, *others], self.reading), arm, rewards
        )
        table, labels, arms = decisions.table, decisions.labels, decisions.arms
        texts = {x: table.labels(x) for x in contexts if x in as_text or is_text(table, x)}
        # Of several outcomes, the model may mask some, such as the amount where nothing was bought.
        maskable = rewards if len(rewards) > 1 else ()
        found = numbers(table, [x for x in names[1:] if x not in texts], maskable, self.decimal)
        if rewards:
            refuse_totals(table, labels, arms, found[rewards[0]], found.get(trials))
        found |= {name: np.array(own, object)[codes] for name, (own, codes) in texts.items()}
        levels = {name: sorted(filter(None, own)) for name, (own, _) in texts.items()}
        return Log(table, labels, arms, found, levels, decisions.is_mostly_missing)


class LogRows(NamedTuple):
    """Row i stands for `counts[i]` outcomes, and came from the log's row `sources[i]`.

    `arms` are places among the agent's arms. Each outcome counts for its row's entry in `weights`.
    """

    sources: np.ndarray
    rewards: Any
    contexts: dict[str, np.ndarray] | None
    counts: np.ndarray
    arms: np.ndarray
    weights: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.counts * self.weights

    @property
    def outcomes(self) -> list[np.ndarray]:
        """The columns of rewards, with 0 where the model masks one."""
        if isinstance(self.rewards, dict):
            return [np.nan_to_num(column) for column in self.rewards.values()]
        return [self.rewards]

    def only(self, chosen: np.ndarray | slice) -> "LogRows":
        return LogRows._make(None if x is None else each(itemgetter(chosen), x) for x in self)


def rows_of(log: Log, columns: Columns, model: Any, labels: list[Any]) -> LogRows:
    sources = np.arange(len(log.arms))
    counts = np.ones(len(sources), np.int64)
    rewards: Any = {name: log.columns[name] for name in columns.rewards}
    if len(rewards) == 1:
        rewards = rewards[columns.rewards[0]]
    if columns.trials:
        trials = as_counts(log.columns[columns.trials], len(sources), columns.trials)
        sources, rewards, counts = _spread(rewards, trials, model, columns)
    contexts = {key: log.columns[key][sources] for key in columns.contexts}
    if isinstance(model, families.LinearGaussian):
        contexts[_INTERCEPT] = np.ones(len(sources))
    index = {str(label): place for place, label in enumerate(labels)}
    arms = np.array([index[x] for x in map(spelt_as(index), log.labels)])[log.arms[sources]]
    rows = LogRows(sources, rewards, contexts or None, counts, arms, np.ones(len(sources)))
    return rows if counts.all() else rows.only(counts > 0)


def _spread(
    totals: np.ndarray, trials: np.ndarray, model: Any, columns: Columns
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At most two rows for each total, with the same likelihood as the trials behind it."""

    def refuse(bad: np.ndarray, reason: Callable[[int], str]) -> None:
        if bad.any():
            row = int(bad.argmax())
            raise RowError(f"{columns.rewards[0]} = {totals[row]:.15g} {reason(row)}.", row)

    refuse((trials == 0) & (totals != 0), lambda _: f"has no trials, since {columns.trials} = 0")
    sources, means = np.arange(len(totals)), totals / np.maximum(trials, 1)
    if isinstance(model, KNOWN_NOISE):
        return sources, means, trials
    if isinstance(model, families.NormalInverseGamma):
        raise InputError(
            "Totals do not show how rewards vary, which normal-inverse-gamma has to learn. Give "
            "a row for each outcome, or say how they vary, as in 'gaussian(noise_sd=20)'."
        )
    refuse(
        (totals < 0) | (totals % 1 != 0),
        lambda _: "is not a count. With --trials, the reward is a total and not a rate",
    )
    if not isinstance(model, families.Poisson):
        refuse(totals > trials, lambda i: f"is more than {columns.trials} = {trials[i]}")
    low = np.floor(means) if isinstance(model, families.Poisson) else np.zeros(len(totals))
    higher = (totals - low * trials).astype(np.int64)
    rewards = np.column_stack([low, low + 1]).ravel()
    counts = np.column_stack([trials - higher, higher]).ravel()
    return np.repeat(sources, 2), rewards, counts
