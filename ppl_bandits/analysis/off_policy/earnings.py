"""What each row of a log earned, in the terms of the value that an agent maximises."""

from operator import itemgetter

import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import row_checks
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows, blaming
from ppl_bandits.analysis.off_policy.logged import OUTCOME, Logged
from ppl_bandits.model import worth

_AT_ONCE = 2**16
_ADVICE = "Add a column with what each row earned, and name it with value=... or --value."


def of_columns(logged: Logged) -> np.ndarray:
    """With no model to say otherwise, a row earned its reward."""
    names = logged.names
    if names.value is None and not logged.has(names.reward):
        raise logged.table.error(
            f"there is no column {names.reward!r}. The columns are "
            f"{str(logged.table.header)[1:-1]:.1000}. Name the one with what each row earned, "
            "with value=... or --value."
        )
    return logged.filled_column(names.reward if names.value is None else names.value)


def of_agent(now: Experiment, logged: Logged, own: AgentRows) -> np.ndarray:
    """`now` is ready for the rows."""
    names, keys = logged.names, now.columns.get("reward", ())
    # Beside a model's several outcomes, a further column of rewards can only be their worth.
    is_outcome = str(names.reward).removeprefix(OUTCOME) in keys
    has_total = len(keys) > 1 and not is_outcome and logged.has(names.reward)
    if names.value is not None or (
        has_total and (names.reward != "reward" or own.outcomes is None)
    ):
        return of_columns(logged)
    own.require_outcomes(now, logged)
    if not keys and (now.setup.family is not None or worth.is_the_reward(now.running.evaluator)):
        return of_columns(logged)
    found = np.empty(logged.size)
    for start in range(0, logged.size, _AT_ONCE):
        rows = np.arange(start, min(start + _AT_ONCE, logged.size))
        found[rows] = _worked_out(now, logged, own, rows)
        if len(unknown := rows[np.isnan(found[rows])]):
            if has_total:
                return of_columns(logged)
            raise logged.row_error(
                unknown.item(0), f"{_obstacle(logged, own, unknown[0])} {_ADVICE}"
            )
    return found


def _worked_out(now: Experiment, logged: Logged, own: AgentRows, rows: np.ndarray) -> np.ndarray:
    # A value is that at the first position, and an outcome is worth the same at any.
    now, data = own._replace(positions=None).read(now, logged, rows)
    evaluator, arms = now.running.evaluator, own.ever[rows]

    def worth_under(arms: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        given: Tree = each(itemgetter(chosen), data)
        with blaming(logged, rows[chosen]), np.errstate(all="ignore"):
            return worth.of_rows(evaluator, arms, row_checks.checked_rows(evaluator, arms, given))

    found = np.full(len(rows), np.nan)
    if (is_known := arms >= 0).any():
        found[is_known] = worth_under(arms[is_known], is_known)
    # Where the agent lacks a row's arm, the row has a worth only if arms make no difference to it.
    if (strangers := np.count_nonzero(~is_known)) and not now.setup.arm_params:
        stand_ins = now.setup.arms.present[: None if "arm" in evaluator.row else 1]
        under = np.array([worth_under(np.full(strangers, arm), ~is_known) for arm in stand_ins])
        are_alike = np.isclose(under, under[0], 1e-6, 0).all(axis=0)
        found[~is_known] = np.where(are_alike, under[0], np.nan)
    return found


def _obstacle(logged: Logged, own: AgentRows, row: int) -> str:
    if own.ever[row] < 0:
        label = logged.labels[logged.arms[row]]
        return f"The agent has no arm {label!r}, so its model cannot say what this row was worth."
    return "The model's value cannot be worked out from the outcomes of this row."
