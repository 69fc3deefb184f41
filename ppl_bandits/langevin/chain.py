"""A warm chain that chooses its own frame and effort.

A posterior near its Laplace approximation uses that frame and a fixed, small effort. Any other is
*rough*: its chain warms up once, and from then on learns its frame, step and number of trajectories
from the draws that it is asked for anyway.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._compile import SMALL
from ppl_bandits._numerics import all_finite, select, when
from ppl_bandits.langevin import algebra
from ppl_bandits.langevin.dynamics import Move, trajectory
from ppl_bandits.langevin.newton import fit_laplace
from ppl_bandits.langevin.potential import (
    Energy,
    Frame,
    Potential,
    probe_points,
    roughness,
    value_and_gradient,
    worst_coordinate,
)
from ppl_bandits.model.target import Target

_QUARTER_TURN = math.pi / 2
_MAX_KICKS = 128
_MAX_TRAJECTORIES = 64
_TARGET_ACCEPTANCE = 0.9
_TARGET_CORRELATION = 0.02

# Each threshold of roughness that a Laplace frame passes adds kicks and trajectories. Heavy
# tails need the latter, since a chain comes back from them slowly.
_EFFORT_THRESHOLDS = (0.05, 0.3, 0.8, 1.3)
_TRAJECTORIES = (1, 2, 4, 8, 12)
_ROUGH = 3.0
_SHOCK = 3.0
_LONGEST_NUDGE = 0.5

# Windows double in length, and a warm-up is the five up to the longest.
_FIRST_WINDOW = 32
_LONGEST_WINDOW = 512
_WARMUP = 2 * _LONGEST_WINDOW - _FIRST_WINDOW


class _Window(NamedTuple):
    """Sums over the latest trajectories."""

    length: jax.Array
    size: jax.Array
    u: jax.Array
    outer: jax.Array
    squared_jumps: jax.Array
    accept_prob: jax.Array
    divergences: jax.Array

    @classmethod
    def empty(cls, length: jax.Array | int, u: jax.Array) -> "_Window":
        zero, count = jnp.zeros_like(u), jnp.int32(0)
        return cls(jnp.int32(length), count, zero, jnp.outer(zero, zero), zero, zero.sum(), count)

    @property
    def full(self) -> jax.Array:
        return self.size >= self.length

    def add(self, start: jax.Array, move: Move) -> "_Window":
        return _Window(
            length=self.length,
            size=self.size + 1,
            u=self.u + move.u,
            outer=self.outer + jnp.outer(move.u, move.u),
            squared_jumps=self.squared_jumps + (move.u - start) ** 2,
            accept_prob=self.accept_prob + move.accept_prob,
            divergences=self.divergences + move.diverging,
        )


class Chain(NamedTuple):
    """`unseen` is the log likelihood, at the frame's probes, of rows added since it last moved."""

    frame: Frame
    u: jax.Array
    step: jax.Array
    trajectories: jax.Array
    roughness: jax.Array
    learning: jax.Array
    warmup_left: jax.Array
    fitted_at: jax.Array
    unseen: jax.Array
    window: _Window
    slow_mixing: jax.Array
    often_diverging: jax.Array

    @classmethod
    def at(cls, frame: Frame, u: jax.Array) -> "Chain":
        no, zero = jnp.array(False), jnp.int32(0)
        return cls(
            frame=frame,
            u=u,
            step=jnp.ones((), u.dtype),
            trajectories=zero + 1,
            roughness=jnp.zeros((), u.dtype),
            learning=no,
            warmup_left=zero,
            fitted_at=zero,
            unseen=jnp.zeros(len(probe_points(1)), u.dtype),
            window=_Window.empty(2 * _FIRST_WINDOW, u),
            slow_mixing=no,
            often_diverging=no,
        )

    @property
    def z(self) -> jax.Array:
        return self.frame.at(self.u)


class Transition(NamedTuple):
    """What one draw did, warm-up aside."""

    energy: jax.Array
    accept_prob: jax.Array
    diverging: jax.Array
    gradients: jax.Array
    trajectories: jax.Array


def notice(chain: Chain, profile: jax.Array) -> tuple[Chain, jax.Array]:
    """Note new rows' log likelihood at the probes, and say whether it is a shock to the chain.

    A learning chain follows the posterior only by drawing, so for it small changes add up.
    """
    unseen = chain.unseen + profile
    shocked = ~(jnp.std(unseen) <= _SHOCK)
    return chain._replace(unseen=jnp.where(chain.learning & ~shocked, unseen, 0)), shocked


def _level(rough: jax.Array) -> jax.Array:
    return jnp.sum(rough > jnp.array(_EFFORT_THRESHOLDS), dtype=jnp.int32)


