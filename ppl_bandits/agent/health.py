"""Turns the core's fault bits into errors and warnings."""

import warnings
from pathlib import Path

import numpy as np

from ppl_bandits.agent import core
from ppl_bandits.agent.arms import Arms
from ppl_bandits.errors import FLOAT64_ADVICE, SamplerError, SamplerWarning
from ppl_bandits.langevin import problems

_PACKAGE = str(Path(__file__).parents[1])

_FATAL_MESSAGES = {
    core.DRAW_NOT_FINITE: (
        "the sampler diverged, and its draw is not finite. Use the default sampler or "
        f'sampler="nuts", rescale the data, or use float64. {FLOAT64_ADVICE}'
    ),
    core.VALUE_NOT_FINITE: (
        'the value of a draw is not finite. Tighten the priors, or give the model a "value" site '
        "that stays finite, such as a median or the logarithm of the mean."
    ),
    core.INELIGIBLE_CHOICE: "the policy chose an index that is not one of them.",
}


def report(faults: np.ndarray, arms: Arms, where: str = "") -> None:
    """Raise for any arm's fatal fault, and warn of the rest."""
    for bit, message in _FATAL_MESSAGES.items():
        if (faults & bit).any():
            raise SamplerError(f"{_subject(faults & bit, arms)}{where}: {message}")
    for bit, message in problems.by_bit():
        if (faults & bit).any():
            text = f"{_subject(faults & bit, arms)}{where}: {message}"
            warnings.warn(text, SamplerWarning, skip_file_prefixes=(_PACKAGE,))


def _subject(chosen: np.ndarray, arms: Arms) -> str:
    return f"{'Arm' if np.count_nonzero(chosen) == 1 else 'Arms'} {arms.named(chosen)}"
