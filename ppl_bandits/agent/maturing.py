"""An agent with a default reward has two bandits, for as long as some decisions are young.

The *matured* one learns decisions in the order in which they were made, once all up to them are
settled. Forgetting, the test for a change and verdicts work on that one. The bandit that *serves*
has the same rows and those of the young decisions, with their weights. It is made again whenever
enough has happened, so it is always a fair sample of a moment that is not long past.
"""

from collections.abc import Callable
from operator import itemgetter

import jax
import numpy as np

from ppl_bandits._utils._numerics import each
from ppl_bandits.agent import rounding, updates
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data.ageing import NEGLIGIBLE
from ppl_bandits.data.history import History
from ppl_bandits.delays.backlog import NO_BACKLOG, Backlog
from ppl_bandits.delays.young import Columns
from ppl_bandits.forgetting import fading
from ppl_bandits.samplers.posteriors import Replaced
from ppl_bandits.smc.deferral import is_deciding


def matured_only(now: Experiment) -> Experiment:
    """As though the matured bandit served."""
    if now.matured is None:
        return now
    return now._replace(bandit=now.matured._replace(chooser=now.running.chooser), matured=None)


def on_matured(now: Experiment, change: Callable[[Experiment], Experiment]) -> Experiment:
    """With the matured bandit changed. The one that serves follows when it is next made."""
    if now.matured is None:
        return change(now)
    after = change(matured_only(now).ready({}))
    backlog = now.backlog if after.n_changes == now.n_changes else now.backlog.urgent()
    return after._replace(bandit=now.bandit, matured=after.bandit, backlog=backlog)


def taught(now: Experiment, change: Callable[[Experiment], Experiment]) -> Experiment:
    """The same for rows or weights that come from no decision."""
    after = on_matured(now, change)
    if now.matured is None or after.matured is None:
        return after
    old, new = now.matured.history, after.matured.history
    news = np.maximum(abs(new.observed - old.observed), new.pulls - old.pulls)
    return after._replace(backlog=after.backlog.joined(news, now.running.observed_of_arms))


def on_both(now: Experiment, change: Callable[[Experiment], Experiment]) -> Experiment:
    """With a change of arms, after which either bandit keeps as much as it can."""
    after = change(now)
    if now.matured is not None:
        matured = change(matured_only(now))
        ours, theirs = ((x.setup.room, len(x.setup.arms)) for x in (after, matured))
        if ours == theirs:
            after = after._replace(matured=matured.bandit)
        else:
            after = matured._replace(backlog=now.backlog.urgent())
    return after._replace(young=after.young and after.young.with_arms(len(after.setup.arms)))


@np.errstate(all="ignore")
def decayed(now: Experiment, factor: float) -> Experiment:
    def change(now: Experiment) -> Experiment:
        if not now.size:
            return now
        ready = now.ready({})
        return ready.with_bandit(fading.decayed(ready.running, factor))

    now = on_matured(now, change)
    if now.young is None:
        return now
    return now._replace(young=now.young.decayed(factor), backlog=now.backlog.urgent())


def ripened(now: Experiment) -> Experiment:
    """With the decisions learnt that have matured. NumPy must not warn."""
    young = now.young
    if young is None or (stop := young.oldest_waiting()) == young.first:
        return now
    now = now._replace(young=young._replace(first=stop))
    if stop - young.first == 1 and not young.has_gaps:
        arm, row, scale = young.at(young.first)
        return on_matured(now, lambda now: updates.with_row(now.ready({}), arm, row, scale))
    own = young.between(young.first, stop)
    if not len(own.arms):
        return now
    # Rows among which some could not be learnt are no fair sample, and could pass for a change.
    given = own.arms, own.rows, np.ones(len(own.arms), int), own.scales, young.is_fair
    return on_matured(now, lambda now: updates.with_rows(now.ready({}), *given))


def is_due(now: Experiment, clock: float) -> bool:
    """Whether the bandit that serves has fallen too far behind by this time."""
    young = now.young
    if young is None or young.is_empty or (is_deciding() and _is_large(now)):
        return False
    return now.backlog.is_due(clock, young.stop, now.size, len(now.setup.arms))


