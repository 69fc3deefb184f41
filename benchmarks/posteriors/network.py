"""The gallery's neural network, whose predictions are compared with those of many NUTS chains."""

from operator import itemgetter

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_sample

import ppl_bandits as pb
from benchmarks.posteriors.truths import moments
from benchmarks.report import counting_warnings, publish
from models.network import UNITS, model

CHAINS, LENGTH, DRAWS, REQUESTS = 64, 100, 2000, 8


def _predicted(sites: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
    """With the axes (draw, request, arm)."""
    hidden = np.tanh(x @ sites["inner"] + sites["bias"][:, None])
    return hidden @ sites["outer"].swapaxes(1, 2) / UNITS**0.5


def compare() -> None:
    rng, rows = np.random.default_rng(0), []
    shapes = {"inner": (2, UNITS), "bias": (UNITS,), "outer": (3, UNITS)}
    true = {name: rng.normal(size=(1, *shape)) for name, shape in shapes.items()}
    requests = rng.normal(size=(REQUESTS, 2))
    for size in (50, 500):
        x, arms = rng.normal(size=(size, 2)), rng.integers(3, size=size)
        y = _predicted(true, x)[0, np.arange(size), arms] + rng.normal(0, 0.5, size)

        def chain(key: jax.Array, data: tuple = (x, arms, 3, y)) -> dict[str, jax.Array]:
            kernel = NUTS(model, init_strategy=init_to_sample)
            mcmc = MCMC(kernel, num_warmup=300, num_samples=LENGTH, progress_bar=False)
            mcmc.run(key, *data)
            return mcmc.get_samples()

        chains = jax.lax.map(chain, jax.random.split(jax.random.key(0), CHAINS))
        sites = {name: np.concatenate(np.asarray(x)) for name, x in chains.items()}
        right = moments(_predicted(sites, requests))
        halves = [
            moments(_predicted(jax.tree.map(itemgetter(part), sites), requests))
            for part in np.split(np.arange(CHAINS * LENGTH), 2)
        ]
        for way in ("At once", "Streamed"):
            agent, warned = pb.Agent(model, 3, seed=0), []
            with counting_warnings(warned):
                for part in np.split(np.arange(size), 1 if way == "At once" else size):
                    agent.select(x[part[0]])
                    agent.update_batch(arms[part], y[part], x[part])
            with counting_warnings([]):
                drawn = agent.posterior(DRAWS, 1, seed=0).posterior
            ours = moments(_predicted({name: drawn[name].values[0] for name in shapes}, requests))
            errors = [
                f"{np.max(abs(a.mean - b.mean) / b.sd):.2f}, {np.max(abs(a.sd / b.sd - 1)):.0%}"
                for a, b in ((ours, right), halves)
            ]
            rows.append([size, way, *errors, len(warned)])
    header = ["Rows", "Learnt", "Ours from NUTS", "Half of NUTS's chains from the rest"]
    publish("hard-posteriors", "network", [*header, "Warnings in decisions"], rows)
