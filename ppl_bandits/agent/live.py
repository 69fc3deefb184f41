"""A bandit packed for serving, so that a decision or an update is one cheap compiled call."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import starmap
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import jitted
from ppl_bandits._numerics import Tree, select
from ppl_bandits.agent.core import Bandit, Core, History
from ppl_bandits.agent.packing import Layout
from ppl_bandits.agent.programs import as_key
from ppl_bandits.model import support
from ppl_bandits.model.target import Target


@dataclass(frozen=True, eq=False)
class _Form:
    """What is static. Equal forms are one object, so finding their compiled code hashes nothing."""

    core: Core
    state: Layout
    ledger: Layout

    @cached_property
    def placeholder(self) -> Tree:
        return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self.core.density.row)

    def history(self, ledger: jax.Array, buffers: Tree) -> History:
        return self.ledger.unpack(ledger).with_buffers(buffers)

    def packed_state(self, state: Tree) -> jax.Array:
        if Layout.of(state) != self.state:
            raise TypeError(
                "A sampler's or a policy's state must keep the shapes and types that init gave "
                f"it, but became {jax.tree.map(jax.typeof, state)!s:.500}."
            )
        return self.state.pack(state)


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


@dataclass(frozen=True)
class Packed:
    """`ledger` is the history but for its buffers, and `told` the ledger that the chains know."""

    form: _Form
    targets: Target
    state: jax.Array
    ledger: jax.Array
    told: jax.Array
    shelf: _Shelf

    @classmethod
    def of(cls, bandit: Bandit, told: History | None = None) -> "Packed":
        """It takes over the bandit's buffers."""
        core, targets, state, history = bandit
        form = _form(core, Layout.of(state), Layout.of(history.ledger))
        ledger, known = (form.ledger.pack(x.ledger, np) for x in (history, told or history))
        words, ledger, known = jax.device_put((form.state.pack(state, np), ledger, known))
        return cls(form, targets, words, ledger, known, _Shelf([(history.buffers,)]))

    @property
    def core(self) -> Core:
        return self.form.core

    @property
    def capacity(self) -> int:
        return self.shelf.buffers[1].shape[0]

    @cached_property
    def _unpacked(self) -> tuple[Tree, History]:
        return self.form.state.unpack(self.state, np), self.form.ledger.unpack(self.ledger, np)

    @property
    def bandit(self) -> Bandit:
        state, ledger = self._unpacked
        return Bandit(self.core, self.targets, state, ledger.with_buffers(self.shelf.buffers))

    def _with(self, state: jax.Array, ledger: jax.Array, told: jax.Array) -> "Packed":
        return Packed(self.form, self.targets, state, ledger, told, self.shelf)

    def decided(
        self, key: np.ndarray, request: Tree, eligible: np.ndarray
    ) -> tuple["Packed", int, np.ndarray]:
        """The bandit after a decision, the arm, and each arm's faults."""
        known = self.shelf.buffers, self.ledger, self.state, self.targets.params, self.targets.gamma
        state, result = jitted(_decide, static_argnums=0)(self.form, *known, key, request, eligible)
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
        known = self.ledger, self.told, self.state, self.targets.params, self.targets.gamma
        numbers = np.array([*key.tolist(), arm, count], np.uint32)
        ledger, state, fault = self.shelf.write(_learn, self.form, *known, numbers, row)
        return self._with(state, ledger, ledger), int(np.asarray(fault))


def _decide(
    form: _Form,
    buffers: Tree,
    ledger: jax.Array,
    words: jax.Array,
    params: Tree,
    gamma: jax.Array,
    key: jax.Array,
    request: Tree,
    eligible: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    targets, history = Target(form.core.density, params, gamma), form.history(ledger, buffers)
    state, arm, faults = form.core.decide(
        as_key(key), form.state.unpack(words), targets, history, request, eligible
    )
    return form.packed_state(state), jnp.append(faults, arm)


def _record(
    form: _Form, buffers: Tree, ledger: jax.Array, arms: jax.Array, rows: Tree, counts: jax.Array
) -> tuple[Tree, jax.Array]:
    def record_one(i: jax.Array, history: History) -> History:
        return form.core.record(history, arms[i], jax.tree.map(itemgetter(i), rows), counts[i])

    before = form.history(ledger, buffers)
    after = jax.lax.fori_loop(0, jnp.count_nonzero(counts), record_one, before)
    return after.buffers, form.ledger.pack(after.ledger)


def _learn(
    form: _Form,
    buffers: Tree,
    ledger: jax.Array,
    told: jax.Array,
    words: jax.Array,
    params: Tree,
    gamma: jax.Array,
    numbers: jax.Array,
    row: Tree,
) -> tuple[Tree, jax.Array, jax.Array, jax.Array]:
    """Single rows and batches share this program, since compiling `observe` takes seconds."""
    core, key, (arm, count) = form.core, as_key(numbers[:2]), numbers[2:].astype(jnp.int32)
    targets, before = Target(core.density, params, gamma), form.history(ledger, buffers)
    fault, _ = core.check(targets, arm, row)
    written = core.record(before, arm, row, count)
    kept = select((fault == support.VALID) & (count > 0), written.ledger, before.ledger)
    chains, policy_state = form.state.unpack(words)
    observe = partial(core.observe_all, key, chains, targets)
    chains = observe(kept.with_buffers(written.buffers).store, form.ledger.unpack(told).store)
    state = form.packed_state((chains, policy_state))
    return written.buffers, form.ledger.pack(kept), state, fault
