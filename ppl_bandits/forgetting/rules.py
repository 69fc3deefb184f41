"""The rules for forgetting, as the settings that users give."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError


def _at_least(name: str, value: Any, minimum: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not minimum <= value < 1e18:  # type: ignore[operator]
        raise InputError(f"{name} must be a number of at least {minimum}, not {value!r}.")


@dataclass(frozen=True)
class HalfLife:
    """Halve the weight of every row each time the agent learns so many observations.

    This is discounted Thompson sampling (Raj and Kalyani 2017), for any model. An arm that is not
    pulled drifts back to its prior, and so is tried again.

    Parameters
    ----------
    observations
        The half-life, counted over all arms. It is at least 1.

    Examples
    --------
    >>> forget = pb.forgetting.HalfLife(1000)
    >>> agent = pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", forget=forget)
    """

    observations: float

    def __post_init__(self) -> None:
        _at_least("observations", self.observations, 1)


@dataclass(frozen=True)
class Window:
    """Learn from the latest observations only, as sliding-window Thompson sampling does.

    The method is that of Trovò, Paladino, Restelli and Gatti (2020), for any model.

    Parameters
    ----------
    observations
        The length of the window, counted over all arms.
    """

    observations: int

    def __post_init__(self) -> None:
        _options.whole_number("observations", self.observations)


@dataclass(frozen=True, kw_only=True)
class Adaptive:
    """Forget only when the rewards show that something has changed. This is `forget="auto"`.

    Each posterior runs Page's (1954) cumulative-sum test of the Bayes factor for "the latest rows
    come from other parameters". When the test fires, the rows before the change are dropped, and a
    `ChangeWarning` says which arm changed and when. Arms that the policy neglects are served now
    and then, so that one which improves is found too.

    Parameters
    ----------
    odds
        The Bayes factor that counts as a change while an arm has few rows. It rises with the rows,
        so that false alarms stay rare in a long run.
    max_observations
        Older observations are forgotten in any case, which bounds the agent's memory.
    """

    odds: float = 1000.0
    max_observations: int = 1_000_000

    def __post_init__(self) -> None:
        _at_least("odds", self.odds, 10)
        _options.whole_number("max_observations", self.max_observations)


class ChangeWarning(UserWarning):
    """An agent with `forget="auto"` has found a change, and has forgotten the rows before it."""


type Rule = HalfLife | Window | Adaptive


def resolve(forget: Any) -> Rule | None:
    if isinstance(forget, str) and forget == "auto":
        return Adaptive()
    if forget is None or isinstance(forget, HalfLife | Window | Adaptive):
        return forget
    raise InputError(
        'forget must be "auto", pb.forgetting.HalfLife(observations), '
        f"pb.forgetting.Window(observations) or None, not {forget!r}."
    )
