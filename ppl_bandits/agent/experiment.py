"""All that an agent knows, as one value. A call replaces it whole, or fails and leaves it."""

import contextlib
import copy
import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import rounding
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import arrays, frames
from ppl_bandits.data.arms import Label
from ppl_bandits.data.categories import Categories, with_codes
from ppl_bandits.delays.backlog import NO_BACKLOG, Backlog
from ppl_bandits.delays.estimate import Delays
from ppl_bandits.delays.young import Young
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.forgetting import fading
from ppl_bandits.forgetting.detection import Watch
from ppl_bandits.forgetting.neglect import Suspicions
from ppl_bandits.forgetting.watching import Change
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.model.contract import ShapeError
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.storage.events import Entry

_PROBED_ROWS = 256
_FEW_MISSING = 10


class Streams(NamedTuple):
    """An agent's random numbers, which are the only part of it that changes in place.

    Decisions use `acting`. Learning uses numbers that follow from `entropy` and from what has been
    learnt, so it has nothing to undo if it fails. Read-only methods use `read_only`.
    """

    entropy: int
    acting: np.random.Generator
    read_only: Stream
    is_seeded: bool

    @classmethod
    def of(cls, seed: int | None) -> "Streams":
        acting, read_only = Stream.spawn(seed, 2)
        return cls(acting.position[0], acting.generator(), read_only, seed is not None)

    def for_reading(self, seed: int | None) -> Stream:
        """The second of a seed's streams, so that an agent's own seed repeats no decision."""
        return self.read_only if seed is None else Stream.spawn(seed, 2)[1]


