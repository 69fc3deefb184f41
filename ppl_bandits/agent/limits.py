"""The sizes past which an agent refuses, before it has asked for the memory."""

from typing import TYPE_CHECKING

import jax

from ppl_bandits._numerics import Tree, bytes_of
from ppl_bandits.model.rows import MAX_ROWS, bytes_per_row
from ppl_bandits.model.target import Target

if TYPE_CHECKING:
    from ppl_bandits.agent.core import Core

MAX_ARMS = 100_000
MAX_STATE_BYTES = 2 * 2**30
MAX_ROW_BYTES = 4 * 2**30
MAX_NUMBERS = 2 * 10**8

# No sampler's state is near its limit below this many entries of the posteriors' covariances.
_SURELY_SMALL = 10**5


def check_arms(count: int) -> int:
    if count > MAX_ARMS:
        raise ValueError(
            f"An agent has at most {MAX_ARMS:,} arms, removed ones included, not {count:,}. For a "
            "larger catalogue, let the arms be a request's candidates, described by arm_context."
        )
    return count


def check_state(core: "Core", targets: Target) -> None:
    dim = core.density.dim
    if core.n_posteriors * dim**2 < _SURELY_SMALL:
        return
    needed = bytes_of(jax.eval_shape(lambda t: core.init(jax.random.key(0), t), targets))
    if needed > MAX_STATE_BYTES:
        arms = MAX_STATE_BYTES * core.n_posteriors // needed
        parameters = int(dim * (MAX_STATE_BYTES / needed) ** 0.5)
        fits = f"{arms:,} arms of {dim:,} parameters" if arms else f"{parameters:,} parameters"
        raise ValueError(
            f"The sampler's state would take {needed / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_STATE_BYTES // 2**30} GiB. About {fits} would fit."
        )


def check_observations(total: int) -> None:
    if total > MAX_ROWS:
        raise ValueError(f"An agent holds at most {MAX_ROWS:,} observations, not {total:,}.")


def check_rows(size: int, row: Tree) -> int:
    """The most rows that fit."""
    if size > (most := MAX_ROW_BYTES // bytes_per_row(row)):
        raise ValueError(
            f"{size:,} rows would take over {MAX_ROW_BYTES // 2**30} GiB; {most:,} of this width "
            "would fit. Give identical rows once, with counts, or use fewer features."
        )
    return most


def check_draws(count: int, width: int, what: str = "draws") -> None:
    if count * width > MAX_NUMBERS:
        raise ValueError(
            f"{count:,} {what} of {width:,} numbers each are over the limit of {MAX_NUMBERS:,} "
            f"numbers. Ask for at most {MAX_NUMBERS // width:,} at a time."
        )
