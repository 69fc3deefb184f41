"""The groups by which ArviZ judges a model: log likelihoods, outcomes and their replicates."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp

from ppl_bandits._utils import _progress
from ppl_bandits.agent import arm_changes, posterior
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.observations import Listing, Observations
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.limits import MAX_NUMBERS
from ppl_bandits.errors import InputError
from ppl_bandits.model import predictive
from ppl_bandits.model.predictive import Pointwise, Wanted

if TYPE_CHECKING:
    import xarray

# ArviZ fits a tail to at least so many of an observation's lowest log likelihoods.
_LEAST_TAIL = 5


def judged_tree(
    now: Experiment,
    rng: np.random.Generator,
    draws: int,
    chains: int,
    wanted: Wanted,
    most: int | None,
) -> "xarray.DataTree":
    """The posterior, and the groups that are wanted, for up to `most` observations."""
    listing = Listing.of(now.running.history, now.setup.arms.present, most)
    if not listing.size:
        raise InputError(
            "The agent has no observations to judge the model on. Give it some with update_batch. "
            "Those of removed arms do not count, nor do forgotten ones or decisions that wait."
        )
    setup, bandit = arm_changes.present_only(now.setup, now.running)
    _check_size(draws * chains, listing.size, predictive.shapes(bandit.evaluator, wanted))
    setup, bandit = _untempered(setup, bandit, now.streams.entropy)
    drawn = posterior.parameter_draws(setup, bandit, rng, draws, chains)
    listed = listing.observations()
    z, owners = drawn.z.reshape(-1, *drawn.z.shape[2:]), bandit.model.posterior_of(listed.arms)
    with _progress.showing("Evaluating the observations"):
        found = predictive.evaluate(bandit.evaluator, wanted, rng, z, listed.data, owners)
    tree = posterior.labelled_tree(setup, bandit, drawn, now.categories, now.columns)
    axes = _Axes(listed, np.array(setup.arms.coordinate()), tree["posterior"])
    for name, group in _groups(found, axes).items():
        tree[name] = group
    return tree


def _check_size(draws: int, observations: int, shapes: Pointwise) -> None:
    width = sum(x.size for x in jax.tree.leaves((shapes.log_likelihoods, shapes.replicates)))
    if draws * observations * width > MAX_NUMBERS:
        raise InputError(
            f"{draws:,} draws for {observations:,} observations are "
            f"{draws * observations * width:,} numbers, and the limit is {MAX_NUMBERS:,}. Ask for "
            "fewer draws, or judge the model on a sample with "
            f"max_observations={MAX_NUMBERS // (draws * width)} or less."
        )


def _untempered(setup: Setup, bandit: Bandit, entropy: int) -> tuple[Setup, Bandit]:
    """Fitted again if its draws are meant to explore, since leave-one-out needs the posterior."""
    if getattr(setup.sampler, "output_noise", False):
        setup = setup.with_sampler("sgld")
    elif (setup.gamma != 1).any():
        setup = replace(setup, gamma=np.ones_like(setup.gamma))
    else:
        return setup, bandit
    with _progress.showing("Learning rows"):
        return setup, setup.restart(entropy, bandit)


class _Axes(NamedTuple):
    """Names the axes of arrays over the observations with some `numbers`."""

    listed: Observations
    labels: np.ndarray
    posterior: Any

    def of_data(
        self, values: np.ndarray, numbers: np.ndarray, prefix: str, name: str = ""
    ) -> "xarray.DataArray":
        """For the axes (observation, ...)."""
        import xarray

        axis = f"{prefix}observation"
        coords = {
            axis: numbers,
            f"{prefix}arm": (axis, self.labels[self.listed.arms[numbers]]),
            f"{prefix}row": (axis, self.listed.rows[numbers]),
        }
        own = {f"{name}_dim_{i}": np.arange(size) for i, size in enumerate(values.shape[1:])}
        return xarray.DataArray(values, coords | own, [axis, *own])

    def of_draws(self, values: np.ndarray, like: "xarray.DataArray") -> "xarray.DataArray":
        """For the axes (observation, draw, ...)."""
        sample = {axis: self.posterior[axis].values for axis in ("chain", "draw")}
        values = values.reshape(len(values), len(sample["chain"]), -1, *values.shape[2:])
        return like.expand_dims(sample).copy(deep=False, data=np.moveaxis(values, 0, 2))

    def of_terms(
        self, terms: list[np.ndarray], numbers: np.ndarray, prefix: str
    ) -> "xarray.DataArray":
        values = _for_leaving_out(terms, numbers, self.listed.shares)
        return self.of_draws(values, self.of_data(numbers, numbers, prefix))


def _groups(found: Pointwise, axes: _Axes) -> dict[str, Any]:
    """ArviZ cannot leave out what is masked, so a site has only the observations that it counts."""
    from xarray import Dataset

    counted = {site: np.unique(x.nonzero()[0]) for site, x in found.unmasked.items() if x.any()}
    if not counted:
        raise InputError("The model masks all of the agent's outcomes, so none can judge it.")
    is_alone, observed, replicates, by_site = len(found.unmasked) == 1, {}, {}, {}
    for site, numbers in counted.items():
        name = posterior.as_variable(site)
        prefix = "" if is_alone else f"{name}_"
        if site in found.log_likelihoods and not is_alone:
            by_site[name] = axes.of_terms([found.log_likelihoods[site]], numbers, prefix)
        if site in found.observed:
            # An array that is masked in part has its other entries listed one by one.
            unmasked = found.unmasked[site]
            own, *entries = (numbers,) if unmasked[numbers].all() else unmasked.nonzero()
            observed[name] = axes.of_data(found.observed[site][own, *entries], own, prefix, name)
            drawn = found.replicates[site][own, :, *entries]
            replicates[name] = axes.of_draws(drawn, observed[name])
    groups = {}
    if found.log_likelihoods:
        numbers = np.unique(np.concatenate(list(counted.values())))
        whole = axes.of_terms(list(found.log_likelihoods.values()), numbers, "")
        # `loo` and `compare` want one variable, and `loo_pit` looks each site's up by its name,
        # which finds a coordinate too.
        name = posterior.as_variable("+".join(sorted(found.unmasked)))
        groups["log_likelihood"] = Dataset({name: whole} | by_site).set_coords(list(by_site))
    if observed:
        groups |= {"observed_data": Dataset(observed), "posterior_predictive": Dataset(replicates)}
    return groups


def _for_leaving_out(
    terms: list[np.ndarray], numbers: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """The sum of log likelihoods (observation, draw), for the observations with these `numbers`.

    ArviZ divides the posterior by the likelihood p, and scores an observation as 1 / E[1 / p]. If
    only a share w of it was learnt, p^w is to be divided out, and the score is E[p^(1-w)] /
    E[p^-w]. Giving it p^w E[p^(1-w)] in place of p does both.
    """
    found = np.zeros((len(numbers), terms[0].shape[1]))
    ramp = np.linspace(0, 1e-10, found.shape[1])
    for own, number in zip(found, numbers.tolist(), strict=True):
        for term in terms:
            own += term[number]
        if (share := shares[number]) < 1:
            own[:] = share * own + logsumexp((1 - share) * own) - np.log(len(own))
        # ArviZ fails on a tail that is all ties, as that of a row which no parameter affects is.
        if np.isfinite(least := own.min()) and np.count_nonzero(own == least) >= _LEAST_TAIL:
            own += (1 + abs(least)) * ramp
    return found
