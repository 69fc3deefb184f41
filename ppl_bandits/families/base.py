"""What the families have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array
from ppl_bandits._utils._labels import Labelled, by_label, split
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._options import finite, positive
from ppl_bandits.errors import InputError
from ppl_bandits.families.value_laws import ValueLaws


class Posterior(NamedTuple):
    """The law of the unconstrained `z`: a way to draw it, and roughly where and how wide it is.

    `sample(random, size)` puts the axes `size` before any that the hyper-parameters have.
    """

    sample: Callable[..., Array]
    extent: Callable[[], tuple[Array, Array]]


class Family(ABC):
    """A plain NumPyro function, `model`, with constants for it and its conjugate algebra.

    The constants reach `model` as `arm_params`, so all members of a family share compiled code.
    The algebra takes NumPy arrays from a live agent, and JAX arrays from a simulation.
    """

    model: Callable[..., None]
    # Constants of the shared parameters, in which no arm can differ.
    common: tuple[str, ...] = ()
    # Constants that need not be above 0.
    signed = ("prior_mean", "features")
    # Whether its algebra needs the argument `first`.
    reads_first = False

    def __init__(self, **constants: Any) -> None:
        given = {name: split(value) for name, value in constants.items()}
        self._labels = {name: labels for name, (labels, _) in given.items()}
        self.constants = {
            name: (finite if name in self.signed else positive)(name, entries)
            for name, (_, entries) in given.items()
        }

    def _for_arms(self, arms: Sequence[Any]) -> dict[str, np.ndarray]:
        """`arm_params`, in the order of these arms."""
        return {
            name: by_label(name, Labelled(self._labels[name], value), arms)
            for name, value in self.arm_params(len(arms)).items()
        }

    def __call__(self, *data: Any, **named: Any) -> None:
        """Run as an ordinary NumPyro model of one arm."""
        self.model(*data, **(self.constants | named))

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value.tolist()}" for name, value in self.constants.items())
        return f"{type(self).__name__}({shown})"

    @staticmethod
    def of(function: Any) -> "type[Family] | None":
        """Find the family of a NumPyro function.

        Parameters
        ----------
        function
            Any function.

        Returns
        -------
        type or None
            The family whose `model` it is.
        """
        return next(
            (family for family in Family.__subclasses__() if family.model is function), None
        )

    @property
    def defaults(self) -> dict[str, float]:
        """The constants that all arms share, and that a new arm therefore takes."""
        flat = {name: value for name, value in self.constants.items() if value.ndim < 2}
        return {name: x.flat[0].item() for name, x in flat.items() if len(np.unique(x)) == 1}

    def arm_params(self, n_arms: int) -> dict[str, np.ndarray]:
        """Give the constants in the form that `model` takes from an agent.

        Parameters
        ----------
        n_arms
            The number of arms.

        Returns
        -------
        dict
            Each constant, with one entry for each arm.
        """
        for name, value in self.constants.items():
            if value.shape not in ((), (n_arms,)):
                raise InputError(
                    f"{name} must be a number or have one entry for each of the {n_arms} arms, "
                    f"but has shape {value.shape}."
                )
        return {name: np.broadcast_to(value, n_arms) for name, value in self.constants.items()}

    @staticmethod
    @abstractmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        """Compute the sufficient statistics of some rows.

        Parameters
        ----------
        params
            One posterior's constants.
        data, counts
            Rows and their weights, or one row and None.
        first
            The posterior's first row, from which the others may be measured.

        Returns
        -------
        Tree
            Statistics that add up over rows.
        """

    @staticmethod
    @abstractmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        """Compute the posterior's hyper-parameters.

        Parameters
        ----------
        params, first
            As for `statistics`.
        sums
            The statistics of all rows.
        gamma
            The power to which the density of `z` is raised.

        Returns
        -------
        Tree
            The hyper-parameters.
        """

    @staticmethod
    @abstractmethod
    def posterior(hyper: Tree) -> Posterior:
        """Give the law of the unconstrained parameters `z`.

        Parameters
        ----------
        hyper
            From `update`, which may be stacked over posteriors.

        Returns
        -------
        Posterior
            A way to draw from it, and its extent.
        """

    @staticmethod
    def value_laws(hyper: Tree, request: Tree) -> ValueLaws | None:
        """Give the laws of the arms' values, for exact propensities.

        Parameters
        ----------
        hyper
            From `update`, stacked over arms.
        request
            The context, if the model takes one.

        Returns
        -------
        ValueLaws or None
            None unless the arms are independent and seldom tie.
        """
        return None
