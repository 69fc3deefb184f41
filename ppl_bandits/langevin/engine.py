"""The default sampler as three pure functions, shared by the bandit and the NumPyro kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits import _options
from ppl_bandits._numerics import all_finite, when
from ppl_bandits.errors import ModelError
from ppl_bandits.langevin import dynamics, potential, summary
from ppl_bandits.langevin.batch import Batch, profiles
from ppl_bandits.langevin.chain import Chain, Transition, advance, notice, nudge, refit
from ppl_bandits.langevin.newton import fit_laplace
from ppl_bandits.langevin.potential import Frame, Potential
from ppl_bandits.langevin.summary import Summary
from ppl_bandits.model.rows import Rows
from ppl_bandits.model.target import Target

MAX_PARAMETERS = 1000
MAX_GRAININESS = 0.2
_MAX_GRADIENT_ERROR = 0.5
MAX_UNCORRECTED_ROUGHNESS = 1.0
_DEFAULT_STEP_SIZE = 0.5


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that every form of the sampler takes.

    Parameters
    ----------
    max_gradients
        The most gradients that one draw may use, warm-up aside.
    plain
        Take unadjusted Langevin steps, each on a new uniform minibatch, instead of
        Metropolis-tested trajectories. Implied by `step_size` and by `precondition=False`.
    steps, step_size
        The number and size of plain steps in a draw. Whitened steps default to a size of 0.5.
    precondition
        Whether plain steps are taken in whitened coordinates. If not, `step_size` is required.
    """

    max_gradients: int = 4096
    plain: bool = False
    steps: int = 6
    step_size: float | None = None
    precondition: bool = True

    def __post_init__(self) -> None:
        _options.whole_number("max_gradients", self.max_gradients, 2)
        _options.whole_number("steps", self.steps)
        if self.step_size is None:
            if not self.precondition:
                raise ValueError("precondition=False needs a step_size, in the model's own units.")
        elif _options.positive("step_size", self.step_size) > 1 and self.precondition:
            raise ValueError(f"A whitened step_size is at most 1, not {self.step_size}.")

    @property
    def plain_step_size(self) -> float:
        return self.step_size or _DEFAULT_STEP_SIZE

    @property
    def takes_plain_steps(self) -> bool:
        return self.plain or self.step_size is not None


class State(NamedTuple):
    """Without a summary, every gradient reads all rows."""

    chain: Chain
    summary: Summary | None


def choose_batch_size(requested: int | None, dim: int) -> int:
    return min(16 * dim, 512) if requested is None else requested


def check_size(target: Target) -> None:
    if target.dim > MAX_PARAMETERS:
        raise ModelError(
            f"The model has {target.dim} parameters, and this sampler's dense curvature allows "
            f'{MAX_PARAMETERS}. Use NUTS (sampler="nuts"), or a smaller model.'
        )


def start(target: Target, centre: jax.Array, u: jax.Array, batch_size: int | None) -> State:
    """A state that has fitted nothing yet. With no `batch_size`, gradients use all rows."""
    check_size(target)
    frame = Frame.unit(centre)
    if batch_size is None:
        return State(Chain.at(frame, u), None)
    batch = Batch.empty(target._density.row, batch_size)
    return State(Chain.at(frame, u), Summary.empty(batch, frame, jnp.int32(0)))


def init(key: jax.Array, target: Target, batch_size: int | None) -> State:
    """A state that draws from the prior."""
    u = jax.random.normal(key, (target.dim,))
    chain, held = start(target, target.prior_centre(), u, batch_size)
    prior = potential.single(potential.prior_energy(target))
    chain, _ = refit(chain, target, prior, chain.frame, jnp.int32(0), jnp.array(True))
    return State(chain, held and Summary.empty(held.batch, chain.frame, jnp.int32(0)))


def observe(
    key: jax.Array, state: State, target: Target, rows: Rows, new: Rows, settings: Settings
) -> State:
    """Take in `new`, the last of `rows`. A few rows that change little wait to be summarised."""
    if (quick := defer(state, target, rows, settings)) is None:
        return refresh(key, state, target, rows, new)
    return when(~quick[1], lambda _: refresh(key, state, target, rows, new), quick[0])


def defer(
    state: State, target: Target, rows: Rows, settings: Settings
) -> tuple[State, jax.Array] | None:
    """The state with new rows left waiting, and whether that will do. None if rows never wait."""
    if state.summary is None or state.summary.columns is None or settings.takes_plain_steps:
        return None
    held, fit = summary.with_waiting(state.summary, rows)
    chain, suffices = nudge(state.chain, summary.energy_of(held, target))
    return State(chain, held), fit & suffices


