"""Runs once, on a copy, everything that serving will need, so that all of it is compiled."""

import gc

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import decisions, drawing, rounding, summary  # noqa: F401 (a summary's imports take a while)
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.model.evaluator import FEW_ROWS


def warm_up(now: Experiment, request: Tree) -> None:
    bandit = now.running
    evaluator, model, present = bandit.evaluator, bandit.model, now.setup.arms.present
    if warm_up_sampler := now.setup.capabilities.warm_up:
        warm_up_sampler(bandit.posteriors, bandit.history)
    with np.errstate(all="ignore"):
        for size in (1, 2):
            given = bandit.history, model.posteriors_of(present), size
            bandit.posteriors.draw(now.streams.acting, *given)
        bandit.posteriors.observe(bandit.history, bandit.history)
    evaluator.values(evaluator.centres, request)
    evaluator.stray_request(request)
    if now.setup.require is not None:
        evaluator.margins(now.setup.require, evaluator.centres, request)
    for check in (evaluator.faults, evaluator.stray_row):
        for first in (np.zeros(1, int), np.zeros(FEW_ROWS + 1, int)):
            check(present[first], bandit.history.take(first)[0])
    with np.errstate(all="ignore"):
        evaluator.passes(0, bandit.history.first(0))
    rounding.warm_up(bandit)
    for size in () if bandit.chooser.chances else (1, 2):
        values = np.zeros((size, bandit.chooser.n_draws, model.n_arms), evaluator.centres.dtype)
        qualified = None if now.setup.require is None else np.ones((size, model.n_arms), bool)
        decisions.choose(now, bandit, now.streams.acting, drawing.Drawn(values, qualified), present)
    # Tracing leaves many objects, and Python would pause a later call to go through them.
    gc.collect()
