"""How many digits an estimate deserves."""

import math

_MOST_DECIMALS, _MOST_BEYOND_THE_WIDTH = 12, 2


def _for_two_digits(number: float) -> int:
    return 1 - math.floor(math.log10(abs(number)))


def decimals_for(lower: float, upper: float, *points: float) -> int:
    """The decimal places that show two digits of an interval's width, or three of a point.

    A small rate has a lopsided interval, so its ends and any other `points` get two digits as well.
    """
    width = upper - lower or abs(upper) / 10
    if not 0 < width < math.inf:
        return 3
    least = _for_two_digits(width)
    # An interval that holds 0 says that the first digits of its numbers are noise.
    numbers = () if lower < 0 < upper else (lower, upper, *points)
    wanted = [_for_two_digits(x) for x in numbers if 0 < abs(x) < math.inf]
    places = min(max([least, *wanted]), least + _MOST_BEYOND_THE_WIDTH)
    return min(max(places, 0), _MOST_DECIMALS)


def with_interval(estimate: float, lower: float, upper: float) -> str:
    """As in "0.00312 (0.00284 to 0.00340)"."""
    places = decimals_for(lower, upper, estimate)
    return f"{estimate:z,.{places}f} ({lower:z,.{places}f} to {upper:z,.{places}f})"
