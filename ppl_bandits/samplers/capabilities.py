"""What a built-in sampler can do beyond the `Sampler` protocol, as one record."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ppl_bandits._utils import _options
from ppl_bandits.data.rows import MAX_ROWS


class Capabilities(NamedTuple):
    """The defaults are a plug-in's. A sampler that has others keeps them as `_capabilities`.

    Attributes
    ----------
    begin
        Makes its `Posteriors` on the host from an evaluator, a history and some entropy. They can
        then hold several runs. If it is None, the sampler's JAX functions are compiled and called.
    is_traceable
        Whether it has those functions, so that a simulation can compile it into a loop.
    precision
        The type in which it keeps real numbers, if that is not JAX's own.
    most_observations
        The most that it can learn.
    state_bytes
        The memory that one posterior of so many parameters takes, if that is known without tracing.
    with_arms_added
        Carries a joint model's posteriors over to the same model with other arms.
    warm_up
        Compiles what the posteriors from `begin` can need, given their history.
    rereads_rows
        That it keeps no sums over rows, so it need not start again when their weights change.
    forgets_rows
        That it reads only new rows and each posterior's first, so a compiled loop keeps no more.
    effort_is_uneven
        That compiled runs should take turns, since each one's warm-ups would hold up the rest.
    """

    begin: Callable[..., Any] | None = None
    is_traceable: bool = True
    precision: type | None = None
    most_observations: int = MAX_ROWS
    state_bytes: Callable[[int], int] | None = None
    with_arms_added: Callable[..., Any] | None = None
    warm_up: Callable[..., None] | None = None
    rereads_rows: bool = False
    forgets_rows: bool = False
    effort_is_uneven: bool = False


def capabilities(sampler: Any) -> Capabilities:
    """A subclass that changes the protocol's methods is a plug-in, and inherits none."""
    return _options.ability(sampler, "_capabilities", "init", "observe", "draw") or Capabilities()
