"""Plays runs with a live agent's own functions, for what the compiled loop does not do.

That is forgetting, weights and requirements. The environment is compiled, and has the same random
numbers as in the compiled loop.
"""

import time
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import decisions, fading, reading, updates
from ppl_bandits.agent.experiment import Experiment, Streams
from ppl_bandits.agent.setup import Bandit, Setup
from ppl_bandits.errors import InputError, SamplerError
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.simulation import loop, memory
from ppl_bandits.simulation.lockstep import Part
from ppl_bandits.simulation.spread import Tick

_LONGEST_BLOCK, _REWARDS_IN_A_BLOCK = 512, 2**16


def is_needed(setup: Setup, bandit: Bandit) -> bool:
    return setup.require is not None or bandit.history.is_weighted


class Ending(NamedTuple):
    key: jax.Array
    world: Tree
    bandit: Bandit


@compiled(static_argnums=())
def _begin(env: Tree, key: jax.Array, index: jax.Array) -> tuple[jax.Array, Tree]:
    return loop.world_of(env, key, index)


@compiled(static_argnums=(0, 1))
def _rounds(
    model: BoundModel, length: int, env: Tree, key: jax.Array, world: Tree, first: int
) -> Tree:
    """Some rounds' means and requests, and the reward that each arm would give in them."""

    def one(t: jax.Array) -> Tree:
        keys, own = loop.keys_of_round(key, t), loop.environment(env)
        now = own.round(keys[0], world, t)
        rewards = jax.vmap(partial(own.reward, keys[2], world, now))(jnp.arange(model.n_arms))
        return jnp.asarray(now.means, float), model.request(now), rewards

    return jax.vmap(one)(jnp.int32(first) + jnp.arange(length, dtype=jnp.int32))


class Hosted(NamedTuple):
    """A job that plays one run at a time, and records the regret after these `rounds`."""

    setup: Setup
    bandit: Bandit
    world: Tree
    key: np.ndarray
    rounds: np.ndarray
    keep: int

    def chunks(self, runs: int) -> list[range]:
        memory.check(0, 16 * (len(self.rounds) + len(self.setup.arms)), runs, "horizon")
        return [range(run, run + 1) for run in range(runs)]

    def _started(self, run: int) -> Experiment:
        streams = Streams.of(
            int(np.random.SeedSequence([*self.key.tolist(), run]).generate_state(1)[0])
        )
        own = self.bandit._replace(history=self.bandit.history.copy())
        # An example says that the shapes are settled.
        example = {"reward": own.model.density.blank()["reward"]}
        bandit, unwarned = (
            self.setup.restart(streams.entropy, own),
            np.zeros(own.model.n_arms, np.int32),
        )
        return Experiment(bandit, self.setup, example, {}, streams, unwarned, is_quiet=True)

    def __call__(self, chunk: range, device: Any, tick: Tick) -> Part:
        began, model, horizon = time.perf_counter(), self.bandit.model, self.rounds.item(-1)
        length = max(min(_LONGEST_BLOCK, _REWARDS_IN_A_BLOCK // model.n_arms), 1)
        key, world = _begin(self.world, self.key, chunk.start)
        _rounds(model, length, self.world, key, world, 0)
        now, regret = self._started(chunk.start), 0.0
        recorded: list[float] = []
        compiling = time.perf_counter() - began
        for first in range(0, horizon, length):
            block = jax.device_get(_rounds(model, length, self.world, key, world, first))
            for t in range(first, min(first + length, horizon)):
                try:
                    now, loss = _played(now, *(each(itemgetter(t - first), x) for x in block))
                except InputError as error:
                    where = f"In run {chunk.start}, round {t + 1}"
                    raise InputError(f"{where}, the environment gave bad data. {error}") from error
                except SamplerError as error:
                    raise SamplerError(f"In run {chunk.start}, round {t + 1}: {error}") from error
                regret += loss
                recorded += [regret] * (t + 1 == self.rounds.item(len(recorded)))
            tick(min(length, horizon - first) / horizon)
        records = np.array([recorded]), now.running.history.pulls[None], now.warned[None]
        ending = (
            Ending(key, world, fading.up_to_date(now).running) if chunk.start < self.keep else None
        )
        playing = time.perf_counter() - began - compiling
        return Part(records, ending, compiling, playing, now.n_changes)


def _played(
    now: Experiment, means: np.ndarray, given: Tree, rewards: Tree
) -> tuple[Experiment, float]:
    if not np.isfinite(best := means.max()):
        raise InputError("A mean is not finite.")
    context, arm_context = given.get("context"), given.get("arm_context")
    now, request = reading.request(now, context, arm_context)
    now, _, arm = decisions.decide_one(now, request, now.setup.arms.present)
    own = None if arm_context is None else each(itemgetter(arm), arm_context)
    row = {"reward": each(itemgetter(arm), rewards), "context": context, "arm_context": own}
    return updates.with_outcome(now, arm, row, 1.0), float(best - means[arm])
