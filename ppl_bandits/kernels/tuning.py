"""The warm-up of the NumPyro kernels: a pool is tempered on the host, and tunes their chains."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, padded
from ppl_bandits.data.history import History
from ppl_bandits.kernels.tiles import Batch
from ppl_bandits.langevin import centring
from ppl_bandits.langevin.centring import Centring
from ppl_bandits.langevin.compiled_model import CompiledModel
from ppl_bandits.langevin.energy import Chains
from ppl_bandits.langevin.mass_matrix import MassMatrix
from ppl_bandits.langevin.modes import MOST_MODES, Modes
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import leapfrog_steps
from ppl_bandits.model.programs import programs_of
from ppl_bandits.model.target import Target
from ppl_bandits.smc import tempering
from ppl_bandits.smc.control_variate import Quadratic, Tempered, energy_of
from ppl_bandits.smc.move import fitted_with_probes
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.pool import Recipe
from ppl_bandits.smc.regimes import points_for
from ppl_bandits.smc.source import Source

# The batch that a tuning of fixed shape has room for. In place of a larger one it reads all rows.
_ROOM_FOR_ROWS = 8192
_GRADIENTS_TO_SPARE = 32


class Tuning(NamedTuple):
    """`chains` are the pool's, in the coordinates of the `centring`.

    A draw is so many `trajectories`, each of so many `steps`.
    """

    chains: Chains
    centring: Centring
    mass: MassMatrix
    modes: Modes | None
    rows: Batch
    control: Quadratic | None
    steps: Any
    step_size: Any
    trajectories: Any
    problems: Any


@np.errstate(all="ignore")
def tuned(target: Target, data: Tree, settings: Settings, first_batch: int | None) -> Tuning:
    """It depends on the data, and on no chain's key."""
    density, size = target.density, len(jax.tree.leaves(data)[0])
    data = jax.tree.map(lambda x, leaf: np.asarray(x, leaf.dtype), data, density.row)
    history = History.empty(density.row, 1, True).appended(
        np.zeros(size, int), data, np.ones(size, int)
    )
    targets = Target(density, {}, np.asarray(target.gamma)[None])  # type: ignore[arg-type]
    model = CompiledModel(programs_of(density, {}), targets, settings.chains(density.dim))
    # The plain steps of a chain that is itself under study should not spoil its start.
    adjusted = Settings(max_gradients=settings.max_gradients, pool_size=settings.pool_size)
    recipe, rng = Recipe.of(model, adjusted, first_batch), np.random.default_rng(0)
    pool = tempering.temper(rng, recipe, history, {0: recipe.unstarted()}, thorough=True)[0]

    source, recipe = Source(model, history, 0), recipe._replace(settings=settings)
    estimate = Path(pool, source, recipe).own_estimate()
    energy, weights = energy_of([Tempered(source, [(estimate, 1.0)], 1.0)]), pool.weights[None]
    chains = Chains(z := pool.z[None].astype(float), energy(z))
    centres = {}
    if centred := recipe.centred([0], energy, chains, weights):
        energy, chains = centred
        centres = jax.tree.map(lambda x: x[0], centred[0].centring)
    fit = fitted_with_probes(rng, energy, chains, weights, recipe.kernel())
    modes = fit.modes.get(0)
    spread = modes.spread if modes else fit.mass.spread.item()
    steps, step_size = leapfrog_steps(spread, pool.stats.step_size, settings.max_gradients)
    found = Tuning(
        chains=chains,
        centring=centres,
        mass=fit.mass,
        modes=modes,
        rows=Batch(*estimate.rows, len(estimate.rows.places), False),
        control=estimate.control,
        steps=steps,
        step_size=np.full((1, 1), step_size),
        trajectories=1
        if settings.takes_plain_steps
        else _in_a_draw(pool.stats.trajectories, steps),
        problems=pool.stats.problems,
    )
    return _in_jax_types(found)


def _in_a_draw(taken: int, steps: int) -> int:
    """The pool forgot its start within half the trajectories that it has `taken`.

    The rest make draws as good as independent, which is worth it only while they are cheap.
    """
    return max(min(taken, _GRADIENTS_TO_SPARE // steps), -(-taken // 2), 1)


def _in_jax_types(tuning: Tuning) -> Tuning:
    types: dict[str, Any] = {"f": jax.dtypes.canonicalize_dtype(float), "i": np.int32, "b": bool}
    return jax.tree.map(lambda x: np.asarray(x, types[np.asarray(x).dtype.kind]), tuning)


def blank(target: Target, settings: Settings, first_batch: int | None) -> Tuning:
    """Zeros, in shapes that have room for the tuning of any data."""
    dim, is_adjusted = target.dim, not settings.takes_plain_steps
    chains = settings.chains(dim)
    mass = MassMatrix.blank(1, dim, points_for(target.density, chains))
    modes = None
    if is_adjusted and mass.basis is None:
        modes = Modes(
            MassMatrix.blank(MOST_MODES, dim, chains), np.full(MOST_MODES, np.inf), 1, 1.0
        )
    column = np.zeros((dim, 1))
    found = Tuning(
        chains=Chains(np.zeros((1, dim, chains)), np.zeros((1, 2 + dim, chains))),
        centring=centring.unfitted(target) if is_adjusted else {},
        mass=mass,
        modes=modes,
        rows=Batch(np.zeros(_ROOM_FOR_ROWS, int), np.zeros(_ROOM_FOR_ROWS), 0, True),
        control=None if first_batch is None else Quadratic(column, 0.0, column, column @ column.T),
        steps=0,
        step_size=np.zeros((1, 1)),
        trajectories=0,
        problems=0,
    )
    return _in_jax_types(found)


def in_shapes_of(room: Tuning, tuning: Tuning) -> Tuning:
    """The same tuning, as the `blank` one `room` holds it."""
    rows, control, modes = room.rows, room.control, room.modes
    if tuning.rows.count <= _ROOM_FOR_ROWS:
        places, weights = (padded(x, _ROOM_FOR_ROWS) for x in tuning.rows[:2])
        rows = tuning.rows._replace(places=places, weights=weights)
        control = tuning.control or control
    if modes is not None and tuning.modes is not None:
        modes = jax.tree.map(
            lambda own, spare: np.concatenate([own, spare[len(own) :]]) if own.ndim else own,
            tuning.modes,
            modes,
        )
    return tuning._replace(rows=rows, control=control, modes=modes)
