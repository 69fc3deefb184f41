"""Feeds runs through the lanes, so that a few long ones do not hold up the rest."""

import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._numerics import Tree, bytes_of
from ppl_bandits.agent.arms import Arms
from ppl_bandits.agent.core import Bandit
from ppl_bandits.simulation import lanes, loop
from ppl_bandits.simulation.looks import Lane, Outcome, Plan
from ppl_bandits.simulation.simulate import MAX_BYTES, stop_on_fault

_LANE_BYTES = 2**30


class _Pace(NamedTuple):
    """The lanes; and the cost of a lone run's round and of compiling, both in a lane's rounds."""

    width: int
    alone: int
    compiling: int


_EXACT, _CHAINS = _Pace(64, 2, 2_000_000), _Pace(32, 4, 200_000)
_CHUNK = 64
_CHUNK_ALONE = 1024


class Results(NamedTuple):
    """Arrays with an entry for each run."""

    outcome: Outcome
    truth: Any
    faults: Any


class Queue:
    """Runs wait here for a lane. `compiling` and `playing` are the seconds spent on each."""

    def __init__(
        self, bandit: Bandit, arms: Arms, env: Tree, plan: Plan, key: np.ndarray, runs: int
    ) -> None:
        self._bandit, self._arms, self._runs = bandit, arms, runs
        self._start = lanes.Start(key, bandit.state, bandit.history)
        self._env, self._plan = jax.device_put((env, plan))
        core, self._looks_between_chunks = bandit.core, plan.stopping.model is None
        keeps_rows = lanes.keeps_rows(core, plan)
        room = plan.last_round if keeps_rows else core.n_posteriors + 1
        self._capacity = int(bandit.history.store.rows_used) + room
        self._pace = _CHAINS if keeps_rows else _EXACT

        one = jax.eval_shape(partial(self._begin, 1))
        self._width = min(runs, self._pace.width, max(_LANE_BYTES // bytes_of(one), 1))
        if keeps_rows and loop.effort_is_uneven(core):
            self._width = 1
        shapes = Results(one.outcome, one.truth, one.run.faults)
        _check_memory(bytes_of(one), bytes_of(shapes), runs)
        self.results = jax.tree.map(lambda x: np.zeros((runs, *x.shape[1:]), x.dtype), shapes)
        self.compiling = self.playing = 0.0

    def _begin(self, width: int) -> Lane:
        return lanes.begin(width, self._capacity, self._env, self._plan, self._start)

    def _advance(self, state: Lane, fresh: np.ndarray, rounds: int) -> Lane:
        core, targets = self._bandit.core, self._bandit.targets
        return lanes.advance(
            core, state, self._env, targets, self._plan, self._start, fresh, int(rounds)
        )

    def drain(self, tick: Callable[[int], None]) -> Results:
        began = time.perf_counter()
        state = self._compiled_for(self._begin(self._width), began)
        state, held = self._play(state, np.arange(self._width), self._width, tick)
        for place, lane in enumerate(np.flatnonzero(held >= 0)):
            now, alone = time.perf_counter(), _lane(state, lane)
            self._play(alone if place else self._compiled_for(alone, now), held[[lane]], None, tick)
        self.playing = time.perf_counter() - began - self.compiling
        return self.results

    def _compiled_for(self, state: Lane, since: float) -> Lane:
        keep = np.full(len(state.rounds), lanes.KEEP, np.int32)
        state = jax.block_until_ready(self._advance(state, keep, 0))
        self.compiling += time.perf_counter() - since
        return state

    def _play(
        self, state: Lane, held: np.ndarray, waiting: int | None, tick: Callable[[int], None]
    ) -> tuple[Lane, np.ndarray]:
        """Play the runs `held`, then those from `waiting` on, until the rest are better off alone.

        Returns the lanes, and the run that is still in each, or -1. Nothing here reads the clock,
        so a seed always leads to the same programs and the same results.
        """
        width, idle = len(held), 0
        waiting = self._runs if waiting is None else waiting
        fresh = np.full(width, lanes.KEEP, np.int32)
        to_look = np.asarray(state.outcome.next_look) - np.asarray(state.rounds)
        first_look = int(self._plan.look_after(0))
        while (busy := held >= 0).any():
            few = np.count_nonzero(busy) * self._pace.alone <= width
            if few and idle > self._pace.compiling and (fresh == lanes.KEEP).all():
                break
            rounds = _CHUNK if width > 1 else _CHUNK_ALONE
            if self._looks_between_chunks:
                rounds = min(rounds, to_look[busy].min())
            state = self._advance(state, fresh, rounds)
            idle += rounds * int(np.count_nonzero(~busy))

            found = Results(state.outcome, state.truth, state.run.faults)
            found, played, row_faults = jax.device_get((found, state.rounds, state.run.row_fault))
            where = partial(_where, held[busy], played[busy])
            stop_on_fault(row_faults[busy], found.faults[busy], self._bandit, self._arms, where)
            ended = np.flatnonzero(busy & found.outcome.ended)
            for column, new in zip(*map(jax.tree.leaves, (self.results, found)), strict=True):
                column[held[ended]] = new[ended]
            tick(len(ended))

            refilled = ended[: self._runs - waiting]
            held[ended], fresh = -1, np.full(width, lanes.KEEP, np.int32)
            held[refilled] = fresh[refilled] = waiting + np.arange(len(refilled))
            waiting += len(refilled)
            to_look = np.where(fresh == lanes.KEEP, found.outcome.next_look - played, first_look)
        return state, held


@jax.jit
def _lane(state: Lane, index: Any) -> Lane:
    return jax.tree.map(itemgetter(index[None]), state)


def _where(runs: np.ndarray, rounds: np.ndarray, place: int) -> tuple[int, int]:
    return runs[place], rounds[place]


def _check_memory(lane: int, result: int, runs: int) -> None:
    limit = f"the limit is {MAX_BYTES // 2**30} GiB"
    if lane > MAX_BYTES:
        raise ValueError(
            f"One run could hold {lane / 2**30:,.1f} GiB, and {limit}. Lower max_rounds or budget."
        )
    if result * runs > MAX_BYTES:
        raise ValueError(
            f"The results would take {result * runs / 2**30:,.1f} GiB, and {limit}. "
            f"{MAX_BYTES // result:,} runs fit in one call."
        )
