"""One data set of the concentration study, fed to a sampler in growing pieces."""

import time
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream, as_key
from ppl_bandits.agent import health, posterior
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.history import History
from ppl_bandits.diagnostics import measures, nuts, reference
from ppl_bandits.langevin.problems import FATAL
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import potential
from ppl_bandits.samplers.newton import fit_laplace
from ppl_bandits.samplers.whitening import Whitening

DRAWS = 500
LEVEL = 0.9
# The last rows of each size arrive one for each arm at a time, with a draw between, as in use.
_SINGLY = 5


@compiled(static_argnums=(0, 1, 2))
def _generate(
    model: BoundModel, static_world: Static, size: int, key: jax.Array, targets: Target
) -> Tree:
    """A truth, a request, the true values there, ln B, and `size` rows for each arm in turn."""
    world = static_world.value
    truth_key, request_key, rows_key = jax.random.split(as_key(key), 3)
    truth = world.init(truth_key)

    def begin_round(key: jax.Array) -> tuple[Tree, Tree]:
        now = world.round(key, truth, 0)
        return now, model.request(now)

    def row(i: jax.Array) -> Tree:
        round_key, reward_key = jax.random.split(jax.random.fold_in(rows_key, i))
        (now, request), arm = begin_round(round_key), jnp.int32(i % model.n_arms)
        return model.row(request, arm, world.reward(reward_key, truth, now, arm))

    def log_b(target: Target, z: jax.Array) -> jax.Array:
        prior = potential.single(lambda z: -target.log_prior(z))
        mode = fit_laplace(target, prior, Whitening.unit(target.prior_centre()))[0].centre
        return jnp.maximum(target.log_prior(mode) - target.log_prior(z), 0)

    rows, (now, request) = (
        jax.lax.map(row, jnp.arange(size * model.n_arms)),
        begin_round(request_key),
    )
    return truth, request, now.means, model.over_posteriors(log_b, targets, truth), rows


@dataclass
class Replicate:
    """`bandit` begins with no data, and `rows` are all that it will be given."""

    setup: Setup
    bandit: Bandit
    stream: Stream
    truth: np.ndarray
    request: Tree
    true_values: np.ndarray
    log_b: np.ndarray
    rows: Tree

    @classmethod
    def new(
        cls, setup: Setup, bandit: Bandit, world: Tree, size: int, stream: Stream
    ) -> "Replicate":
        given = Static(world), size, stream.take(), bandit.evaluator.targets
        drawn = jax.device_get(_generate(bandit.model, *given))
        # With room for all, so that a compiled sampler meets one shape.
        history = bandit.history.copy(size * bandit.model.n_arms)
        return cls(setup, setup.begin(stream.entropy(), bandit.evaluator, history), stream, *drawn)

    def _grown(self, bandit: Bandit, size: int) -> Bandit:
        before, n_arms = bandit.history, bandit.model.n_arms
        new = np.arange(before.size, size * n_arms)
        rows = jax.tree.map(itemgetter(new), self.rows)
        history = before.appended(new % n_arms, rows, np.ones(len(new), int))
        with np.errstate(all="ignore"):
            posteriors = bandit.posteriors.observe(history, before)
        return bandit._replace(history=history, posteriors=posteriors)

    def _draw(self, bandit: Bandit, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Draws of the parameters and of the values."""
        drawn = posterior.chains_of_draws(bandit, self.stream.generator(), self.request, 1, size)
        health.report(drawn.faults & FATAL, self.setup.arms)
        return drawn.z[0], drawn.values[0]

    def _served(self, bandit: Bandit) -> tuple[Bandit, np.ndarray]:
        rng, everyone = self.stream.generator(), np.arange(bandit.model.n_posteriors)
        with np.errstate(all="ignore"):
            posteriors, z, _ = bandit.posteriors.draw(rng, bandit.history, everyone, 1)
        return bandit._replace(posteriors=posteriors), z[0]

    def _restarted(self, gamma: np.ndarray, history: History) -> Bandit:
        start = self.bandit._replace(history=history)
        return replace(self.setup, gamma=gamma).restart(self.stream.entropy(), start)

    def _reference(self, bandit: Bandit) -> tuple[np.ndarray, float]:
        """Draws with axes (draw, posterior, parameter), and the share that diverged."""
        if exact := reference.exact_twin(self.setup, bandit, self.stream):
            return self._draw(exact, DRAWS)[0], 0.0
        runs = [
            nuts.chain(DRAWS, self.stream.take(), target, rows, nuts.USUAL, {}, False)
            for target, rows in reference.posteriors(self.setup, bandit)
        ]
        z, diverged = (np.stack(part, axis=1) for part in zip(*runs, strict=True))
        return z, diverged.mean()

    def advance_to(self, previous: int, size: int, gammas: np.ndarray) -> dict[str, Tree]:
        """Grow the data to `size` rows an arm, and measure each posterior there."""
        for step in range(max(size - _SINGLY, previous + 1), size):
            self.bandit, _ = self._served(self._grown(self.bandit, step))
        began = time.perf_counter()
        self.bandit, warm_z = self._served(warm := self._grown(self.bandit, size))
        between = time.perf_counter()
        _, cold_z = self._served(self._restarted(self.setup.gamma, warm.history))
        warm_seconds, cold_seconds = between - began, time.perf_counter() - between
        (z, values), (right, diverged) = self._draw(warm, DRAWS), self._reference(warm)
        right_values = warm.evaluator.values_of_many(right, self.request)

        rng, dim = np.random.default_rng(self.stream.take()), self.truth.shape[-1]
        ours, theirs = (x.reshape(1, DRAWS, -1) for x in (z, right))
        worth = measures.effective_size(theirs)
        found = measures.distances(rng, ours, theirs, worth, p=2, repeats=2)
        apart = {k: x.reshape(-1, dim) for k, x in found.items()}
        radii = np.linalg.norm(z - self.truth, axis=-1)
        low, high = np.quantile(z, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
        rms = partial(_root_mean_square, axis=-1)
        return {
            "to_truth": _root_mean_square(radii, axis=0),
            "radius": np.quantile(radii, LEVEL, axis=0),
            "to_posterior": rms(apart["wasserstein"]),
            "floor": rms(apart["floor"]),
            "to_posterior_unscaled": rms(apart["wasserstein"] * right.std(axis=0)) * dim**0.5,
            "coverage": np.mean((low <= self.truth) & (self.truth <= high), axis=-1),
            "warm_offset": rms(measures.standardised(warm_z, right)),
            "cold_offset": rms(measures.standardised(cold_z, right)),
            "log_b": self.log_b,
            "value_to_truth": _root_mean_square(values - self.true_values, axis=0),
            "reference_value_to_truth": _root_mean_square(right_values - self.true_values, axis=0),
            "optimistic": np.stack([self._optimistic(gamma) for gamma in gammas]),
            "warm_seconds": warm_seconds,
            "cold_seconds": cold_seconds,
            "reference_diverged": diverged,
        }

    def _optimistic(self, gamma: float) -> np.ndarray:
        """How many of each arm's draws reach its true value, under this gamma."""
        tempered = self._restarted(np.full_like(self.setup.gamma, gamma), self.bandit.history)
        values = self._draw(tempered, _SINGLY + DRAWS)[1][_SINGLY:]
        return np.sum(values >= self.true_values, axis=0)


def _root_mean_square(x: np.ndarray, axis: int) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x, dtype=float), axis=axis))
