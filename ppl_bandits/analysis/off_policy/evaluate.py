"""`pb.evaluate`: what a fixed policy would have earned on a log."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from ppl_bandits._utils import _options, _progress
from ppl_bandits.agent.access import frozen_policy, settled_ids
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.analysis.logs.sources import Reading
from ppl_bandits.analysis.off_policy import estimators, predictions
from ppl_bandits.analysis.off_policy.estimators import Predictions, Robust
from ppl_bandits.analysis.off_policy.logged import AgentRows, Logged, Names, read_logged
from ppl_bandits.analysis.off_policy.result import Evaluation, OverlapWarning, doubts_of, gain_of
from ppl_bandits.data import arrays
from ppl_bandits.errors import InputError, InputTypeError


@read_only
def evaluate(
    policy: Any,
    log: Any,
    *,
    arm: str = "arm",
    reward: str = "reward",
    probability: str = "probability",
    context: str | Sequence[str] | None = None,
    name: str | None = None,
    encoding: str | None = None,
    level: float = 0.95,
    seed: int | None = 0,
) -> Evaluation:
    """Estimate the mean reward that a policy would have earned on the requests of a log.

    The recommended estimate is doubly robust (Dudík, Langford and Li 2011), with weights that keep
    its interval valid on a log that a learning agent made (Hadad et al. 2021). For an agent, the
    reward model is its own NumPyro model, fitted afresh to the rows before each row.

    Parameters
    ----------
    policy
        An agent, which is frozen as it stands and must not have learnt from this log; or one arm's
        label; or an array with the policy's chance of each row's logged arm.
    log
        A pandas or Polars frame, such as `agent.log()`, the path of a file, or the `storage` of a
        stored agent. Its rows must be in order of time. Those that have not matured are left out.
    arm, reward, probability
        The columns with the arm that was served, its reward, and the chance that it had.
    context
        The columns of the context. By default they are those that the agent has met, or those that
        `agent.log()` writes.
    name
        That of the stored agent, if its database has several.
    encoding
        That of a text file, such as "cp1251". UTF-8, UTF-16 and Windows-1252 need no naming.
    level
        The coverage of the intervals.
    seed
        For the draws that stand for an agent's chances.

    Returns
    -------
    Evaluation
        The `estimate` with its `lower` and `upper` ends, a `table` of three estimators, and a
        `verdict` on whether the policy beats what was logged.

    Warns
    -----
    OverlapWarning
        If the policy goes where the log seldom or never went.

    Examples
    --------
    >>> arms = np.random.default_rng(0).choice(["a", "b"], 4000)
    >>> clicks = np.random.default_rng(1).random(4000) < np.where(arms == "a", 0.1, 0.2)
    >>> result = pb.evaluate("b", {"arm": arms, "reward": clicks, "probability": 0.5})
    >>> result.lower < 0.2 < result.upper, result.status
    (True, 'better')
    """
    level = _options.share("level", level)
    reading = Reading(encoding, name=name)
    logged = read_logged(log, Names(arm, reward, probability, context), reading)
    notes = list(logged.notes)
    with _progress.showing("Evaluating"):
        if isinstance(policy, Agent):
            now = frozen_policy(policy)
            rng = now.streams.for_reading(seed).generator()
            predicted = predictions.of_agent(now, logged, own := AgentRows.of(logged, now), rng)
            notes += _about_the_agent(policy, logged, own)
        else:
            predicted = _of_fixed(policy, logged)
    result = judged(logged, predicted, level, notes)[0]
    for doubt in result.findings[: len(result.findings) - len(logged.table.notes)]:
        warnings.warn(doubt, OverlapWarning, skip_file_prefixes=(str(Path(__file__).parents[2]),))
    return result


def judged(
    logged: Logged, predicted: Predictions, level: float, notes: list[str]
) -> tuple[Evaluation, Robust]:
    ratios, rewards = predicted.chances / logged.chances, logged.rewards
    robust = estimators.doubly_robust(ratios, rewards, predicted)
    rows = {
        "ips": estimators.ips(ratios, rewards, level),
        "snips": estimators.snips(ratios, rewards, level),
        "dr": robust.interval(level),
    }
    result = Evaluation(
        *rows["dr"],
        table=pandas.DataFrame(list(rows.values()), pandas.Index(rows, name="estimator")),
        effective_rows=float(ratios.sum() ** 2 / (ratios @ ratios or 1)),
        rows=len(rewards),
        logged=float(rewards.mean()),
        gain=gain_of(robust, rewards, level),
        level=level,
        findings=(*doubts_of(robust), *notes[::-1]),
        is_mostly_missing=logged.is_mostly_missing,
    )
    return result, robust


def _of_fixed(policy: Any, logged: Logged) -> Predictions:
    """With no model, each row's reward is predicted by the earlier rows that the policy shares."""
    if isinstance(policy, str | int | np.integer):
        chances = 1.0 * (np.array(logged.labels) == str(policy).strip())[logged.arms]
    elif np.ndim(policy) == 1:
        chances = arrays.as_arrays("policy", policy).astype(float)
        if (left_out := logged.table.left_out) is not None and len(chances) == len(left_out):
            chances = chances[~left_out]
        arrays.check_length("policy", chances, logged.table.size, "row of the log")
        is_valid = (chances >= 0) & (chances <= 1)
        if not is_valid.all():
            row = int(is_valid.argmin())
            place = logged.table.place(row)
            raise InputError(
                f"The policy's chance for {place} is {chances[row]:g}, not from 0 to 1."
            )
        chances = chances[logged.rows]
    else:
        raise InputTypeError(
            "policy must be an agent, an arm's label, or each row's chance of the logged arm, "
            f"not {policy!r:.200}."
        )
    means = estimators.earlier_means(logged.rewards, chances)
    return Predictions(chances, means, means)


def _about_the_agent(agent: Agent, logged: Logged, own: AgentRows) -> list[str]:
    notes = []
    if absent := sorted(own.known.keys() - set(logged.labels)):
        notes.append(f"The log has no row of the agent's arms {absent!r:.200}.")
    if logged.has("id") and not settled_ids(agent).isdisjoint(logged.table.labels("id")[0]):
        notes.append(
            "The agent has learnt from rows of this log, so the estimate is too hopeful. Judge "
            "an agent on later rows than it has seen, or use pb.replay with a new one."
        )
    return notes
