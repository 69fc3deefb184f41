"""Plays a chunk of runs that all have the same length."""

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
from ppl_bandits.simulation.compiled import loop
from ppl_bandits.simulation.compiled.core import Record, Runnable
from ppl_bandits.simulation.compiled.faults import stop_on_fault
from ppl_bandits.simulation.results import Simulated
from ppl_bandits.simulation.spread import Tick, chunks_of

_SECONDS_A_CALL = 0.25


class Final(NamedTuple):
    """A run as the loop has left it."""

    key: jax.Array
    world: Tree
    state: tuple[Tree, Tree]
    history: Record


class Lockstep(NamedTuple):
    """Every chunk plays `width` runs, wanted or not, so that one program serves them all."""

    bandit: Runnable
    arms: Arms
    world: Tree
    key: np.ndarray
    horizon: int
    stride: int
    keep: int
    width: int = 1

    @property
    def _lengths(self) -> tuple[int, int]:
        """Of a run's record of regret, and of its rows."""
        capacity = int(self.bandit.history.store.rows_used) + self.horizon
        return math.ceil(self.horizon / self.stride), capacity

    def chunks(self, runs: int) -> list[range]:
        core, _, state, history = self.bandit
        begin = partial(loop.begin.__wrapped__, 1, *self._lengths, 0)
        one = jax.eval_shape(begin, self.world, self.key, state, history)
        # The regret ends up in float64, beside the chunks that it is joined from.
        result = 4 * bytes_of(one.recorded_regret) + 2 * bytes_of((history.pulls, one.faults))
        memory.check(bytes_of(one), result + bytes_of(one) * self.keep // runs, runs, "horizon")
        return chunks_of(
            runs, 1 if loop.effort_is_uneven(core) else memory.side_by_side(bytes_of(one), 128)
        )

    def __call__(self, chunk: range, device: Any, tick: Tick) -> Simulated:
        core, real = self.bandit.core, len(chunk)
        world, targets, *start = jax.device_put((self.world, *self.bandit[1:]), device)

        def advance(runs: loop.Run, first: int, stop: int) -> tuple[loop.Run, float]:
            began = time.perf_counter()
            runs = loop.advance(core, world, runs, targets, first, stop, self.stride)
            of_rows, faults = (x[:real] for x in jax.device_get((runs.row_fault, runs.faults)))
            stop_on_fault(of_rows, faults, self.bandit, self.arms, lambda i: (chunk[i], stop))
            return runs, time.perf_counter() - began

        runs = loop.begin(self.width, *self._lengths, chunk.start, world, self.key, *start)
        runs, compiling = advance(runs, 0, 0)
        played, stretch, playing = 0, 1, 0.0
        while played < self.horizon:
            length = min(stretch, self.horizon - played)
            runs, seconds = advance(runs, played, played + length)
            played, playing = played + length, playing + seconds
            tick(real * length / self.horizon)
            stretch *= int(np.clip(_SECONDS_A_CALL / seconds, 1, 8))

        records = runs.recorded_regret, runs.history.pulls, runs.faults
        regret, pulls, faults = (np.array(x[:real]) for x in jax.device_get(records))
        finals, wanted = [], min(self.keep - chunk.start, real)
        if wanted > 0:
            every = jax.device_get(Final(runs.key, runs.world, runs.state, runs.history))
            finals = [jax.tree.map(itemgetter(place), every) for place in range(wanted)]
        return Simulated(regret, pulls, faults, np.zeros(real, int), finals, compiling, playing)