def _is_large(now: Experiment) -> bool:
    return bool(now.bandit and now.bandit.posteriors and now.bandit.posteriors.is_large)


def refreshed(now: Experiment, clock: float | None = None) -> Experiment:
    """With the bandit that serves made again, if that is due by its own clock or by this one.

    A large model also makes any move that its decisions have left.
    """
    now = _caught_up(now, clock)
    if not _is_large(now):
        return now
    bandit = now.running
    with np.errstate(all="ignore"):
        posteriors = bandit.posteriors.observe(bandit.history, bandit.history)
    return (
        now
        if posteriors is bandit.posteriors
        else now.with_bandit(bandit._replace(posteriors=posteriors))
    )


def _caught_up(now: Experiment, clock: float | None) -> Experiment:
    if (young := now.young) is None:
        return now
    if young.is_empty:
        if now.matured is None and now.backlog is NO_BACKLOG:
            return now
        return matured_only(now)._replace(backlog=NO_BACKLOG)
    if clock is not None and clock > young.clock:
        now = now._replace(young=(young := young._replace(clock=clock)))
    return _with_young(now, False) if is_due(now, young.clock) else now


def for_decisions(now: Experiment) -> Experiment:
    """For a read-only method: the bandit that serves, with nothing left to catch up on."""
    return _current(now, False)


def for_summaries(now: Experiment) -> Experiment:
    """The same, with intervals that allow for what is not known of the delays."""
    return _current(now, True)


def for_verdicts(now: Experiment) -> Experiment:
    """Only what has matured."""
    return (now if now.matured is None else matured_only(now).ready({})).up_to_date()


def _current(now: Experiment, is_cautious: bool) -> Experiment:
    if now.young is None or now.young.is_empty:
        return for_verdicts(now)
    return _with_young(now, is_cautious).ready({})


@np.errstate(all="ignore")
def _with_young(now: Experiment, is_cautious: bool) -> Experiment:
    assert now.young is not None
    young, serving = now.young.with_tally(), now.running
    young, matured = young._replace(matured=young.matured.faded()), now.matured or serving
    own = young.between(young.first, young.stop)
    weights, trust = young.weights(own, matured.history.observed)
    history, faded = fading.before_later_rows(matured.history, now.setup.forget, weights)
    history = _joined(history, own, faded * own.scales * (trust if is_cautious else 1))
    posteriors = serving.posteriors and serving.posteriors.reweigh(
        history, serving.history, Replaced(_shared_rows(history, serving.history))
    )
    bandit = serving._replace(history=history, posteriors=posteriors)
    rounding.check(now.setup, now.streams.entropy, bandit, serving.history)
    backlog = Backlog.after(young.clock, own, weights, bandit.observed_of_arms)
    return now._replace(bandit=bandit, matured=matured, young=young, backlog=backlog)


def _joined(history: History, own: Columns, weights: np.ndarray) -> History:
    """Only the settled decisions count as pulls."""
    pulls = history.pulls + np.bincount(own.arms[own.is_settled], minlength=len(history.pulls))
    total, kept = history.total + int(own.is_settled.sum()), (weights >= NEGLIGIBLE).nonzero()[0]
    rows = each(itemgetter(kept), own.rows)
    history = history.stored(own.arms[kept], rows, weights[kept], (history.total, total))
    return history._replace(pulls=pulls, total=total, age=history.age._replace(clock=total))


def _shared_rows(history: History, before: History) -> np.ndarray:
    """How many of each posterior's first rows are the same in both, weights and all."""
    size = min(history.size, before.size) if history.age.is_like(before.age) else 0
    ours, theirs = (jax.tree.leaves([*x.buffers[:2], x.buffers.arms]) for x in (history, before))
    for first, second in zip(ours, theirs, strict=True):
        if size and first[0].size:
            # As bits, so that a NaN equals itself.
            bits = f"u{first.itemsize}"
            differs = (first[:size].view(bits) != second[:size].view(bits)).ravel()
            if differs.item(place := int(differs.argmax())):
                size = place // first[0].size
    later = history.posterior_of(history.buffers.arms[size : history.size])
    return history.sizes - np.bincount(later, minlength=len(history.sizes))
