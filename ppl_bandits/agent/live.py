"""A bandit packed for serving, so that a decision or an update is one cheap compiled call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, wraps
from itertools import starmap
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import jitted, one_kernel
from ppl_bandits._numerics import Tree, select
from ppl_bandits.agent.core import Bandit, Core, History, Static
from ppl_bandits.agent.inputs import CONTEXTS
from ppl_bandits.agent.packing import Layout, Parcels
from ppl_bandits.agent.programs import as_key
from ppl_bandits.model import support
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import SGLD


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
class _Deferring(_OnWords):
    """Lets a row wait. A flag beside the words says that it may try, and then that it did."""

    def observe(self, key: jax.Array, state: Tree, *arguments: Any) -> Tree:
        (words, wanted), (target, rows, _), sampler = state, arguments, self.core.sampler
        before = self.layout.unpack(words)
        if type(sampler) is not SGLD or (quick := sampler._defer(before, target, rows)) is None:
            return words, False
        waits = wanted & quick[1]
        return select(waits, self.layout.repack(words, before, quick[0]), words), waits


@dataclass(frozen=True, eq=False)
class _Form:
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
    def learning(self) -> Layout:
        """A key, an arm with its count, and a row."""
        return Layout.of((np.ones(2, np.uint32), np.ones(2, np.int32), self.placeholder))

    @cached_property
    def placeholder(self) -> Tree:
        return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self.core.density.row)

    def history(self, ledger: jax.Array, buffers: Tree) -> History:
        return self.ledger.unpack(ledger).with_buffers(buffers)


_form = lru_cache(4096)(_Form)


class _Shelf(list):
    """Holds the buffers of the rows, which compiled code uses up in writing to them.

    It writes only past their end, so the newest buffers also serve every earlier ledger.
    """

    @property
    def buffers(self) -> Tree:
        return self[-1][0]

    def write(self, program: Any, form: _Form, *arguments: Any) -> list[Any]:
        """Run a program that takes the buffers and returns them first. Returns the rest."""
        call = jitted(program, static_argnums=0, donate_argnums=1)
        # No bytecode runs between the call and the keeping of its result, so no interrupt can.
        self.extend(starmap(call, [(form, self.buffers, *arguments)]))
        buffers, *rest = self[-1]
        self[:] = [(buffers,)]
        return rest


@dataclass
class Packed:
    """`ledger` is the history but for its buffers, and `told` the ledger that the chains know.

    `state` is the chains, as parcels with a row for each posterior, and the policy's state.
    """

    form: _Form
    targets: Target
    state: tuple[list[jax.Array], Tree]
    ledger: jax.Array
    told: jax.Array
    shelf: _Shelf

    @classmethod
    def of(cls, bandit: Bandit, told: History | None = None) -> "Packed":
        """It takes over the bandit's buffers."""
        core, targets, (chains, policy_state), history = bandit
        form = _form(core, Parcels.of(chains), Layout.of(history.ledger))
        words = form.chain.pack(chains, core.n_posteriors)
        ledger, known = (form.ledger.pack(x.ledger, np) for x in (history, told or history))
        words, ledger, known = jax.device_put((words, ledger, known))
        shelf = _Shelf([(history.buffers,)])
        return cls(form, targets, (words, policy_state), ledger, known, shelf)

    @property
    def core(self) -> Core:
        return self.form.core

    @property
    def _constants(self) -> Tree:
        # As a `Target`, they would have their density compared at every call.
        return self.targets.params, self.targets.gamma

    @property
    def capacity(self) -> int:
        return self.shelf.buffers[1].shape[0]

    @cached_property
    def _unpacked(self) -> tuple[Tree, History]:
        return self.form.chain.unpack(self.state[0], np), self.form.ledger.unpack(self.ledger, np)

    @property
    def bandit(self) -> Bandit:
        chains, ledger = self._unpacked
        history = ledger.with_buffers(self.shelf.buffers)
        return Bandit(self.core, self.targets, (chains, self.state[1]), history)

    def _with(self, state: Tree, ledger: jax.Array, told: jax.Array) -> "Packed":
        return Packed(self.form, self.targets, state, ledger, told, self.shelf)

    def decided(
        self, key: np.ndarray, request: Tree, eligible: np.ndarray
    ) -> tuple["Packed", int, np.ndarray]:
        """The bandit after a decision, the arm, and each arm's faults."""
        known = self.shelf.buffers, self.ledger, self.state, self._constants
        given = self.form.deciding.pack_numbers((key, eligible, request))
        call = jitted(_decide, static_argnums=0)
        changed, policy_state, result = call(self.form, *known, given)
        state = [changed.get(i, words) for i, words in enumerate(self.state[0])], policy_state
        result = np.asarray(result)
        return self._with(state, self.ledger, self.told), int(result[-1]), result[:-1]

    def recorded(self, arms: np.ndarray, rows: Tree, counts: np.ndarray) -> "Packed":
        """With those of some checked rows that have a count. The chains do not know them yet."""
        (ledger,) = self.shelf.write(_record, self.form, self.ledger, arms, rows, counts)
        return self._with(self.state, ledger, self.told)

    def learnt(
        self, key: np.ndarray, arm: int = 0, row: Tree = None, count: int = 0
    ) -> tuple["Packed", int]:
        """With chains that know all rows, and `row` too unless the fault returned rules it out."""
        row = self.form.placeholder if row is None else row
        known = (self.ledger, self.told), self.state[0], self._constants
        given = self.form.learning.pack_numbers((key, (arm, count), row))
        ledger, words, fault = self.shelf.write(_learn, self.form, *known, given)
        return self._with((words, self.state[1]), ledger, ledger), int(np.asarray(fault))


