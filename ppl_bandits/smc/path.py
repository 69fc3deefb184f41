"""One pool's way to the posterior of all its rows: block after block, and each block in stages.

This is the bookkeeping. `tempering` does the arithmetic, for the paths of a batch together.
"""

from functools import partial

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.trajectory import MAX_STEPS
from ppl_bandits.smc import control_variate, improper
from ppl_bandits.smc.adaptation import Goal
from ppl_bandits.smc.allowance import Allowance
from ppl_bandits.smc.control_variate import MOST_GROWTH, Estimate, Tempered, saves
from ppl_bandits.smc.move import MoveStats
from ppl_bandits.smc.pool import Pool, Recipe
from ppl_bandits.smc.source import Source

# A load comes in blocks, each of which makes the rows up to four times as many.
_FIRST_BLOCK, _BLOCK_GROWTH = 1023, 4
# A pool with several modes begins again until so many rows have weighed them.
_MOST_WEIGHING = 4096
# The reference points are renewed when the pool has drifted this many sd from them.
_MOST_DRIFT, _DRIFT_BETWEEN_STAGES = 1.0, 3.0
_FINAL_AUDITS = 3
# The most gradients of an update's last move, while its pool has few rows.
_GRADIENTS_ON_FEW_ROWS = 400
# A move that takes so many trajectories may be held up by scattered chains.
_MANY_TRAJECTORIES, _FEWEST_TO_SCATTER = 8, 8
_SCATTERED = problems.BITS["scattered"]


