"""Arms that are forgotten, so that a catalogue with steady churn has a steady cost.

A forgotten arm loses its label at once, and its index is *vacant*. When enough are, the other arms
*close up*: they are renumbered in their order, and all that was kept for the vacant ones goes. A
joint model loses the arm's rows at once, since they bear on the other arms.
"""

from functools import partial
from operator import itemgetter

import numpy as np

from ppl_bandits.agent import arm_changes, arm_constants, maturing
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data import dropping
from ppl_bandits.data.arms import Label
from ppl_bandits.errors import InputError
from ppl_bandits.forgetting.neglect import Suspicions
from ppl_bandits.model import added_arms
from ppl_bandits.samplers.posteriors import Dropped

# Closing up reads every arm and row, so it waits for this share of either to be vacant. A joint
# model's spare arms are twice as many, so that they do not run out meanwhile.
_MOST_VACANT = 1 / 8


@np.errstate(all="ignore")
def forget(now: Experiment, label: Label) -> Experiment:
    index = arm_changes.check_removal(now.setup.arms, label, True)
    since = dict(now.since or {})
    since.pop(label, None)
    now = now._replace(since=since, young=now.young and now.young.without_arm(index))
    now = maturing.on_both(now, partial(_vacated, index=index))
    if _is_due(now):
        kept, young = now.setup.arms.occupied, now.young
        now = maturing.on_both(now._replace(young=None), _closed_up)
        now = now._replace(young=young if now.setup.arms.vacant else young and young.only(kept))
    # The oldest decision that waited may have been this arm's.
    return maturing.ripened(now)


def _vacated(now: Experiment, index: int) -> Experiment:
    now = arm_changes.relabelled(now, now.setup.arms.vacated(index))
    if now.bandit is None or not now.setup.model.joint:
        return now
    _, before, posteriors, _ = bandit = now.bandit
    if not before.knows_arms:
        raise InputError("This agent's rows came from a file that does not say which arm they had.")
    if not (before.pulls[index] or (before.buffers.arms[: before.size] == index).any()):
        return now
    history = dropping.emptied(before, [index])
    posteriors = posteriors and posteriors.reweigh(history, before, Dropped([0], index))
    bandit = bandit._replace(history=history, posteriors=posteriors)
    return now._replace(bandit=bandit, watches={})


def _is_due(now: Experiment) -> bool:
    setup, vacant = now.setup, list(now.setup.arms.vacant)
    has_many = len(vacant) >= _MOST_VACANT * len(setup.arms)
    if setup.model.joint:
        return has_many and _can_renumber(now)
    # A model that is told the number of arms must not be left to count vacant ones.
    if has_many or setup.is_shaped_by_arms or now.bandit is None:
        return True
    return bool(now.running.history.sizes[vacant].sum() > _MOST_VACANT * now.size)


def _can_renumber(now: Experiment) -> bool:
    """A joint model may give an index a meaning, as one does that looks it up in its own table."""
    if not now.setup.is_shaped_by_arms:
        return not now.setup.has_fixed_size
    return now.bandit is not None and added_arms.treats_arms_alike(
        now.bandit.evaluator, arm_changes.any_row(now)
    )


def _closed_up(now: Experiment) -> Experiment:
    """Or as it is, if that would change a joint model for the other arms."""
    arms, kept = now.setup.arms, now.setup.arms.occupied
    setup = arm_constants.with_arms(now.setup, arms.closed_up(), kept, {})
    watches = {new: now.watches[old] for new, old in enumerate(kept.tolist()) if old in now.watches}
    after = now._replace(
        setup=setup,
        warned=now.warned[kept],
        watches={} if setup.model.joint else watches,
        suspicions=Suspicions(waiting=now.suspicions.waiting),
    )
    if now.bandit is None:
        return after
    before = now.bandit.history
    history = dropping.only(before, kept)
    if setup.model.joint and setup.is_shaped_by_arms:
        return arm_changes.carried(now, after, history, kept) or now
    after = arm_changes.regrouped(now, after, history, kept)
    bandit = after.running
    if setup.model.joint or not (history.age.whole or before.age.whole) or not bandit.posteriors:
        return after
    # What a posterior remembers of a window's edge is a place among all the rows.
    posteriors = bandit.posteriors.reweigh(history, before.regrouped(itemgetter(kept)), Dropped())
    return after.with_bandit(bandit._replace(posteriors=posteriors))
