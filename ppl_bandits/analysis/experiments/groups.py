"""Groups of rows, each given as an array with a small whole number for every row."""

import numpy as np
import pandas


def crossed(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """The groups of rows that agree in all of these, numbered from 0 with no gaps."""
    found = pandas.factorize(first)[0]
    for other in others:
        found = pandas.factorize(found * (int(other.max()) + 1) + other)[0]
    return found


def sum_around(groups: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
    """For each row, the sum of the values over its group, or else the group's number of rows."""
    return np.bincount(groups, values)[groups]


def one_of_each(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each group, a value that all its rows share."""
    found = np.zeros(groups.max() + 1, values.dtype)
    found[groups] = values
    return found
