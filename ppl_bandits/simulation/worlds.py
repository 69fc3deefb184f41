"""An environment as a simulation calls it: compiled, with keys that follow from a run's number."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import as_key
from ppl_bandits.envs.base import TRACEABLE
from ppl_bandits.envs.margins import true_margins
from ppl_bandits.envs.protocol import Environment, Round
from ppl_bandits.model.bound import BoundModel


def as_argument(env: Environment) -> Tree:
    """An environment in a form that compiled functions can take."""
    return env if type(env) in TRACEABLE else Static(env)


def environment(argument: Tree) -> Environment:
    return argument.value if isinstance(argument, Static) else argument


@compiled(static_argnums=(), runs_once=True)
def trial_round(argument: Tree) -> tuple[Round, Tree]:
    """A first round and the first arm's reward in it, to show their shapes."""
    env, key, zero = environment(argument), jax.random.key(0), jnp.int32(0)
    world = env.init(key)
    now = env.round(key, world, zero)
    return now, env.reward(key, world, now, zero)


def world_of(env: Tree, key: jax.Array, index: jax.Array) -> tuple[jax.Array, Tree]:
    """A run's key and world, which depend on its index and not on how many runs there are."""
    world_key, run_key = jax.random.split(jax.random.fold_in(as_key(key), index))
    return run_key, environment(env).init(world_key)


@compiled(static_argnums=(), runs_once=True)
def worlds_of(env: Tree, key: jax.Array, indices: jax.Array) -> tuple[jax.Array, Tree]:
    return jax.vmap(partial(world_of, env, key))(indices)


def keys_of_round(key: jax.Array, t: jax.Array) -> jax.Array:
    # The environment has its own keys, so agents that share a seed face the same random numbers.
    return jax.random.split(jax.random.fold_in(key, t), 4)


class Rounds(NamedTuple):
    """With the leading axes (round, run). `rewards` has what each arm would give.

    `margins` are those of the agent's requirement, or None if the environment does not know them.
    """

    means: Tree
    margins: Tree
    request: Tree
    rewards: Tree


@compiled(static_argnums=(0, 1, 2))
def rounds_from(
    model: BoundModel,
    length: int,
    require: str | None,
    env: Tree,
    keys: jax.Array,
    worlds: Tree,
    first: int,
) -> Rounds:
    """So many rounds of some runs at once, which is possible since no choice changes a world."""

    def one(t: jax.Array, key: jax.Array, world: Tree) -> Rounds:
        own_keys, own = keys_of_round(key, t), environment(env)
        now = own.round(own_keys[0], world, t)
        rewards = jax.vmap(partial(own.reward, own_keys[2], world, now))(jnp.arange(model.n_arms))
        margins = None if require is None else true_margins(own, require, world, now)
        return Rounds(jnp.asarray(now.means, float), margins, model.request(now), rewards)

    times = jnp.int32(first) + jnp.arange(length, dtype=jnp.int32)
    return jax.vmap(jax.vmap(one, (None, 0, 0)), (0, None, None))(times, keys, worlds)


@compiled(runs_once=True)
def request_after(
    model: BoundModel, env: Tree, key: jax.Array, world: Tree, rounds: jax.Array
) -> Tree:
    """A request like the last round's but with fresh random numbers, in the stored types."""
    now = environment(env).round(jax.random.fold_in(key, rounds), world, rounds - 1)
    request = model.request(now)
    stored = {name: model.density.row[name] for name in request}
    return jax.tree.map(lambda leaf, x: jnp.asarray(x, leaf.dtype), stored, request)
