"""Draws from the posterior that an agent's sampler ought to follow."""

from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray

from ppl_bandits._utils import _progress
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import posterior
from ppl_bandits.agent.access import experiment_of, snapshot
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.posterior import Draw
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.diagnostics import measures, nuts
from ppl_bandits.errors import InputError
from ppl_bandits.families.base import Family
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.closed_forms import find_family
from ppl_bandits.samplers.exact import Exact

NUTS = "NUTS"
# Exact draws are cheap, and more of them lower the floor.
_EXACT_MULTIPLE = 2


class Reference(NamedTuple):
    """`z` has axes (chain, draw, posterior, parameter), or is None if it is another model's."""

    name: str
    tree: xarray.DataTree
    z: np.ndarray | None
    doubts: list[str]

    def worth(self, draws: np.ndarray) -> np.ndarray:
        """The effective size of each column of some of its draws."""
        if self.name == NUTS:
            return measures.effective_size(draws)
        return np.full(draws.shape[2], draws.shape[0] * draws.shape[1])


def check_choice(choice: Any) -> None:
    if not isinstance(choice, Family) and choice not in ("auto", "nuts"):
        raise InputError(
            'reference must be "auto", "nuts" or a family such as pb.families.Bernoulli(), '
            f"not {choice!r}."
        )


def intended_gamma(setup: Setup) -> np.ndarray:
    """The power of the posterior that was asked for. Output noise is a departure from it."""
    noisy = getattr(setup.sampler, "output_noise", False)
    return np.ones_like(setup.gamma) if noisy else setup.gamma


def exact_twin(setup: Setup, bandit: Bandit, stream: Stream) -> Bandit | None:
    """The bandit under the exact sampler, if its model is a family."""
    if not find_family(bandit.model.density):
        return None
    exact = replace(setup, sampler=Exact(), gamma=intended_gamma(setup))
    return exact.restart(stream.entropy(), bandit)


def posteriors(setup: Setup, bandit: Bandit) -> list[tuple[Target, Any]]:
    """Each posterior's target and rows, as NUTS takes them."""
    targets = replace(bandit.evaluator.targets, gamma=intended_gamma(setup))  # type: ignore[arg-type]
    held = nuts.distinct_rows(bandit.history)
    return [(jax.tree.map(itemgetter(i), targets), rows) for i, rows in enumerate(held)]


def draw_reference(
    setup: Setup, bandit: Bandit, request: Tree, choice: Any, size: int, stream: Stream
) -> Reference:
    if isinstance(choice, Family):
        name = f"the exact posterior of {type(choice).__name__}"
        own_setup, exact = _family_on_the_same_rows(setup, bandit, choice)
        request = {k: v for k, v in request.items() if k in exact.model.density.row}
    elif choice == "auto" and (twin := exact_twin(setup, bandit, stream)):
        name, own_setup, exact = "the exact posterior", setup, twin
    else:
        return _by_nuts(setup, bandit, request, size, stream)
    drawn = posterior.chains_of_draws(exact, stream.generator(), request, _EXACT_MULTIPLE, size)
    alike = exact.model.density.latent_shapes == bandit.model.density.latent_shapes
    alike &= exact.model.joint == bandit.model.joint
    doubts = ["floating-point numbers are too coarse for it"] if drawn.faults.any() else []
    tree = posterior.as_tree(own_setup, exact, drawn._replace(info={}))
    return Reference(name, tree, drawn.z if alike else None, doubts)


def _by_nuts(setup: Setup, bandit: Bandit, request: Tree, size: int, stream: Stream) -> Reference:
    found = [
        nuts.checked_draws(stream, target, rows, size // nuts.CHAINS)
        for target, rows in _progress.each_of(posteriors(setup, bandit))
    ]
    z = np.stack([one.z for one in found], axis=2)
    values = bandit.evaluator.values_of_many(z, request)
    diverged = np.stack([one.diverged > 0 for one in found], axis=2)
    tree = posterior.as_tree(
        setup, bandit, Draw(z, {"diverging": diverged}, values, np.zeros(0, int))
    )
    places = [""] if setup.model.joint else [f"on arm {x!r}, " for x in setup.arms.labels]
    doubts = [
        place + " and ".join(one.doubts())
        for place, one in zip(places, found, strict=True)
        if one.doubts()
    ]
    if not np.isfinite(values).all():
        doubts.append("some of its values are not finite")
    return Reference(NUTS, tree, z, doubts)


def _family_on_the_same_rows(setup: Setup, bandit: Bandit, family: Family) -> tuple[Setup, Bandit]:
    stored, gamma = bandit.model.density.row, intended_gamma(setup).tolist()
    if bandit.model.joint and "arm" not in stored:
        raise InputError('A model with no "arm" argument keeps no arms for a family to read.')
    if setup.indices is not None:
        raise InputError('A joint model with removed arms needs reference="auto" or "nuts".')
    sampler = Exact(gamma=gamma if len(set(gamma)) > 1 else gamma[0])
    labels = setup.arms.labels
    try:
        example = {k: v for k, v in bandit.model.density.blank().items() if k == "context"}
        agent = Agent(family, labels, sampler=sampler, example=example, seed=0)
        for own in range(bandit.model.n_posteriors):
            places = bandit.history.places(own)
            data, weights = bandit.history.take(places[bandit.history.weights_at(places) > 0])
            arms = [labels[i] for i in data.get("arm", [own] * len(weights))]
            agent.update_batch(arms, data["reward"], data.get("context"), weights=weights)
        if experiment_of(agent).bandit is None:
            raise InputError("It needs a context.")
    except ValueError as error:
        raise InputError(f"The reference {family!r} does not suit this agent. {error}") from error
    return snapshot(agent)
