"""A normal model whose rewards have any level and scale, beside its posterior by quadrature."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import ppl_bandits as pb
from benchmarks.report import counting_warnings, publish

SIZES = 1e-3, 1.0, 1e2, 1e4, 1e7
ROWS, DRAWS = 300, 4000
# In place of the mean and sd, which draws of a heavy tail measure badly.
QUANTILES = 0.159, 0.5, 0.841
PRIORS = {
    "Normal(0, 2.5)": (dist.Normal(0, 2.5), stats.norm(0, 2.5)),
    "StudentT(3, 0, 2.5)": (dist.StudentT(3, 0, 2.5), stats.t(3, 0, 2.5)),
}


def _model(reward: Any, prior: Any) -> None:
    level, noise = numpyro.sample("level", prior), numpyro.sample("noise", dist.HalfCauchy(2.5))
    numpyro.sample("reward", dist.Normal(level, noise), obs=reward)


def _truth(y: np.ndarray, prior: Any) -> np.ndarray:
    """The `QUANTILES` of the level and of the log of the noise."""
    size, reach = len(y), np.sinh(np.linspace(-30, 30, 2000))
    levels = np.unique(np.r_[reach, y.mean() + y.std() / size**0.5 * reach])[:, None]
    logs = np.arange(-10, 20, 0.01)
    fit = -size * (logs + (y.var() + (y.mean() - levels) ** 2) / 2 * np.exp(-2 * logs))
    fit += prior.logpdf(levels) + np.log(np.gradient(levels, axis=0))
    chances = special.softmax(fit + logs - np.log1p(np.exp(2 * logs) / 2.5**2))
    marginals = (levels[:, 0], chances.sum(axis=1)), (logs, chances.sum(axis=0))
    return np.array([np.interp(QUANTILES, x.cumsum() - x / 2, grid) for grid, x in marginals]).T


def _errors(model: Any, y: np.ndarray, is_streamed: bool, truth: np.ndarray) -> list[float]:
    """The worst in a median and in a width, and whether there was a warning."""
    agent, warned = pb.Agent(model, 1, seed=0), []
    with counting_warnings(warned):
        for part in np.split(y, len(y) if is_streamed else 1):
            agent.select()
            agent.update_batch([0] * len(part), part)
        posterior = agent.posterior(DRAWS, 1, seed=0).posterior
    draws = np.array([posterior["level"], np.log(posterior["noise"])], float).reshape(2, -1)
    lower, middle, upper = np.quantile(draws, QUANTILES, axis=1)
    width = truth[2] - truth[0]
    errors = 2 * abs(middle - truth[1]) / width, abs((upper - lower) / width - 1)
    return [*map(np.max, errors), bool(warned)]


def compare() -> None:
    noise, rows = np.random.default_rng(0).normal(size=ROWS), []
    for name, (prior, law) in PRIORS.items():
        model, found = partial(_model, prior=prior), []
        for level, scale in itertools.product(SIZES, SIZES):
            y = level + scale * noise
            truth = _truth(y, law)
            found.append([_errors(model, y, is_streamed, truth) for is_streamed in (False, True)])
            print(name, level, scale, np.round(found[-1], 2).tolist(), flush=True)
        for way, (medians, widths, warned) in zip(
            ("At once", "Streamed"), np.transpose(found, (1, 2, 0)), strict=True
        ):
            rows.append(
                [name, way, f"{medians.max():.2f}", f"{widths.max():.0%}", int(warned.sum())]
            )
    header = ["The level's prior", "Learnt", "Worst median, sd", "Worst width", "Runs that warned"]
    publish("hard-posteriors", "levels", header, rows)
