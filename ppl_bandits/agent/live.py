"""A bandit packed for serving, so that a decision or an update is one cheap compiled call."""

from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any

import jax
import numpy as np

from ppl_bandits._compile import jitted
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import live_programs
from ppl_bandits.agent.core import Bandit, Core, History
from ppl_bandits.agent.live_programs import Form
from ppl_bandits.agent.packing import Layout, Parcels
from ppl_bandits.agent.streams import Stream
from ppl_bandits.model import support
from ppl_bandits.model.target import Target


class _Shelf(list):
    """Holds the buffers of the rows, which compiled code uses up in writing to them.

    It writes only past their end, so the newest buffers also serve every earlier ledger.
    """

    @property
    def buffers(self) -> Tree:
        return self[-1][0]

    def write(self, program: Any, form: Form, *arguments: Any) -> list[Any]:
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
    `ahead` is the words of a decision that has been prepared, and its result.
    """

    form: Form
    targets: Target
    state: tuple[list[jax.Array], Tree]
    ledger: jax.Array
    told: jax.Array
    shelf: _Shelf
    ahead: tuple[bytes, np.ndarray] | None = None

    @classmethod
    def of(cls, bandit: Bandit, told: History | None = None) -> "Packed":
        """It takes over the bandit's buffers."""
        core, targets, (chains, policy_state), history = bandit
        form = live_programs.form_of(core, Parcels.of(chains), Layout.of(history.ledger))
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

    def _with(self, state: Tree, ledger: jax.Array, told: jax.Array, ahead: Any = None) -> "Packed":
        return Packed(self.form, self.targets, state, ledger, told, self.shelf, ahead)

    def decided(
        self, key: np.ndarray, request: Tree, eligible: np.ndarray
    ) -> tuple["Packed", int, np.ndarray]:
        """The bandit after a decision, the arm, and each arm's faults."""
        given = self.form.deciding.pack_numbers((key, eligible, request))
        if self.ahead and self.ahead[0] == given.tobytes():
            return self, int(self.ahead[1][-1]), self.ahead[1][:-1]
        known = self.shelf.buffers, self.ledger, self.state, self._constants
        changed, policy_state, result = jitted(live_programs.decide, static_argnums=0)(
            self.form, *known, given
        )
        state = [changed.get(i, words) for i, words in enumerate(self.state[0])], policy_state
        result = np.asarray(result)
        return self._with(state, self.ledger, self.told), int(result[-1]), result[:-1]

    def recorded(self, arms: np.ndarray, rows: Tree, counts: np.ndarray) -> "Packed":
        """With those of some checked rows that have a count. The chains do not know them yet."""
        (ledger,) = self.shelf.write(
            live_programs.record, self.form, self.ledger, arms, rows, counts
        )
        return self._with(self.state, ledger, self.told)

    def taken(self, stream: Stream, arm: int, row: Tree, eligible: np.ndarray) -> "Packed | None":
        """With one more row, which the chains know. None if the model refuses it."""
        form, key = self.form, stream.take()
        likely = form.deciding.pack_numbers((stream.key, eligible, {})) if form.draws_ahead else ()
        given = form.taking.pack_numbers((key, arm, row, likely))
        known = self.ledger, self.state[0], self._constants
        ledger, words, result = self.shelf.write(live_programs.take, form, *known, given)
        result = np.asarray(result)
        if result[0] != support.VALID:
            return None
        if not result[1]:
            return self._with(self.state, ledger, self.told).learnt(key)
        return self._with((words, self.state[1]), ledger, ledger, (bytes(likely), result[2:]))

    def learnt(self, key: np.ndarray) -> "Packed":
        """With chains that know all rows."""
        known = self.shelf.buffers, self.ledger, self.told, self.state[0], self._constants
        words = jitted(live_programs.learn, static_argnums=0)(self.form, *known, key)
        return self._with((words, self.state[1]), self.ledger, self.ledger)
