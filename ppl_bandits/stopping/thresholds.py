"""How much evidence is enough, when it may be looked at after every observation."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError

DEFAULT_DELTA = 0.05
CHOICES = ("auto", "proven", "approximate", "heuristic")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Threshold:
    """c(n, delta) as a function of the number of observations n. `level` holds delta's part."""

    kind: str = field(metadata={"static": True})
    level: float
    linear: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @property
    def guarantee(self) -> str:
        return {"heuristic": "unproven", "approximate": "approximate"}.get(self.kind, "proven")

    def at(self, n: Any) -> Any:
        """In float64 for a plain number, and else in the precision of the JAX array."""
        xp: Any = jnp if isinstance(n, jax.Array) else np
        log_n = xp.log(xp.maximum(1.0 * n, 1))
        match self.kind:
            case "gaussian":
                return self.level + 4 * xp.log(4 + log_n)
            case "bernoulli":
                return self.level + log_n
            case "poisson":
                return self.level + 6 * xp.log1p(xp.maximum(log_n - math.log(2), 0))
            case "linear":
                dim, growth, bias = self.linear
                return (xp.sqrt(self.level + dim / 2 * xp.log1p(n * growth)) + bias) ** 2
            case "approximate":
                return self.level + 2 * xp.log1p(log_n)
        return self.level + xp.log1p(log_n)


class LinearConstants(NamedTuple):
    """What the linear threshold needs: `longest` is the largest |features| / noise_sd."""

    dim: int
    longest: float
    prior_sd: float

    @classmethod
    def of(cls, features: Any, noise_sd: Any, prior_sd: Any) -> "LinearConstants":
        lengths = np.linalg.norm(np.asarray(features, float), axis=1) / noise_sd
        return cls(features.shape[1], float(lengths.max()), float(np.ravel(prior_sd)[0]))


def check_delta(delta: Any) -> float:
    if not isinstance(delta, Real) or not 0 < float(delta) < 1:
        raise InputError(
            f"delta is the accepted chance of a wrong answer, between 0 and 1, not {delta!r}."
        )
    return float(delta)


def check_epsilon(epsilon: Any, family: str | None = None) -> float:
    if (
        isinstance(epsilon, bool)
        or not isinstance(epsilon, Real)
        or not 0 <= float(epsilon) < np.inf
    ):
        raise InputError(f"epsilon must be a finite number of at least 0, not {epsilon!r}.")
    if family == "bernoulli" and float(epsilon) >= 1:
        raise InputError(f"epsilon is a difference of rates, so below 1, not {epsilon!r}.")
    return float(epsilon)


def check_choice(choice: Any, norm_bound: Any) -> None:
    if not isinstance(choice, str) or choice not in CHOICES:
        raise InputError(f"threshold must be one of {', '.join(CHOICES)}, not {choice!r}.")
    if norm_bound is not None and _options.positive("norm_bound", norm_bound).shape:
        raise InputError(f"norm_bound must be one number, not {norm_bound!r}.")


def choose(
    choice: str,
    delta: float,
    n_arms: int,
    model: str | LinearConstants | None,
    norm_bound: float | None = None,
) -> Threshold:
    """The threshold for a family's name, for linear arms, or for None: any other model."""
    delta = check_delta(delta)
    check_choice(choice, norm_bound)
    if norm_bound is not None and not isinstance(model, LinearConstants):
        raise InputError("norm_bound bounds the weights of LinearArms, and this is another model.")
    union = math.log(max(n_arms - 1, 1)) - math.log(delta)
    if choice == "heuristic":
        return Threshold("heuristic", -math.log(delta))
    if choice != "approximate":
        if isinstance(model, str):
            return Threshold(model, _proven_level(model, union))
        if model is not None and norm_bound is not None:
            growth = (model.longest * model.prior_sd) ** 2 / model.dim
            bias = float(norm_bound) / (math.sqrt(2) * model.prior_sd)
            return Threshold("linear", -math.log(delta), (float(model.dim), growth, bias))
    if choice == "proven":
        raise InputError(
            "The proven threshold for linear arms needs norm_bound, a bound on the length of the "
            "true weights."
            if model is not None
            else "No threshold is proven for this model, only for the families Gaussian, "
            'Bernoulli, Poisson and LinearArms. threshold="auto" gives an approximate one.'
        )
    return Threshold("approximate", union)


@lru_cache(256)
def _proven_level(family: str, union: float) -> float:
    if family == "bernoulli":
        return math.log(2) + union
    return 2 * (gaussian_calibration if family == "gaussian" else family_calibration)(union / 2)


def gaussian_calibration(x: float) -> float:
    """C_G of Kaufmann and Koolen (2021). Every lambda is valid, so an inexact minimum is too."""

    def bound(lam: float) -> float:
        g = 2 * lam * (1 - math.log(4 * lam)) + math.log(special.zeta(2 * lam))
        return (g - math.log1p(-lam) / 2 + x) / lam

    found = optimize.minimize_scalar(bound, bounds=(0.5, 1), options={"xatol": 1e-10})
    return float(found.fun)


def family_calibration(x: float) -> float:
    """Their C_exp, which holds for any one-parameter exponential family."""

    def inverse(z: float) -> float:
        """The u >= 1 at which u - ln u = z."""
        return -special.lambertw(-math.exp(-z), -1).real

    z, knee = (inverse(1 + x) + math.log(math.pi**2 / 3)) / 2, 1 / math.log(1.5)
    if z < knee - math.log(knee):
        return 3 * (z + math.log(knee))
    return 2 * inverse(z) * math.exp(1 / inverse(z))
