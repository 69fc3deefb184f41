"""What an environment has to provide."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax


class Round(NamedTuple):
    """The state of the world in one round.

    Attributes
    ----------
    means
        Every arm's true mean, from which regret is measured.
    context, arm_context
        What the agent is shown, if its model takes it. `arm_context` has an entry for each arm.
    hidden
        Anything else that `reward` needs.
    """

    means: jax.Array
    context: Any = None
    arm_context: Any = None
    hidden: Any = None


@runtime_checkable
class Environment(Protocol):
    """Three pure JAX functions, written for one run."""

    def init(self, key: jax.Array) -> Any:
        """The world: whatever stays fixed during a run."""

    def round(self, key: jax.Array, world: Any, t: jax.Array) -> Round:
        """Round `t`, counted from 0."""

    def reward(self, key: jax.Array, world: Any, now: Round, arm: jax.Array) -> Any:
        """The outcome of pulling the arm with index `arm`."""
