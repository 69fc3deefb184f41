"""What a sampler has to provide."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import jax

from ppl_bandits.data.rows import Rows
from ppl_bandits.model.target import Target

type Gamma = float | Sequence[float] | Mapping[Any, float]
type Info = dict[str, jax.Array]


@runtime_checkable
class Sampler(Protocol):
    """Three pure JAX functions over a state of fixed shape, written for one posterior.

    The library compiles them and maps them over arms and runs. A `gamma` attribute, if there is
    one, arrives for each posterior as `target.gamma`.
    """

    def init(self, key: jax.Array, target: Target) -> Any:
        """Make the state before any data.

        Parameters
        ----------
        key
            A JAX random key.
        target
            The posterior's densities, as a `pb.samplers.Target`.

        Returns
        -------
        Any
            A tree of arrays whose shapes never change.
        """

    def observe(self, key: jax.Array, state: Any, target: Target, rows: Rows, new: Rows) -> Any:
        """Take in one or more new rows.

        Parameters
        ----------
        key, target
            As for `init`.
        state
            From the last call.
        rows, new
            All rows so far, and the new ones that end them, each as a `pb.samplers.Rows`.

        Returns
        -------
        Any
            The next state.
        """

    def draw(
        self, key: jax.Array, state: Any, target: Target, rows: Rows
    ) -> tuple[Any, jax.Array, Info]:
        """Draw from the posterior.

        Parameters
        ----------
        key, state, target, rows
            As for `observe`.

        Returns
        -------
        tuple
            The next state, an unconstrained draw of shape `(target.dim,)`, and a dict of scalars. A
            true `diverging`, `slow_mixing`, `inexact_batch`, `not_gaussian` or `unresolved` in the
            dict raises a `SamplerWarning`.
        """


def chain_target(target: Target, output_noise: bool) -> Target:
    """With output noise, gamma sets that noise and the chains follow the posterior itself."""
    return replace(target, gamma=target.gamma**0) if output_noise else target