def refresh(key: jax.Array, state: State, target: Target, rows: Rows, new: Rows | None) -> State:
    """Summarise all rows and fit the frame again. With no `new`, any of them may have changed."""
    before, shocked = state.chain, jnp.array(True)
    if new is not None:
        before, shocked = notice(before, _profile(target, before.frame, new))
    exact = potential.posterior_of(target, rows)
    if state.summary is None:
        return State(refit(before, target, exact, before.frame, rows.total, shocked)[0], None)

    type Attempt = tuple[Chain, Summary, jax.Array, jax.Array]

    def rebuild(previous: tuple[Frame, Summary]) -> tuple[Frame, Summary]:
        # A learnt frame is where the draws are, and the mode may be far from there.
        lost = shocked | ~before.learning
        frame = when(lost, lambda start: fit_laplace(target, exact, start)[0], before.frame)
        return frame, Summary.empty(previous[1].batch.emptied(), frame, rows.total)

    def attempt(carry: Attempt) -> Attempt:
        _, held, rebuilding, _ = carry
        guess, held = when(rebuilding, rebuild, (before.frame, held))
        held = summary.catch_up(key, held, target, guess, rows, _error_limit(before) / 5)
        approximate = potential.single(summary.energy_of(held, target))
        chain, failed = refit(before, target, approximate, guess, rows.total, shocked)
        outdated = ~held.batch.complete & (failed | summary.is_outdated(held, chain.frame, rows))
        return chain, held, jnp.array(True), rebuilding | ~outdated

    held = state.summary
    if new is None:
        held = Summary.empty(held.batch.emptied(), before.frame, jnp.int32(0))
    # The constant-cost update comes first. Only if the posterior has outrun the anchor, as it
    # does in a bulk load, is the same code run again after Newton's method on all rows.
    chain, held, _, _ = jax.lax.while_loop(
        lambda carry: ~carry[3], attempt, (before, held, jnp.array(False), jnp.array(False))
    )
    return State(chain, summary.plan_next_anchor(held, chain.frame, rows))


def _error_limit(chain: Chain) -> jax.Array:
    # A rough posterior reaches far beyond the points of the audit, where the error is larger.
    return jnp.where(chain.learning, _MAX_GRADIENT_ERROR / 5, _MAX_GRADIENT_ERROR)


def _profile(target: Target, frame: Frame, rows: Rows) -> jax.Array:
    return rows.sum(lambda data, counts: profiles(target, frame, data) @ (1.0 * counts), 16)


def draw(
    key: jax.Array, state: State, target: Target, rows: Rows, settings: Settings
) -> tuple[State, jax.Array, Transition]:
    if settings.takes_plain_steps:
        return _draw_plain(key, state, target, rows, settings)
    energy: Potential = (
        potential.posterior_of(target, rows)
        if state.summary is None
        else potential.single(summary.energy_of(state.summary, target))
    )
    chain, transition = advance(key, state.chain, energy, settings.max_gradients)
    return state._replace(chain=chain), chain.z, transition


def _draw_plain(
    key: jax.Array, state: State, target: Target, rows: Rows, settings: Settings
) -> tuple[State, jax.Array, Transition]:
    chain = state.chain
    frame = chain.frame if settings.precondition else Frame.unit(chain.frame.centre)
    move = dynamics.whitened_step if settings.precondition else dynamics.langevin_step

    def estimate(key: jax.Array) -> Potential:
        if state.summary is None:
            return potential.posterior_of(target, rows)
        return potential.single(summary.fresh_estimate(key, state.summary, target, rows))

    def step(u: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        batch_key, noise_key = jax.random.split(key)
        _, gradient = potential.value_and_gradient(estimate(batch_key), frame, u)
        noise = jax.random.normal(noise_key, u.shape)
        return move(u, gradient, settings.plain_step_size, noise), None

    keys = jax.random.split(key, settings.steps + 1)
    u, _ = jax.lax.scan(step, chain.u, keys[1:])
    energy = estimate(keys[0])(lambda energy: energy(frame.at(u)))
    diverging = ~all_finite((u, energy))
    count = jnp.int32(settings.steps)
    transition = Transition(energy, jnp.ones_like(energy), diverging, count, count)
    chain = chain._replace(u=u, often_diverging=diverging)
    return state._replace(chain=chain), frame.at(u), transition


def problems(state: State, transition: Transition, settings: Settings) -> dict[str, jax.Array]:
    """The reasons, if any, to distrust the latest draw."""
    chain = state.chain
    found = {
        "diverging": chain.often_diverging | ~jnp.isfinite(transition.energy),
        "unresolved": chain.frame.graininess() > MAX_GRAININESS,
    }
    if settings.takes_plain_steps:
        # The bias shrinks with the step. A step in the model's own units is the user's to judge.
        bias = chain.roughness * settings.plain_step_size / _DEFAULT_STEP_SIZE
        return found | {"not_gaussian": (bias > MAX_UNCORRECTED_ROUGHNESS) & settings.precondition}
    found["slow_mixing"] = chain.slow_mixing
    if state.summary is not None:
        found["inexact_batch"] = summary.is_inexact(state.summary, chain.frame, _error_limit(chain))
    return found
