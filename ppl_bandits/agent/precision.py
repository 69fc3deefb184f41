"""Runs an experiment's work in its own precision, and again in float64 if float32 is too coarse.

Work replaces an experiment whole or leaves it, so it can be dropped at any point and begun again.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import is_key
from ppl_bandits._utils._precision import MAY_WIDEN, TooCoarse, as_a_whole, computed
from ppl_bandits.agent import maturing, row_checks
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.delays.young import Young
from ppl_bandits.errors import SamplerError, SamplerWarning
from ppl_bandits.model.contract import ShapeError
from ppl_bandits.model.evaluator import Evaluator


def attempt[T](
    work: Callable[..., T], now: Experiment, *given: Any, widen: Callable[..., Any] | None = None
) -> T:
    """`work(now, *given)`, or if that asks for float64, the same on a successor that has it.

    `widen` makes that successor, if it is not to be `widened(now)`.
    """
    try:
        # Every live round comes this way, where one more call would show in its time.
        if now.setup.is_float64 == jax.enable_x64.value:
            return work(now, *given)
        return computed(now.setup.is_float64, work, now, *given)
    except TooCoarse:
        if MAY_WIDEN.get():
            raise  # It is part of some larger work.
    except SamplerError:
        # What is not finite in float32 may be so in float64.
        if now.setup.is_float64 or MAY_WIDEN.get() is not None:
            raise
    try:
        return computed(True, lambda: work((widen or widened)(now), *given))
    except (ShapeError, TypeError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
    found = as_a_whole(False, computed, False, work, now, *given)
    warnings.warn(
        "float32 is too coarse for these data or their posterior, and the agent cannot change to "
        f"float64, since this fails there: {reason} Take fixed types such as jnp.float32 out of "
        "the model and any sampler or policy of your own, or centre and scale the data.",
        SamplerWarning,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )
    return found


def widened(now: Experiment) -> Experiment:
    """In float64, with its rows learnt again with all their digits. It shares none of them."""
    return now if now.setup.is_float64 else computed(True, _widened, now)


@np.errstate(all="ignore")
def _widened(now: Experiment) -> Experiment:
    setup = replace(now.setup, is_float64=True)
    now = now._replace(setup=setup, watches={})
    if now.bandit is None:
        return now
    old = maturing.matured_only(now).running
    old.model.density.refuse_if_changed()
    evaluator = setup.describe(now.shown)
    arms, rows = old.history.buffers.arms[: old.history.size], old.history.as_given()
    history = old.history.with_data(row_checks.still_valid(evaluator, arms, rows))
    chooser = setup.chooser(evaluator.model.density)
    state = jax.tree.map(_in_type_of, old.chooser.state, chooser.state)
    now = now._replace(
        bandit=Bandit(evaluator, history, None, chooser._replace(state=state)),  # type: ignore[arg-type]
        matured=None,
        shown=evaluator.rounded(now.shown),
        young=now.young and _widened_young(now.young, evaluator),
        backlog=now.backlog.urgent() if now.young else now.backlog,
    )
    return maturing.refreshed(now.ready({}))


def _in_type_of(leaf: Any, like: Any) -> Any:
    return leaf if is_key(like) else leaf.astype(like.dtype)


def _widened_young(young: Young, evaluator: Evaluator) -> Young:
    young = young.copy()
    if not young.columns.rows:
        return young
    rows = row_checks.still_valid(evaluator, young.columns.arms, young.columns.rows)
    return young._replace(columns=young.columns._replace(rows=rows))
