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
    """Three pure JAX functions, written for one run.

    For an agent with a requirement it needs a fourth, `margins(site, world, now)`. That gives each
    arm a number that is above 0, or True, if the arm meets the requirement named `site`.
    """

    def init(self, key: jax.Array) -> Any:
        """Make a run's world, which is whatever stays fixed during the run.

        Parameters
        ----------
        key
            A JAX random key.

        Returns
        -------
        Any
            A tree of arrays, or None.
        """

    def round(self, key: jax.Array, world: Any, t: jax.Array) -> Round:
        """Make one round.

        Parameters
        ----------
        key
            A JAX random key.
        world
            What `init` returned.
        t
            The number of the round, counted from 0.

        Returns
        -------
        Round
            The arms' true means, and what the agent is shown.
        """

    def reward(self, key: jax.Array, world: Any, now: Round, arm: jax.Array) -> Any:
        """Draw the outcome of pulling an arm.

        Parameters
        ----------
        key
            A JAX random key.
        world, now
            What `init` and `round` returned.
        arm
            The arm's index.

        Returns
        -------
        Any
            One reward, in the form that the model takes.
        """
