"""One data set of the concentration study, fed to a sampler in growing pieces."""

import time
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import compiled
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import health, looking, programs
from ppl_bandits.agent.core import FATAL, Bandit, Core, Draw, History, Static
from ppl_bandits.agent.setup import Setup
from ppl_bandits.agent.streams import Stream
from ppl_bandits.diagnostics import measures, nuts, reference
from ppl_bandits.langevin import potential
from ppl_bandits.langevin.newton import fit_laplace
from ppl_bandits.model.target import Target

DRAWS = 500
LEVEL = 0.9
# The last rows of each size arrive one for each arm at a time, with a draw between, as in use.
_SINGLY = 5


@compiled(static_argnums=(0, 1, 2))
def _generate(core: Core, static_world: Static, size: int, key: jax.Array, targets: Target) -> Tree:
    """A truth, a request, the true values there, ln B, and `size` rows for each arm in turn."""
    world, (truth_key, request_key, rows_key) = (
        static_world.value,
        jax.random.split(programs.as_key(key), 3),
    )
    truth = world.init(truth_key)

    def begin_round(key: jax.Array) -> tuple[Tree, Tree]:
        now = world.round(key, truth, 0)
        return now, core.request(now)

    def add_row(i: jax.Array, history: History) -> History:
        round_key, reward_key = jax.random.split(jax.random.fold_in(rows_key, i))
        (now, request), arm = begin_round(round_key), jnp.int32(i % core.n_arms)
        row = core.row(request, arm, world.reward(reward_key, truth, now, arm))
        return core.record(history, arm, row, jnp.int32(1))

    def log_b(target: Target, z: jax.Array) -> jax.Array:
        prior = potential.single(lambda z: -target.log_prior(z))
        mode = fit_laplace(target, prior, potential.Frame.unit(target.prior_centre()))[0].centre
        return jnp.maximum(target.log_prior(mode) - target.log_prior(z), 0)

    rows = size * core.n_arms
    history = jax.lax.fori_loop(0, rows, add_row, core.empty_history(rows))
    now, request = begin_round(request_key)
    return truth, request, now.means, core.over_posteriors(log_b, targets, truth), history


@dataclass
class Replicate:
    """`bandit` has no data yet, and `history` holds all the rows that it will be given."""

    setup: Setup
    bandit: Bandit
    stream: Stream
    truth: np.ndarray
    request: Tree
    true_values: np.ndarray
    log_b: np.ndarray
    history: History

    @classmethod
    def new(
        cls, setup: Setup, bandit: Bandit, world: Tree, size: int, stream: Stream
    ) -> "Replicate":
        *small, history = _generate(bandit.core, Static(world), size, stream.take(), bandit.targets)
        truth, request, true_values, log_b = jax.device_get(small)
        made = cls(setup, bandit, stream, truth, request, true_values, log_b, history)
        made.bandit = bandit._replace(history=made._first(0))
        return made

    def _first(self, size: int) -> History:
        """A store that shows only the first `size` rows of each arm."""
        core = self.bandit.core
        rows = size * core.n_arms
        each = np.full(core.n_posteriors, rows // core.n_posteriors, np.int32)
        shown = {"sizes": each, "totals": each, "rows_used": np.int32(rows)}
        store = self.history.store._replace(**jax.device_put(shown))
        return self.history._replace(store=store)

    def _grown(self, bandit: Bandit, size: int) -> Bandit:
        return programs.observed(self.stream.take(), bandit, self._first(size))

    def _draw(self, bandit: Bandit, size: int) -> Draw:
        drawn = looking.successive_draws(bandit, self.stream, self.request, size)
        health.report(np.bitwise_or.reduce(drawn.faults) & FATAL, self.setup.arms)
        return drawn

    def _moved(self, bandit: Bandit) -> Bandit:
        return looking.moved_by_draws(bandit, self.stream, self.request, 1)[0]

    def _first_draw(self, start: Bandit, size: int) -> tuple[Bandit, np.ndarray, float]:
        """The bandit at `size`, its next draw, and the seconds that both took."""
        jax.block_until_ready(start.state)
        began = time.perf_counter()
        grown = self._grown(start, size)
        return grown, self._draw(grown, 1).z[0], time.perf_counter() - began

    def _unstarted(self, gamma: np.ndarray) -> Bandit:
        targets = replace(self.bandit.targets, gamma=jax.device_put(gamma))
        fresh = self.setup.begin(self.stream.take(), self.bandit.core, targets)
        return fresh._replace(history=self._first(0))

    def _reference(self, bandit: Bandit) -> tuple[np.ndarray, float]:
        """Draws with axes (draw, posterior, parameter), and the share that diverged."""
        if exact := reference.exact_twin(self.setup, bandit, self.stream):
            return self._draw(exact, DRAWS).z, 0.0
        runs = [
            nuts.chain(DRAWS, self.stream.take(), target, rows, nuts.USUAL)
            for target, rows in reference.posteriors(self.setup, bandit)
        ]
        z, diverged = (np.stack(part, axis=1) for part in zip(*runs, strict=True))
        return z, diverged.mean()

    def advance_to(self, previous: int, size: int, gammas: np.ndarray) -> dict[str, Tree]:
        """Grow the data to `size` rows an arm, and measure each posterior there."""
        for step in range(max(size - _SINGLY, previous + 1), size):
            self.bandit = self._moved(self._grown(self.bandit, step))
        warm, warm_z, warm_seconds = self._first_draw(self.bandit, size)
        _, cold_z, cold_seconds = self._first_draw(self._unstarted(self.setup.gamma), size)
        self.bandit, drawn = self._moved(warm), self._draw(warm, DRAWS)
        right, diverged = self._reference(warm)
        right_values = programs.values_of(warm.core, warm.targets, right[None], self.request)[0]

        rng, dim = np.random.default_rng(self.stream.take()), self.truth.shape[-1]
        ours, theirs = (x.reshape(1, DRAWS, -1) for x in (drawn.z, right))
        worth = measures.effective_size(theirs)
        found = measures.distances(rng, ours, theirs, worth, p=2, repeats=2)
        apart = {k: x.reshape(-1, dim) for k, x in found.items()}
        radii = np.linalg.norm(drawn.z - self.truth, axis=-1)
        low, high = np.quantile(drawn.z, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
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
            "value_to_truth": _root_mean_square(drawn.values - self.true_values, axis=0),
            "reference_value_to_truth": _root_mean_square(right_values - self.true_values, axis=0),
            "optimistic": np.stack([self._optimistic(gamma, size) for gamma in gammas]),
            "warm_seconds": warm_seconds,
            "cold_seconds": cold_seconds,
            "reference_diverged": diverged,
        }

    def _optimistic(self, gamma: float, size: int) -> np.ndarray:
        """How many of each arm's draws reach its true value, under this gamma."""
        tempered = self._grown(self._unstarted(np.full_like(self.setup.gamma, gamma)), size)
        values = self._draw(tempered, _SINGLY + DRAWS).values[_SINGLY:]
        return np.sum(values >= self.true_values, axis=0)


def _root_mean_square(x: np.ndarray, axis: int) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x, dtype=float), axis=axis))
