"""A model whose energy is written in NumPy, so that the sampler is tested with nothing compiled."""

from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np

from ppl_bandits.data.history import History
from ppl_bandits.langevin.settings import Settings, first_batch_size
from ppl_bandits.smc import tempering
from ppl_bandits.smc.pool import Recipe


@dataclass
class NumpyModel:
    """Normal priors around 0, with one sd for each posterior.

    `of_rows(z, rows)` takes z (parameter, chain) and rows (row, column). It gives the log
    likelihoods (row, chain) and their gradients (row, parameter, chain).
    """

    of_rows: object
    prior_sds: list
    dim: int = 1
    chains: int = 256
    lanes: int = 16
    dtype: type = np.float64
    rows_read: int = 0
    has_hierarchy = False

    @property
    def density(self):
        shapes = (("z", (self.dim,)),)
        return SimpleNamespace(
            dim=self.dim,
            latent_shapes=shapes,
            prior_can_be_drawn=True,
            flat_sites=frozenset(),
            row_work=self.dim,
        )

    def with_chains(self, chains):
        return self

    def gamma(self, posterior):
        return 1.0

    def compile(self, data):
        pass

    def start(self, rng, posteriors):
        sds = np.take(self.prior_sds, posteriors)[:, None, None]
        return sds * rng.normal(size=(len(posteriors), self.dim, self.chains))

    def log_likelihoods(self, posterior, z, rows):
        return self.of_rows(z, rows["row"])[0].T

    def centred(self, *_):
        return None

    def energy(self, data, terms):
        return Energy(self, data, terms)


@dataclass
class Energy:
    model: NumpyModel
    data: dict
    terms: list

    def only(self, pools):
        return Energy(self.model, self.data, [self.terms[pool] for pool in pools])

    def __call__(self, positions):
        found = []
        for z, own in zip(positions, self.terms, strict=True):
            self.model.rows_read += len(own.places)
            logs, gradients = self.model.of_rows(z, self.data["row"][own.places])
            precision = (own.prior + own.base) / self.model.prior_sds[own.posterior] ** 2
            energy = precision * (z**2).sum(axis=0) / 2 - own.weights @ logs
            gradient = precision * z - np.tensordot(own.weights, gradients, 1)
            found.append(np.vstack([energy, abs(energy), gradient]))
        return np.array(found)


def normal_mean(z, rows):
    """Each row has a reward and its noise."""
    scores = (rows[:, :1] - z) / rows[:, 1:]
    return -(scores**2) / 2, (scores / rows[:, 1:])[:, None]


class Run:
    """The pools of a model, tempered from the prior to a table of rows for each posterior."""

    def __init__(self, model, tables, seed=0, **settings):
        tables = [np.reshape(x, (len(x), -1)) for x in tables]
        row = {"row": jax.ShapeDtypeStruct(tables[0].shape[1:], np.float64)}
        arms = np.repeat(np.arange(len(tables)), [len(x) for x in tables])
        rows, counts = {"row": np.concatenate(tables)}, np.ones(len(arms), int)
        self.history = History.empty(row, len(tables), False).appended(arms, rows, counts)
        batch = first_batch_size(None, model.chains, model.dim)
        self.recipe = Recipe.of(model, Settings(**settings), batch)
        self.rng = np.random.default_rng(seed)
        self.pools = dict.fromkeys(range(len(tables)), self.recipe.unstarted())
        self.move()

    def move(self, **options):
        self.pools = tempering.temper(self.rng, self.recipe, self.history, self.pools, **options)
        return np.array([pool.z for pool in self.pools.values()])

    def draws(self, moves=16):
        """With the axes (posterior, parameter, draw)."""
        return np.concatenate([self.move(thorough=True) for _ in range(moves)], axis=2)
