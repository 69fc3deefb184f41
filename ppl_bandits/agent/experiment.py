"""All that an agent knows, as one value. A call replaces it whole, or fails and leaves it."""

import contextlib
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._numerics import Tree
from ppl_bandits.agent import frames, inputs
from ppl_bandits.agent.core import Bandit, Core
from ppl_bandits.agent.live import Packed
from ppl_bandits.agent.setup import Setup
from ppl_bandits.agent.streams import Stream
from ppl_bandits.errors import ModelError
from ppl_bandits.model.contract import ShapeError
from ppl_bandits.model.target import Target

_PROBED_ROWS = 256


class Experiment(NamedTuple):
    """`held` is the bandit in the form last needed, or None until the data's shapes are known.

    Its chains are None after a change that needs them started again on all rows. That waits for
    their next use, so that several changes pay for it once.

    Attributes
    ----------
    example
        The row that the user declared, or parts of one.
    shown
        The row on which the model was checked, in the types that are stored.
    size, total
        The numbers of rows and of observations.
    warned
        For each arm, the problems that decisions have already warned of.
    """

    setup: Setup
    example: dict[str, Tree]
    columns: frames.Columns
    acting: Stream
    looking: Stream
    warned: np.ndarray
    held: Bandit | Packed | None = None
    shown: Tree = None
    size: int = 0
    total: int = 0

    @classmethod
    def start(cls, setup: Setup, example: Mapping[str, Any], seed: int | None) -> "Experiment":
        example = {name: frames.of_one_row(name, value) for name, value in example.items()}
        columns = {k: tuple(value) for k, value in example.items() if isinstance(value, Mapping)}
        declared = inputs.read_example(setup.model, example)
        acting, looking = Stream.spawn(seed, 2)
        now = cls(setup, declared, columns, acting, looking, np.zeros(len(setup.arms), np.int32))
        if set(inputs.CONTEXTS) & set(setup.model.data_arguments) <= set(declared):
            # With no example the reward's shape is a guess, and the first update may correct it.
            with contextlib.suppress(*(() if "reward" in declared else (ShapeError,))):
                return now.ready({})
        return now

    @property
    def bandit(self) -> Bandit | None:
        return self.held.bandit if isinstance(self.held, Packed) else self.held

    @property
    def running(self) -> Bandit:
        if (bandit := self.bandit) is None:
            raise ValueError(
                "The model's shapes are not known yet. Call select or update first, "
                "or give the agent an example."
            )
        return bandit

    @property
    def packed(self) -> Packed:
        return self.held if isinstance(self.held, Packed) else Packed.of(self.running)

    @property
    def stored(self) -> Tree:
        """The shapes and types of a row."""
        return (self.held or self.running).core.density.row

    def serving(self) -> "Experiment":
        """The same experiment, packed if it can be. It stays whole when a successor writes rows."""
        if isinstance(self.held, Bandit) and self.held.state[0] is not None:
            return self._replace(held=self.packed)
        return self

    def look(self, seed: int | None) -> Stream:
        return self.looking if seed is None else Stream.spawn(seed, 1)[0]

    def ready(self, seen: dict[str, Tree]) -> "Experiment":
        """With a bandit that can draw, which takes its shapes from `seen` if they are unsettled."""
        settled = self.size or "reward" in self.example or "reward" not in seen
        now = self if self.held is not None and settled else self._bound(seen)
        if isinstance(now.held, Bandit) and now.held.state[0] is None:
            return now._replace(held=now._restarted(now.held))
        return now

    def _restarted(self, bandit: Bandit) -> Packed:
        """As `Setup.restart`, but by the program that updates will need anyway."""
        key, (core, targets, (_, policy_state), history) = self.acting.first_key, bandit.detached()
        fresh = self.setup.begin(key, core, targets)
        bandit = Bandit(core, targets, (fresh.state[0], policy_state), history)
        packed = Packed.of(bandit, told=fresh.history)
        return packed.learnt(~key) if self.size else packed

    def _bound(self, seen: dict[str, Tree]) -> "Experiment":
        seen, example = jax.tree.map(itemgetter(slice(_PROBED_ROWS)), seen), self.example
        if self.held is not None:
            # The first real rows probe the model again, and settle the reward's shape.
            stored = self.stored
            seen, example = (frames.as_stored(x, stored, self.columns) for x in (seen, example))
            inputs.check_contexts(seen, stored)
        if set(example) - set(seen) or "reward" in example:
            seen = jax.tree.map(itemgetter(slice(1)), seen) | example
        seen, core, targets = self._first_layout_that_runs(seen)
        stored = {name: core.density.row[name] for name in seen}
        with np.errstate(all="ignore"):
            shown = jax.tree.map(lambda x, to: np.nan_to_num(x[:1]).astype(to.dtype), seen, stored)
        now = self._replace(shown=shown)
        if self.held is not None and self.held.core == core:
            return now
        return now._replace(held=self.setup.begin(self.acting.first_key, core, targets))

    def _first_layout_that_runs(self, seen: dict[str, Tree]) -> tuple[Tree, Core, Target]:
        errors = []
        for rows in frames.layouts(seen, self.columns):
            if "reward" not in self.example and "reward" not in self.columns:
                self.setup.refuse_needless_array(rows)
            try:
                return rows, *self.setup.describe(rows)
            except ModelError as error:
                errors.append(error)
        # A layout whose shapes were right has failed for the real reason.
        raise next((e for e in reversed(errors) if not isinstance(e, ShapeError)), errors[0])
