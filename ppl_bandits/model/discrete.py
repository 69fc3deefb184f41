"""Sums out the discrete latents that a model marks for enumeration, with funsor, as NUTS does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.errors import ModelError
from ppl_bandits.model.sites import HANDLERS, Latents, Run, Site
from ppl_bandits.model.tracing.flow import outputs_reading

FACTOR = "summed-out sites"
# Enumeration takes the axes to the left of these, which are left to the model's plates.
_PLATES = 3


@dataclass(frozen=True)
class SummedOut:
    """`model`, with one factor in place of its discrete latents and what depends on them."""

    model: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        run, funsor = partial(self.model, *args, **kwargs), _funsor()
        visible = _Visible(_enumerated(run))
        with HANDLERS, funsor.plate_to_enum_plate():
            handlers.block(visible, hide_fn=_is_enumerated)()
        numpyro.factor(FACTOR, _log_sum(run, visible.latents, lambda site: True))


def as_written(call: Callable[..., Any]) -> Callable[..., Any]:
    return call.model if isinstance(call, SummedOut) else call


def expected_value(
    run_on: Callable[[Tree], Run], reward: Tree, latents: Latents, name: str
) -> jax.Array:
    """The mean of the site `name` on one row, over the discrete latents, before any reward.

    It is the derivative at 0 of their log sum, once that is tilted by the site's value.
    """
    counts = _before_the_reward(run_on, reward, latents)

    def tilted(tilt: jax.Array) -> jax.Array:
        return _log_sum(_Tilted(run_on(reward), name, tilt), latents, counts)

    return jax.jvp(tilted, (0.0,), (1.0,))[1]


def drawn_before_the_reward(
    key: jax.Array, run_on: Callable[[Tree], Run], reward: Tree, latents: Latents
) -> Latents:
    """The discrete latents of one row, from the law over which `expected_value` averages."""
    counts = _before_the_reward(run_on, reward, latents)
    model = handlers.block(
        handlers.substitute(run_on(reward), latents),
        hide_fn=lambda site: site["type"] == "sample" and not counts(site),
    )
    inferred = _funsor().infer_discrete(model, -_PLATES - 1, rng_key=key)
    with HANDLERS, handlers.block():
        trace = handlers.trace(inferred).get_trace()
    return {
        k: x["value"] for k, x in trace.items() if x["type"] == "sample" and not x["is_observed"]
    }


def _before_the_reward(
    run_on: Callable[[Tree], Run], reward: Tree, latents: Latents
) -> Callable[[Site], bool]:
    """A test that every site passes but those that are observed and read the reward."""

    def observed_terms(reward: Tree) -> dict[str, Tree]:
        return {
            name: (site["fn"].log_prob(site["value"]), site["scale"])
            for name, site in _drawn(run_on(reward), latents).items()
            if site["type"] == "sample" and site["is_observed"]
        }

    reads = outputs_reading(observed_terms, reward)
    return lambda site: not any(jax.tree.leaves(reads.get(site["name"])))


def site_types(run: Run, latents: Latents) -> dict[str, str]:
    """Of all the model's sites, of which `SummedOut` hides some."""
    return {name: site["type"] for name, site in _drawn(run, latents).items()}


def _drawn(run: Run, latents: Latents) -> dict[str, Site]:
    """A trace in which the discrete latents are drawn."""
    with HANDLERS, handlers.block():
        return handlers.trace(handlers.seed(handlers.substitute(run, latents), 0)).get_trace()


def _funsor() -> Any:
    try:
        from numpyro.contrib import funsor
    except ImportError:
        raise ModelError(
            "Summing out discrete latents needs funsor: pip install 'ppl-bandits[funsor]'."
        ) from None
    return funsor


def _enumerated(run: Run) -> Run:
    return _funsor().enum(run, -_PLATES - 1)


def _is_enumerated(site: Site) -> bool:
    """Whether a site has an axis of enumeration."""
    if site["type"] == "deterministic":
        return jnp.ndim(site["value"]) > _PLATES
    if site["type"] != "sample":
        return False
    given = jnp.ndim(site["value"]) - site["fn"].event_dim if site["value"] is not None else 0
    return max(len(site["fn"].batch_shape), given) > _PLATES


def _log_sum(run: Run, latents: Latents, counts: Callable[[Site], bool]) -> jax.Array:
    def is_left_out(site: Site) -> bool:
        is_counted = site["type"] != "sample" or site["name"] == FACTOR or _is_enumerated(site)
        return not is_counted or (site["type"] == "sample" and not counts(site))

    model = handlers.block(handlers.substitute(_enumerated(run), latents), hide_fn=is_left_out)
    with HANDLERS, handlers.block():
        return _funsor().log_density(model, (), {}, {})[0]


class _Visible(numpyro.primitives.Messenger):
    """Records the continuous latents. One whose prior is part of the sum is shown as flat."""

    def __init__(self, fn: Run) -> None:
        super().__init__(fn)
        self.latents: Latents = {}

    def process_message(self, site: Site) -> None:
        if _is_enumerated(site) and site["value"] is None:
            sizes = {plate.dim: plate.size for plate in site["cond_indep_stack"]}
            shape = tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))
            site["fn"] = dist.ImproperUniform(site["fn"].support, shape, site["fn"].event_shape)

    def postprocess_message(self, site: Site) -> None:
        if site["type"] == "sample" and not site["is_observed"] and not _is_enumerated(site):
            self.latents[site["name"]] = site["value"]


class _Tilted(numpyro.primitives.Messenger):
    def __init__(self, fn: Run, name: str, tilt: jax.Array) -> None:
        super().__init__(fn)
        self._name, self._tilt = name, tilt

    def postprocess_message(self, site: Site) -> None:
        if site.get("name") == self._name:
            worth = site["fn"].mean if site["type"] == "sample" else site["value"]
            numpyro.factor(FACTOR, self._tilt * worth)
