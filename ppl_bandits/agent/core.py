"""One round of a bandit as pure functions. `Agent` and `simulate` both run exactly these."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._numerics import RunningSum, Tree
from ppl_bandits.agent.inputs import CONTEXTS
from ppl_bandits.langevin import problems
from ppl_bandits.model import contract, support
from ppl_bandits.model.rows import Store
from ppl_bandits.model.target import Density, Target
from ppl_bandits.policies.protocol import Evidence, Policy
from ppl_bandits.samplers.protocol import Sampler

# Bits beyond those of `problems`, for faults that stop a decision.
DRAW_NOT_FINITE = 1 << 28
VALUE_NOT_FINITE = 1 << 29
INELIGIBLE_CHOICE = 1 << 30
FATAL = DRAW_NOT_FINITE | VALUE_NOT_FINITE | INELIGIBLE_CHOICE

# Far from any small number that a policy may fold into the same key.
_FLOOR_KEY = 2**31 - 1


@jax.tree_util.register_static
class Static:
    """Makes a user's object a key for compiled code: by value if it is hashable, else by id."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key, self._hash = (type(value), value), hash(value)
        except TypeError:
            self._key, self._hash = (type(value), id(value)), id(value)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        # Hashes and ids mean nothing in another process.
        return Static, (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


class History(NamedTuple):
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

    @property
    def ledger(self) -> "History":
        """All but the buffers."""
        return self.with_buffers((None, None, None))

    def with_buffers(self, buffers: Tree) -> "History":
        data, counts, slots = buffers
        return self._replace(store=self.store._replace(data=data, counts=counts, slots=slots))


class Draw(NamedTuple):
    """`z` and `info` have an entry for each posterior; `values` and `faults`, for each arm.

    They are JAX arrays in compiled code, and NumPy arrays with leading axes of draws outside it.
    """

    z: Any
    info: dict[str, Any]
    values: Any
    faults: Any


@dataclass(frozen=True)
class Core:
    """Everything static about a bandit.

    `targets` and `chains` are stacked over posteriors: one for each arm, or a single joint one.
    A `request` is a dict with the `context` and each arm's `arm_context`, where the model has them.
    `indices` are the numbers by which a joint model knows the arms, if it also has removed ones.
    """

    density: Density
    n_arms: int
    joint: bool
    static_sampler: Static
    static_policy: Static
    floor: float = 0.0
    indices: tuple[int, ...] | None = None

    @property
    def sampler(self) -> Sampler:
        return self.static_sampler.value

    @property
    def policy(self) -> Policy:
        return self.static_policy.value

    @property
    def n_posteriors(self) -> int:
        return 1 if self.joint else self.n_arms

    def posterior_of(self, arm: Any) -> Any:
        return 0 * arm if self.joint else arm

    def over_posteriors(self, function: Callable[..., Tree], *stacked: Tree) -> Tree:
        if not self.joint:
            return jax.vmap(function)(*stacked)
        # Without vmap, the sampler's loops stay simple loops.
        result = function(*jax.tree.map(itemgetter(0), stacked))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

    def init(self, key: jax.Array, targets: Target) -> Tree:
        keys = jax.random.split(key, self.n_posteriors)
        return _firm_types(self.over_posteriors(self.sampler.init, keys, targets))

    def empty_history(self, capacity: int) -> History:
        row = self.density.row
        scalar_reward = getattr(row["reward"], "shape", None) == ()
        return History(
            store=Store.empty(row, self.n_posteriors, capacity),
            pulls=jnp.zeros(self.n_arms, jnp.int32),
            reward_sums=RunningSum.like(jnp.zeros(self.n_arms)) if scalar_reward else None,
        )

    def request(self, now: Any) -> Tree:
        """The contexts that the model takes, from an environment's round."""
        return {name: getattr(now, name) for name in CONTEXTS if name in self.density.row}

    def row(self, request: Tree, arm: jax.Array, reward: Tree) -> Tree:
        """The row that would record `reward` from `arm`, in the types that are stored."""
        index = arm if self.indices is None else jnp.array(self.indices)[arm]
        row = request | {"arm": index, "reward": reward}
        if "arm_context" in request:
            row["arm_context"] = jax.tree.map(itemgetter(arm), request["arm_context"])
        row = {name: row[name] for name in self.density.row}
        return jax.tree.map(lambda x, leaf: jnp.asarray(x, leaf.dtype), row, self.density.row)

    def values(self, targets: Target, z: jax.Array, request: Tree) -> jax.Array:
        def value(arm: jax.Array) -> jax.Array:
            posterior = 0 if self.joint else arm
            params = jax.tree.map(itemgetter(posterior), targets.params)
            row = self.row(request, arm, self.density.placeholder()["reward"])
            return contract.value(self.density, params, z[posterior], row)

        return jax.vmap(value)(jnp.arange(self.n_arms))

    def sample(
        self, key: jax.Array, chains: Tree, targets: Target, store: Store
    ) -> tuple[Tree, jax.Array, dict[str, jax.Array], jax.Array]:
        """Each posterior's next chain, its draw, what the sampler says of it, and its faults."""

        def one(key: jax.Array, chain: Tree, target: Target, posterior: jax.Array) -> Tree:
            chain, z, info = self.sampler.draw(key, chain, target, store.view(posterior))
            if jnp.shape(z) != (target.dim,):
                raise ValueError(
                    f"The sampler drew shape {jnp.shape(z)}, but z has shape ({target.dim},)."
                )
            faults = problems.pack(info) | jnp.where(jnp.isfinite(z).all(), 0, DRAW_NOT_FINITE)
            return chain, z, info, faults

        keys, posteriors = jax.random.split(key, self.n_posteriors), jnp.arange(self.n_posteriors)
        chains, z, info, faults = self.over_posteriors(one, keys, chains, targets, posteriors)
        return _firm_types(chains), z, info, faults

    def draw(
        self, key: jax.Array, chains: Tree, targets: Target, store: Store, request: Tree
    ) -> tuple[Tree, Draw]:
        chains, z, info, faults = self.sample(key, chains, targets, store)
        values = self.values(targets, z, request)
        return chains, Draw(z, info, values, faults | value_faults(values))

    def choose(
        self, key: jax.Array, state: Tree, history: History, draws: jax.Array, eligible: jax.Array
    ) -> tuple[Tree, jax.Array, jax.Array]:
        """The policy's next state, its choice from `draws` of the values, and any fault in that."""
        evidence = Evidence(draws, history.pulls, history.mean_rewards, eligible)
        state, arm = self.policy.choose(key, state, evidence)
        allowed = jnp.any(eligible & (jnp.arange(self.n_arms) == arm))
        fault = jnp.where(allowed, 0, INELIGIBLE_CHOICE)
        return _firm_types(state), jnp.asarray(arm, jnp.int32), fault

    def floored(self, key: jax.Array, arm: jax.Array, eligible: jax.Array) -> jax.Array:
        """Each eligible arm with chance `floor`, and otherwise `arm`."""
        if not self.floor:
            return arm
        place = jax.random.uniform(jax.random.fold_in(key, _FLOOR_KEY)) / self.floor
        reached = jnp.cumsum(eligible) > place
        return jnp.where(reached.any(), reached.argmax(), arm).astype(jnp.int32)

    def decide(
        self,
        key: jax.Array,
        state: tuple[Tree, Tree],
        targets: Target,
        history: History,
        request: Tree,
        eligible: jax.Array,
    ) -> tuple[tuple[Tree, Tree], jax.Array, jax.Array]:
        """The next chains and policy state, the chosen arm, and each arm's faults."""
        chains, policy_state = state
        keys = jax.random.split(key, self.policy.n_draws + 1)

        def draw(chains: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            chains, drawn = self.draw(key, chains, targets, history.store, request)
            return chains, (drawn.values, drawn.faults)

        if self.policy.n_draws == 1:
            chains, drawn = draw(chains, keys[1])
            draws, faults = jax.tree.map(itemgetter(None), drawn)
        else:
            chains, (draws, faults) = jax.lax.scan(draw, chains, keys[1:])
        faults = jnp.where(eligible, jnp.bitwise_or.reduce(faults, initial=0), 0)
        policy_state, arm, fault = self.choose(keys[0], policy_state, history, draws, eligible)
        return (chains, policy_state), self.floored(keys[0], arm, eligible), faults | fault

    def check(self, targets: Target, arm: jax.Array, row: Tree) -> tuple[jax.Array, jax.Array]:
        return support.check_row(self._target(targets, self.posterior_of(arm)), row)

    def record(self, history: History, arm: jax.Array, row: Tree, count: jax.Array) -> History:
        sums = history.reward_sums
        if sums is not None:
            added = jax.tree.map(itemgetter(arm), sums).add(1.0 * count * row["reward"])
            sums = _put(sums, arm, added)
        store = history.store.append(self.posterior_of(arm), row, count)
        # Otherwise XLA may fuse the write into a later read, and copy the whole store to do so.
        store = jax.lax.optimization_barrier(store)
        return History(store, history.pulls.at[arm].add(count), sums)

    def observe(
        self,
        key: jax.Array,
        chains: Tree,
        targets: Target,
        store: Store,
        posterior: jax.Array,
        added: tuple[jax.Array, jax.Array],
    ) -> Tree:
        """Tell one posterior's sampler of the rows and observations just `added` to the store."""
        index = 0 if self.joint else posterior
        chain = self.sampler.observe(
            key,
            jax.tree.map(itemgetter(index), chains),
            self._target(targets, posterior),
            store.view(posterior),
            store.newest(posterior, *added),
        )
        return _put(chains, index, chain)

    def observe_all(
        self, key: jax.Array, chains: Tree, targets: Target, store: Store, before: Store
    ) -> Tree:
        """Update every posterior that has gained rows since `before`."""
        sizes, totals = store.sizes - before.sizes, store.totals - before.totals
        (changed,) = jnp.nonzero(sizes, size=self.n_posteriors)

        def update(i: jax.Array, chains: Tree) -> Tree:
            posterior = changed[i]
            added = sizes[posterior], totals[posterior]
            own_key = jax.random.fold_in(key, posterior)
            return self.observe(own_key, chains, targets, store, posterior, added)

        return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), update, chains)

    def _target(self, targets: Target, posterior: jax.Array) -> Target:
        params, gamma = jax.tree.map(
            itemgetter(0 if self.joint else posterior), (targets.params, targets.gamma)
        )
        return replace(targets, params=params, gamma=gamma)


class Bandit(NamedTuple):
    """A bandit whose shapes are known. `state` is the chains and the policy's state."""

    core: Core
    targets: Target
    state: tuple[Tree, Tree]
    history: History

    def detached(self) -> "Bandit":
        """With rows of its own, since an update uses up the buffers that it writes to."""
        buffers = jax.device_put(self.history.buffers, may_alias=False)
        return self._replace(history=self.history.with_buffers(buffers))


def value_faults(values: Any) -> jax.Array:
    return jnp.where(jnp.isfinite(values), 0, VALUE_NOT_FINITE)


def _put(stacked: Tree, index: Any, entry: Tree) -> Tree:
    return jax.tree.map(lambda column, leaf: column.at[index].set(leaf), stacked, entry)


def _firm_types(tree: Tree) -> Tree:
    """Drop weak types, which would make the same state compile twice."""
    return jax.tree.map(
        lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf,
        jax.tree.map(jnp.asarray, tree),
    )
