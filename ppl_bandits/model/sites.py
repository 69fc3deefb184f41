"""Runs of a NumPyro model under handlers, giving its latents and its log-density terms."""

import inspect
import threading
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpyro  # First: ArviZ loads it lazily, and importing a submodule first then breaks it.
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import compute_log_probs, potential_energy

from ppl_bandits._utils._compile import in_full_precision
from ppl_bandits.errors import ModelError
from ppl_bandits.model.tails import tails_of

type Run = Callable[[], Any]
type Site = dict[str, Any]
type Latents = dict[str, jax.Array]

# NumPyro has one stack of handlers for all threads.
HANDLERS = threading.RLock()

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
_DERIVED = (dist.ExpandedDistribution, dist.Independent, dist.TransformedDistribution)
_FLAT = (dist.ImproperUniform, dist.MaskedDistribution)


class Enumerated(ModelError):
    """The model has a discrete latent that is marked to be summed out."""


def signature(model: Callable[..., Any]) -> inspect.Signature:
    """The model's own signature, beneath any handlers that wrap it."""
    while isinstance(model, numpyro.primitives.Messenger):
        model = model.fn
    return inspect.signature(model)


@in_full_precision
def log_terms(run: Run, latents: Latents) -> tuple[dict[str, jax.Array], dict[str, Site]]:
    """Each site's summed log density at unconstrained `latents`, Jacobians included."""
    reached, beyond = dict(latents), {}

    def within_reach(site: Site) -> None:
        name = site["name"]
        is_latent = site["type"] == "sample" and name in latents and site["value"] is None
        if is_latent and (tails := tails_of(site)):
            reached[name], beyond[name] = (
                tails.reached(latents[name]),
                tails.log_density_beyond(latents[name]),
            )

    # potential_energy applies the very transforms that NUTS would; its total is not needed.
    watched = numpyro.handlers.substitute(run, substitute_fn=within_reach)
    # Blocked, since a caller's handlers, such as an adapted kernel's, must not reach these sites.
    with HANDLERS, numpyro.handlers.block():
        terms, trace = compute_log_probs(
            lambda: potential_energy(watched, (), {}, reached), (), {}, {}
        )
    return terms | {name: terms[name] + more for name, more in beyond.items()}, trace


def central_latents(run: Run) -> Latents:
    """An unconstrained point in the middle of the prior, found without random numbers."""
    return _choose_latents(run, lambda site: _centre(site["fn"]))


def sampled_latents(run: Run, key: jax.Array) -> Latents:
    """An unconstrained draw from the priors' distributions."""

    def sample(site: Site) -> jax.Array:
        try:
            return site["fn"].sample(site["kwargs"]["rng_key"], site["kwargs"]["sample_shape"])
        except NotImplementedError:
            raise ModelError(
                f"The prior of {site['name']!r} cannot be sampled. Give it a proper prior."
            ) from None

    return _choose_latents(numpyro.handlers.seed(run, key), sample)


def can_be_drawn(site: Site) -> bool:
    """Whether a latent site has a sampler, and one whose law is the site's term of the prior."""
    prior = site["fn"]
    while isinstance(prior, _DERIVED):
        prior = prior.base_dist
    samples = type(prior).sample is not dist.Distribution.sample
    return samples and site["scale"] is None and not isinstance(prior, _FLAT)


def starting_latents(run: Run, key: jax.Array, flat: Collection[str], kept: Latents) -> Latents:
    """As `sampled_latents`, but the sites in `flat` come from the law of `stand_in_log_density`.

    Entries of `kept` that are not NaN stay as they are.
    """

    def sample(site: Site) -> jax.Array:
        site_key = site["kwargs"]["rng_key"]
        if site["name"] not in flat:
            return site["fn"].sample(site_key, site["kwargs"]["sample_shape"])
        transform = biject_to(site["fn"].support)
        shape = transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
        return transform(jnp.sinh(jax.random.normal(site_key, shape)))

    return _choose_latents(numpyro.handlers.seed(run, key), sample, kept)


