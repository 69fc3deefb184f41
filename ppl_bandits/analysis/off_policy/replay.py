"""`pb.replay`: what an agent that learns would have earned on a log."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray

from ppl_bandits._utils import _options, _progress
from ppl_bandits.agent import decisions, drawing, health, reading, slates, updates
from ppl_bandits.agent.access import frozen_policy, require_agent
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.experiment import Experiment, Streams
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.analysis.logs.sources import Reading
from ppl_bandits.analysis.off_policy import checks, earnings, learnt
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows
from ppl_bandits.analysis.off_policy.logged import Logged, Names, read_logged
from ppl_bandits.analysis.off_policy.result import warn_of
from ppl_bandits.data.arrays import RowError

_FEWEST_USED = 30


@read_only
def replay(
    agent: Agent,
    log: Any,
    *,
    arm: str = "arm",
    reward: str = "reward",
    probability: str = "probability",
    context: str | Sequence[str] | None = None,
    value: str | None = None,
    position: str | None = None,
    name: str | None = None,
    encoding: str | None = None,
    runs: int = 1,
    seed: int | None = 0,
) -> xarray.Dataset:
    """Let copies of an agent decide and learn on a log, as Li et al. (2011) did.

    A row is used only if the agent picks its logged arm. Where the logged chances are uneven, rows
    are first thinned at random to the smallest of them. The rows that are used are then like the
    agent's own traffic, but there are only as many as that smallest chance times the log's. In a
    log of slates, the agent has to pick a row's arm for that row's position.

    Parameters
    ----------
    agent
        Each run starts from a copy, with whatever it has learnt.
    log, arm, reward, probability, context, value, position, name, encoding
        As for `pb.evaluate`.
    runs
        The number of passes over the log. They share its rows, so their spread understates the
        error of their mean.
    seed
        Makes the result repeatable.

    Returns
    -------
    xarray.Dataset
        `mean_reward(run)` over the rows that were used, and their number, `used(run)`. As in
        `pb.evaluate`, a row earns what the agent maximises.

    Warns
    -----
    OverlapWarning
        If hardly any rows can be used, the agent picks arms that the log never served, or it has
        learnt from the log already.

    Examples
    --------
    >>> arms = np.random.default_rng(0).choice(["a", "b"], 4000)
    >>> clicks = np.random.default_rng(1).random(4000) < np.where(arms == "a", 0.1, 0.3)
    >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b"], sampler="exact")
    >>> result = pb.replay(agent, {"arm": arms, "reward": clicks, "probability": 0.5})
    >>> round(result.mean_reward.item(), 1)
    0.3
    """
    require_agent(agent)
    runs = _options.whole_number("runs", runs)
    names = Names(arm, reward, probability, context, value, position=position)
    logged = read_logged(log, names, Reading(encoding, name=name))
    start = frozen_policy(agent)._replace(is_quiet=True)
    own = AgentRows.of(logged, start)
    own.require_outcomes(start, logged)
    ready = own.ready(start, logged)
    rewards = earnings.of_agent(ready, logged, own)
    seeds = np.random.SeedSequence(seed if seed is None else _options.whole_number("seed", seed, 0))
    with _progress.showing("Replaying"):
        found = [
            _run(start, logged, own, rewards, x)
            for x in _progress.each_of(seeds.generate_state(runs).tolist())
        ]
    totals, used, faults = map(np.array, zip(*found, strict=True))
    health.report(np.bitwise_or.reduce(faults), start.setup.arms)
    doubts = [checks.LEARNT] if learnt.has_learnt(agent, ready, logged, own) else []
    doubts += [checks.MOSTLY_MISSING] if logged.is_mostly_missing else []
    warn_of([*doubts, *_doubts(logged, used), *own.warnings(logged)])
    means = totals / np.where(used, used, np.nan)
    return xarray.Dataset(
        {"mean_reward": ("run", means), "used": ("run", used)}, {"run": np.arange(runs)}
    )


def _run(
    start: Experiment, logged: Logged, own: AgentRows, rewards: np.ndarray, seed: int
) -> tuple[float, int, np.ndarray]:
    now = start._replace(streams=Streams.of(seed), watches={})
    if (bandit := now.bandit) is not None:
        # Fitted again at its first use, so that runs do not share the random numbers of one pool.
        now = now.with_bandit(bandit._replace(history=bandit.history.copy(), posteriors=None))  # type: ignore[arg-type]
    is_kept = now.streams.acting.random(logged.size) * logged.chances < logged.chances.min()
    rows, used = np.flatnonzero(is_kept & (own.arms >= 0)), []
    for row in _progress.each_of(rows.tolist()):
        try:
            now, is_used = _played(now, logged, own, row)
        except RowError as error:
            raise logged.row_error(row, error.reason) from error
        if is_used:
            used.append(row)
    return float(rewards[used].sum()), len(used), now.warned


def _played(now: Experiment, logged: Logged, own: AgentRows, row: int) -> tuple[Experiment, bool]:
    offered, features = own.offer(row) if own.offers else ((), None)
    candidates = np.array(offered) if offered else now.setup.arms.present
    before, request = reading.request(now, own.contexts_at(row), features, candidates)
    if logged.slates is None:
        decided = decisions.decide(before, drawing.Requests(request, {}, 1), candidates)
        now, chosen = decided.after, decided.arms
    else:
        position = logged.slates.positions.item(row)
        now, slate, _ = slates.choose(before, request, candidates, position + 1, False)
        chosen = slate[position:]
    if (arm := own.arms.item(row)) in chosen.tolist():
        return updates.with_outcome(now, arm, own.given(row), 1.0), True
    # A choice that was never served must not move a policy that counts its own.
    return now.with_bandit(now.running._replace(chooser=before.running.chooser)), False


def _doubts(logged: Logged, used: np.ndarray) -> list[str]:
    least = logged.chances.min()
    if (expected := least * logged.size) < _FEWEST_USED:
        return [
            f"The smallest logged chance is {least:.2g}, so a run uses only about {expected:.0f} "
            "rows. Log with a floor, or judge a frozen agent with pb.evaluate."
        ]
    if used.mean() < expected - 4 * expected**0.5:
        return [
            f"A run used {used.mean():,.0f} rows, where {expected:,.0f} were expected. The agent "
            "picks arms that the log never served, and those choices are missing from the result."
        ]
    return []
