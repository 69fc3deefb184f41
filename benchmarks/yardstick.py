"""One NUTS run in a new process, by which waits are measured."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from benchmarks import truth
from benchmarks.report import timed


def time_nuts(contexts: np.ndarray, clicks: np.ndarray) -> float:
    """It has 200 rows, and 500 draws after 500 of warm-up."""
    mcmc = MCMC(NUTS(truth.logistic), num_warmup=500, num_samples=500, progress_bar=False)
    given = jax.random.key(0), contexts[:200], clicks[:200]
    return timed(lambda: mcmc.run(*given) or mcmc.get_samples())[0]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
