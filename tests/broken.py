"""Samplers of a unit Gaussian arm under a Normal(0, 1) prior that are wrong in known ways."""

import jax
import jax.numpy as jnp

import ppl_bandits as pb

FAULTS = {"shift": 0.0, "width": 1.0, "memory": 0.0, "heed": 1.0, "lag": 0.0}


def model(reward, shift, width, memory, heed, lag):
    pb.families.Gaussian()(reward)


class Faulty:
    """Its faults arrive as arm_params, so that all of them share one compilation."""

    def init(self, key, target):
        return jnp.zeros(()), jax.random.normal(key, (1,)), jnp.zeros(())

    def observe(self, key, state, target, rows, new):
        total = state[0] + new.sum(lambda data, counts: jnp.sum(counts * data["reward"]), 8)
        return total, state[1], target.params["lag"]

    def draw(self, key, state, target, rows):
        (total, noise, behind), fault = state, target.params
        fresh = jax.random.normal(key, (1,))
        noise = fault["memory"] * noise + jnp.sqrt(1 - fault["memory"] ** 2) * fresh
        precision = 1 + fault["heed"] * rows.total
        error = fault["shift"] + behind + fault["width"] * noise
        z = fault["heed"] * total / precision + error / jnp.sqrt(precision)
        return (total, noise, jnp.zeros(())), z, {}


SAMPLER = Faulty()


def agent(arms=2, **faults):
    """A fault is a number, or one for each arm."""
    params = {k: jnp.broadcast_to(jnp.array(v, float), (2,)) for k, v in (FAULTS | faults).items()}
    return pb.Agent(model, arms, sampler=SAMPLER, arm_params=params, seed=0)
