"""The paper's SGLD on Figure 1, written on BlackJAX as its documentation advises."""

from collections.abc import Callable

import blackjax
import jax
import jax.numpy as jnp

MEANS = jnp.arange(1.0, 11.0)
PRIOR_MEAN, PRIOR_SD = 7.5, 2.0
STEPS, BATCH = 200, 32


def _arm_draw(key: jax.Array, position: jax.Array, rewards: jax.Array, n: jax.Array) -> tuple:
    size = jnp.maximum(n, 1)
    gradient = blackjax.sgmcmc.gradients.grad_estimator(
        lambda mean: -0.5 * ((mean - PRIOR_MEAN) / PRIOR_SD) ** 2,
        lambda mean, reward: -0.5 * (reward - mean) ** 2,
        size,
    )
    sgld = blackjax.sgld(gradient)
    chain_key, batch_key, noise_key = jax.random.split(key, 3)
    # Drawn for all steps at once, which is faster than one batch a step.
    batches = rewards[(jax.random.uniform(batch_key, (STEPS, BATCH)) * size).astype(jnp.int32)]

    def step(position: jax.Array, inputs: tuple) -> tuple:
        return sgld.step(inputs[0], position, inputs[1], 1 / (32 * size)), None

    position, _ = jax.lax.scan(step, position, (jax.random.split(chain_key, STEPS), batches))
    noise = jax.random.normal(noise_key)
    from_prior = PRIOR_MEAN + PRIOR_SD * noise
    draw = jnp.where(n > 0, position + noise / jnp.sqrt(size), from_prior)
    return jnp.where(n > 0, position, from_prior), draw


def figure_one(horizon: int) -> Callable[[jax.Array], jax.Array]:
    """A function from one key for each run to each run's final regret."""

    def play(state: tuple, key: jax.Array) -> tuple:
        positions, rewards, counts = state
        draw_key, reward_key = jax.random.split(key)
        keys = jax.random.split(draw_key, len(MEANS))
        positions, draws = jax.vmap(_arm_draw)(keys, positions, rewards, counts)
        arm = draws.argmax()
        rewards = rewards.at[arm, counts[arm]].set(MEANS[arm] + jax.random.normal(reward_key))
        return (positions, rewards, counts.at[arm].add(1)), MEANS.max() - MEANS[arm]

    def run(key: jax.Array) -> jax.Array:
        arms = len(MEANS)
        start = (jnp.zeros(arms), jnp.zeros((arms, horizon)), jnp.zeros(arms, jnp.int32))
        return jax.lax.scan(play, start, jax.random.split(key, horizon))[1].sum()

    return jax.vmap(run)
