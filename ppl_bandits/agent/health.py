"""Turns a sampler's fault bits into errors and warnings."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ppl_bandits._utils._precision import ask_for_float64
from ppl_bandits.data.arms import Arms
from ppl_bandits.errors import SamplerError, SamplerWarning
from ppl_bandits.langevin import problems

_PACKAGE = str(Path(__file__).parents[1])

# What has happened, and what to do if its cause is not known.
_FATAL_MESSAGES = {
    problems.DRAW_NOT_FINITE: (
        "the sampler diverged, and its draw is not finite.",
        "Check that the priors allow the data, rescale the data, or try another sampler.",
    ),
    problems.BROKEN: (
        "most of the sampler's chains diverge at its greatest effort, so its draws do not "
        "follow the posterior.",
        "Look for a likelihood that jumps or is not finite, such as a support that moves with a "
        "latent.",
    ),
    problems.VALUE_NOT_FINITE: (
        "the value of a draw is not finite.",
        'Rescale any large features, tighten the priors, or make the site "value" something that '
        "stays finite, such as a median or the logarithm of the mean.",
    ),
    problems.INELIGIBLE_CHOICE: ("the policy chose an index that is not one of them.", ""),
}


def faults_of(
    z: np.ndarray, values: np.ndarray, known: np.ndarray | None = None, kept: int = 0
) -> np.ndarray:
    """Each arm's: those `known` of its posterior, and any draw or value that is not finite.

    So many leading axes are `kept`.
    """
    bad_draws = ~np.isfinite(z).all(axis=(*range(kept, z.ndim - 2), -1))
    bad_values = ~np.isfinite(values).all(axis=tuple(range(kept, values.ndim - 1)))
    found = bad_draws * problems.DRAW_NOT_FINITE | bad_values * problems.VALUE_NOT_FINITE
    return (found | (0 if known is None else known)).astype(np.int32)


def report(
    faults: np.ndarray,
    arms: Arms,
    where: str = "",
    advice: str = "",
    excused: int = problems.NOT_OF_DECISIONS,
    cause: Callable[[], str] = str,
) -> None:
    """Raise for any arm's fatal fault, and warn of any not `excused`, with the sampler's `advice`.

    `cause` is asked what lies behind a fatal one, and gives "" if it cannot tell.
    """
    for bit, (event, remedy) in _FATAL_MESSAGES.items():
        if (faults & bit).any():
            message = f"{event} {cause() or remedy}".rstrip()
            raise SamplerError(f"{_subject(faults & bit, arms)}{where}: {message}")
    if problems.has(faults, "unresolved").any():
        ask_for_float64()
    faults = faults & ~excused
    for bit, message in problems.by_bit(advice):
        if (faults & bit).any():
            text = f"{_subject(faults & bit, arms)}{where}: {message}"
            warnings.warn(text, SamplerWarning, skip_file_prefixes=(_PACKAGE,))


def _subject(chosen: np.ndarray, arms: Arms) -> str:
    return f"{'Arm' if np.count_nonzero(chosen) == 1 else 'Arms'} {arms.named(chosen)}"
