"""What a requirement makes of the arms' values. Arms lie on the last axis, and draws before it."""

import numpy as np

# A decision for which no candidate meets the requirement is drawn again, up to so many times.
ATTEMPTS = 16


def eligible(margins: np.ndarray, offered: np.ndarray | bool = True) -> np.ndarray:
    """The offered arms that qualify, or where none does, those that come nearest to it."""
    margins = np.where(offered, margins, -np.inf)
    return offered & ((margins > 0) | (margins == margins.max(axis=-1, keepdims=True)))


def weights_as_served(qualified: np.ndarray) -> np.ndarray:
    """For each draw, its weight among those that decisions end up with. Their mean is 1."""
    succeeds = qualified.any(axis=-1)
    fails = 1 - succeeds.mean(axis=-1, keepdims=True)
    return np.where(
        succeeds, (1 - fails**ATTEMPTS) / (1 - fails).clip(1e-9), fails ** (ATTEMPTS - 1)
    )


def worth(values: np.ndarray, margins: np.ndarray | None) -> np.ndarray:
    """The values, with that of an arm which is not eligible put below all of those that are.

    It falls short of the best of those by the whole range of the values, however much it earns.
    """
    if margins is None:
        return values
    allowed = eligible(margins)
    best = np.where(allowed, values, -np.inf).max(axis=-1, keepdims=True)
    return np.where(allowed, values, best - np.ptp(values, axis=-1, keepdims=True))


def shortfalls(values: np.ndarray, margins: np.ndarray | None) -> np.ndarray:
    """What each arm gives up against the best, which under a requirement is the best eligible."""
    values = worth(values, margins)
    return values.max(axis=-1, keepdims=True) - values
