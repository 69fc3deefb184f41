"""What one pool's stages of tempering may cost in an update. After that it leaps to the end."""

from ppl_bandits.langevin.trajectory import MAX_STEPS
from ppl_bandits.smc.move import MoveStats
from ppl_bandits.smc.source import Source

# A leap would lose all modes but one, so a pool that has met several may take more gradients.
_GRADIENTS, _GRADIENTS_WITH_MODES = 1000, 3000
# With many rows, they may cost as much as so many gradients of one chain on all of them.
_PASSES, _FEW_ROWS_READ = 16_384, 1_200_000
# A load's blocks between the first and the last only prepare the way, so they count for more.
_IF_BETWEEN = 8


class Allowance:
    def __init__(self, source: Source) -> None:
        self._source, self._gradients, self._rows_read = source, 0, 0

    def spend(self, move: MoveStats, is_between: bool) -> None:
        self._gradients += move.gradients
        self._rows_read += move.gradients * move.rows_read * (_IF_BETWEEN if is_between else 1)

    def gradients_left(self, has_modes: bool) -> int:
        return (_GRADIENTS_WITH_MODES if has_modes else _GRADIENTS) - self._gradients

    def is_spent(self, has_modes: bool) -> bool:
        if self.gradients_left(has_modes) < MAX_STEPS // 4:
            return True
        if has_modes or self._rows_read <= _FEW_ROWS_READ:
            return False
        source = self._source
        return self._rows_read * source.model.chains > _PASSES * source.cost(0, source.size)
