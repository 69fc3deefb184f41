"""When a move has done enough, and when it warns."""

import pytest

from ppl_bandits.langevin.settings import Settings
from ppl_bandits.smc.adaptation import Adaptation, Goal


@pytest.mark.parametrize(("lowest", "warns"), [(0.1, False), (0.2, True)])
def test_a_move_that_meets_its_goal_late_does_not_warn_of_a_later_chance_correlation(lowest, warns):
    move = Adaptation(Goal(extra=1), Settings())
    while not move.is_finished:
        correlation = lowest if move.trajectories == 40 else 0.4
        move.record(2, 0.9, False, correlation, correlation)
    assert move.trajectories == 64 and move.mixes_slowly == warns
