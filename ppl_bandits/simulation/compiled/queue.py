"""Feeds runs through the lanes, so that a few long ones do not hold up the rest."""

import math
import time
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, bytes_of
from ppl_bandits.data.arms import Arms
from ppl_bandits.simulation import memory
from ppl_bandits.simulation.compiled import lanes, loop
from ppl_bandits.simulation.compiled.core import Runnable
from ppl_bandits.simulation.compiled.faults import stop_on_fault
from ppl_bandits.simulation.compiled.stopping_checks import Lane
from ppl_bandits.simulation.plan import Plan
from ppl_bandits.simulation.results import Results, Searched
from ppl_bandits.simulation.spread import Tick, chunks_of


class _Pace(NamedTuple):
    """The lanes; and the cost of a lone run's round and of compiling, both in a lane's rounds.

    Lanes stand idle at the end of each chunk, so each is given at least `fewest` runs.
    """

    width: int
    alone: int
    compiling: int
    fewest: int


_EXACT, _CHAINS = _Pace(64, 2, 2_000_000, 32), _Pace(32, 4, 200_000, 4)
_ROUNDS = 64
_ROUNDS_ALONE = 1024
_CHUNKS, _MOST_A_LANE = 8, 64


class Queues:
    """Cuts the runs into `chunks`, and plays any of them through a queue of its own."""

    def __init__(
        self, bandit: Runnable, arms: Arms, env: Tree, plan: Plan, key: np.ndarray, runs: int
    ) -> None:
        self.bandit, self.arms, core = bandit, arms, bandit.core
        self.inputs = env, plan, lanes.Start(key, bandit.state, bandit.history)
        keeps_rows = lanes.keeps_rows(core, plan)
        room = plan.last_round if keeps_rows else core.model.n_posteriors + 1
        self.capacity = int(bandit.history.store.rows_used) + room
        self.pace = _CHAINS if keeps_rows else _EXACT

        one = jax.eval_shape(partial(lanes.begin.__wrapped__, 1, self.capacity, 0), *self.inputs)
        self.shapes = Results(one.outcome, one.truth, one.run.faults)
        memory.check(bytes_of(one), bytes_of(self.shapes), runs, "max_rounds or budget")
        self.width = min(runs, memory.side_by_side(bytes_of(one), self.pace.width))
        if keeps_rows and loop.effort_is_uneven(core):
            self.width = 1
        each = np.clip(math.ceil(runs / _CHUNKS / self.width), self.pace.fewest, _MOST_A_LANE)
        self.chunks = chunks_of(runs, int(each) * self.width)

    def __call__(self, chunk: range, device: Any, tick: Tick) -> Searched:
        return _Queue(self, chunk, device).drain(tick)


class _Queue:
    """Runs wait here for a lane."""

    def __init__(self, job: Queues, chunk: range, device: Any) -> None:
        self._job, self._chunk, self._compiling = job, chunk, 0.0
        self._targets, (self._env, self._plan, self._start) = jax.device_put(
            (job.bandit.targets, job.inputs), device
        )
        self._results = jax.tree.map(
            lambda x: np.zeros((len(chunk), *x.shape[1:]), x.dtype), job.shapes
        )

    def _advance(self, state: Lane, fresh: np.ndarray, rounds: int) -> Lane:
        core, targets = self._job.bandit.core, self._targets
        return lanes.advance(
            core, state, self._env, targets, self._plan, self._start, fresh, int(rounds)
        )

    def drain(self, tick: Tick) -> Searched:
        began, job, first = time.perf_counter(), self._job, self._chunk.start
        state = lanes.begin(job.width, job.capacity, first, self._env, self._plan, self._start)
        held, waiting = first + np.arange(job.width), min(first + job.width, self._chunk.stop)
        held[held >= waiting] = -1
        state, held = self._play(self._compiled_for(state, began), held, waiting, tick)
        for place, lane in enumerate(np.flatnonzero(held >= 0)):
            now, alone = time.perf_counter(), _lane(state, lane)
            self._play(alone if place else self._compiled_for(alone, now), held[[lane]], None, tick)
        playing = time.perf_counter() - began - self._compiling
        return Searched(self._results, self._compiling, playing)

    def _compiled_for(self, state: Lane, since: float) -> Lane:
        keep = np.full(len(state.rounds), lanes.KEEP, np.int32)
        state = jax.block_until_ready(self._advance(state, keep, 0))
        self._compiling += time.perf_counter() - since
        return state

    def _play(
        self, state: Lane, held: np.ndarray, waiting: int | None, tick: Tick
    ) -> tuple[Lane, np.ndarray]:
        """Play the runs `held`, then those from `waiting` on, until the rest are better off alone.

        Returns the lanes, and the run that is still in each, or -1. Nothing here reads the clock,
        so a seed always leads to the same programs and the same results.
        """
        job, chunk, width, idle = self._job, self._chunk, len(held), 0
        waiting = chunk.stop if waiting is None else waiting
        fresh = np.full(width, lanes.KEEP, np.int32)
        to_check = np.asarray(state.outcome.next_check) - np.asarray(state.rounds)
        first_check = int(self._plan.check_after(0))
        while (busy := held >= 0).any():
            few = np.count_nonzero(busy) * job.pace.alone <= width
            # One compilation serves every chunk.
            wasteful = idle * len(job.chunks) > job.pace.compiling
            if few and wasteful and (fresh == lanes.KEEP).all():
                break
            rounds = _ROUNDS if width > 1 else _ROUNDS_ALONE
            if self._plan.stopping.model is None:
                rounds = min(rounds, to_check[busy].min())
            state = self._advance(state, fresh, rounds)
            idle += rounds * int(np.count_nonzero(~busy))

            found = Results(state.outcome, state.truth, state.run.faults)
            found, played, row_faults = jax.device_get((found, state.rounds, state.run.row_fault))
            where = partial(_where, held[busy], played[busy])
            stop_on_fault(row_faults[busy], found.faults[busy], job.bandit, job.arms, where)
            ended = np.flatnonzero(busy & found.outcome.ended)
            for column, new in zip(*map(jax.tree.leaves, (self._results, found)), strict=True):
                column[held[ended] - chunk.start] = new[ended]
            tick(len(ended))

            refilled = ended[: chunk.stop - waiting]
            held[ended], fresh = -1, np.full(width, lanes.KEEP, np.int32)
            held[refilled] = fresh[refilled] = waiting + np.arange(len(refilled))
            waiting += len(refilled)
            to_check = np.where(fresh == lanes.KEEP, found.outcome.next_check - played, first_check)
        return state, held


@jax.jit
def _lane(state: Lane, index: Any) -> Lane:
    return jax.tree.map(itemgetter(index[None]), state)


def _where(runs: np.ndarray, rounds: np.ndarray, place: int) -> tuple[int, int]:
    return runs[place], rounds[place]
