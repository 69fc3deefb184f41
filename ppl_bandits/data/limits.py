"""The sizes past which an agent refuses, before it has asked for the memory."""

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.rows import MAX_ROWS, bytes_per_row
from ppl_bandits.errors import InputError
from ppl_bandits.model.bound import BoundModel

MAX_ARMS = 100_000
MAX_STATE_BYTES = 2 * 2**30
MAX_ROW_BYTES = 8 * 2**30
MAX_NUMBERS = 2 * 10**8


def check_arms(count: int) -> int:
    if count > MAX_ARMS:
        raise InputError(
            f"An agent has at most {MAX_ARMS:,} arms at a time, not {count:,}. For a "
            "larger catalogue, let the arms be a request's candidates, described by arm_context."
        )
    return count


def check_state(model: BoundModel, needed: int) -> None:
    if needed > MAX_STATE_BYTES:
        dim, arms = model.density.dim, MAX_STATE_BYTES * model.n_posteriors // needed
        fits = f" About {arms:,} arms of {dim:,} parameters would fit." * (arms > 0)
        raise InputError(
            f"The sampler's state would take {needed / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_STATE_BYTES // 2**30} GiB.{fits}"
        )


def check_observations(total: float, most: int) -> None:
    if total > most:
        advice = ' The samplers "sgld" and "exact" take more, under Thompson sampling.'
        raise InputError(
            f"This agent holds at most {most:,} observations, not {total:,.0f}."
            + advice * (most == MAX_ROWS)
        )


def check_rows(size: int, row: Tree) -> None:
    if size > (most := MAX_ROW_BYTES // bytes_per_row(row)):
        raise InputError(
            f"{size:,} rows would take over {MAX_ROW_BYTES // 2**30} GiB; {most:,} of this width "
            "would fit. Give identical rows once, with counts, or use fewer features."
        )


def check_draws(count: int, width: int, what: str = "draws") -> None:
    if count * width > MAX_NUMBERS:
        raise InputError(
            f"{count:,} {what} of {width:,} numbers each are over the limit of {MAX_NUMBERS:,} "
            f"numbers. Ask for at most {MAX_NUMBERS // width:,} at a time."
        )
