"""Plays runs on the host with a live agent's own functions, a round of all of them at a time.

The runs are one experiment, whose history and posteriors hold those of each run. A round is a block
of decisions with one for each run, and then a batch of rows with one for each run.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree, bytes_of, each, is_key, on_host
from ppl_bandits.agent import decisions, guardrails, health, row_checks, updates
from ppl_bandits.agent.drawing import Requests
from ppl_bandits.agent.experiment import Experiment, Streams
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import arrays, runs
from ppl_bandits.data.rows import MAX_ROWS, bytes_per_row
from ppl_bandits.errors import InputError
from ppl_bandits.forgetting import fading
from ppl_bandits.langevin.problems import FATAL
from ppl_bandits.samplers import registry
from ppl_bandits.simulation import memory, worlds
from ppl_bandits.simulation.results import Ending
from ppl_bandits.simulation.spread import chunks_of

_MOST_RUNS = 128
# The world is made in blocks of rounds, of about so many bytes.
_LONGEST_BLOCK, _BYTES_IN_A_BLOCK = 128, 2**23
# The slots of a stack have room to spare, and the buffers of rows double as they grow.
_ROOM_FOR_STATE, _ROOM_FOR_ROWS = 3, 2


def is_needed(setup: Setup, bandit: Bandit, draws: bool) -> bool:
    """Whether the compiled loop could not play it. `draws` says whether the sampler is read."""
    if setup.require is not None or bandit.history.is_weighted or bandit.chooser.chances:
        return True
    return draws and not setup.capabilities.is_traceable


def chunks(
    setup: Setup,
    bandit: Bandit,
    count: int,
    rounds: int,
    result_bytes: int,
    length: str,
    keep: int = 0,
    is_delayed: bool = False,
) -> list[range]:
    """The runs that are played together. `length` names the option that sets their `rounds`.

    The endings of the first `keep` runs stay in memory.
    """
    history, evaluator = bandit.history, bandit.evaluator
    if history.total + rounds > MAX_ROWS:
        raise InputError(
            f"A run holds at most {MAX_ROWS:,} observations, not {history.total + rounds:,}."
        )
    pulled = np.ones(evaluator.model.n_posteriors)
    setup.check_state(evaluator, pulled)
    one = _ROOM_FOR_STATE * registry.state_bytes(setup.sampler, evaluator, pulled)
    one += _ROOM_FOR_ROWS * (history.size + rounds) * bytes_per_row(evaluator.row)
    memory.check(one, result_bytes + one * keep // count, count, length)
    holds_runs = setup.capabilities.begin is not None and not is_delayed
    return chunks_of(count, min(memory.fitting(one), _MOST_RUNS) if holds_runs else 1)


class Start(NamedTuple):
    """What every run begins from. The world is made for `width` runs at once, wanted or not.

    `delays` are the arms' mean delays, if rewards come late. Runs that `test_arms` play those that
    they are told to, whatever the requirement.
    """

    setup: Setup
    bandit: Bandit
    env: Tree
    key: np.ndarray
    width: int
    delays: np.ndarray | None
    test_arms: bool = False


class Runs:
    """A chunk of runs, which have all played `played` rounds. Only those `playing` go on.

    `violations` counts each one's pulls of arms that fail the requirement. If they test arms,
    `allowed` marks those that each may choose.
    """

    def __init__(self, start: Start, chunk: range) -> None:
        self._start, self._chunk, self.played = start, chunk, 0
        self.playing, model = np.arange(len(chunk)), start.bandit.model
        self._now = _side_by_side(start, chunk)
        self._changes = np.zeros(len(chunk), int)
        indices = chunk.start + np.arange(start.width, dtype=np.int32)
        self.keys, self.worlds = worlds.worlds_of(start.env, start.key, indices)
        round_bytes = start.width * model.n_arms * (bytes_of(model.density.row) + 8)
        self._length = min(max(_BYTES_IN_A_BLOCK // round_bytes, 1), _LONGEST_BLOCK)
        self._block = self._rounds()
        first = jax.tree.map(itemgetter(0), self._block)
        self.first_worth = guardrails.worth(first.means, first.margins)
        self.violations = np.zeros(len(chunk), int)
        self.allowed = np.ones(first.means.shape, bool) if start.test_arms else None
        self.first_requests = Requests({}, self._checked(first.request), len(chunk), self.playing)

    def _rounds(self) -> worlds.Rounds:
        given = self._start.env, self.keys, self.worlds, self.played
        block = worlds.rounds_from(
            self._start.bandit.model, self._length, self._start.setup.require, *given
        )
        return jax.tree.map(lambda x: np.asarray(x)[:, : len(self._chunk)], block)

    @property
    def now(self) -> Experiment:
        return self._now

    @property
    def recommending(self) -> Experiment:
        """With all that has been seen, for an answer that claims no guarantee."""
        return self._now.up_to_date()

    @property
    def changes(self) -> np.ndarray:
        """The number that each run has found."""
        return self._changes

    @property
    def pulls(self) -> np.ndarray:
        """By run and arm, with those that the agent had made before."""
        return self.now.running.history.pulls.reshape(len(self._chunk), -1)

    @property
    def faults(self) -> np.ndarray:
        return self.now.warned

    @np.errstate(all="ignore")
    def play_round(self) -> np.ndarray:
        """The regret of each playing run in its next round."""
        if not (t := self.played % self._length) and self.played:
            self._block = self._rounds()
        self.played += 1
        block, playing = self._block, self.playing
        own = itemgetter(t if len(playing) == len(self._chunk) else (t, playing))
        means, request = own(block.means), self._checked(each(own, block.request))
        if not np.isfinite(means).all():
            place = np.isfinite(means).all(axis=1).argmin()
            raise self._bad_data(arrays.RowError("A mean is not finite.", place))

        arms = self._served(request, each(own, block.rewards))
        served, margins = (np.arange(len(playing)), arms), None
        if block.margins is not None:
            margins = own(block.margins)
            self.violations[playing] += ~(margins[served] > 0)
        return guardrails.shortfalls(means, margins)[served]

    def _served(self, request: Tree, rewards: Tree) -> np.ndarray:
        """Each playing run's arm, once it has been learnt from. `rewards` has every arm's."""
        playing = self.playing
        allowed = None if self.allowed is None else self.allowed[playing]
        requests = Requests({}, request, len(playing), playing, allowed)
        decided = decisions.decide(self.now, requests, self.now.setup.arms.present)
        if decided.after.warned is not self.now.warned:
            self.stop_on_fault(decided.after.warned)
        arms, places = decided.arms, np.arange(len(playing))
        given = request | {"reward": each(itemgetter((places, arms)), rewards)}
        if "arm_context" in request:
            given["arm_context"] = each(itemgetter((places, arms)), request["arm_context"])
        self._learn(decided.after, arms, given)
        return arms

    def _checked(self, request: Tree) -> Tree:
        """A request for each run, in the stored types."""
        if not request:
            return request
        evaluator, n_arms = self._start.bandit.evaluator, self._start.bandit.model.n_arms
        checked = {}
        for name, part in request.items():
            rows_a_run = n_arms if name == "arm_context" else 1
            rows = (
                each(lambda x: x.reshape(-1, *x.shape[2:]), part) if name == "arm_context" else part
            )
            try:
                rows = arrays.conform(name, rows, evaluator.row[name], evaluator.keeps_nan)
            except arrays.RowError as error:
                raise self._bad_data(error, rows_a_run) from error
            checked[name] = jax.tree.map(lambda x, like: x.reshape(like.shape), rows, part)
        return checked

    def _learn(self, now: Experiment, arms: np.ndarray, given: Tree) -> None:
        evaluator = now.running.evaluator
        try:
            rows = row_checks.checked_rows(evaluator, arms, given)
        except arrays.RowError as error:
            raise self._bad_data(error) from error
        of_runs = self.playing * evaluator.model.n_arms + arms
        self._now = updates.with_rows(now, of_runs, rows, np.ones(len(arms), int), None)
        if found := self.now.n_changes - now.n_changes:
            np.add.at(self._changes, [change.run for change in self.now.changes[-found:]], 1)

    def _bad_data(self, error: arrays.RowError, rows_a_run: int = 1) -> InputError:
        run = self._chunk[self.playing[error.row // rows_a_run]]
        where = f"In run {run}, round {max(self.played, 1)}"
        return InputError(f"{where}, the environment gave bad data. {error.reason}")

    def stop_on_fault(self, faults: np.ndarray) -> None:
        for place in (faults & FATAL).any(axis=1).nonzero()[0][:1]:
            where = f", in run {self._chunk[place]} by round {self.played}"
            health.report(faults[place], self._start.setup.arms, where)

    def record(self, place: int, faults: np.ndarray) -> None:
        """Faults that one run has met outside its rounds."""
        warned = self.faults.copy()
        warned[place] |= faults
        self.stop_on_fault(warned)
        self._now = self.now._replace(warned=warned)

    def bandit_of(self, place: int) -> Bandit:
        """One run's, as a live agent would have it."""
        evaluator, history, posteriors, chooser = self.now.running
        own, count = runs.of_run(history, place), evaluator.model.n_posteriors
        posteriors = posteriors.regroup(evaluator, own, place * count + np.arange(count))
        chooser = chooser._replace(state=jax.tree.map(lambda x: on_host(x)[place], chooser.state))
        return fading.up_to_date(Bandit(evaluator, own, posteriors, chooser), self.now.setup.forget)

    def last_bandit_of(self, place: int) -> Bandit:
        """The same with all that it has seen, whether or not a verdict could read that."""
        return self.bandit_of(place)

    def ending(self, place: int) -> Ending:
        key, world = jax.tree.map(lambda x: on_host(x)[place], (self.keys, self.worlds))
        return Ending(key, world, self.last_bandit_of(place))


def stacked_states(state: Tree, runs: int) -> Tree:
    """A policy's state for each of so many runs."""
    return jax.tree.map(lambda x: (jnp if is_key(x) else np).stack([x] * runs), state)


def _side_by_side(start: Start, chunk: range) -> Experiment:
    (evaluator, history, posteriors, chooser), count = start.bandit, len(chunk)
    seed = np.random.SeedSequence([*start.key.tolist(), chunk.start]).generate_state(1, np.uint64)
    streams, history = Streams.of(seed.item()), runs.for_runs(history, count)
    states = stacked_states(chooser.state, count)
    posteriors = posteriors.fork(history, streams.entropy)
    bandit = Bandit(evaluator, history, posteriors, chooser._replace(state=states))
    faults = np.zeros((count, evaluator.model.n_arms), np.int32)
    return Experiment(bandit, start.setup, {}, {}, streams, faults)
