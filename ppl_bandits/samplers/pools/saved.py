"""A stack as named arrays. docs/saving.md describes them."""

from typing import Any

import numpy as np

from ppl_bandits.data.history import Age
from ppl_bandits.smc.control_variate import Reference
from ppl_bandits.smc.effects import Effects
from ppl_bandits.smc.move import MoveStats
from ppl_bandits.smc.pool import Pool, Recipe, Stepping
from ppl_bandits.smc.slots import Table
from ppl_bandits.smc.stack import Discounts, Stack

type Arrays = dict[str, np.ndarray]


def _columns(prefix: str, fields: tuple[str, ...], records: list[Any]) -> Arrays:
    return {f"{prefix}.{x}": np.array([getattr(own, x) for own in records]) for x in fields}


def _record(saved: Arrays, prefix: str, fields: tuple[str, ...], place: int) -> dict[str, Any]:
    entries = {name: saved[f"{prefix}.{name}"][place] for name in fields}
    return {name: x if x.ndim else x.item() for name, x in entries.items()}


_RECORDS = "stats", "reference", "stepping", "effects"
_OF_POOL = tuple(name for name in Pool._fields if name not in _RECORDS)
_OF_STATS = tuple(name for name in MoveStats._fields if name != "rows_read")
_OF_REFERENCE = tuple(name for name in Reference._fields if name != "age")


def arrays_of(stack: Stack) -> Arrays:
    """Pools that are one and the same, as those with no rows can be, are saved once."""
    slots = np.column_stack([stack.moved.chains.places, stack.weights.places, stack.rows])
    _, firsts, which = np.unique(slots, axis=0, return_index=True, return_inverse=True)
    pools = [stack.pool(pool) for pool in firsts.tolist()]
    references = [pool.reference for pool in pools if pool.reference]
    saved = {
        "which": which.ravel(),
        "moves": stack.moved.moves,
        "draws_left": stack.draws_left,
        **_columns("pools", _OF_POOL, pools),
        **_columns("stats", _OF_STATS, [pool.stats for pool in pools]),
        "pools.has_reference": np.array([pool.reference is not None for pool in pools]),
        **_columns("references", _OF_REFERENCE, references),
        **_columns("ages", Age._fields, [reference.age for reference in references]),
        "pools.is_stepping": np.array([pool.stepping is not None for pool in pools]),
        **_columns("steps", Stepping._fields, [pool.stepping for pool in pools if pool.stepping]),
    }
    # Only a joint model has them, and it has one pool.
    if (effects := pools[0].effects) is not None:
        saved |= _columns("effects", Effects._fields, [effects])
    if stack.discounts is not None:
        (offsets,), places = stack.discounts.offsets.distinct()
        saved |= {"kept": stack.discounts.kept, "offsets": offsets, "offsets.which": places}
    return saved


def tells_effects(saved: Arrays) -> bool:
    return "effects.laws" in saved


def stack_of(saved: Arrays, recipe: Recipe, size: int) -> tuple[Stack, np.ndarray] | None:
    """A stack of `size` pools and those of them that have yet to be started, if the arrays fit.

    Those are the ones whose entry of `which` is -1.
    """
    blank, which = recipe.unstarted(), saved["which"]
    z = saved["pools.z"]
    if len(which) != size or z.shape[1:] != blank.z.shape or z.dtype != blank.z.dtype:
        return None
    pools, places, steps = [], iter(range(len(z))), iter(range(len(z)))
    for place, has_reference in enumerate(saved["pools.has_reference"].tolist()):
        reference = stepping = None
        if saved["pools.is_stepping"][place]:
            stepping = Stepping(**_record(saved, "steps", Stepping._fields, next(steps)))
        if has_reference:
            age = Age(**_record(saved, "ages", Age._fields, own := next(places)))
            reference = Reference(**_record(saved, "references", _OF_REFERENCE, own), age=age)
        stats = MoveStats(**_record(saved, "stats", _OF_STATS, place))
        own_fields = _record(saved, "pools", _OF_POOL, place)
        if tells_effects(saved):
            own_fields["effects"] = Effects(**_record(saved, "effects", Effects._fields, 0))
        pools.append(Pool(**own_fields, stats=stats, reference=reference, stepping=stepping))
    stack = Stack.of([*pools, blank], np.where(which < 0, len(pools), which))
    moved = stack.moved._replace(moves=saved["moves"])
    stack = stack._replace(moved=moved, draws_left=saved["draws_left"].astype(float))
    if "kept" in saved:
        offsets = Table.of((saved["offsets"],), saved["offsets.which"])
        stack = stack._replace(discounts=Discounts(saved["kept"], offsets))
    return stack, (which < 0).nonzero()[0]