class Path:
    """The pool has the likelihood of its own rows, and of those up to `stop` to the `power`.

    While it `is_bridging`, the prior has that power too, and the starting law the rest. A path with
    `patience` above 1 keeps ageing reference points for longer, since new ones read all rows.
    """

    def __init__(self, pool: Pool, source: Source, recipe: Recipe, patience: float = 1.0) -> None:
        self.z, self.weights, self.rows, self.stats = pool.z, pool.weights, pool.rows, pool.stats
        self._modes_weighed, self.next_search = pool.modes_weighed, pool.next_search
        self.source, self._recipe, self._patience = source, recipe, patience
        self.needs_start = not self.rows or bool(self.stats.problems & problems.CHAINS_ASTRAY)
        # Early rows can lead chains to where no move gets them out, and a load would not go there.
        has_doubled = self.rows.bit_length() < source.size.bit_length()
        self.needs_start |= has_doubled and bool(problems.has(self.stats.problems, "slow_mixing"))
        self._is_new, self._allowance = self.needs_start, Allowance(source)
        self._reference = None
        if pool.reference and not self.needs_start:
            self._reference = control_variate.aged(pool.reference, source)
        self.stop, self.power, self.is_bridging, self.is_finished = self.rows, 0.0, False, False
        self.needs_block, self._old, self._new = True, Estimate(), Estimate()
        self._has_moved, self._has_leapt, self._audits = False, False, 0
        self._has_been_lost, self._is_reweighing, self._first_block = False, False, _FIRST_BLOCK

    def start(self, z: np.ndarray) -> None:
        """Begin from draws of the starting law."""
        source, blank = self.source, self._recipe.unstarted()
        self.z, self.weights, self.rows = z, blank.weights, 0
        self.stats, self.next_search = blank.stats._replace(problems=0), blank.next_search
        self._reference, self._modes_weighed, self.power, self._has_moved = None, 0, 0.0, False
        self.is_bridging = not (source.model.density.prior_can_be_drawn and source.gamma == 1)
        self.needs_start, self.needs_block = False, True
        self.is_finished = not (source.size or self.is_bridging)

    def begin_block(self) -> None:
        """Choose the rows that come next, unless some are part way in, and audit the estimates."""
        source, self.needs_block = self.source, False
        if not self.power:
            self.stop = self._end_of_next_block()
        # A pool that still follows the prior is too wide for any quadratic.
        if self.rows and self._is_stale():
            assert self._recipe.first_batch is not None
            given = self.z, self.weights, self.rows, self._recipe.first_batch
            self._reference = control_variate.renewed(self._reference, source, *given)
        self._old, self._new = self.own_estimate(), self._block_estimate()

    def _end_of_next_block(self) -> int:
        source, stop = self.source, self.source.size
        most = max(_BLOCK_GROWTH * (self.rows + 1), self._first_block)
        # If the posterior of the first rows was improper, that of all rows may not be.
        was_improper = self._has_been_lost and source.model.density.flat_sites
        if stop <= most or was_improper or source.cost(0, stop) <= _FIRST_BLOCK // _BLOCK_GROWTH:
            return stop
        while stop > most:
            stop //= _BLOCK_GROWTH
        return stop

    def _is_stale(self) -> bool:
        """Whether a batch would save work, but there are no reference points fit for it."""
        batch, reference = self._recipe.first_batch, self._reference
        if batch is None or not saves(batch, self.stop):
            return False
        if not saves(batch, self.source.cost(0, self.stop)):
            return False
        if reference is None or self.rows > MOST_GROWTH * self._patience * reference.since:
            return True
        return control_variate.drift(reference, self.z, self.weights) > self._patience * _MOST_DRIFT

    def own_estimate(self) -> Estimate:
        """The cheapest estimate of the pool's own rows that passes the audit."""
        source, reference = self.source, self._reference
        if reference is None or not saves(reference.batch, source.cost(0, self.rows)):
            return Estimate(source.every_row(0, self.rows))
        reference = control_variate.extended(reference, source, self.rows)
        found, batch = control_variate.audited(source, reference, 0, self.rows, reference.exact)
        self._reference = reference._replace(batch=batch)
        return found

    def _block_estimate(self) -> Estimate:
        source, reference = self.source, self._reference
        rows = source.every_row(self.rows, self.stop)
        if reference is None or not saves(reference.batch, len(rows.places)):
            return Estimate(rows)
        truth = source.evaluate(reference.points, rows)
        return control_variate.audited(source, reference, self.rows, self.stop, truth)[0]

    @property
    def has_news(self) -> bool:
        """Whether a stage has anything to weigh, and is not only a move."""
        return self.is_bridging or self.stop > self.rows

    def news(self) -> Tempered:
        """The energy that the stages add, at a power of 1."""
        gamma, source = self.source.gamma, self.source
        if self.is_bridging:
            return Tempered(source, [(self._new, gamma)], gamma, -1.0)
        return Tempered(source, [(self._new, gamma)])

    def raise_power(self, bearable: float) -> float:
        """Begin a stage, given the increment that the weights can bear. Returns theirs."""
        weighed = increment = bearable
        # Chains that mix slowly cannot make up for a stage that the weights do not bear.
        if not problems.has(self.stats.problems, "slow_mixing"):
            given = self.power, self.rows, self.stop - self.rows, self.stop == self.source.size
            increment = self._recipe.regime.stage(weighed, *given)
        before, self.power = (
            self.power,
            1.0 if increment >= 1 - self.power else self.power + increment,
        )
        return min(weighed, self.power - before)

    def energy(self) -> Tempered:
        """That of the present stage."""
        gamma = self.source.gamma
        parts = (self._old, gamma), (self._new, gamma * self.power)
        if self.is_bridging:
            return Tempered(self.source, parts, gamma * self.power, 1 - self.power)
        return Tempered(self.source, parts, gamma)

    @property
    def _is_at_the_end(self) -> bool:
        return self.power >= 1 and self.stop == self.source.size

    @property
    def is_scattered(self) -> bool:
        return bool(self.stats.problems & _SCATTERED)

    @property
    def _has_few_rows(self) -> bool:
        return self.source.mass <= 2 * len(self.z) + 2

    @property
    def _has_modes(self) -> bool:
        """Whether it has met several, and has enough rows for them to be worth keeping."""
        return self._modes_weighed > 0 and not self._has_few_rows

    def goal(self, extra: int) -> Goal:
        """That of the present stage's move. `extra` is for the last one."""
        is_routine = not extra and self._recipe.regime.is_routine(self.rows, self.source.size)
        goal = Goal(self.stats.step_size, self._is_at_the_end, is_routine, 0, self.is_scattered)
        if not goal.is_last:
            most = self._allowance.gradients_left(self._has_modes)
            return goal._replace(most_gradients=most)
        # The posterior of a few rows can be the hardest, and rough draws explore just as well.
        if not extra and self._has_few_rows:
            return goal._replace(most_gradients=_GRADIENTS_ON_FEW_ROWS)
        return goal._replace(extra=extra)

    @property
    def needs_leap(self) -> bool:
        """Whether its stages have cost too much, or have left chains that no move can mend."""
        if self.is_finished and self.stats.problems & problems.BROKEN:
            return not self._has_leapt
        has_stages_left = self.is_bridging or self.rows < self.source.size
        is_spent = self._has_moved and self._allowance.is_spent(self._has_modes)
        return has_stages_left and is_spent and not self.is_finished

    @property
    def needs_search(self) -> bool:
        """Whether its chains have just been moved, with enough rows to look for a distant mode."""
        is_settled = self._has_moved and not (self.power or self.needs_start)
        is_sound = not self.stats.problems & problems.CHAINS_ASTRAY
        return is_settled and is_sound and 0 < self.rows >= self.next_search

    @property
    def doubts_scattering(self) -> bool:
        """Whether its latest move was slow for no known reason, or rows may have gathered it."""
        if len(self.z) < _FEWEST_TO_SCATTER or self.needs_start or not self.stop:
            return False
        stats = self.stats
        if self.is_scattered:
            return self._recipe.regime.weighs_modes and self.needs_search and self.next_search > 0
        if stats.modes > 1 and not problems.has(stats.problems, "slow_mixing"):
            return False
        return stats.trajectories >= _MANY_TRAJECTORIES or stats.gradients > 2 * MAX_STEPS

    def note_scattering(self, is_scattered: bool) -> None:
        """Scattered chains need only forget their energy, which a slow move has let them do."""
        if is_scattered:
            faults = self.stats.problems & ~problems.BITS["slow_mixing"] | _SCATTERED
            self.stats, self._modes_weighed = self.stats._replace(problems=faults, modes=1), 0
        else:
            self.stats = self.stats._replace(problems=self.stats.problems & ~_SCATTERED)

    def leap_to(self, z: np.ndarray) -> None:
        """Go on from chains around an optimum of all the rows."""
        self.continue_from(z, self.source.size)
        self.next_search, self._has_leapt = 0, True

    def continue_from(self, z: np.ndarray, rows: int) -> None:
        """With equally weighted chains that are near the posterior of so many rows."""
        blank = self._recipe.unstarted()
        self.z, self.weights, self.rows = z, blank.weights, rows
        self.stats = blank.stats._replace(problems=self.stats.problems & _SCATTERED)
        self.power, self.is_bridging, self.is_finished, self.needs_block = 0.0, False, False, True
        self._reference, self._has_moved, self._audits = None, False, 0

    def end_stage(self, z: np.ndarray, weights: np.ndarray, stats: MoveStats, goal: Goal) -> None:
        """Take the moved chains, and decide what comes next."""
        rows = len(self._old.rows.places) + len(self._new.rows.places)
        stats = stats._replace(rows_read=rows)
        self._allowance.spend(stats, 0 < self.rows < self.stop < self.source.size)
        may_be_rough = goal.is_last and not goal.extra and self._has_few_rows
        if may_be_rough and stats.problems & problems.NEED_ADVICE:
            faults = stats.problems & ~problems.NEED_ADVICE | problems.BITS["rough"]
            stats = stats._replace(problems=faults, modes=1)
        if (
            goal.is_last
            and stats.problems & problems.BROKEN
            and improper.is_a_spike(self.source, z)
        ):
            stats = stats._replace(problems=problems.BITS["improper"], modes=1)
        # One stage's modes may be only a heavy tail's stragglers.
        has_modes = stats.modes > 1 and (self._is_at_the_end or self.stats.modes > 1)
        if has_modes and not self._modes_weighed:
            self._modes_weighed = 1 if self.rows else self.stop
        self.z, self.weights, self.stats, self._has_moved = z, weights, stats, True
        if self.power < 1:
            # The rows have come as a surprise.
            self.next_search = 0
        if self.is_bridging and self.source.model.density.flat_sites and improper.has_run_off(z):
            if self.stop < self.source.size:
                return self.lose()
            self.power = 1.0
        is_estimated = bool(self._old.control or self._new.control)
        if self.power >= 1:
            self._end_block(is_estimated)
        elif is_estimated and self._reference:
            drift = control_variate.drift(self._reference, z, weights)
            self.needs_block = drift > _DRIFT_BETWEEN_STAGES

    def _end_block(self, is_estimated: bool) -> None:
        self.rows, self.power, self.is_bridging, self.needs_block = self.stop, 0.0, False, True
        if self.rows < self.source.size:
            return
        # The last move must end among the points of the audit that it relied on.
        if is_estimated and self._audits < _FINAL_AUDITS and self._is_stale():
            self._audits += 1
            return
        # A mode that early rows spoke against has no chains left, though later ones may favour it.
        # Tempering all rows together weighs the modes by all of them from the start.
        together = min(self.rows, _MOST_WEIGHING)
        if self._is_reweighing:
            self._modes_weighed = together if self._modes_weighed else 0
        elif (
            self._recipe.regime.weighs_modes
            and self._has_modes
            and 2 * self._modes_weighed <= together
        ):
            self._is_reweighing = self.needs_start = self._is_new = True
            self._first_block, self._audits, self._allowance = together, 0, Allowance(self.source)
            return
        self.is_finished = True

    def lose(self) -> None:
        """No chain could have produced the rows. The path starts again, but only once."""
        if self._has_been_lost:
            self.z, self.weights = np.nan * self.z, self._recipe.unstarted().weights
            self.stats = self.stats._replace(problems=problems.DRAW_NOT_FINITE)
            self._reference, self._is_new, self.is_finished = None, False, True
        else:
            self._has_been_lost = self.needs_start = True

    def result(self, rng: np.random.Generator) -> Pool:
        source, reference = self.source, self._reference
        if self._is_new and source.model.density.flat_sites:
            self._check_propriety(rng)
        # A load's last block is summed now, so that no decision has to.
        if reference and reference.rows and saves(reference.batch, source.cost(0, source.size)):
            reference = control_variate.extended(reference, source, source.size)
        z = self.z.astype(source.model.dtype, copy=False)
        searching = self._modes_weighed, self.next_search
        return Pool(z, self.weights, source.size, self.stats, reference, *searching)

    def _check_propriety(self, rng: np.random.Generator) -> None:
        source, density = self.source, self.source.model.density
        places, weights = source.every_row(0, source.size)
        rows = Selection(places, source.gamma * weights)
        evaluate = partial(source.evaluate, rows=rows, prior=source.gamma)
        if improper.is_improper(evaluate, density.places_of(density.flat_sites), self.z):
            # The chains have run far off. While rows are few, the starting law explores as well.
            if self._has_few_rows:
                (self.z,) = source.model.start(rng, [source.posterior])
            self.stats = self._recipe.unstarted().stats._replace(problems=problems.BITS["improper"])

    @property
    def share_learnt(self) -> float:
        if self.is_finished or not self.source.size:
            return float(self.is_finished)
        return (self.rows + self.power * (self.stop - self.rows)) / self.source.size
