"""`pb.evaluate`: what a fixed policy would have earned on a log."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppl_bandits._utils import _options, _progress
from ppl_bandits.agent.access import frozen_policy
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.analysis.logs.sources import Reading
from ppl_bandits.analysis.off_policy import checks, earnings, groupings, learnt, predictions
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows
from ppl_bandits.analysis.off_policy.estimators import Robust
from ppl_bandits.analysis.off_policy.logged import Logged, Names, read_logged
from ppl_bandits.analysis.off_policy.result import Evaluation, evaluation_of, warn_of
from ppl_bandits.data import arrays
from ppl_bandits.data.spelling import spelt_as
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
    value: str | None = None,
    unit: str | None = None,
    position: str | None = None,
    name: str | None = None,
    encoding: str | None = None,
    level: float = 0.95,
    seed: int | None = 0,
) -> Evaluation:
    """Estimate what a policy would have earned, on average, on all the requests of a log.

    For an agent, a row earns what the agent maximises: if its model's `"value"` is a price times a
    rate, then a sale earns its price. The recommended estimate is doubly robust (Dudík, Langford
    and Li 2011), and the reward model is the agent's own, fitted afresh to the rows before each
    row. Its interval allows for drift, for a logger that learns, and for repeated users.

    Parameters
    ----------
    policy
        An agent, which is frozen as it stands, and gets no verdict if it has learnt from this log;
        or one arm's label; or an array with the policy's chance of each row's logged arm.
    log
        A pandas or Polars frame, such as `agent.log()`, the path of a file, or the `storage` of a
        stored agent. Its rows must be in order of time. Those that have not matured are left out.
    arm, reward, probability
        The columns with the arm that was served, its reward, and the chance that it had. A
        model's named outcomes are read from columns such as `reward.bought`, or `bought`.
    context
        The columns of the context. By default they are those that the agent has met, or those that
        `agent.log()` writes.
    value
        A column with what each row earned. It is needed only where that cannot be worked out from
        the agent's model, or where there is no model and the reward is not what counts.
    unit
        A column with the id of each row's user, whose rows may go together. By default it is any
        with a name such as `user_id` or `customer`.
    position
        A column with each row's place in its slate. An agent is then judged by the slates that
        its `decide` would make. By default it is any column `position` whose rows lie in slates.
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
        If the policy goes where the log seldom or never went, or an assumption is shown broken.

    Examples
    --------
    >>> arms = np.random.default_rng(0).choice(["a", "b"], 4000)
    >>> clicks = np.random.default_rng(1).random(4000) < np.where(arms == "a", 0.1, 0.2)
    >>> result = pb.evaluate("b", {"arm": arms, "reward": clicks, "probability": 0.5})
    >>> result.lower < 0.2 < result.upper, result.status
    (True, 'better')
    """
    level = _options.share("level", level)
    names = Names(arm, reward, probability, context, value, unit, position)
    logged = read_logged(log, names, Reading(encoding, name=name))
    is_learnt, doubts, warnings = False, [], list(logged.warnings)
    with _progress.showing("Evaluating"):
        if isinstance(policy, Agent):
            now = frozen_policy(policy)
            own = AgentRows.of(logged, now)
            now, rng = own.ready(now, logged), now.streams.for_reading(seed).generator()
            rewards = earnings.of_agent(now, logged, own)
            predicted = predictions.of_agent(now, logged, own, rewards, rng)
            is_learnt = learnt.has_learnt(policy, now, logged, own)
            doubts, warnings = _absent_arms(logged, own), own.warnings(logged)
        else:
            chances_of = _fixed_chances(policy, logged)
            predicted = predictions.of_fixed(logged, earnings.of_columns(logged), chances_of)
    robust = Robust.of(predicted, groupings.of(logged), level)
    doubts = checks.doubts_of(checks.Evidence(robust, is_learnt, logged.is_mostly_missing)) + doubts
    warn_of([*(doubt.finding for doubt in doubts), *warnings])
    return evaluation_of(robust, logged, doubts, logged.table.notes)


def _fixed_chances(policy: Any, logged: Logged) -> Callable[[slice], np.ndarray]:
    """The policy's chances of some rows' logged arms."""
    if isinstance(policy, str | int | np.integer):
        spelt = spelt_as([label := str(policy)])
        # A log that has the very label may have another arm that is spelt almost alike.
        labels = logged.labels if label in logged.labels else map(spelt, logged.labels)
        of_arms = np.array([x == label for x in labels], float)
        return lambda rows: of_arms[logged.arms[rows]]
    if np.ndim(policy) != 1:
        raise InputTypeError(
            "policy must be an agent, an arm's label, or each row's chance of the logged arm, "
            f"not {policy!r:.200}."
        )
    chances = arrays.as_arrays("policy", policy).astype(float, copy=False)
    if (left_out := logged.table.left_out) is not None and len(chances) == len(left_out):
        chances = chances[~left_out]
    arrays.check_length("policy", chances, logged.size, "row of the log")
    if not (is_valid := (chances >= 0) & (chances <= 1)).all():
        row = int(is_valid.argmin())
        place = logged.table.place(row)
        raise InputError(f"The policy's chance for {place} is {chances[row]:g}, not from 0 to 1.")
    return chances.__getitem__


def _absent_arms(logged: Logged, own: AgentRows) -> list[checks.Doubt]:
    absent = sorted(own.known.keys() - set(map(spelt_as(own.known), logged.labels)))
    return (
        [checks.Doubt(f"The log has no row of the agent's arms {absent!r:.200}.")] if absent else []
    )
