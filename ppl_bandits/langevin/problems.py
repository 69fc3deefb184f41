"""What a sampler can report about its draws, and the words in which users hear of it."""

from collections.abc import Mapping
from typing import Any

# Neighbouring floating-point numbers may be this many posterior sd apart.
MAX_GRAININESS = 0.2
# The remainder's whitened force times the size of a plain step, past which its bias shows.
MAX_PLAIN_BIAS = 0.2

# A pool that has yet to be drawn. It is started before it serves.
UNSTARTED = 1 << 26
# Bits beyond those of the warnings, for faults that stop a decision.
BROKEN = 1 << 27
DRAW_NOT_FINITE = 1 << 28
VALUE_NOT_FINITE = 1 << 29
INELIGIBLE_CHOICE = 1 << 30
FATAL = BROKEN | DRAW_NOT_FINITE | VALUE_NOT_FINITE | INELIGIBLE_CHOICE

MESSAGES = {
    "diverging": (
        "the chain is diverging, so part of the posterior may be missed. The usual causes are a "
        "funnel, a wall in the likelihood, and priors far wider than the data."
    ),
    "slow_mixing": (
        "the chain mixes slowly even at its greatest effort, so successive draws are alike."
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
        "floating-point numbers are too coarse to resolve this posterior. Centre the data on 0."
    ),
    "improper": (
        "the posterior is improper, since the rows so far do not pin down a site with a flat "
        "prior, or fit so exactly that a noise shrinks to 0. Until that ends, draws are arbitrary. "
        "A proper prior, which for a noise keeps away from 0, would avoid this."
    ),
    "scattered": (
        "the chains keep to many separate modes that fit alike, as when hidden units can swap "
        "roles. Predictions can be trusted more than any one parameter's draws."
    ),
    "unqualified": (
        "no candidate met the requirement in several draws, so the one that came nearest was "
        "chosen. Keep an arm that always meets it, such as the present default."
    ),
    "rough": (
        "the chains were given a fixed effort, so their draws follow the posterior only roughly."
    ),
}
BITS = {name: 1 << place for place, name in enumerate(MESSAGES)}
# What to do about these depends on the sampler and the model.
NEED_ADVICE = 0b11
# Only draws of the parameters warn of the first, and no decision warns of either.
NOT_OF_VALUES = BITS["scattered"]
NOT_OF_DECISIONS = NOT_OF_VALUES | BITS["rough"]
# Such a pool's chains may be anywhere, so it is begun again.
CHAINS_ASTRAY = BITS["improper"] | DRAW_NOT_FINITE | UNSTARTED
# Such a pool is moved before anyone looks at its draws.
BEHIND = BITS["rough"] | UNSTARTED
# An agent that meets any of these in float32 tries float64.
OF_PRECISION = BITS["unresolved"] | BROKEN | DRAW_NOT_FINITE | VALUE_NOT_FINITE
POOL_ADVICE = (
    "Tighter priors, features of about unit scale or a larger max_gradients may help, and "
    "pb.diagnose shows how far off the draws are."
)


def pack(info: Mapping[str, Any]) -> Any:
    """One bit for each problem that is set in `info`."""
    return sum((info[name] != 0) * bit for name, bit in BITS.items() if name in info)


def has(bits: Any, name: str) -> Any:
    return bits & BITS[name] != 0


def unpack(bits: Any) -> dict[str, Any]:
    return {name: has(bits, name) for name in MESSAGES}


def by_bit(advice: str) -> list[tuple[int, str]]:
    return [
        (1 << i, f"{message} {advice}" if NEED_ADVICE >> i & 1 else message)
        for i, message in enumerate(MESSAGES.values())
    ]
