"""A search space: a prior for each hyper-parameter.

A *point* is a configuration as a tuple of numbers, with a choice given by its index.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

type Point = tuple[float, ...]

_BLOCK = 256
_QUANTILES = 4096


@dataclass(frozen=True)
class Rounded:
    """Whole numbers from a continuous prior, such as `Rounded(dist.LogUniform(1, 1000))`."""

    prior: Any


class _Choices:
    def __init__(self, options: Sequence[Any]) -> None:
        self.options = options

    def sample(self, rng: np.random.Generator, size: int) -> list[float]:
        return rng.integers(len(self.options), size=size).tolist()

    def at(self, quantile: float) -> float:
        return min(int(quantile * len(self.options)), len(self.options) - 1)

    def value(self, coordinate: Any) -> Any:
        return self.options[coordinate]

    def describe(self) -> Any:
        return repr(self.options) if isinstance(self.options, range) else _named(self.options)


def _named(option: Any) -> Any:
    """What identifies an option from one run to the next, as an address in a repr would not."""
    if isinstance(option, list | tuple):
        return [_named(entry) for entry in option]
    if option is None or isinstance(option, str | int | float | np.generic):
        return str(option)
    return getattr(option, "__name__", type(option).__name__)


class _Prior:
    """A distribution from NumPyro, or one from SciPy."""

    def __init__(self, prior: Any, rounded: bool) -> None:
        self.prior, self.rounded = prior, rounded

    def _tidy(self, values: Any) -> list[float]:
        values = np.asarray(values)
        if values.dtype.kind == "f":
            # In float32 a draw can round to just past its bound.
            bounds = getattr(self.prior, "low", -np.inf), getattr(self.prior, "high", np.inf)
            values = np.clip(values.astype(float), *np.asarray(bounds, float))
        return (np.rint(values).astype(int) if self.rounded else values).tolist()

    def _draw(self, rng: np.random.Generator, size: int) -> Any:
        if isinstance(self.prior, Distribution):
            return self.prior.sample(jax.random.key(rng.integers(2**31)), (size,))
        return self.prior.rvs(size=size, random_state=rng)

    def sample(self, rng: np.random.Generator, size: int) -> list[float]:
        return self._tidy(self._draw(rng, size))

    @cached_property
    def _quantiles(self) -> np.ndarray:
        # From draws, since not every distribution has an inverse distribution function.
        return np.sort(self._draw(np.random.default_rng(0), 16 * _QUANTILES))

    def at(self, quantile: float) -> float:
        return self._tidy(self._quantiles[[int(quantile * (len(self._quantiles) - 1))]])[0]

    def value(self, coordinate: float) -> Any:
        return coordinate

    def describe(self) -> Any:
        if isinstance(self.prior, Distribution):
            name = type(self.prior).__name__
            constants = [getattr(self.prior, key) for key in sorted(self.prior.arg_constraints)]
        else:
            name, constants = self.prior.dist.name, [*self.prior.args, *self.prior.kwds.values()]
        numbers = [f"{x:.4g}" for leaf in constants for x in np.ravel(leaf).tolist()]
        return [f"rounded {name}" if self.rounded else name, *numbers]


def _dimension(name: str, given: Any) -> _Choices | _Prior:
    prior = given.prior if isinstance(given, Rounded) else given
    if isinstance(prior, Distribution) and prior.shape():
        raise ValueError(f"{name!r} must draw one number, but has shape {prior.shape()}.")
    if isinstance(prior, Distribution) or (hasattr(prior, "rvs") and hasattr(prior, "dist")):
        return _Prior(prior, isinstance(given, Rounded))
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(given, list | range) or not given:
        raise ValueError(
            f"{name!r} must be a distribution, such as dist.Uniform(0, 1), or a list or range of "
            f"one or more choices, not {given!r:.200}."
        )
    return _Choices(given)


class Space:
    def __init__(self, space: Mapping[str, Any]) -> None:
        if (
            not isinstance(space, Mapping)
            or not space
            or not all(isinstance(k, str) for k in space)
        ):
            raise ValueError(
                f"A space is a dict from names to priors or lists, not {space!r:.200}."
            )
        self.names = list(space)
        # Sorted, so that the order in which a space is written changes no search.
        self._dimensions = {name: _dimension(name, space[name]) for name in sorted(space)}

    def __len__(self) -> int:
        return len(self.names)

    @property
    def unordered(self) -> np.ndarray:
        """Which coordinates of a point are choices from a list."""
        options = (getattr(x, "options", None) for x in self._dimensions.values())
        return np.array([isinstance(x, list) for x in options])

    def reservoir(self, rng: np.random.Generator) -> Iterator[Point]:
        for _ in count():
            yield from zip(*(x.sample(rng, _BLOCK) for x in self._dimensions.values()), strict=True)

    def at(self, quantiles: np.ndarray) -> Point:
        return tuple(x.at(q) for x, q in zip(self._dimensions.values(), quantiles, strict=True))

    def config(self, point: Point) -> dict[str, Any]:
        coordinates = dict(zip(self._dimensions, point, strict=True))
        return {name: self._dimensions[name].value(coordinates[name]) for name in self.names}

    def describe(self) -> dict[str, Any]:
        return {name: dimension.describe() for name, dimension in self._dimensions.items()}
