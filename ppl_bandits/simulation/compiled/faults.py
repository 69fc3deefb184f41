"""Turns what went wrong in compiled runs into errors."""

from collections.abc import Callable

import numpy as np

from ppl_bandits.agent import health
from ppl_bandits.data.arms import Arms
from ppl_bandits.errors import InputError
from ppl_bandits.langevin.problems import FATAL
from ppl_bandits.model import support
from ppl_bandits.simulation.compiled import loop
from ppl_bandits.simulation.compiled.core import Runnable

_CAUSES = {
    loop.NOT_STORABLE: "a value that is not finite, or not whole where the model needs that",
    loop.STRAY_INDEX: "a context that the model uses as an index, and that is out of range",
}


def stop_on_fault(
    row_faults: np.ndarray,
    faults: np.ndarray,
    bandit: Runnable,
    arms: Arms,
    where: Callable[[int], tuple[int, int]],
) -> None:
    """`where` turns a place in the arrays into that run's number and the rounds it has played."""
    for place in np.flatnonzero(row_faults != loop.NO_FAULT)[:1]:
        fault, (run, played) = int(row_faults[place]), where(place)
        cause = _CAUSES.get(fault) or (
            f"a reward that {support.describe_fault(bandit.targets.density, fault)}"
        )
        raise InputError(f"In run {run}, by round {played}, the environment gave {cause}.")
    for place in np.flatnonzero((faults & FATAL).any(axis=1))[:1]:
        health.report(faults[place], arms, ", in run {} by round {}".format(*where(place)))
