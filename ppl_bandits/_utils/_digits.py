"""How many digits an estimate deserves."""

import math

_MOST_DECIMALS = 12


def decimals_for(lower: float, upper: float) -> int:
    """The decimal places that show two digits of an interval's width, or three of a point."""
    width = upper - lower or abs(upper) / 10
    if not 0 < width < math.inf:
        return 3
    return min(max(1 - math.floor(math.log10(width)), 0), _MOST_DECIMALS)


def with_interval(estimate: float, lower: float, upper: float) -> str:
    """As in "0.00312 (0.00284 to 0.00340)"."""
    places = decimals_for(lower, upper)
    return f"{estimate:,.{places}f} ({lower:,.{places}f} to {upper:,.{places}f})"
