"""How many simulated runs fit in memory."""

import jax

from ppl_bandits.errors import InputError

MAX_BYTES = 8 * 2**30
_CHUNK_BYTES = 2**30
# An accelerator gains from far more runs at once than a core does.
_WIDER = 64


def side_by_side(run: int, on_a_core: int) -> int:
    """How many runs of `run` bytes a compiled loop should play at once."""
    most = on_a_core if jax.default_backend() == "cpu" else _WIDER * on_a_core
    return min(most, fitting(run))


def fitting(run: int) -> int:
    """How many runs of `run` bytes a chunk has room for."""
    return max(1, _CHUNK_BYTES // run)


def check(run: int, result: int, runs: int, length: str) -> None:
    """`run` and `result` are the bytes of one run while it is played, and afterwards."""
    limit = f"the limit is {MAX_BYTES // 2**30} GiB"
    if run > MAX_BYTES:
        raise InputError(f"One run could hold {run / 2**30:,.1f} GiB, and {limit}. Lower {length}.")
    if result * runs > MAX_BYTES:
        raise InputError(
            f"The results would take {result * runs / 2**30:,.1f} GiB, and {limit}. "
            f"{MAX_BYTES // result:,} runs fit in one call."
        )