def stand_in_log_density(free: jax.Array) -> jax.Array:
    """That of sinh(Normal(0, 1)), whose heavy tails let tempering reach a distant posterior."""
    return -jnp.sum(jnp.arcsinh(free) ** 2 + jnp.log1p(free**2)) / 2


def _choose_latents(
    run: Run, choose: Callable[[Site], Any], kept: Latents | None = None
) -> Latents:
    latents = {}

    def substitute(site: Site) -> jax.Array | None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ModelError(
                f"The plate {site['name']!r} subsamples. Remove subsample_size: "
                "the sampler chooses its own batches."
            )
        if site["type"] != "sample" or site["value"] is not None:
            return None
        _check_continuous(site)
        transform = biject_to(site["fn"].support)
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        tails, key = tails_of(site), site["kwargs"]["rng_key"]
        if tails and key is not None:
            free = tails.draw(key, shape)
        else:
            free = transform.inv(jnp.broadcast_to(jnp.asarray(choose(site), float), shape))
        free = jnp.where(jnp.isfinite(free), free, 0.0)
        if kept:
            own = kept[site["name"]][site["infer"].get("_scan_current_index", ...)]
            free = jnp.where(jnp.isnan(own), free, own)
        latents[site["name"]] = free
        return transform(tails.reached(free) if tails else free)

    with HANDLERS, numpyro.handlers.block():
        chosen = numpyro.handlers.substitute(run, substitute_fn=substitute)
        trace = numpyro.handlers.trace(chosen).get_trace()
    # What was noted inside a scan is of one step, and has not outlived the scan.
    for name in latents:
        if (site := trace[name]).get("_control_flow_done"):
            latents[name] = biject_to(site["fn"].support).inv(site["value"])
    return latents


def _check_continuous(site: Site) -> None:
    name, support = site["name"], site["fn"].support
    if support is None:
        raise ModelError(
            f"The prior of {name!r} has no support, so it cannot be made unconstrained. Give its "
            "class one, such as support = constraints.real."
        )
    if not support.is_discrete:
        return
    if site["infer"].get("enumerate") == "parallel" and site["fn"].has_enumerate_support:
        raise Enumerated(f"The discrete latent {name!r} cannot be summed out here.")
    raise ModelError(
        f"The latent {name!r} is discrete, and gradients cannot move it. If it is an outcome, pass "
        'obs=. If it has a few values, mark it with infer={"enumerate": "parallel"}; otherwise '
        "sum it out by hand."
    )


def _centre(prior: Any) -> Any:
    if isinstance(prior, _WRAPPERS):
        return _centre(prior.base_dist)
    if isinstance(prior, dist.TransformedDistribution):
        # The mean of a wide log-normal is far out in its tail.
        value = jnp.broadcast_to(_centre(prior.base_dist), prior.base_dist.shape())
        for transform in prior.transforms:
            value = transform(value)
        return value
    try:
        mean = prior.mean
    except NotImplementedError:
        return jnp.nan
    return jnp.where(jnp.isfinite(mean), mean, getattr(prior, "loc", jnp.nan))


def unwrapped(distribution: Any) -> Any:
    """Without any masks, and any changes of shape."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def in_support(distribution: Any, value: jax.Array) -> jax.Array:
    """Whether each entry of `value` is masked, or is one that `distribution` could produce."""
    if not isinstance(distribution, _WRAPPERS):
        return jnp.array(True) if distribution.support is None else distribution.support(value)
    inside = in_support(distribution.base_dist, value)
    if isinstance(distribution, dist.MaskedDistribution):
        return inside | jnp.logical_not(distribution._mask)
    if isinstance(distribution, dist.Independent):
        inside = jnp.broadcast_to(
            inside, jnp.broadcast_shapes(jnp.shape(inside), distribution.base_dist.batch_shape)
        )
        return inside.all(axis=tuple(range(-distribution.reinterpreted_batch_ndims, 0)))
    return inside
