"""Where functions of a normal score lie above their bounds, and the chance of such regions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

# A function is followed over these scores, and then by halving each step in which it crosses.
_SCORES, _HALVINGS = np.arange(-6.0, 7.0), 3


class Region(NamedTuple):
    """Each function enters it (a sign of 1) or leaves it (-1) at `edges`, on the first axis."""

    edges: np.ndarray
    signs: np.ndarray

    def chance(self, within: "Region | None" = None) -> np.ndarray:
        """That a standard normal falls in it, and in another too if that is given."""
        if within is None:
            return (self.signs * special.ndtr(-self.edges)).sum(axis=0)
        beyond_both = special.ndtr(-np.maximum(self.edges[:, None], within.edges))
        return (self.signs[:, None] * within.signs * beyond_both).sum(axis=(0, 1))


class Curves:
    """Many functions of a score each, which `at` evaluates together on an array of `shape`.

    `has_met_a_bound` is set once one has equalled its bound, as it may where it is flat.
    """

    def __init__(self, at: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> None:
        self._at, self.has_met_a_bound = at, False
        self._on_grid = np.array([at(np.full(shape, score)) for score in _SCORES])

    def above(self, bounds: np.ndarray | float, or_equal: bool = False) -> Region:
        def exceeds(values: np.ndarray) -> np.ndarray:
            self.has_met_a_bound |= bool((values == bounds).any())
            return values >= bounds if or_equal else values > bounds

        is_above = exceeds(self._on_grid)
        edges, signs = [np.full(is_above.shape[1:], -np.inf)], [1 * is_above[0]]
        is_crossed = is_above[1:] != is_above[:-1]
        # A monotone function crosses at most once.
        while (crosses := is_crossed.any(axis=0)).any():
            step = is_crossed.argmax(axis=0)[None]
            np.put_along_axis(is_crossed, step, False, 0)
            left, right = (np.take_along_axis(self._on_grid, step + side, 0)[0] for side in (0, 1))
            start, width, falls = _SCORES[step[0]], _SCORES[1] - _SCORES[0], exceeds(left)
            for _ in range(_HALVINGS):
                width /= 2
                middle = self._at(start + width)
                is_before = exceeds(middle) == falls
                start = start + width * is_before
                left, right = np.where(is_before, middle, left), np.where(is_before, right, middle)
            share = (bounds - left) / (right - left)
            edges.append(start + width * np.where(np.isfinite(share), share, 0.5))
            signs.append(crosses * np.where(falls, -1, 1))
        return Region(np.array(edges), np.array(signs))