class Answers(NamedTuple):
    """With no default reward: the decisions that were reported, and those that expired."""

    reported: int = 0
    missing: int = 0

    @property
    def are_mostly_missing(self) -> bool:
        return self.missing > max(self.reported, _FEW_MISSING)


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
    set_aside
        What is wrong with each column of the first contexts that is left out for holding text.
    keeps_unread
        Whether its rows have the columns that the model does not read, for a later one that does.
        A stored agent leaves that to its ledger.
    awaits_shapes
        Whether it is to take the contexts' shapes from its ledger's first data, as all the
        processes of a stored agent do.
    learnt, unsuited
        The number of the ledger's events that it has learnt, and of those that it had to pass over.
    young, matured, backlog
        With a default reward, the parts that `maturing.py` describes. `matured` is None while
        `bandit` has no rows of young decisions.
    since
        None until an arm is forgotten. From then on a label may be given again, so each arm that
        is added has here the number of the first decision by id that can be its own.
    watches, suspicions, changes, n_changes
        What `forget="auto"` keeps for each posterior and for the arms, the latest changes, and a
        count that rises with each.
    """

    bandit: Bandit | None
    setup: Setup
    example: dict[str, Tree]
    columns: frames.Columns
    streams: Streams
    warned: np.ndarray
    shown: Tree = None
    categories: Categories = {}  # noqa: RUF012
    watches: dict[int, Watch] = {}  # noqa: RUF012
    suspicions: Suspicions = Suspicions()
    changes: tuple[Change, ...] = ()
    n_changes: int = 0
    is_quiet: bool = False
    set_aside: tuple[str, ...] = ()
    keeps_unread: bool = True
    awaits_shapes: bool = False
    learnt: int = 0
    unsuited: int = 0
    answers: Answers = Answers()
    young: Young | None = None
    matured: Bandit | None = None
    backlog: Backlog = NO_BACKLOG
    since: dict[Label, int] | None = None

    @classmethod
    def start(
        cls,
        setup: Setup,
        example: Mapping[str, Any],
        seed: int | None,
        categories: Categories,
    ) -> "Experiment":
        example = {name: frames.of_one_row(name, value) for name, value in example.items()}
        if (default := setup.terms.default_reward) is not None:
            example.setdefault("reward", each(np.nan_to_num, default))
        columns = {k: tuple(value) for k, value in example.items() if isinstance(value, Mapping)}
        if categories and set(CONTEXTS) & set(example):
            example = with_codes(categories, example, setup.family is not None)[1]
        declared, unwarned = (
            arrays.read_example(setup.model, example),
            np.zeros(len(setup.arms), np.int32),
        )
        now = cls(None, setup, declared, columns, Streams.of(seed), unwarned)
        return now._replace(categories=categories).with_no_young()

    def ready_if_shown(self) -> "Experiment":
        """A new one, with a bandit if its example leaves no context's shape in doubt."""
        if set(CONTEXTS) & set(self.setup.model.data_arguments) <= set(self.example):
            # With no example the reward's shape is a guess, and the first update may correct it.
            with contextlib.suppress(*(() if "reward" in self.example else (ShapeError,))):
                return self.ready({})
        return self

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

    @property
    def knows_rewards(self) -> bool:
        """Whether their shape is settled."""
        return "reward" in self.example or bool(self.bandit and self.bandit.history.total)

    @property
    def n_matured(self) -> float:
        """The number of decisions by id before the young ones."""
        return math.inf if self.young is None else self.young.first

    def has_arm_of(self, entry: Entry) -> bool:
        """Whether it has the arm of a decision, and not just a later one of the same label."""
        is_later = self.since and entry.number < self.since.get(entry.arm, 0)
        return entry.arm in self.setup.arms and not is_later

    def with_no_young(self) -> "Experiment":
        """Ready for a first decision by id."""
        timeout, default_reward, *_ = self.setup.terms
        if timeout is None or default_reward is None:
            return self
        return self._replace(young=Young(timeout, Delays.none(len(self.setup.arms))))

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
        if (
            theirs
            and ours is first
            and self.setup is before.setup
            and self.columns is before.columns
        ):
            shapes = {
                "columns": latest.columns,
                "shown": latest.shown,
                "set_aside": latest.set_aside,
            }
            return self._replace(bandit=theirs, warned=latest.warned, **shapes)  # type: ignore[arg-type]
        if not (ours and first and theirs and first.posteriors and theirs.posteriors):
            return self
        if not ours.evaluator is first.evaluator is theirs.evaluator:
            return self
        if self.setup is not before.setup or not (posteriors := ours.posteriors):
            return self
        # A matured bandit that serves again has no past in common with the one that did.
        if self.matured is not None or before.matured is None:
            posteriors = posteriors.merge(first.posteriors, theirs.posteriors)
        bandit = ours._replace(posteriors=posteriors, chooser=theirs.chooser)
        return self._replace(bandit=bandit, warned=latest.warned)

    def ready(self, seen: dict[str, Tree]) -> "Experiment":
        """With a bandit that can draw, which takes its shapes from `seen` if they are unsettled."""
        settled = self.knows_rewards or "reward" not in seen
        now = self if self.bandit is not None and settled else self._bound(seen)
        if now.running.posteriors is None:
            now = now.with_bandit(now.setup.restart(now.streams.entropy, now.running))
            rounding.check(now.setup, now.streams.entropy, now.running)
        return now

    def _bound(self, seen: dict[str, Tree]) -> "Experiment":
        seen = {name: x for name, x in seen.items() if name != "position"}
        seen, example = jax.tree.map(itemgetter(slice(_PROBED_ROWS)), seen), self.example
        if self.bandit is not None:
            # The first real rows probe the model again, and settle the reward's shape.
            stored = self.stored
            seen, example = (frames.as_stored(x, stored, self.columns) for x in (seen, example))
            arrays.check_contexts(seen, self.bandit.evaluator)
        if set(example) - set(seen) or "reward" in example:
            seen = jax.tree.map(itemgetter(slice(1)), seen) | example
        seen, evaluator = self._first_layout_that_runs(seen)
        if not self.keeps_unread and (columns := self._columns_read(evaluator)) != self.columns:
            narrowed = {name: frames.picked(name, x, columns) for name, x in seen.items()}
            return self._replace(columns=columns)._bound(narrowed)
        stored = {name: evaluator.row[name] for name in seen}
        with np.errstate(all="ignore"):
            shown = jax.tree.map(lambda x, to: np.nan_to_num(x[:1]).astype(to.dtype), seen, stored)
        now = self._replace(shown=shown)
        if self.bandit is not None and self.bandit.model == evaluator.model:
            return now
        bandit = self.setup.begin(self.streams.entropy, evaluator)
        rounding.check(self.setup, self.streams.entropy, bandit)
        return now.with_bandit(bandit)

    def _columns_read(self, evaluator: Evaluator) -> frames.Columns:
        """Without those that are neither read by name, nor declared."""

        def is_needed(name: str, key: Any) -> bool:
            is_read = evaluator.programs.reads(f"{name}[{key!r}]", self.setup.require)
            return is_read or key in self.categories

        found = dict(self.columns)
        for name in set(CONTEXTS) & found.keys() - self.example.keys():
            if isinstance(evaluator.row.get(name), dict):
                found[name] = tuple(x for x in found[name] if is_needed(name, x)) or found[name]
        return found

    def _first_layout_that_runs(self, seen: dict[str, Tree]) -> tuple[Tree, Evaluator]:
        errors = []
        for rows in frames.layouts(seen, self.columns, self.categories):
            # A vector would lack a column that was set aside, with nothing to show for it.
            if self.set_aside and any(
                type(rows[k]) is not type(seen[k]) for k in CONTEXTS if k in seen
            ):
                continue
            if "reward" not in self.example and "reward" not in self.columns:
                self.setup.refuse_needless_array(rows)
            try:
                return rows, self.setup.describe(rows, self.bandit and self.bandit.model.density)
            except ModelError as error:
                errors.append(error)
        # A layout whose shapes were right has failed for the real reason.
        failure = next((e for e in reversed(errors) if not isinstance(e, ShapeError)), errors[0])
        if self.set_aside and isinstance(failure, ShapeError):
            raise InputError(f"{self.set_aside[0]} The model does not run without it.") from failure
        raise failure
