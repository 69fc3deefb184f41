"""All that an agent knows, as one value. A call replaces it whole, or fails and leaves it."""

import contextlib
import copy
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent.decision_log import DecisionLog, Terms
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import arrays, frames
from ppl_bandits.data.categories import Categories, with_codes
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.forgetting import fading
from ppl_bandits.forgetting.detection import Watch
from ppl_bandits.forgetting.watching import Change
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.model.contract import ShapeError
from ppl_bandits.model.evaluator import Evaluator

_PROBED_ROWS = 256


class Streams(NamedTuple):
    """An agent's random numbers, which are the only part of it that changes in place.

    Decisions use `acting`. Learning uses numbers that follow from `entropy` and from what has been
    learnt, so it has nothing to undo if it fails. Read-only methods use `read_only`.
    """

    entropy: int
    acting: np.random.Generator
    read_only: Stream

    @classmethod
    def of(cls, seed: int | None) -> "Streams":
        acting, read_only = Stream.spawn(seed, 2)
        return cls(acting.position[0], acting.generator(), read_only)

    def for_reading(self, seed: int | None) -> Stream:
        """The second of a seed's streams, so that an agent's own seed repeats no decision."""
        return self.read_only if seed is None else Stream.spawn(seed, 2)[1]


class Experiment(NamedTuple):
    """`bandit` is None until the data's shapes are known.

    Its posteriors are None after a change that needs them fitted again on all rows. That waits for
    their next use, so that several changes pay for it once.

    Attributes
    ----------
    bandit
        What has been learnt.
    example
        The row that the user declared, or parts of one.
    shown
        The row on which the model was checked, in the types that are stored.
    warned
        For each arm, the problems that decisions have already warned of, or if it `is_quiet`, met.
        A simulation has a row of them for each run.
    decisions
        Those that have an id. Like `streams`, they change in place.
    watches, changes, n_changes
        What `forget="auto"` keeps for each posterior, the latest changes, and a count that rises
        with each.
    """

    bandit: Bandit | None
    setup: Setup
    example: dict[str, Tree]
    columns: frames.Columns
    streams: Streams
    warned: np.ndarray
    shown: Tree = None
    categories: Categories = {}  # noqa: RUF012
    decisions: DecisionLog = DecisionLog(Terms())
    watches: dict[int, Watch] = {}  # noqa: RUF012
    changes: tuple[Change, ...] = ()
    n_changes: int = 0
    is_quiet: bool = False

    @classmethod
    def start(
        cls,
        setup: Setup,
        example: Mapping[str, Any],
        seed: int | None,
        categories: Categories,
        terms: Terms,
    ) -> "Experiment":
        example = {name: frames.of_one_row(name, value) for name, value in example.items()}
        if isinstance(terms.default_reward, dict):
            example.setdefault("reward", jax.tree.map(np.nan_to_num, terms.default_reward))
        columns = {k: tuple(value) for k, value in example.items() if isinstance(value, Mapping)}
        if categories and set(CONTEXTS) & set(example):
            example = with_codes(categories, example, setup.family is not None)[1]
        declared, unwarned = (
            arrays.read_example(setup.model, example),
            np.zeros(len(setup.arms), np.int32),
        )
        now = cls(None, setup, declared, columns, Streams.of(seed), unwarned)
        now = now._replace(categories=categories, decisions=DecisionLog(terms))
        if set(CONTEXTS) & set(setup.model.data_arguments) <= set(declared):
            # With no example the reward's shape is a guess, and the first update may correct it.
            with contextlib.suppress(*(() if "reward" in declared else (ShapeError,))):
                return now.ready({})
        return now

    @property
    def running(self) -> Bandit:
        if self.bandit is None:
            raise InputError(
                "The model's shapes are not known yet. Call select or update first, "
                "or give the agent an example."
            )
        return self.bandit

    @property
    def size(self) -> int:
        """The number of rows."""
        return 0 if self.bandit is None else self.bandit.history.size

    @property
    def stored(self) -> Tree:
        """The shapes and types of a row."""
        return self.running.evaluator.row

    def blank_request(self) -> Tree:
        """One of the right shapes, from the row that the model was checked on."""
        return {k: jax.tree.map(itemgetter(0), self.shown[k]) for k in CONTEXTS if k in self.shown}

    def with_bandit(self, bandit: Bandit) -> "Experiment":
        return Experiment(bandit, *self[1:])

    def up_to_date(self) -> "Experiment":
        """With the weights that are due, for a read-only method."""
        if self.setup.forget is None or self.bandit is None or self.bandit.posteriors is None:
            return self
        return self.with_bandit(fading.up_to_date(self.bandit, self.setup.forget))

    def with_own_streams(self) -> "Experiment":
        return self._replace(streams=copy.deepcopy(self.streams))

    def merged(self, before: "Experiment", latest: "Experiment") -> "Experiment":
        """This successor of `before`, with what decisions have meanwhile made of that."""
        ours, first, theirs = self.bandit, before.bandit, latest.bandit
        if not (ours and first and theirs and first.posteriors and theirs.posteriors):
            return self
        if not ours.evaluator is first.evaluator is theirs.evaluator:
            return self
        posteriors = ours.posteriors.merge(first.posteriors, theirs.posteriors)
        bandit = ours._replace(posteriors=posteriors, chooser=theirs.chooser)
        return self._replace(bandit=bandit, warned=latest.warned)

    def ready(self, seen: dict[str, Tree]) -> "Experiment":
        """With a bandit that can draw, which takes its shapes from `seen` if they are unsettled."""
        has_learnt = self.bandit is not None and self.bandit.history.total
        settled = has_learnt or "reward" in self.example or "reward" not in seen
        now = self if self.bandit is not None and settled else self._bound(seen)
        if now.running.posteriors is None:
            return now.with_bandit(now.setup.restart(now.streams.entropy, now.running))
        return now

    def _bound(self, seen: dict[str, Tree]) -> "Experiment":
        seen, example = jax.tree.map(itemgetter(slice(_PROBED_ROWS)), seen), self.example
        if self.bandit is not None:
            # The first real rows probe the model again, and settle the reward's shape.
            stored = self.stored
            seen, example = (frames.as_stored(x, stored, self.columns) for x in (seen, example))
            arrays.check_contexts(seen, self.bandit.evaluator)
        if set(example) - set(seen) or "reward" in example:
            seen = jax.tree.map(itemgetter(slice(1)), seen) | example
        seen, evaluator = self._first_layout_that_runs(seen)
        stored = {name: evaluator.row[name] for name in seen}
        with np.errstate(all="ignore"):
            shown = jax.tree.map(lambda x, to: np.nan_to_num(x[:1]).astype(to.dtype), seen, stored)
        now = self._replace(shown=shown)
        if self.bandit is not None and self.bandit.model == evaluator.model:
            return now
        return now.with_bandit(self.setup.begin(self.streams.entropy, evaluator))

    def _first_layout_that_runs(self, seen: dict[str, Tree]) -> tuple[Tree, Evaluator]:
        errors = []
        for rows in frames.layouts(seen, self.columns, self.categories):
            if "reward" not in self.example and "reward" not in self.columns:
                self.setup.refuse_needless_array(rows)
            try:
                return rows, self.setup.describe(rows, self.bandit and self.bandit.model.density)
            except ModelError as error:
                errors.append(error)
        # A layout whose shapes were right has failed for the real reason.
        raise next((e for e in reversed(errors) if not isinstance(e, ShapeError)), errors[0])
