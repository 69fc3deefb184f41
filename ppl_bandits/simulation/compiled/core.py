"""One round of a bandit as pure JAX functions, and the passage to and from a live bandit."""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._numerics import RunningSum, Tree, is_key
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.arrays import in_precision
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import MAX_ROWS, Rows, Store
from ppl_bandits.errors import InputError
from ppl_bandits.langevin.problems import VALUE_NOT_FINITE
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.target import Target
from ppl_bandits.policies import choosing
from ppl_bandits.policies.protocol import Evidence, Policy
from ppl_bandits.samplers.mapped import Mapped
from ppl_bandits.samplers.posteriors import Traceable
from ppl_bandits.samplers.protocol import Sampler

# Far from any small number that a policy may fold into the same key.
_FLOOR_KEY = 2**31 - 1


class Record(NamedTuple):
    """A run's rows, and each arm's totals."""

    store: Store
    pulls: jax.Array
    reward_sums: RunningSum | None

    @property
    def mean_rewards(self) -> jax.Array | None:
        sums = self.reward_sums
        return None if sums is None else sums.value / jnp.maximum(self.pulls, 1)

    @property
    def buffers(self) -> Tree:
        """The arrays that grow with the rows."""
        return self.store.data, self.store.counts, self.store.slots

    def with_buffers(self, buffers: Tree) -> "Record":
        data, counts, slots = buffers
        return self._replace(store=self.store._replace(data=data, counts=counts, slots=slots))


@dataclass(frozen=True)
class Core:
    """Everything static about a simulated bandit."""

    mapped: Mapped
    static_policy: Static
    floor: float

    @property
    def model(self) -> BoundModel:
        return self.mapped.model

    @property
    def sampler(self) -> Sampler:
        return self.mapped.sampler

    @property
    def policy(self) -> Policy:
        return self.static_policy.value

    def draw(
        self, key: jax.Array, states: Tree, targets: Target, store: Store, request: Tree
    ) -> tuple[Tree, jax.Array, jax.Array, jax.Array]:
        """The samplers' next states, their draws, and each arm's value and faults."""
        states, z, _, faults = self.mapped.draw(key, states, targets, store)
        values = self.model.values(targets, z, request)
        return states, z, values, faults | jnp.where(jnp.isfinite(values), 0, VALUE_NOT_FINITE)

    def decide(
        self,
        key: jax.Array,
        state: tuple[Tree, Tree],
        targets: Target,
        record: Record,
        request: Tree,
    ) -> tuple[tuple[Tree, Tree], jax.Array, jax.Array]:
        """The samplers' and policy's next states, the chosen arm, and each arm's faults."""
        (states, policy_state), everyone = state, jnp.ones(self.model.n_arms, bool)
        keys = jax.random.split(key, self.policy.n_draws + 1)

        def draw(states: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            states, _, *drawn = self.draw(key, states, targets, record.store, request)
            return states, drawn

        if self.policy.n_draws == 1:
            states, drawn = draw(states, keys[1])
            draws, faults = jax.tree.map(itemgetter(None), drawn)
        else:
            states, (draws, faults) = jax.lax.scan(draw, states, keys[1:])
        evidence = Evidence(draws, record.pulls, record.mean_rewards, everyone)
        policy_state, arm, fault = choosing.choose(self.policy, keys[0], policy_state, evidence)
        if self.floor:
            uniform = jax.random.uniform(jax.random.fold_in(keys[0], _FLOOR_KEY))
            arm = choosing.floored(arm, uniform, self.floor * everyone).astype(jnp.int32)
        return (states, policy_state), arm, jnp.bitwise_or.reduce(faults, initial=0) | fault

    def recorded(self, record: Record, arm: jax.Array, row: Tree) -> Record:
        sums = record.reward_sums
        if sums is not None:
            added = jax.tree.map(itemgetter(arm), sums).add(1.0 * row["reward"])
            sums = jax.tree.map(lambda column, x: column.at[arm].set(x), sums, added)
        # XLA writes in place only after the draw's reads, so the place must seem to need the arm.
        store = record.store._replace(rows_used=record.store.rows_used + (arm < 0))
        store = store.append(self.model.posterior_of(arm), row, jnp.int32(1))
        # Otherwise XLA may fuse the write into a later read, and copy the whole store to do so.
        return Record(jax.lax.optimization_barrier(store), record.pulls.at[arm].add(1), sums)


@dataclass(frozen=True)
class _NoSampler:
    """Stands in for a sampler whose draws neither the policy nor a verdict would read."""

    def init(self, key: jax.Array, target: Target) -> None:
        return None

    def observe(self, key: jax.Array, state: None, target: Target, rows: Rows, new: Rows) -> None:
        return None

    def draw(self, key: jax.Array, state: None, target: Target, rows: Rows) -> Tree:
        return None, jnp.zeros(target.dim), {}


class Runnable(NamedTuple):
    """A bandit as compiled loops take it. `state` is the samplers' and the policy's."""

    core: Core
    targets: Target
    state: tuple[Tree, Tree]
    history: Record

    @classmethod
    def of(cls, setup: Setup, bandit: Bandit, rounds: int, draws: bool = True) -> "Runnable":
        """For runs of at most so many `rounds`. If nothing `draws`, they have no sampler."""
        sampler = setup.sampler if draws else _NoSampler()
        history, mapped = bandit.history, Mapped(bandit.model, Static(sampler))
        if history.total + rounds > MAX_ROWS:
            raise InputError(
                f"A run holds at most {MAX_ROWS:,} observations, not {history.total + rounds:,}."
            )
        setup.check_state(bandit.evaluator, np.ones(bandit.model.n_posteriors))
        core, usual = Core(mapped, bandit.chooser.static, setup.floor), jnp.result_type(float)
        targets = in_precision(bandit.evaluator.targets, usual)
        states = None
        if draws:
            assert isinstance(bandit.posteriors, Traceable)
            like = jax.eval_shape(lambda targets: mapped.init(jax.random.key(0), targets), targets)
            states = jax.tree.map(
                lambda x, to: x if is_key(x) else x.astype(to.dtype),
                bandit.posteriors.state(),
                like,
            )
        sums = None
        if history.reward_sums is not None:
            value = history.reward_sums.astype(usual)
            sums = RunningSum(value, (history.reward_sums - value).astype(usual))
        store = in_precision(history.store(), usual)
        record = Record(store, history.pulls.astype(np.int32), sums)  # type: ignore[arg-type]
        return cls(core, targets, (states, bandit.chooser.state), record)


def as_live(start: Bandit, state: tuple[Tree, Tree], record: Record) -> Bandit:
    """The bandit as a run from `start` has left it."""
    store, pulls, sums = jax.device_get(record)
    sums = sums and np.add(*sums, dtype=float)
    history = History.of_store(store, pulls.astype(np.int64), sums, start.model.joint)
    chooser = start.chooser._replace(state=state[1])
    assert isinstance(start.posteriors, Traceable)
    return Bandit(start.evaluator, history, start.posteriors.resumed(state[0]), chooser)
