"""Worlds in which an agent's own model is true, so that the truth is known."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent.access import experiment_of, require_agent, snapshot
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.envs.from_model import FromModel
from ppl_bandits.envs.ordering import in_order
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.simulation.simulate import fit_together


def own_world(
    agent: Agent, env: Environment | None, params: Mapping[str, Any] | None, stream: Stream
) -> tuple[Setup, Bandit, FromModel]:
    """The agent as it was before any data, and a world that draws rewards from its model.

    Contexts come from `env`, or else from the agent's rows.
    """
    require_agent(agent)
    if env is None:
        setup, bandit, sources = _resampled_contexts(agent)
    else:
        setup, bandit = fit_together(agent, env)
        if in_order(env, setup.arms.labels) is not env:
            raise InputError("This study needs the environment to list its arms as the agent does.")
        sources = {
            name: lambda key, name=name: getattr(_any_round(env, key), name)  # type: ignore[misc]
            for name in CONTEXTS
            if name in bandit.model.density.row
        }
    if setup.indices is not None:
        raise InputError(
            "This study starts from no data, where a joint model's removed arms have no place. "
            "Pass a new agent with the present arms."
        )
    example = {"reward": bandit.model.density.blank()["reward"]}
    try:
        world = FromModel(
            setup.model.function,
            setup.arms.labels,
            params=params,
            arm_params=setup.arm_params,
            example=example,
            categories={} if setup.family else {k: size - 1 for k, size in setup.model.levels},
            **sources,
        )
    except ModelError as error:
        raise ModelError(
            f"This study draws its data from the model, and cannot. {error}"
        ) from error
    # These studies judge the sampler on a steady world's whole posterior.
    setup = replace(setup, forget=None, require=None)
    return setup, setup.begin(stream.entropy(), bandit.evaluator), world


def _any_round(env: Environment, key: jax.Array) -> Tree:
    world_key, round_key = jax.random.split(key)
    return env.round(round_key, env.init(world_key), jnp.int32(0))


def _resampled_contexts(agent: Agent) -> tuple[Setup, Bandit, dict[str, Any]]:
    advice = "The agent has no rows to take contexts or shapes from. Pass an environment as env."
    if experiment_of(agent).bandit is None:
        raise InputError(advice)
    setup, bandit = snapshot(agent)
    held = [
        bandit.history.take(bandit.history.places(p))[0] for p in range(bandit.model.n_posteriors)
    ]
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), *held)
    sources, size = {k: rows[k] for k in CONTEXTS if k in rows}, len(jax.tree.leaves(rows)[0])
    if sources and not size:
        raise InputError(advice)

    def candidates(key: jax.Array) -> Tree:
        chosen = jax.random.randint(key, (len(setup.arms),), 0, size)
        return jax.tree.map(lambda column: jnp.asarray(column)[chosen], rows["arm_context"])

    return setup, bandit, sources | ({"arm_context": candidates} if "arm_context" in rows else {})
