"""What a sampler can report about its draws, and the words in which users hear of it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits.errors import FLOAT64_ADVICE

MESSAGES = {
    "diverging": (
        "the chain is diverging, so part of the posterior may be missed. Try a non-centred "
        'parameterisation, tighter priors or a smaller step, and compare with sampler="nuts".'
    ),
    "slow_mixing": (
        "the chain mixes slowly even at its greatest effort, so successive draws are alike. "
        'Try sampler="nuts", a larger max_gradients or another parameterisation.'
    ),
    "inexact_batch": (
        "the batch does not represent the rows well enough for this model. "
        'Use a larger batch_size, or all rows with sampler="ula" or sampler="nuts".'
    ),
    "not_gaussian": (
        "the posterior is too far from a Gaussian for this sampler. "
        'Use the default sampler or sampler="nuts".'
    ),
    "unresolved": (
        "floating-point numbers are too coarse to resolve this posterior. Centre the data on 0, "
        f"or use float64. {FLOAT64_ADVICE}"
    ),
}


def pack(info: Mapping[str, Any]) -> jax.Array:
    """One bit for each problem that is set in `info`."""
    bits = [jnp.where(info[name], 1 << i, 0) for i, name in enumerate(MESSAGES) if name in info]
    return jnp.asarray(sum(bits), jnp.int32)


def by_bit() -> list[tuple[int, str]]:
    return [(1 << i, message) for i, message in enumerate(MESSAGES.values())]
