"""The concentration bounds of Mazumdar et al. (2020).

B is the prior's greatest density over its density at the truth. The factors 2, 32, 36, 18 and 8 are
inferred from the arithmetic of the proofs, and are not checked against the published text.
"""

import math

import numpy as np
import xarray

from ppl_bandits.diagnostics.replicates import LEVEL
from ppl_bandits.diagnostics.report import Report

NAMES = ["theorem_1", "lemma_3", "theorem_3"]


def of_paper(
    study: xarray.Dataset, theory: Report, dim: int, gammas: np.ndarray
) -> dict[str, xarray.DataArray]:
    """Each bound, for every run, size and posterior. They are NaN where the assumptions fail."""
    m, kappa, gamma = (
        xarray.DataArray(np.where(theory.ok, x, np.nan), dims="posterior")
        for x in (theory.table["m"], theory.table["kappa"], gammas)
    )
    log_b, precision, confidence = study["log_b"], m * study["size"], -np.log(1 - LEVEL)
    spread = 8 * dim * kappa**2
    sigma = 16 + spread / 2
    squares = {
        "theorem_1": 2 * math.e * (log_b + dim / gamma + (32 / gamma + spread) * confidence),
        "lemma_3": 36
        * math.e
        * (log_b + dim + 2 * (sigma + dim / (18 * kappa * gamma)) * confidence),
        "theorem_3": 8 * (log_b + dim + (32 + spread) * 2),
    }
    return {name: (square / precision) ** 0.5 for name, square in squares.items()}


def summary(study: xarray.Dataset) -> str:
    measured = [study["radius"], study["radius"], study["to_posterior_unscaled"]]
    shares = [
        (x / study[name]).median(["run", "posterior"]).max().item()
        for x, name in zip(measured, NAMES, strict=True)
    ]
    return (
        "At the worst size, the median measurement is {:.1%} of Theorem 1's bound, {:.1%} of Lemma "
        "3's and {:.1%} of Theorem 3's. The bounds are loose, so being under them says little."
    ).format(*shares)