def nudge(chain: Chain, energy: Energy) -> tuple[Chain, jax.Array]:
    """Follow a changed posterior by one Newton step with the old curvature, and say if it suffices.

    It does if the step is short, and the frame still fits well enough for the chain's effort.
    """
    frame, probes = chain.frame, probe_points(len(chain.u))
    points = jnp.vstack([jnp.zeros_like(chain.u), probes])
    gradient = jax.grad(lambda u: energy(frame.at(u)))
    # One at a time there is no product of matrices, which `one_kernel` could not take.
    gradients = jax.lax.map(gradient, points, batch_size=0 if len(chain.u) > SMALL else None)
    step, rough = -gradients[0], worst_coordinate(gradients[1:] - gradients[0] - probes)
    fits = (_level(rough) <= _level(chain.roughness)) & (rough < _EFFORT_THRESHOLDS[-1])
    suffices = fits & (jnp.linalg.norm(step) < _LONGEST_NUDGE) & ~chain.learning
    return chain._replace(frame=frame._replace(centre=frame.at(step))), suffices


def refit(
    chain: Chain,
    target: Target,
    potential: Potential,
    start: Frame,
    total: jax.Array,
    shocked: jax.Array,
) -> tuple[Chain, jax.Array]:
    """Follow a changed posterior from `start`, and say whether a search for its mode failed."""

    def search(_: object) -> tuple[Frame, jax.Array, jax.Array]:
        frame, found = fit_laplace(target, potential, start)
        return frame, jnp.where(found, roughness(potential, frame), jnp.inf), ~found

    # A learning chain follows small changes itself, and only now and then tries the cheap way.
    due = ~chain.learning | shocked | (total - chain.fitted_at > chain.fitted_at // 4)
    frame, rough, failed = when(due, search, (start, chain.roughness, jnp.array(False)))
    chain = chain._replace(roughness=rough, fitted_at=jnp.where(due, total, chain.fitted_at))

    level = _level(rough)
    kicks = 1 + level * round(len(chain.u) ** 0.25)
    smooth = chain._replace(
        frame=frame,
        # The chain moves with its frame, but not into a steep tail that it could not leave.
        u=jnp.where(level > 1, jnp.clip(chain.u, -2, 2), chain.u),
        step=(_QUARTER_TURN / kicks).astype(chain.step.dtype),
        trajectories=jnp.array(_TRAJECTORIES, jnp.int32)[level],
        learning=jnp.array(False),
        warmup_left=jnp.int32(0),
        window=select(chain.learning, _Window.empty(2 * _FIRST_WINDOW, chain.u), chain.window),
        slow_mixing=jnp.array(False),
        often_diverging=jnp.array(False),
    )
    moved = chain._replace(frame=frame, u=jnp.where(failed, chain.u, 0))
    rough_chain = select(shocked | ~chain.learning, _begin_warmup(moved), chain)
    return select(due & (rough < _ROUGH), smooth, rough_chain), failed


def _begin_warmup(chain: Chain) -> Chain:
    return chain._replace(
        step=jnp.full_like(chain.step, _QUARTER_TURN / 8),
        learning=jnp.array(True),
        warmup_left=jnp.int32(_WARMUP),
        window=_Window.empty(_FIRST_WINDOW, chain.u),
    )


def _kicks(chain: Chain, max_gradients: int) -> jax.Array:
    wanted = jnp.ceil(_QUARTER_TURN / chain.step - 1e-3)
    return jnp.clip(wanted, 1, min(_MAX_KICKS, max_gradients - 1)).astype(jnp.int32)


def _affordable(chain: Chain, max_gradients: int) -> jax.Array:
    return jnp.minimum(chain.trajectories, max_gradients // (_kicks(chain, max_gradients) + 1))


def advance(
    key: jax.Array, chain: Chain, potential: Potential, max_gradients: int
) -> tuple[Chain, Transition]:
    """Finish any warm-up, then run the trajectories of one draw."""
    type Carry = tuple[Chain, Transition, jax.Array]

    def unfinished(carry: Carry) -> jax.Array:
        chain, done, _ = carry
        return (chain.warmup_left > 0) | (done.trajectories < _affordable(chain, max_gradients))

    def run(carry: Carry) -> Carry:
        chain, done, attempt = carry
        momentum, coin, jitter = _luck(jax.random.fold_in(key, attempt), chain.u)
        kicks = _kicks(chain, max_gradients)
        step = jnp.minimum(_QUARTER_TURN / kicks, chain.step) * (0.8 + 0.4 * jitter)
        gradient = lambda u: value_and_gradient(potential, chain.frame, u)  # noqa: E731
        move = trajectory(gradient, chain.u, momentum, coin, step, kicks)
        counted = chain.warmup_left == 0
        done = Transition(
            energy=move.energy,
            accept_prob=done.accept_prob + counted * move.accept_prob,
            diverging=done.diverging | (counted & move.diverging),
            gradients=done.gradients + counted * (kicks + 1),
            trajectories=done.trajectories + counted,
        )
        return _adapt(chain, move), done, attempt + 1

    # Two loops, so that the frame is not carried from one trajectory to the next.
    def to_window_end(carry: Carry) -> Carry:
        chain, *rest = jax.lax.while_loop(lambda c: unfinished(c) & ~c[0].window.full, run, carry)
        return _close_window(chain, max_gradients), *rest  # type: ignore[return-value]

    zero, count = jnp.zeros_like(chain.step), jnp.int32(0)
    nothing = Transition(zero, zero, jnp.array(False), count, count)
    chain, done, _ = jax.lax.while_loop(unfinished, to_window_end, (chain, nothing, count))
    chain = chain._replace(unseen=jnp.zeros_like(chain.unseen))
    return chain, done._replace(accept_prob=done.accept_prob / done.trajectories)


def _luck(key: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A standard normal like `u` and two uniforms, from one call to the generator."""
    inside = jnp.finfo(u.dtype).epsneg - 1
    flat = jax.random.uniform(key, (len(u) + 2,), u.dtype, inside, 1)
    return math.sqrt(2) * jax.lax.erf_inv(flat[2:]), (flat[0] + 1) / 2, (flat[1] + 1) / 2


def _adapt(chain: Chain, move: Move) -> Chain:
    window = chain.window.add(chain.u, move)
    rate = jnp.where(chain.warmup_left > 0, 2 / jnp.sqrt(window.size + 3.0), 0.02)
    step = chain.step * jnp.exp(chain.learning * rate * (move.accept_prob - _TARGET_ACCEPTANCE))
    return chain._replace(
        u=move.u,
        step=jnp.clip(step, 1e-12, _QUARTER_TURN / (1 + chain.learning)),
        warmup_left=jnp.maximum(chain.warmup_left - 1, 0),
        window=window,
    )


def _close_window(chain: Chain, max_gradients: int) -> Chain:
    window = chain.window
    # A Gaussian posterior has nothing to learn, and skipping it keeps simulations fast.
    watched = chain.learning | (chain.trajectories > 1) | (window.accept_prob < 0.9 * window.size)
    chain = when(window.full & watched, lambda chain: _review(chain, max_gradients), chain)
    length = jnp.minimum(2 * window.length, _LONGEST_WINDOW)
    restart = chain.window.size >= window.length
    return chain._replace(window=select(restart, _Window.empty(length, chain.u), chain.window))


def _review(chain: Chain, max_gradients: int) -> Chain:
    """Act on a full window: learn from it, or begin to if the Laplace frame is not good enough."""
    window, dim = chain.window, len(chain.u)
    count = window.size.astype(chain.u.dtype)
    mean = window.u / count
    covariance = window.outer / count - jnp.outer(mean, mean)
    variance = jnp.maximum(jnp.diag(covariance), 1e-12)
    correlation = jnp.clip(1 - jnp.min(window.squared_jumps / count / variance) / 2, 0.05, 0.999)
    acceptance = window.accept_prob / count

    # Shrunk towards the present frame, the more so once that frame has been learnt.
    kept = dim + jnp.where(chain.warmup_left > 0, 5.0, 64.0)
    shrunk = (count * covariance + kept * jnp.eye(dim)) / (count + kept)
    root, u = algebra.whitened(shrunk, chain.u - mean)
    needed = jnp.ceil(math.log(_TARGET_CORRELATION) / jnp.log(correlation)) + 1
    learnt = chain._replace(
        frame=Frame(chain.frame.at(mean), algebra.product(chain.frame.scale, root)),
        u=u,
        trajectories=jnp.minimum(needed, _MAX_TRAJECTORIES).astype(jnp.int32),
    )
    learnt = select(all_finite(learnt.frame), learnt, chain)
    learnt = learnt._replace(
        slow_mixing=(correlation ** _affordable(learnt, max_gradients) > 0.2) | (acceptance < 0.6),
        often_diverging=window.divergences > 0.05 * count,
    )

    noise = 3.5 / jnp.sqrt(count)
    correlated = jnp.maximum(correlation - noise, 0) ** chain.trajectories > 0.1
    inadequate = correlated | (acceptance < 0.85 - noise / 3)
    return select(chain.learning, learnt, select(inadequate, _begin_warmup(chain), chain))
