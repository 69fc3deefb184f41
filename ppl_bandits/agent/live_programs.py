"""The core's round on packed state, as programs with few arguments and few results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, wraps
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import one_kernel
from ppl_bandits._numerics import Tree
from ppl_bandits.agent.core import Core, History, Static
from ppl_bandits.agent.inputs import CONTEXTS
from ppl_bandits.agent.packing import Layout, Parcels
from ppl_bandits.agent.programs import as_key
from ppl_bandits.model import support
from ppl_bandits.model.target import Target
from ppl_bandits.policies import Thompson
from ppl_bandits.samplers import SGLD, Exact


@dataclass(frozen=True)
class _OnWords:
    """A sampler whose state is packed, so that an update unpacks only the arm that it is for."""

    core: Core
    layout: Parcels

    def observe(self, key: jax.Array, words: Tree, *arguments: Any) -> Tree:
        before = self.layout.unpack(words)
        after = self.core.sampler.observe(key, before, *arguments)
        # As storing it among the other arms' states would.
        after = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), before, after)
        return self.layout.repack(words, before, after)

    def draw(self, key: jax.Array, words: Tree, *arguments: Any) -> Tree:
        before = self.layout.unpack(words)
        after, z, info = self.core.sampler.draw(key, before, *arguments)
        return self.layout.repack(words, before, jax.tree.map(jnp.asarray, after)), z, info


@dataclass(frozen=True)
class _Quick(_OnWords):
    """Observes a row if that is cheap. A flag says that it may try, and then that it did."""

    def observe(self, key: jax.Array, state: Tree, *arguments: Any) -> Tree:
        (words, wanted), (target, rows, _), sampler = state, arguments, self.core.sampler
        before = self.layout.unpack(words)
        if type(sampler) is Exact:
            after, done = super().observe(key, words, *arguments), wanted
        elif type(sampler) is SGLD and (quick := sampler._defer(before, target, rows)):
            after, done = self.layout.repack(words, before, quick[0]), wanted & quick[1]
        else:
            return words, False
        return jax.tree.map(partial(_chosen, done), after, words), done


def _chosen(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return old if new is old else jnp.where(condition, new, old)


@dataclass(frozen=True, eq=False)
class Form:
    """What is static. Equal forms are one object, so finding their compiled code hashes nothing."""

    core: Core
    chain: Parcels
    ledger: Layout

    def core_with(self, sampler: type[_OnWords]) -> Core:
        return replace(self.core, static_sampler=Static(sampler(self.core, self.chain)))

    @cached_property
    def deciding(self) -> Layout:
        """A key, the eligible arms and a request."""
        row, arms = self.placeholder, self.core.n_arms
        request = {name: row[name] for name in CONTEXTS if name in row}
        if "arm_context" in row:
            for_each = lambda x: np.broadcast_to(x, (arms, *x.shape))  # noqa: E731
            request["arm_context"] = jax.tree.map(for_each, row["arm_context"])
        return Layout.of((np.ones(2, np.uint32), np.ones(arms, bool), request))

    @cached_property
    def taking(self) -> Layout:
        """A key, an arm and a row; and if it draws ahead, the next decision's words."""
        ahead = np.ones(2 + self.core.n_arms if self.draws_ahead else 0, np.uint32)
        return Layout.of((np.ones(2, np.uint32), np.int32(0), self.placeholder, ahead))

    @cached_property
    def draws_ahead(self) -> bool:
        """Whether a decision is so cheap, and needs so little, that an update prepares the next."""
        core = self.core
        stateless = type(core.sampler) is Exact and type(core.policy) is Thompson
        return stateless and not set(CONTEXTS) & set(core.density.row)

    @cached_property
    def placeholder(self) -> Tree:
        return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self.core.density.row)

    def history(self, ledger: jax.Array, buffers: Tree) -> History:
        return self.ledger.unpack(ledger).with_buffers(buffers)


form_of = lru_cache(4096)(Form)


def _in_one_kernel(program: Callable[..., Tree]) -> Callable[..., Tree]:
    @wraps(program)
    def wrapped(form: Form, *arguments: Any) -> Tree:
        return one_kernel(partial(program, form), form.core.density.dim)(*arguments)

    return wrapped


@_in_one_kernel
def decide(
    form: Form, buffers: Tree, ledger: jax.Array, state: Tree, constants: Tree, given: jax.Array
) -> tuple[dict[int, jax.Array], Tree, jax.Array]:
    """The parcels that changed, the policy's state, and the arms' faults followed by the choice."""
    core, (key, eligible, request) = form.core_with(_OnWords), form.deciding.unpack(given)
    targets, history = Target(core.density, *constants), form.history(ledger, buffers)
    after, arm, faults = core.decide(as_key(key), state, targets, history, request, eligible)
    changed = {i: words for i, words in enumerate(after[0]) if words is not state[0][i]}
    return changed, after[1], jnp.append(faults, arm)


def record(
    form: Form, buffers: Tree, ledger: jax.Array, arms: jax.Array, rows: Tree, counts: jax.Array
) -> tuple[Tree, jax.Array]:
    def record_one(i: jax.Array, history: History) -> History:
        return form.core.record(history, arms[i], jax.tree.map(itemgetter(i), rows), counts[i])

    before = form.history(ledger, buffers)
    after = jax.lax.fori_loop(0, jnp.count_nonzero(counts), record_one, before)
    return after.buffers, form.ledger.pack(after.ledger)


@_in_one_kernel
def take(
    form: Form, buffers: Tree, ledger: jax.Array, words: Tree, constants: Tree, given: jax.Array
) -> tuple[Tree, jax.Array, Tree, jax.Array]:
    """Check and record a row. Last come its fault, whether the chains know it, and a decision."""
    core, one = form.core_with(_Quick), jnp.int32(1)
    key, arm, row, likely = form.taking.unpack(given)
    targets, posterior = Target(core.density, *constants), core.posterior_of(arm)
    fault, _ = core.check(targets, arm, row)
    after = core.record(form.history(ledger, buffers), arm, row, one)
    state = words, jnp.full(core.n_posteriors, fault == support.VALID)
    words, done = core.observe(as_key(key), state, targets, after.store, posterior, (one, one))
    ledger, result = form.ledger.pack(after.ledger), jnp.append(fault, done[posterior])
    if form.draws_ahead:
        decision = decide(form, after.buffers, ledger, (words, None), constants, likely)[2]
        result = jnp.append(result, decision)
    return after.buffers, ledger, words, result


@_in_one_kernel
def learn(
    form: Form,
    buffers: Tree,
    ledger: jax.Array,
    told: jax.Array,
    words: Tree,
    constants: Tree,
    key: jax.Array,
) -> Tree:
    core, targets = form.core_with(_OnWords), Target(form.core.density, *constants)
    store, before = (form.history(x, buffers).store for x in (ledger, told))
    return core.observe_all(as_key(key), words, targets, store, before)
