"""Makes the pool of a joint model follow the loss of all the rows of one arm.

No weights can do that, since the arm's own parameters go back to their prior. A small model begins
again. A large one draws those parameters afresh, and its shared ones lag until its next move, as
they do behind any rows that are forgotten.
"""

import numpy as np

from ppl_bandits.data.history import History
from ppl_bandits.langevin.compiled_model import CompiledModel
from ppl_bandits.model import added_arms
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.samplers.pools.discounting import LEAST_KEPT_AT_ONCE
from ppl_bandits.smc.pool import Recipe
from ppl_bandits.smc.stack import Discounts, Stack

# An arm that lay so many sd from its prior may have had much sway over the shared parameters.
_OUTLYING = 5.0


def without_arm(
    rng: np.random.Generator,
    evaluator: Evaluator,
    model: CompiledModel,
    recipe: Recipe,
    stack: Stack,
    history: History,
    before: History,
    arm: int,
) -> tuple[Stack, bool] | None:
    """The stack and whether its pool is due for a move, or None if that has to begin again."""
    pool, layout = stack.pool(0), added_arms.layout_of(evaluator.programs)
    kept_now = history.mass(0) / (before.mass(0) or 1)
    rows = int(np.count_nonzero(before.buffers.arms[: pool.rows] != arm))
    is_astray = stack.moved.row_limits.item() < 0
    if recipe.regime.follows_discounts or kept_now < LEAST_KEPT_AT_ONCE or is_astray or not rows:
        return None
    z = pool.z
    if layout.is_regular and len(own := layout.places_of(arm)):
        z = z.copy()
        z[own] = np.nan
        (z,) = model.completed(rng, [0], z[None])
        if (abs((pool.z - z)[own].mean(axis=1)) > _OUTLYING * z[own].std(axis=1)).any():
            return None
    kept = kept_now * (stack.discounts.kept if stack.discounts else np.ones(1))
    pool, first = pool._replace(z=z, rows=rows, reference=None), np.zeros(1, int)
    stack = stack.with_moved(first, [pool], first, stack.draws_left)
    stack = stack._replace(discounts=Discounts.none(1, model.chains)._replace(kept=kept))
    return stack, kept.item() < recipe.regime.least_kept
