"""The runs of `simulate`, on the host."""

import time
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._compile import compiling_time
from ppl_bandits.simulation.late import runs_of
from ppl_bandits.simulation.results import Simulated
from ppl_bandits.simulation.side_by_side import Start
from ppl_bandits.simulation.spread import Tick

_ROUNDS_A_TICK = 16


class Hosted(NamedTuple):
    """A job that records the regret after these `rounds`, and how the first `keep` runs end."""

    start: Start
    rounds: np.ndarray
    keep: int

    def __call__(self, chunk: range, device: Any, tick: Tick) -> Simulated:
        began, horizon = time.perf_counter(), self.rounds.item(-1)
        regret, recorded = np.zeros(len(chunk)), np.empty((len(self.rounds), len(chunk)))
        with compiling_time() as compiling:
            runs = runs_of(self.start, chunk)
            for record, stop in zip(recorded, self.rounds.tolist(), strict=True):
                while runs.played < stop:
                    regret += runs.play_round()
                    if runs.played % _ROUNDS_A_TICK == 0:
                        tick(len(chunk) * _ROUNDS_A_TICK / horizon)
                record[:] = regret
        tick(len(chunk) * (horizon % _ROUNDS_A_TICK) / horizon)
        seconds = compiling.seconds, time.perf_counter() - began - compiling.seconds
        endings = [runs.ending(place) for place, run in enumerate(chunk) if run < self.keep]
        return Simulated(
            recorded.T, runs.pulls, runs.faults, runs.changes, endings, *seconds, runs.violations
        )
