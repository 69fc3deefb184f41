"""One pool's step size during a move, and when that move has done enough."""

import math
from typing import NamedTuple

from ppl_bandits.langevin.modes import Modes
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import MAX_STEPS, QUARTER_TURN, leapfrog_steps

# The correlation with their start that chains may keep, between stages of tempering and at the end.
_BETWEEN_STAGES, _AT_THE_END = 0.4, 0.15
# The weights of the next stage of tempering weed out chains that are stuck, so it need not wait.
_MAX_TRAJECTORIES, _MOST_BETWEEN_STAGES = 64, 12
# The mass matrix is fitted again at these intervals while the chains drift, or early on while they
# mix badly. They must then forget the points of that fit too, or it would bias them.
_REFIT_EVERY, _LAST_REFIT, _MIXING_BADLY = 4, 16, 0.6
# A short trajectory is cheap to repeat. A long one is not, and is a sign of a hard posterior.
_ACCEPTANCE_IF_SHORT, _ACCEPTANCE_IF_LONG = 0.82, 0.88
# A last move does not end on a divergence until it has shortened its steps so often, by this much.
_RETRIES, _SHORTENING = 4, 0.6
_SHORTEST_FIRST_STEP = 1e-3
_FEWEST_IF_SCATTERED = 3
# The thresholds of the warning, which docs/samplers.md states.
_SLOW_CORRELATION, _FEW_ACCEPTED = 0.3, 0.1
# A thorough move goes on for as long again. Few chains need twice that, to follow a slow scale
# and to lose the narrowness that a mass matrix which was fitted to them leaves.
EXTRA, EXTRA_IF_FEW_CHAINS = 1, 2


class Goal(NamedTuple):
    """What one pool's move has to achieve, starting from the `step_size` of its last one.

    Attributes
    ----------
    is_last
        Whether it ends on the posterior that will be served, and not on a stage before that.
    is_routine
        Whether it starts so near that posterior that it may keep as much as a stage may.
    extra
        A pool cannot measure a small correlation, so a move whose draws are to be independent
        goes on for this many times as long again.
    is_scattered
        Whether its chains lie in too many modes to jump between, as a neural network's do. They can
        then forget their start only within a mode, which the energy shows.
    most_gradients
        A limit that applies beside that of the settings.
    """

    step_size: float = QUARTER_TURN
    is_last: bool = True
    is_routine: bool = False
    extra: int = 0
    is_scattered: bool = False
    most_gradients: float = math.inf


class Adaptation:
    """The state of one pool's move, which changes with each trajectory.

    `spread` and `modes` describe its present mass matrix. One that `follows_chains` has about a
    direction for each chain, along which that chain forgets its start sooner than it could explore.
    A last move then times its forgetting again, from points that the fit has not seen, and goes on
    as a thorough one would.
    """

    def __init__(self, goal: Goal, settings: Settings, follows_chains: bool = False) -> None:
        self.goal, self._settings = goal, settings
        self._most = int(min(settings.max_gradients, max(goal.most_gradients, 2)))
        self.spread = 1.0
        self.modes: Modes | None = None
        # What a hopeless move has left of the step need not hold up this one.
        self.step_size = max(goal.step_size, _SHORTEST_FIRST_STEP)
        self.trajectories = self.gradients = 0
        self.accept_prob = self._correlation = 1.0
        self._divergent_in_a_row = 0
        self._has_forgotten = False
        self._times_again, self._timed_from = follows_chains and goal.is_last, 0
        self._extra = goal.extra
        if self._times_again:
            self._extra = max(goal.extra, EXTRA if goal.is_routine else EXTRA_IF_FEW_CHAINS)
        self._needed = _MAX_TRAJECTORIES if goal.is_last else _MOST_BETWEEN_STAGES

    @property
    def needs_refit(self) -> bool:
        if not self.trajectories or self.trajectories % _REFIT_EVERY:
            return False
        is_early = self.trajectories <= _LAST_REFIT
        return self._correlation >= 1 or (is_early and self._correlation > _MIXING_BADLY)

    @property
    def needs_new_start(self) -> bool:
        """Whether correlations are from now on to be with the present points."""
        return self._timed_from == self.trajectories

    @property
    def is_finished(self) -> bool:
        if self._settings.takes_plain_steps or self.trajectories >= self._needed:
            return True
        steps, _ = leapfrog_steps(self.spread, self.step_size, self._most)
        return self.gradients + steps >= self._most

    @property
    def mixes_slowly(self) -> bool:
        # A few chains show a correlation by chance now and then, long after they have forgotten.
        is_cut_short = not (self._has_forgotten or self._correlation <= _SLOW_CORRELATION)
        return is_cut_short or self.accept_prob < _FEW_ACCEPTED

    def leapfrog(self) -> tuple[int, float]:
        """The number and size of the next trajectory's steps."""
        # One long step seldom leaves a heavy tail, so after a first try they are shorter.
        longest = min(self.step_size, QUARTER_TURN / 2) if self.trajectories else self.step_size
        return leapfrog_steps(self.spread, longest, self._most)

    def record(
        self,
        gradients: int,
        accept_prob: float,
        diverged: bool,
        correlation: float,
        of_energy: float,
    ) -> None:
        """Take in a trajectory, and the correlations that the chains then have with their start."""
        self._divergent_in_a_row = (
            self._divergent_in_a_row + 1 if diverged and self.goal.is_last else 0
        )
        self.step_size = self._adapted(*self.leapfrog(), accept_prob)
        self.trajectories += 1
        self.gradients += gradients
        self.accept_prob = accept_prob
        goes_by_energy = self.goal.is_scattered and self.trajectories >= _FEWEST_IF_SCATTERED
        self._correlation = of_energy if goes_by_energy else correlation

        is_strict = self.goal.is_last and not self.goal.is_routine
        if self._correlation <= (_AT_THE_END if is_strict else _BETWEEN_STAGES):
            self._has_forgotten = True
            # One step that is nearly always accepted has drawn afresh from a Gaussian.
            is_fresh = gradients == 1 and accept_prob > 0.98
            if self._times_again and not is_fresh:
                self._times_again, self._timed_from = False, self.trajectories
            else:
                times = 0 if is_fresh else self._extra
                extra = times * (self.trajectories - self._timed_from)
                self._needed = min(self._needed, self.trajectories + extra)
        if 0 < self._divergent_in_a_row <= _RETRIES:
            self._needed = max(self._needed, self.trajectories + 1)

    def _adapted(self, steps: int, used: float, accept_prob: float) -> float:
        surplus = accept_prob - (_ACCEPTANCE_IF_LONG if steps > 2 else _ACCEPTANCE_IF_SHORT)
        size = (used if surplus < 0 else self.step_size) * math.exp(1.5 * surplus)
        if steps > 4 and accept_prob > 0.99:
            size *= 1.3
        # Shorter steps reach into a neck, as a higher adapt_delta does in Stan, but not a wall.
        if 0 < self._divergent_in_a_row <= _RETRIES:
            size = max(min(size, used) * _SHORTENING, min(size, QUARTER_TURN / MAX_STEPS))
        elif self._divergent_in_a_row == _RETRIES + 1:
            size /= _SHORTENING**_RETRIES
        # One long step is rejected far more often than two, so only a fine result earns it.
        longest = 0.95 * QUARTER_TURN if steps > 1 and accept_prob < 0.97 else QUARTER_TURN
        return max(min(size, longest), 1e-9)