def _in_one_kernel(program: Callable[..., Tree]) -> Callable[..., Tree]:
    @wraps(program)
    def wrapped(form: _Form, *arguments: Any) -> Tree:
        return one_kernel(partial(program, form), form.core.density.dim)(*arguments)

    return wrapped


@_in_one_kernel
def _decide(
    form: _Form, buffers: Tree, ledger: jax.Array, state: Tree, constants: Tree, given: jax.Array
) -> tuple[dict[int, jax.Array], Tree, jax.Array]:
    """The parcels that changed, the policy's state, and the arms' faults followed by the choice."""
    core, (key, eligible, request) = form.core_with(_OnWords), form.deciding.unpack(given)
    targets, history = Target(core.density, *constants), form.history(ledger, buffers)
    after, arm, faults = core.decide(as_key(key), state, targets, history, request, eligible)
    changed = {i: words for i, words in enumerate(after[0]) if words is not state[0][i]}
    return changed, after[1], jnp.append(faults, arm)


def _record(
    form: _Form, buffers: Tree, ledger: jax.Array, arms: jax.Array, rows: Tree, counts: jax.Array
) -> tuple[Tree, jax.Array]:
    def record_one(i: jax.Array, history: History) -> History:
        return form.core.record(history, arms[i], jax.tree.map(itemgetter(i), rows), counts[i])

    before = form.history(ledger, buffers)
    after = jax.lax.fori_loop(0, jnp.count_nonzero(counts), record_one, before)
    return after.buffers, form.ledger.pack(after.ledger)


@_in_one_kernel
def _learn(
    form: _Form, buffers: Tree, ledgers: Tree, words: Tree, constants: Tree, given: jax.Array
) -> tuple[Tree, jax.Array, Tree, jax.Array]:
    """Single rows and batches share this program, since compiling `observe` takes seconds."""
    (ledger, told), core = ledgers, form.core_with(_OnWords)
    buffers, ledger, words, fault, done = _take(form, buffers, ledger, words, constants, given)

    def observe(words: Tree) -> Tree:
        key, targets = as_key(form.learning.unpack(given)[0]), Target(core.density, *constants)
        stores = form.history(ledger, buffers).store, form.ledger.unpack(told).store
        return core.observe_all(key, words, targets, *stores)

    return buffers, ledger, jax.lax.cond(done, lambda words: words, observe, words), fault


@_in_one_kernel
def _take(
    form: _Form, buffers: Tree, ledger: jax.Array, words: Tree, constants: Tree, given: jax.Array
) -> tuple[Tree, jax.Array, Tree, jax.Array, jax.Array]:
    """Check and record a row. The last result says whether it waits, so that no more is needed."""
    core, (key, (arm, count), row) = form.core_with(_Deferring), form.learning.unpack(given)
    targets, before = Target(core.density, *constants), form.history(ledger, buffers)
    fault, _ = core.check(targets, arm, row)
    written, real = core.record(before, arm, row, count), (fault == support.VALID) & (count > 0)
    ledger = jnp.where(real, form.ledger.pack(written.ledger), ledger)
    state, posterior = (words, jnp.full(core.n_posteriors, real)), core.posterior_of(arm)
    words, waits = core.observe(key, state, targets, written.store, posterior, (count, count))
    return written.buffers, ledger, words, fault, waits[posterior]
