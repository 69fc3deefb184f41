"""The laws of the arms' values under the families' posteriors, for exact propensities."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type Extent = tuple[float, float, float]


class ValueLaws(NamedTuple):
    """The laws of independent arms' values, on any one scale that keeps their order.

    `parameters` has a row for each arm. `log_density(x, *columns)` may lack a constant.
    `extent(*row)` gives a law's centre, a width over which it is smooth, and the reach from the
    centre within which all but about 1e-9 of it lies.
    """

    log_density: Callable[..., np.ndarray]
    extent: Callable[..., Extent]
    parameters: np.ndarray

    @classmethod
    def normal(cls, mean: np.ndarray, sd: np.ndarray) -> "ValueLaws":
        # Equal values that are certain then tie, as they do in a decision.
        return cls(_normal, _normal_extent, np.array([mean, sd + 1e-150]).T)

    @classmethod
    def student(cls, df: np.ndarray, mean: np.ndarray, width: np.ndarray) -> "ValueLaws":
        return cls(_student, _student_extent, np.array([df, mean, width]).T)

    @classmethod
    def beta(cls, shapes: np.ndarray) -> "ValueLaws":
        """On the scale of logits. `shapes` has two columns."""
        return cls(_logit_beta, _logit_beta_extent, shapes)

    @classmethod
    def gamma(cls, shape: np.ndarray, rate: np.ndarray) -> "ValueLaws":
        """On the scale of logarithms."""
        return cls(_log_gamma, _log_gamma_extent, np.array([shape, rate]).T)


def _normal(x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    return np.square((x - mean) / sd) / -2


def _normal_extent(mean: float, sd: float) -> Extent:
    return mean, sd, 6 * sd


def _student(x: np.ndarray, df: np.ndarray, mean: np.ndarray, width: np.ndarray) -> np.ndarray:
    return (df + 1) / -2 * np.log1p(np.square((x - mean) / width) / df)


def _student_extent(df: float, mean: float, width: float) -> Extent:
    return mean, width, width * math.sqrt(df * math.expm1(40 / df))


def _logit_beta(x: np.ndarray, alpha: np.ndarray, beta: np.ndarray) -> np.ndarray:
    return alpha * x - (alpha + beta) * np.log1p(np.exp(x))


def _logit_beta_extent(alpha: float, beta: float) -> Extent:
    return _with_exponential_tails(math.log(alpha / beta), 1 / alpha + 1 / beta)


def _log_gamma(x: np.ndarray, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return shape * x - rate * np.exp(x)


def _log_gamma_extent(shape: float, rate: float) -> Extent:
    return _with_exponential_tails(math.log(shape / rate), 1 / shape)


def _with_exponential_tails(centre: float, variance: float) -> Extent:
    width = math.sqrt(variance)
    return centre, width, 6 * width + 15 * variance
