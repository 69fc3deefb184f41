"""From measurements to what is wrong, and what to change."""

from typing import Any

import numpy as np
import pandas

from ppl_bandits import samplers
from ppl_bandits.diagnostics.table import SHARED, TOGETHER

# All three are about what a shift of a fifth of a standard deviation does to a normal posterior.
MAX_WASSERSTEIN = 0.2
MAX_KS = 0.08
_MAX_CHANCE_ERROR = 0.06
# Perfect draws are this many floors away about once in 100,000 times.
_FLOORS = 3

# A shift of a fifth of an sd changes a normal's outer 5% by about half.
_MAX_TAIL_RATIO, _TAIL_ERRORS = 1.6, 4

_MAX_R_HAT = 1.05
_MAX_AUTOCORRELATION = 0.2
_MAX_FIRST_DRAW = 1.5

_EVIDENCE = {
    "not finite": "some draws are not finite",
    "stuck": "the chain does not move",
    "slow": "successive draws correlate by {autocorrelation:.2f}, and R-hat is {r_hat:.2f}",
    "stale": "the next draw is {first_draw:+.1f} sd off, though later ones catch up",
    "biased": "the mean is off by {bias:+.2f} sd",
    "too wide": "the draws are {sd_ratio:.2f} times as wide as they should be",
    "too narrow": "the draws are {sd_ratio:.2f} times as wide as they should be",
    "wrong shape": "the Wasserstein distance is {wasserstein:.2f} sd, and the KS distance {ks:.2f}",
    "wrong tails": "a tail is visited {tail_ratio:.2f} times as often as it should be",
    "wrong chance": "the chance of being chosen is off by {chance_error:+.2f}",
}


def wasserstein_limit(floor: Any) -> Any:
    return np.maximum(MAX_WASSERSTEIN, _FLOORS * floor)


def ks_limit(floor: Any) -> Any:
    return np.maximum(MAX_KS, _FLOORS * floor)


def problem(row: Any) -> str:
    """The main thing that is wrong with a row of the table, or "" if nothing is."""
    if not np.isfinite([row.wasserstein, row.ks]).all():
        return "not finite"
    if row.sd_ratio < 1e-6:
        return "stuck"
    if row.r_hat > _MAX_R_HAT or abs(row.autocorrelation) > _MAX_AUTOCORRELATION:
        return "slow"
    if abs(row.first_draw) > _MAX_FIRST_DRAW + abs(row.bias) and row.ks < 0.5:
        return "stale"
    far = not row.heavy_tails and row.wasserstein > wasserstein_limit(row.floor)
    if far or row.ks > ks_limit(row.ks_floor):
        if abs(row.bias) > max(abs(row.sd_ratio - 1), MAX_WASSERSTEIN / 2):
            return "biased"
        if abs(row.sd_ratio - 1) > MAX_WASSERSTEIN / 2:
            return "too wide" if row.sd_ratio > 1 else "too narrow"
        return "wrong shape"
    if abs(np.log(row.tail_ratio)) > max(np.log(_MAX_TAIL_RATIO), _TAIL_ERRORS * row.tail_error):
        return "wrong tails"
    # A chance's standard error is at most 0.6 of the KS floor.
    return (
        "wrong chance" if abs(row.chance_error) > max(_MAX_CHANCE_ERROR, 3 * row.ks_floor) else ""
    )


def describe(table: pandas.DataFrame) -> list[str]:
    """A sentence for each kind of problem, on its worst case."""
    sentences = []
    for kind, rows in table[table["problem"] != ""].groupby("problem", sort=False):
        worst = int(rows["wasserstein"].fillna(np.inf).to_numpy().argmax())
        arm, quantity = rows.index.tolist()[worst]
        evidence = _EVIDENCE[str(kind)].format(**rows.iloc[worst])
        subject = "all parameters together" if quantity == TOGETHER else quantity
        subject += "" if arm == SHARED else f" on arm {arm!r}"
        count = f" in {len(rows)} quantities" if len(rows) > 1 else ""
        sentences.append(f"{str(kind).capitalize()}{count}: for {subject}, {evidence}.")
    return sentences


def advice(sampler: Any, problems: set[str]) -> str:
    """What to change, given the sampler and the kinds of problem that it has."""
    mixes_badly = bool(problems & {"stuck", "slow", "stale"})
    if getattr(sampler, "output_noise", False) and "too wide" in problems:
        return (
            "Output noise widens every draw on purpose. For draws from the posterior, set "
            'output_noise=False or use sampler="sgld".'
        )
    if isinstance(sampler, samplers.PaperULA):
        cause = "minibatch noise outgrows the posterior as rows accumulate"
        if not isinstance(sampler, samplers.PaperSGLD) or mixes_badly or "too wide" not in problems:
            cause = "step size suits only rewards of about unit variance"
        return f'The paper\'s {cause}. Use sampler="sgld", which has no such limit.'
    if isinstance(sampler, samplers.Laplace):
        return 'This posterior is not Gaussian enough for Laplace. Use sampler="sgld".'
    if isinstance(sampler, samplers.ULA):
        if sampler.takes_plain_steps:
            remedy = "more steps" if mixes_badly else "more and smaller steps"
            return f"Plain Langevin steps are not corrected. Take {remedy}, or use the defaults."
        if mixes_badly:
            return 'Raise max_gradients, tighten the priors, or use sampler="nuts".'
        if isinstance(sampler, samplers.SGLD):
            return (
                'Raise pool_size, or read all rows with sampler="ula". If that fails too, '
                'tighten the priors or use sampler="nuts".'
            )
        return 'Raise pool_size, tighten the priors, or use sampler="nuts".'
    if isinstance(sampler, samplers.Kernel):
        return f"Raise the sampler's {'steps' if mixes_badly else 'warmup'}, or reparameterise."
    if isinstance(sampler, samplers.Exact):
        return "Exact draws can be wrong only by rounding. Centre the data on 0."
    remedy = (
        "Take more steps for each draw, and use the key that draw is given."
        if mixes_badly
        else "Check that each row is used once, times its count, and that z is unconstrained."
    )
    return f'{remedy} Or use sampler="sgld".'
